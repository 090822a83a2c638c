"""The packed store: safetensors that hold each matrix as the kernels do. docs/convert.md gives the format.

An entry has all the outputs of a tensor in the tensor's own order, over the columns that a lone worker
contracts. Packing treats each output and each rotation block alone, so any plan's block is a part of one.
"""

from collections import defaultdict
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, get_args

from kp.checkpoint.files import MANIFEST, read_json
from kp.checkpoint.mapping import TensorFile
from kp.errors import KpError
from kp.ops import Block, Format, Precision
from kp.plan import ROTATION_BLOCK

VERSION = 1


class Matrix(NamedTuple):
    """All that the packed bytes of a block depend on."""

    block: Block
    format: Format
    balance: Block | None

    @property
    def sides(self) -> tuple[range, range]:
        """The outputs and the contracted indexes, among the tensor's rows and columns."""
        block = self.block
        return (block.columns, block.rows) if block.transposed else (block.rows, block.columns)

    def widened(self) -> Matrix:
        """With all the tensor's outputs."""
        block = self.block
        if block.transposed:
            return self._replace(block=block._replace(columns=range(block.shape[-1])))
        return self._replace(block=block._replace(rows=range(prod(block.shape[:-1]))))

    @property
    def entry(self) -> str:
        """The name of the entry that holds it, widened."""
        return f"{self.kind}|{_text(self.sides[1])}"

    @property
    def kind(self) -> str:
        words = [self.block.tensor, "x".join(map(str, self.block.shape)), self.format]
        words += ["transposed"] if self.block.transposed else []
        return "|".join([*words, balance_entry(self.balance)] if self.balance else words)


class Found(NamedTuple):
    """Where a block lies in the store."""

    file: TensorFile
    entry: str  # uint8 [strips, bytes of a strip]
    width: int  # of the entry's matrix
    outputs: range
    columns: range


class Store:
    def __init__(self, folder: Path, files: Mapping[str, TensorFile], weights: Format) -> None:
        self.weights = weights
        self._folder, self._files = folder, files
        self._spans: dict[str, list[range]] = defaultdict(list)  # by kind of matrix
        for entry, file in files.items():
            if file.entries[entry]["dtype"] == "U8" and "|" in entry:
                kind, _, span = entry.rpartition("|")
                try:
                    start, stop, step = map(int, span.split(":"))
                    self._spans[kind].append(range(start, stop, step))
                except ValueError:
                    raise file.damaged(f"{entry} is not the name of a matrix") from None
        self.tensors = {kind.partition("|")[0] for kind in self._spans}

    def find(self, matrix: Matrix) -> Found:
        kind, (outputs, wanted) = matrix.kind, matrix.sides
        for span in self._spans.get(kind, ()):
            if wanted.start in span:
                start = span.index(wanted.start)
                stop = start + len(wanted)
                edges = start, 0 if stop == len(span) else stop
                if span[start:stop] == wanted and not any(edge % ROTATION_BLOCK for edge in edges):
                    entry = f"{kind}|{_text(span)}"
                    return Found(self._files[entry], entry, len(span), outputs, range(start, stop))
        raise KpError(
            f"{self._folder} has no packed {matrix.block.tensor} of shape {list(matrix.block.shape)} in "
            f"{matrix.format}, as config.json implies; run `kp convert` again on the original model."
        )


def balance_entry(block: Block) -> str:
    """The name of the entry that holds the column scales derived from a block."""
    return f"balance({block.tensor},{_text(block.rows)},{_text(block.columns)})"


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None if the folder is not a packed store."""
    if not (path := folder / MANIFEST).exists():
        return None
    values = read_json(path)
    version, weights = values.get("version"), values.get("weights")
    if type(version) is not int or version < 1 or type(weights) is not str:
        raise KpError(
            f"{path} lacks its version or its weights; run `kp convert` again on the original model."
        )
    if version > VERSION or weights not in get_args(Format):
        raise KpError(
            f"{folder} is a packed store of version {version} in {weights}, and this kp reads up to version "
            f"{VERSION} in {', '.join(get_args(Format))}; upgrade kp, or convert the original model again."
        )
    return values


def stored_weights(folder: Path, asked: Precision | None) -> Precision | None:
    """The option `weights`, as a packed store settles it. Any other folder leaves it as it is."""
    if (values := read_manifest(folder)) is None:
        return asked
    held: Precision = "int4" if values["weights"] == "trained4" else values["weights"]
    if asked not in (None, held):
        raise KpError(
            f"weights is {asked!r}, but {folder} is packed in {held}; "
            "leave weights unset, or give the original model."
        )
    return held


def _text(span: range) -> str:
    return f"{span.start}:{span.stop}:{span.step}"
