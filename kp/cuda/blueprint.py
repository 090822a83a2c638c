"""What the GPU refuses, and how a model that it takes is laid out."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

from kp.checkpoint.config import Config
from kp.cuda.layout import Layout, operand_of
from kp.engine.blueprint import Blueprint, Footprint
from kp.engine.contents import Contents
from kp.engine.options import Options
from kp.errors import KpError, format_bytes
from kp.numa.topology import Seat, Topology
from kp.ops import Format, Op

_KINDS = "embed", "norm", "matmul", "angles", "store", "attend", "copy", "sample"
_PURPOSES = {"route": "route (a mixture of experts)", "select": "select (sparse attention)"}
_MOST_HEAD_WIDTH = 256  # a warp keeps 16 heads' queries and sums in registers
_STEP_TOKENS = 2048
_DRIVER_BYTES = 768 << 20  # kernels and graphs, which the driver allocates as they are first used


def options_for_gpu(config: Config, options: Options, workers: int | None, hosts: object) -> Options:
    """With the weights' format settled: unless another is asked for, the floats that the config names."""
    refused = {"workers": workers not in (None, 1), "hosts": hosts is not None}
    refused |= {name: getattr(options, name) is not None for name in ("expert_load", "record_load")}
    if name := next(filter(refused.get, refused), None):
        raise KpError(f"{name} is for CPUs, and device is 'cuda'; leave one of them out.")
    if options.weights == "int4":
        raise KpError("device 'cuda' has no int4 weights; choose int8, bf16, fp16 or fp32.")
    if options.kv == "int8":
        raise KpError("device 'cuda' has no int8 cache; leave kv unset, or choose bf16 or fp32.")
    expected = Contents.expected(config, "bf16", mtp=False)
    if lacking := dict.fromkeys(filter(None, map(_lacking, expected.whole(config).ops))):
        raise KpError(
            f"device 'cuda' runs dense models, and lacks ops that {config.model_type} needs: "
            f"{', '.join(lacking)}; use device 'cpu'."
        )
    weights = "w8a16" if options.weights == "int8" else options.weights or expected.table
    return replace(options, weights=weights)  # type: ignore[arg-type]  # a table is of floats here


def _lacking(op: Op) -> str | None:
    if op.kind not in _KINDS:
        return _PURPOSES.get(op.kind, op.kind)
    if op.kind == "attend" and not op.reads["cache"].value_width:
        return "attend (latent attention)"
    if op.kind == "attend" and op.out.width > _MOST_HEAD_WIDTH:
        return f"attend (heads wider than {_MOST_HEAD_WIDTH})"
    return None


class GpuBlueprint(Blueprint):
    """Its memory is the card's. Its seat only says how many threads load, and compute masks."""

    def __init__(
        self,
        config: Config,
        options: Options,
        topology: Topology,
        seats: Sequence[Seat],
        free_bytes: int,
        contents: Contents | None = None,
    ) -> None:
        self._free_bytes = free_bytes
        super().__init__(config, options, topology, seats, contents=contents)

    def holding(self, contents: Contents) -> Self:
        return type(self)(
            self.design.config, self.options, self.topology, self.seats, self._free_bytes, contents
        )

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.whole, self.design.capacity)

    def footprints(self, pages: int | None = None) -> list[Footprint]:
        layout = self.layout
        end = layout.place_caches(self.pages if pages is None else pages)[2]
        cache = end - layout.weight_bytes - layout.working_bytes
        return [Footprint(layout.weight_bytes, cache, layout.working_bytes + _DRIVER_BYTES)]

    def _spare(self, needs: Sequence[int]) -> int:
        return self._free_bytes - needs[0]

    def _check(self, needs: Sequence[int]) -> None:
        if self._spare(needs) < 0:
            raise KpError(
                f"the model needs {format_bytes(needs[0])} of the GPU's memory, which has "
                f"{format_bytes(self._free_bytes)} free; free some, or choose a smaller model or format."
            )

    def _step_and_cache(self, weights: Format, hosts: int) -> tuple[int, Format]:
        return _STEP_TOKENS, operand_of(weights)
