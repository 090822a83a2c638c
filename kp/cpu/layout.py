"""Where everything that a program uses lies, in its worker's memory and in the host's."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from kp.cpu.passes import encode_operands, kernel_format, meetings, touched
from kp.errors import KpError
from kp.ops import Buffer, Cache, Format, Home, Op, Rows, Stage, Table, Tensor, Weight
from kp.program import Program

LINE_BYTES = 64
# Attention of few queries over long contexts shares spans out, and needs room for their parts.
_PARTS_BYTES_PER_THREAD = 1 << 20
# Within these, an op's scratch fits what kernels/thread.pxi gives a thread.
_MOST_HEAD_WIDTH = 2048
_MOST_OUTPUTS = 1 << 22
_MOST_INDEXED = 1 << 24


@dataclass(frozen=True)
class Capacity:
    step_tokens: int
    step_outputs: int
    max_context: int
    kv: Format
    table: Format  # of the embedding
    threads: int = 1  # on the host
    visitors: int = 0  # the tokens of a step over all hosts


class Place(NamedTuple):
    on_host: bool
    offset: int


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def stride_bytes(buffer: Buffer) -> int:
    """An odd number of cache lines, so that a column's rows spread over all of a cache's sets."""
    return round_up(4 * buffer.width, LINE_BYTES) | LINE_BYTES


def weights_of(op: Op) -> tuple[Weight, ...]:
    return (op.reads["weight"],) if "weight" in op.reads else op.reads.get("maps") or ()


class Layout:
    """Each segment holds activations, then weights, then the cache, whose size is chosen last."""

    def __init__(self, core: Any, program: Program, capacity: Capacity) -> None:
        self.core, self.program, self.capacity = core, program, capacity
        self.ops = encode_operands(core, program)
        for op in self.ops:
            _check_limits(op)
            if op.kind == "attend":
                op.writes = op.writes | {"parts": self._parts(op)}
            elif op.kind == "select":
                self._add_scores(op)
        self.meets = meetings(self.ops)
        self.matrix_bytes = cache(self._matrix_bytes)
        self.places: dict[Buffer | Weight | Table, Place] = {}
        self._ends = [0, 0]  # of the worker's segment and of the host's
        # Exports come first, so that they lie at the same offsets for every worker.
        for home in (Home.EXPORTED, Home.LOCAL, Home.HOST):
            self._place_buffers(home)
        self.activation_bytes = tuple(self._ends)

        self.weights = list(dict.fromkeys(weight for op in self.ops for weight in weights_of(op)))
        self.tables: list[Table] = [*{op.reads["table"]: 0 for op in self.ops if op.kind == "embed"}]
        for weight in self.weights:
            self.places[weight] = self._append(False, self.weight_bytes(weight))
        for table in self.tables:
            self.places[table] = self._append(True, len(table.block.rows) * self.table_stride_bytes(table))
        self.caches = [item for op in self.ops for item in op.writes.values() if isinstance(item, Cache)]

    def step_ops(self, draft: bool) -> range:
        stages = [op.stage for op in self.ops]
        return (
            range(bisect_left(stages, Stage.BOTH), len(stages))
            if draft
            else range(bisect_left(stages, Stage.DRAFT))
        )

    def rows(self, buffer: Buffer) -> int:
        if not buffer.per_row:  # not tied to the step's rows
            return 1
        capacity, hosts = self.capacity, self.program.shard.spread.hosts
        if buffer.visitors:
            return buffer.per_row * (capacity.visitors, hosts * capacity.step_outputs)[buffer.rows]
        return buffer.per_row * (capacity.step_tokens, capacity.step_outputs)[buffer.rows]

    def buffer_bytes(self, buffer: Buffer) -> int:
        return self.rows(buffer) * stride_bytes(buffer)

    def weight_bytes(self, weight: Weight) -> int:
        return sum(self.matrix_bytes(weight.format, size) for size in weight.sizes)

    def table_stride_bytes(self, table: Table) -> int:
        width = len(table.block.columns)
        return {"int8": width + 4, "fp32": 4 * width}.get(self.capacity.table, 2 * width)  # int8 has a scale

    def cache_format(self, kept: Cache) -> Format:
        """The indexer only ranks, and was trained in FP8. It reads the whole context, so speed matters."""
        return "int8" if kept.index and self.capacity.kv != "fp32" else self.capacity.kv

    def page_bytes(self, kept: Cache) -> int:
        format = kernel_format(self.core, self.cache_format(kept))
        return kept.heads * int(self.core.head_page_bytes(format, kept.key_width, kept.value_width))

    def place_caches(self, pages: int) -> tuple[dict[Cache, Place], tuple[int, int]]:
        """Where each layer's pages start, and the sizes of the worker's segment and the host's."""
        places, ends = {}, list(self._ends)
        for kept in self.caches:
            on_host = kept.home is Home.HOST
            places[kept] = Place(on_host, ends[on_host])
            ends[on_host] += pages * self.page_bytes(kept) + LINE_BYTES
        return places, (ends[0], ends[1])

    def ends(self, op: Op, pages: int) -> Iterator[Place]:
        """The unused line that follows each buffer, cache and weight of an op."""
        for item in (*touched(op.reads), *touched(op.writes), *weights_of(op)):
            if isinstance(item, Cache):
                place, size = self.place_caches(pages)[0][item], pages * self.page_bytes(item)
            else:
                place = self.places[item]
                size = self.buffer_bytes(item) if isinstance(item, Buffer) else self.weight_bytes(item)
            yield Place(place.on_host, place.offset + size)

    def _matrix_bytes(self, format: Format, size: tuple[int, int]) -> int:
        return int(self.core.packed_bytes(kernel_format(self.core, format), *size)) if all(size) else 0

    def _parts(self, op: Op) -> Tensor:
        out = op.out
        spans = -(-(op.reads["top_k"] or self.capacity.max_context) // self.core.SPAN_POSITIONS)
        threads = self.capacity.threads // (1 if op.host_wide else self.program.shard.workers)
        one_row = 0 if op.reads["maps"] else out.heads * spans * self.core.part_floats(out.width)
        floats = max(one_row, threads * _PARTS_BYTES_PER_THREAD // 4)
        return Tensor(Buffer(floats, Rows.OUTPUTS, out.buffer.home, per_row=0), floats)

    def _add_scores(self, op: Op) -> None:
        """Room for a few rows at the longest context. A step's rows take turns in it."""
        context, words = self.capacity.max_context, self.core.SCORE_PAGE_WORDS
        if context > _MOST_INDEXED:
            raise KpError(f"sparse attention reaches {_MOST_INDEXED:,} positions; lower max_context to that.")
        pages = max(
            -(-context // self.core.PAGE), self.capacity.threads * _PARTS_BYTES_PER_THREAD // 4 // words
        )
        op.writes = op.writes | {
            "scores": Tensor(Buffer(pages * words, Rows.OUTPUTS, Home.HOST, per_row=0), 0)
        }
        op.reads["room_pages"] = pages

    def _append(self, on_host: bool, size_bytes: int) -> Place:
        place = Place(on_host, self._ends[on_host])
        self._ends[on_host] += round_up(size_bytes, LINE_BYTES) + LINE_BYTES
        return place

    def _lifetimes(self) -> Iterator[tuple[Buffer, int, int]]:
        """Each buffer, in order of first use, with the first and the last op during which it is in use."""
        uses: dict[Buffer, list[int]] = defaultdict(list)
        for index, op in enumerate(self.ops):
            for item in (*touched(op.reads), *touched(op.writes)):
                if isinstance(item, Buffer):
                    uses[item].append(index)
        for result in self.program.results.values():
            uses[result.buffer].append(len(self.ops) - 1)
        for buffer, indexes in uses.items():
            # Until the workers next meet, a slower one may still be reading.
            last = indexes[-1] if buffer.home is Home.LOCAL else self.meets.index(True, indexes[-1])
            yield buffer, indexes[0], last

    def _place_buffers(self, home: Home) -> None:
        """First fit: buffers that are never in use together share memory."""
        on_host = home is Home.HOST
        base = self._ends[on_host]
        live: list[tuple[int, int, int]] = []  # start, stop, last op
        for buffer, first, last in self._lifetimes():
            if buffer.home is not home:
                continue
            live = sorted(span for span in live if span[2] >= first)
            start, size = base, self.buffer_bytes(buffer) + LINE_BYTES
            for taken, stop, _ in live:
                if start + size <= taken:
                    break
                start = stop
            live.append((start, start + size, last))
            self.places[buffer] = Place(on_host, start)
            self._ends[on_host] = max(self._ends[on_host], start + size)


def _check_limits(op: Op) -> None:
    if op.kind in ("attend", "select"):
        what, limit = "attention heads of width", _MOST_HEAD_WIDTH
        values = op.out.width if op.kind == "attend" else 0
        width = max(op.reads["queries"].width, op.reads["cache"].key_width, values)
    elif op.kind in ("sample", "route"):
        what, limit, width = "a vocabulary or expert count of", _MOST_OUTPUTS, op.reads["logits"].width
    else:
        return
    if width > limit:
        raise KpError(
            f"the config asks for {what} {width:,}, and kp's limit is {limit:,}; check config.json."
        )
