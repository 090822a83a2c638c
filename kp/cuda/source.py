"""The kernels' source, and the forms of it that a layout needs."""

from importlib.resources import files
from typing import NamedTuple

from kp.cuda.layout import Layout, head_width
from kp.ops import Format

ROW_TILES = 1, 2, 4  # of 8 rows, in the forms of kernels/product.cu


class Source(NamedTuple):
    file: str
    macros: tuple[tuple[str, object], ...] = ()

    @property
    def text(self) -> str:
        folder = files("kp.cuda") / "kernels"
        texts = [(folder / name).read_text() for name in ("common.cuh", f"{self.file}.cu")]
        return "\n".join([*(f"#define {name} {value}" for name, value in self.macros), *texts])


def converting(stored: Format, held: Format) -> Source:
    return Source("weights", (("FROM", stored), ("TO", held)))


def sources(layout: Layout) -> dict[str, Source]:
    """Those that steps use, by the names under which `Launches` asks for them."""
    weights, capacity, operand = layout.program.format, layout.capacity, ("OPERAND", layout.operand)
    head = ("HEAD", head_width(layout.caches[0]))
    found = {
        "rowwise": Source("rowwise", (operand, ("TABLE", capacity.table))),
        "attention": Source("attention", (operand, ("CACHED", capacity.kv), head)),
        "sample": Source("sample"),
    }
    for tiles in ROW_TILES:
        found[f"product {tiles}"] = Source("product", (operand, ("WEIGHTS", weights), ("ROW_TILES", tiles)))
    if weights == "w8a16":
        found["widen"] = converting(weights, layout.operand)
    return found
