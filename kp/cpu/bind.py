"""Turns a laid-out program into the core's op table, with every address filled in."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kp.checkpoint.tensors import Checkpoint
from kp.cpu.layout import Layout, Place, round_up, stride_bytes
from kp.cpu.load import column_scales, read_floats
from kp.cpu.passes import kernel_format
from kp.ops import Block, Cache, Only, Op, Table, Tensor, Weight

_NO_VIEW = dict.fromkeys(("address", "stride_bytes", "heads", "pitch_bytes", "width"), 0)
_VIEWS = ("choices", "drawn", "chosen", "second", "values")  # optional ones
_DEFAULTS = {"gain": 0, "epsilon": 0.0, "clear": False, "out_format": 0, "second_format": 0}


class Tally(NamedTuple):
    """How often a host's rows have chosen a router's experts."""

    copies: NDArray[np.int64]
    pairs: NDArray[np.int64]  # see kernels/route.pxi; empty unless the load is recorded


class Binder:
    """Owns the small arrays that the op table points to. `workers` and `host` are segments' addresses."""

    def __init__(
        self, layout: Layout, checkpoint: Checkpoint, pages: int, workers: Sequence[int], host: int
    ) -> None:
        self._layout, self._core, self._checkpoint = layout, layout.core, checkpoint
        self._workers, self._host = workers, host
        self._caches, _ = layout.place_caches(pages)
        self._arrays: list[NDArray[Any]] = []
        self.visits: dict[str, Tally] = {}  # by router
        self.code = self._core.Code(
            [
                (op.kind, self._arguments(op), len(Only) * op.rows + op.only, op.host_wide, meets)
                for op, meets in zip(layout.ops, layout.meets, strict=True)
            ]
        )

    def address(self, place: Place, worker: int | None = None) -> int:
        worker = self._layout.program.shard.worker if worker is None else worker
        return (self._host if place.on_host else self._workers[worker]) + place.offset

    def _arguments(self, op: Op) -> dict[str, Any]:
        given: dict[str, Any] = {k: value for k, value in (op.reads | op.writes).items() if value is not None}
        bound = _DEFAULTS | dict.fromkeys(_VIEWS, _NO_VIEW) | {"bias": 0, "value_bias": 0}
        bound |= {name: self._bind(value) for name, value in given.items() if name != "balance"}
        if op.kind == "matmul":
            weight = given["weight"]
            bound["matrices"], bound["format"] = bound["weight"], kernel_format(self._core, weight.format)
            bound["count"] = len(weight.sizes) // (2 if given["finish"] == "gated" else 1)
            bound["finish"] = self._core.Finish[given["finish"].upper()]
        elif op.kind == "attend":
            maps = given.get("maps", ())
            latent = "EXPANDED" if maps else "ABSORBED"
            bound["form"] = self._core.Form["PAGED" if given["cache"].value_width else latent]
            bound["matrices"], bound["value_matrices"] = [self._bind(weight) for weight in maps] or (0, 0)
            bound["format"] = kernel_format(self._core, maps[0].format if maps else "fp32")
        elif op.kind == "reduce":
            bound["parts"] = self._parts(given["parts"])
        elif op.kind in ("route", "dispatch", "reply", "combine"):
            bound |= self._routing(op)
        elif "balance" in given:
            gain = read_floats(self._checkpoint, given["gain"])
            bound["gain"] = self._keep(gain / column_scales(self._checkpoint, given["balance"]))
        elif op.kind == "angles":
            bound["frequencies"] = self._keep(np.array(given["frequencies"], np.float64))
        elif op.kind == "embed":
            bound["format"] = kernel_format(self._core, self._layout.capacity.table)
        return bound

    def _routing(self, op: Op) -> dict[str, Any]:
        """The tables that say where a layer's experts are."""
        shard, copies = self._layout.program.shard, op.reads.get("copies", ())
        if op.kind == "route":
            first = np.searchsorted([copy.expert for copy in copies], range(op.tensor("logits").width + 1))
            shapes = len(copies), (len(first) - 1 if shard.spread.recorded else 0,) * 2
            tally = self.visits[op.reads["router"]] = Tally(*(np.zeros(shape, np.int64) for shape in shapes))
            return {
                "first_copy": self._keep(first.astype(np.int32)),
                "visits": 0 if shard.worker else tally.copies.ctypes.data,  # every worker routes every row
                "pairs": 0 if shard.worker or not tally.pairs.size else tally.pairs.ctypes.data,
                "uniform": shard.spread.uniform,
            }
        bound = {"host": shard.host, "format": kernel_format(self._core, op.reads["format"])}
        if op.kind == "dispatch":
            bound["hosts"] = self._keep(np.array([copy.host for copy in copies], np.int32))
        elif op.kind == "reply":
            shards = (replace(shard, worker=worker) for worker in range(shard.workers))
            holds = np.array([[bool(s) for s in other.slices(copies, op.reads["width"])] for other in shards])
            bound |= {
                "parts": self._parts(op.tensor("parts")),
                "holds": self._keep(holds),
                "copies": len(copies),
            }
        return bound

    def _parts(self, exported: Tensor) -> int:
        views = [self._view(exported, worker) for worker in range(len(self._workers))]
        return self._keep(np.array([list(view.values()) for view in views], np.int64))

    def _bind(self, value: Any) -> Any:
        layout = self._layout
        match value:
            case Tensor():
                return self._view(value)
            case Block():
                return self._keep(read_floats(self._checkpoint, value))
            case Weight():
                return self._keep(self._matrices(value))
            case Table():
                address = self.address(layout.places[value])
                return _NO_VIEW | {"address": address, "stride_bytes": layout.table_stride_bytes(value)}
            case Cache():
                format = kernel_format(self._core, layout.cache_format(value))
                return vars(value) | {"address": self.address(self._caches[value]), "format": format}
        return value

    def _view(self, tensor: Tensor, worker: int | None = None) -> dict[str, int]:
        address = self.address(self._layout.places[tensor.buffer], worker) + 4 * tensor.offset
        fields = address, stride_bytes(tensor.buffer), tensor.heads, 4 * tensor.pitch, tensor.width
        return dict(zip(_NO_VIEW, fields, strict=True))

    def _matrices(self, weight: Weight) -> NDArray[np.int64]:
        """Matrix structs (kernels/pack.pxi). A depth of 0 marks one that this worker holds nothing of."""
        address = self.address(self._layout.places[weight])
        rows = []
        for size in weight.sizes:
            rows.append((address, size[0], round_up(size[1], self._core.DEPTH_COLUMNS) if all(size) else 0))
            address += self._layout.matrix_bytes(weight.format, size)
        return np.array(rows, np.int64)

    def _keep(self, array: NDArray[Any]) -> int:
        self._arrays.append(array)
        return array.ctypes.data
