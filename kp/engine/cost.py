"""What a step must read and compute, and so how fast a machine could run it."""

import mmap
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from threading import Barrier
from typing import NamedTuple

import numpy as np

from kp import isa
from kp.cpu.layout import Layout
from kp.engine.scheduler import EXPAND_FROM
from kp.program import Format, Only, Op, Rows, Weight

_PROBE_BYTES = 1 << 30  # over all threads: well past the largest L3


@dataclass(frozen=True)
class Limits:
    """A host's rates, over all its threads. A multiply-add is two operations."""

    bytes_per_second: float
    int8_ops: float
    bf16_ops: float  # attention's, on a bf16 cache
    float_ops: float

    def ops(self, format: Format) -> float:
        return {"int8": self.int8_ops, "bf16": self.bf16_ops}.get(format, self.float_ops)


class Load(NamedTuple):
    """A step in which each of `batch` requests adds `new_tokens` to `context` cached ones."""

    batch: int
    context: int
    new_tokens: int


class Cost(NamedTuple):
    """Of one op, on all the host's workers."""

    memory_seconds: float
    compute_seconds: float


def measure_limits(cpus: Sequence[int]) -> Limits:
    """With a pinned thread on each CPU, reading memory that it touched first. Takes about a second."""
    core, cpus = isa.core(), sorted(set(cpus))
    together = Barrier(len(cpus))

    def best_rate(work: Callable[[], float], repeats: int) -> float:
        rates = []
        for _ in range(repeats):
            together.wait()
            start = time.perf_counter()
            amount = work()
            together.wait()
            rates.append(amount / (time.perf_counter() - start))
        return max(rates)

    def probe(cpu: int) -> list[float]:
        os.sched_setaffinity(0, [cpu])
        region = mmap.mmap(-1, max(_PROBE_BYTES // len(cpus), 64 << 20), flags=mmap.MAP_PRIVATE)
        with suppress(OSError):  # a kernel without huge pages
            region.madvise(mmap.MADV_HUGEPAGE)
        memory = np.frombuffer(region, np.uint8)
        memory[:] = 0

        def read() -> float:
            core.read_memory(memory.ctypes.data, len(memory))
            return len(memory)

        formats = core.Format.INT8, core.Format.BF16, core.Format.FP32
        spins = [best_rate(lambda f=f: core.spin_products(f, 5_000_000)[0], 3) for f in formats]  # type: ignore[misc]
        return [best_rate(read, 5), *spins]

    with ThreadPoolExecutor(len(cpus)) as pool:
        return Limits(*np.sum(list(pool.map(probe, cpus)), axis=0).tolist())


def costs(layout: Layout, limits: Limits, load: Load) -> list[Cost]:
    """The least time of each product and attention op. `layout` is the whole model's, on one worker."""
    expanded = load.new_tokens >= EXPAND_FROM
    skipped = Only.ABSORBED if expanded else Only.EXPANDED
    ops = [op for op in layout.ops if op.only is not skipped]
    return [_product(layout, op, limits, load) for op in ops if op.kind == "matmul"] + [
        _attention(layout, op, limits, load) for op in ops if op.kind == "attend"
    ]


def ceiling(layout: Layout, limits: Limits, load: Load) -> float:
    """Tokens a second if every op ran at the slower of the two limits, and nothing else took time."""
    return load.batch * load.new_tokens / sum(max(cost) for cost in costs(layout, limits, load))


def _values(weight: Weight) -> int:
    return sum(outputs * width for outputs, width in weight.sizes)


def _product(layout: Layout, op: Op, limits: Limits, load: Load) -> Cost:
    weight, choices = op.reads["weight"], op.reads.get("choices")
    rows = load.batch * (load.new_tokens if op.rows is Rows.TOKENS else 1)
    experts = len(weight.sizes) // (2 if op.reads["finish"] == "gated" else 1)
    chosen = choices.width // 2 / experts if choices else 1  # if routing is uniform
    read = layout.weight_bytes(weight) * (1 - (1 - chosen) ** rows)
    return Cost(
        read / limits.bytes_per_second, 2 * rows * chosen * _values(weight) / limits.ops(weight.format)
    )


def _attention(layout: Layout, op: Op, limits: Limits, load: Load) -> Cost:
    length = load.context + load.new_tokens
    pairs = load.new_tokens * (load.context + (load.new_tokens + 1) / 2) if op.rows is Rows.TOKENS else length
    widths = op.out.heads * (op.reads["queries"].width + op.out.width)
    seconds = 2 * pairs * widths / limits.ops(layout.capacity.kv)
    seconds += sum(
        2 * length * _values(weight) / limits.ops(weight.format) for weight in op.reads["maps"] or ()
    )
    read = length * layout.page_bytes(op.reads["cache"]) / int(layout.core.PAGE)
    return Cost(load.batch * read / limits.bytes_per_second, load.batch * seconds)
