"""Where everything that a program uses lies, in the one allocation of the GPU's memory."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from kp.cpu.layout import Capacity, round_up
from kp.cpu.passes import touched
from kp.cuda import batch
from kp.ops import Block, Buffer, Cache, Format, Op, Table, Weight
from kp.program import Program

PAD = 64  # see kernels/common.cuh
VALUE_BYTES: dict[Format, int] = {"w8a16": 1, "bf16": 2, "fp16": 2, "fp32": 4}
ATTENDING_WARPS = 2048  # contexts are split until about this many share an op: enough to fill any card
WORKSPACE_BYTES = 32 << 20  # what cuBLAS asks for on Hopper
_WIDENED_VALUES = 64 << 20  # of int8 weights, for one call of cuBLAS
_ALIGNMENT_BYTES = 1024


def padded(count: int) -> int:
    return round_up(count, PAD)


def head_width(cache: Cache) -> int:
    return round_up(cache.key_width, 32)


class Matrix(NamedTuple):
    """[rows, width] as cuBLAS takes it, then the scales of w8a16. Equal ones, as a tied head, are one."""

    parts: tuple[tuple[Block, ...], ...]  # one, or gates and ups: each is stacked blocks, then padding
    format: Format

    @property
    def outputs(self) -> int:
        """Of each part. A vector has no rows of padding."""
        count = sum(len(block.rows) for block in self.parts[0])
        return padded(count) if len(self.parts[0][0].shape) > 1 else count

    @property
    def rows(self) -> int:
        return len(self.parts) * self.outputs

    @property
    def width(self) -> int:
        return padded(len(self.parts[0][0].columns))

    def values_at(self, row: int) -> int:
        return row * self.width * VALUE_BYTES[self.format]

    def scales_at(self, row: int) -> int:
        return self.values_at(self.rows) + (2 * row * self.width // PAD if self.format == "w8a16" else 0)

    @property
    def slab_rows(self) -> int:
        """How many cuBLAS gets at once."""
        return min(self.rows, padded(_WIDENED_VALUES // self.width)) if self.format == "w8a16" else self.rows


class Layout:
    """Activations and scratch, then weights, then the cache, whose size is chosen last. All start at zero."""

    def __init__(self, program: Program, capacity: Capacity) -> None:
        self.program, self.capacity = program, capacity
        self.operand = operand_of(program.format)
        self.places: dict[Hashable, int] = {}  # of buffers, matrices, rotary frequencies, and scratch by name
        self._end = 0
        self._operands = {op.tensor("x").buffer for op in program.ops if op.kind == "matmul"}
        self.matrices = {
            value: self._matrix(value)
            for op in program.ops
            for value in op.reads.values()
            if isinstance(value, Weight | Table | Block)
        }
        self.frequencies = {op.reads["frequencies"] for op in program.ops if op.kind == "angles"}
        self.caches: list[Cache] = [op.reads["cache"] for op in program.ops if op.kind == "attend"]
        self.vocab_size = program.results["logits"].width
        self.step_bytes = batch.most_bytes(
            capacity.step_tokens, capacity.step_outputs, capacity.max_context, self.vocab_size
        )
        self._place_buffers()
        self._place_scratch()
        self.working_bytes = self._end
        for matrix in dict.fromkeys(self.matrices.values()):
            self.places[matrix] = self._append(matrix.scales_at(matrix.rows))
        self.weight_bytes = self._end - self.working_bytes

    def format_of(self, buffer: Buffer) -> Format:
        return self.operand if buffer in self._operands else "fp32"

    def row_bytes(self, buffer: Buffer) -> int:
        return padded(buffer.width) * VALUE_BYTES[self.format_of(buffer)]

    def place_caches(self, pages: int) -> tuple[dict[Cache, int], int, int]:
        """Where each layer's pages start; where the token at each of their places is noted; and the end."""
        places, end = {}, self._end
        for cache in self.caches:
            places[cache] = end
            end += pages * batch.PAGE * cache.heads * 2 * head_width(cache) * VALUE_BYTES[self.capacity.kv]
        return places, end, end + 4 * pages * batch.PAGE

    def _matrix(self, value: Weight | Table | Block) -> Matrix:
        if isinstance(value, Weight):
            return Matrix(
                tuple(tuple(value.blocks(index)) for index in range(len(value.sizes))), value.format
            )
        if isinstance(value, Table):
            return Matrix(((value.block,),), self.capacity.table)
        return Matrix(((value,),), "fp32")

    def _append(self, size_bytes: int) -> int:
        start, self._end = self._end, self._end + round_up(size_bytes, _ALIGNMENT_BYTES)
        return start

    def _place_buffers(self) -> None:
        """A buffer takes over from a finished one of its own kind, so padding that none writes stays zero."""
        ops = self.program.ops
        last = {item: op for op in ops for item in touched(op.reads | op.writes)}
        kinds: dict[Buffer | Cache, Hashable] = {}
        free: dict[Hashable, list[int]] = defaultdict(list)
        for op in ops:
            for item in touched(op.writes):
                if isinstance(item, Buffer) and item not in kinds and op.kind != "sample":
                    kinds[item] = kind = op.kind, item.width, item.rows, self.format_of(item)
                    size = self._rows(op) * self.row_bytes(item)
                    self.places[item] = free[kind].pop() if free[kind] else self._append(size)
            for item in dict.fromkeys(touched(op.reads | op.writes)):
                if last[item] is op and item in kinds:
                    free[kinds[item]].append(self.places[item])

    def _rows(self, op: Op) -> int:
        return (self.capacity.step_tokens, self.capacity.step_outputs)[op.rows]

    def _place_scratch(self) -> None:
        sizes = [("step", self.step_bytes), ("workspace", WORKSPACE_BYTES)]
        for op in self.program.ops:
            if op.kind == "attend":
                width = head_width(op.reads["cache"])
                sizes.append(
                    ("rotated", self._rows(op) * op.out.heads * width * VALUE_BYTES[self.capacity.kv])
                )
                sizes.append(("parts", ATTENDING_WARPS * batch.TILE * 4 * (width + 2)))
            elif op.kind == "sample":
                sizes.append(("sample", self._rows(op) * 2 * self.row_bytes(op.tensor("logits").buffer)))
            elif op.kind == "matmul":
                matrix, value_bytes = self.matrices[op.reads["weight"]], VALUE_BYTES[self.operand]
                if matrix.format == "w8a16":
                    sizes.append(("widened", matrix.slab_rows * matrix.width * value_bytes))
                if op.reads["finish"] == "gated":
                    sizes.append(("gates", self._rows(op) * matrix.rows * value_bytes))
        for name, size in dict(sorted(sizes)).items():  # the largest of each name
            self.places[name] = self._append(size)
        for frequencies in self.frequencies:
            self.places[frequencies] = self._append(8 * len(frequencies))


def operand_of(weights: Format) -> Format:
    """The type of the activations that multiply such weights."""
    return "bf16" if weights == "w8a16" else weights
