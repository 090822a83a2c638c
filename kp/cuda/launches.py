"""Turns each op of a step into launches of kernels, or calls of cuBLAS."""

import struct
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from kp.cuda.batch import ROW, TILE, Shape
from kp.cuda.driver import Argument, BlasStream, Strided
from kp.cuda.layout import ATTENDING_WARPS, VALUE_BYTES, Layout, Matrix, head_width, padded
from kp.cuda.source import ROW_TILES, sources
from kp.ops import Block, Op, Rows, Table, Tensor, Weight
from kp.step import Results

# A block's threads, as in the kernels.
_ROW_THREADS, _SAMPLE_THREADS, _PRODUCT_WARPS, _ROTATE_WARPS, _ATTEND_WARPS = 512, 1024, 8, 8, 4
CONVERT_THREADS, CONVERT_VALUES = 256, 2048
_FINISHES = "store", "add", "gated"
_HEADS = struct.Struct("3Q2i")  # kernels/attention.cu
_OUTPUT = struct.Struct("2Q4i")


class Launches:
    """`base` is the address of the layout's memory. Draws go straight to `results`, which are pinned."""

    def __init__(self, layout: Layout, base: int, pages: int, stream: BlasStream, results: Results) -> None:
        self.sources = sources(layout)
        self._layout, self._stream, self._results = layout, stream, results
        self._at = {item: base + offset for item, offset in layout.places.items()}
        caches, history, _ = layout.place_caches(pages)
        self._at |= {cache: base + offset for cache, offset in caches.items()}
        self._step, self._history = self._at["step"], base + history
        self._held = {value: self._at[matrix] for value, matrix in layout.matrices.items()}
        ops = layout.program.ops
        # A store and the attention that follows it rotate their heads in one launch.
        self._fused = {
            a.writes["cache"]: a for a, b in pairwise(ops) if b.kind == "attend" and a.kind == "store"
        }

    def queue(self, op: Op, shape: Shape) -> None:
        if rows := shape[op.rows]:
            queue: Callable[[Op, Shape, int], None] = getattr(self, f"_{op.kind}")
            queue(op, shape, rows)

    def address(self, tensor: Tensor) -> int:
        return self._at[tensor.buffer] + tensor.offset * VALUE_BYTES[self._layout.format_of(tensor.buffer)]

    def _view(self, tensor: Tensor) -> tuple[int, int]:
        return self.address(tensor), padded(tensor.buffer.width)

    def _vector(self, value: Block | Table | Weight | None) -> int:
        return self._held[value] if value else 0

    def _rows_of(self, op: Op, shape: Shape) -> int:
        return self._step + (shape.outputs_at if op.rows is Rows.OUTPUTS else 0)

    def _by_row(self, name: str, rows: int, *arguments: Argument) -> None:
        self._stream.launch(self.sources["rowwise"], name, (rows, 1), _ROW_THREADS, *arguments)

    def _embed(self, op: Op, shape: Shape, rows: int) -> None:
        (out, width), table = self._view(op.out), self._held[op.reads["table"]]
        self._by_row(
            "embed", rows, self._step, self._step, self._history, table, width, float(op.reads["factor"]), out
        )

    def _angles(self, op: Op, shape: Shape, rows: int) -> None:
        frequencies = op.reads["frequencies"]
        rotary = self._at[frequencies], len(frequencies), float(op.reads["factor"])
        self._by_row("angles", rows, self._rows_of(op, shape), *rotary, *self._view(op.out))

    def _copy(self, op: Op, shape: Shape, rows: int) -> None:
        self._by_row(
            "gather", rows, self._rows_of(op, shape), *self._view(op.tensor("x")), *self._view(op.out)
        )

    def _norm(self, op: Op, shape: Shape, rows: int) -> None:
        (x, width), gain, epsilon = (
            self._view(op.tensor("x")),
            self._held[op.reads["gain"]],
            float(op.reads["epsilon"]),
        )
        self._by_row("rms_norm", rows, x, gain, width, op.out.width, epsilon, self.address(op.out))

    def _matmul(self, op: Op, shape: Shape, rows: int) -> None:
        matrix, finish = self._layout.matrices[op.reads["weight"]], op.reads["finish"]
        if not (tiles := next((tiles for tiles in ROW_TILES if rows <= 8 * tiles), 0)):
            return self._many_rows(op, matrix, rows)
        at = self._held[op.reads["weight"]]
        self._stream.launch(
            self.sources[f"product {tiles}"],
            "product",
            (matrix.rows // 16, 1),
            32 * _PRODUCT_WARPS,
            *(at, at + matrix.scales_at(0), matrix.outputs, matrix.width, self.address(op.tensor("x")), rows),
            *(self.address(op.out), _FINISHES.index(finish), float(op.reads["factor"])),
        )

    def _many_rows(self, op: Op, matrix: Matrix, rows: int) -> None:
        operand, finish, at = self._layout.operand, op.reads["finish"], self._held[op.reads["weight"]]
        x = Strided(*self._view(op.tensor("x")), operand)
        out = (
            Strided(self._at["gates"], matrix.rows, operand)
            if finish == "gated"
            else Strided(*self._view(op.out), "fp32")
        )
        for first in range(0, matrix.rows, matrix.slab_rows):
            outputs = min(matrix.slab_rows, matrix.rows - first)
            weights = Strided(at + matrix.values_at(first), matrix.width, operand)
            if matrix.format == "w8a16":
                codes, weights = weights.address, weights._replace(address=self._at["widened"])
                count = outputs * matrix.width
                terms = codes, weights.address, at + matrix.scales_at(first), count
                self._stream.launch(
                    self.sources["widen"],
                    "convert",
                    (-(-count // CONVERT_VALUES), 1),
                    CONVERT_THREADS,
                    *terms,
                )
            part = out._replace(address=out.address + first * VALUE_BYTES[out.format])
            self._stream.multiply(x, weights, part, rows, outputs, op.reads["factor"], finish == "add")
        if finish == "gated":
            self._by_row("gate", rows, out.address, matrix.outputs, self.address(op.out))

    def _store(self, op: Op, shape: Shape, rows: int) -> None:
        if op.writes["cache"] not in self._fused:
            self._rotate(None, op, shape, rows)

    def _rotate(self, attend: Op | None, store: Op | None, shape: Shape, rows: int) -> None:
        op = attend or store
        assert op
        reads: dict[str, Any] = op.reads | op.writes
        cache = reads["cache"]
        kinds = (
            (attend, "queries", "bias", "gain"),
            (store, "keys", "bias", "gain"),
            (store, "values", "value_bias", ""),
        )
        described, count = [], 0
        for owner, name, bias, gain in kinds:
            if not owner:
                described.append(bytes(_HEADS.size))
                continue
            x, stride = self._view(heads := owner.tensor(name))
            vectors = (self._vector(owner.reads.get(key)) for key in (bias, gain))
            described.append(_HEADS.pack(x, *vectors, heads.heads, stride))
            count += heads.heads
        self._stream.launch(
            self.sources["attention"],
            "rotate",
            (rows, -(-count // _ROTATE_WARPS)),
            32 * _ROTATE_WARPS,
            *(self._step, self._rows_of(op, shape)),
            *described,
            *(cache.key_width, float(reads["epsilon"])),
            *(*self._view(reads["angles"]), self._at["rotated"], self._at[cache]),
        )

    def _attend(self, op: Op, shape: Shape, rows: int) -> None:
        self._rotate(op, self._fused.get(op.reads["cache"]), shape, rows)
        decoded = rows if op.rows is Rows.OUTPUTS else shape.decoded
        if decoded:
            self._attend_rows(op, shape, range(decoded), tiled=False)
        if decoded < rows:
            self._attend_rows(op, shape, range(decoded, rows), tiled=True)

    def _attend_rows(self, op: Op, shape: Shape, rows: range, tiled: bool) -> None:
        layout, cache, heads, source = (
            self._layout,
            op.reads["cache"],
            op.out.heads,
            self.sources["attention"],
        )
        tiles, count = (self._step + shape.tiles_at, shape.tiles) if tiled else (0, len(rows))
        across = heads if tiled else cache.heads * -(-heads // cache.heads // TILE)
        splits = max(ATTENDING_WARPS // (count * across), 1)
        first = self._rows_of(op, shape) + rows.start * ROW.size
        rotated = (
            self._at["rotated"] + rows.start * heads * head_width(cache) * VALUE_BYTES[layout.capacity.kv]
        )
        out, stride = self._view(op.out)
        out += rows.start * layout.row_bytes(op.out.buffer)
        output = _OUTPUT.pack(out, self._at["parts"], stride, heads, op.out.width, splits)
        terms = (
            self._step,
            first,
            tiles,
            count,
            rotated,
            self._at[cache],
            cache.heads,
            float(op.reads["scale"]),
        )
        self._stream.launch(
            source,
            "attend",
            (across, -(-count * splits // _ATTEND_WARPS)),
            32 * _ATTEND_WARPS,
            *terms,
            output,
        )
        if splits > 1:
            self._stream.launch(source, "merge", (len(rows), heads), head_width(cache), first, output)

    def _sample(self, op: Op, shape: Shape, rows: int) -> None:
        (logits, width), tokens = self._view(op.tensor("logits")), self._results["tokens"]
        self._stream.launch(
            self.sources["sample"],
            "sample",
            (rows, 1),
            _SAMPLE_THREADS,
            *(self._step, self._rows_of(op, shape), self._step + shape.draws_at, self._history),
            *(logits, self._layout.vocab_size, width, self._at["sample"]),
            *(tokens.ctypes.data, self._results["logprobs"].ctypes.data, tokens.shape[1]),
        )
