"""What a step must read and compute, and so how fast a machine could run it."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from threading import Barrier
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kp import isa
from kp.cpu.layout import Layout
from kp.engine.scheduler import EXPAND_FROM
from kp.numa import memory
from kp.ops import INTEGER_FORMATS, Format, Only, Op, Rows, Stage, Weight

_PROBE_TURNS = 9
_PROBE_BYTES = 1 << 30  # over all threads: well past the largest L3


@dataclass(frozen=True)
class Limits:
    """A host's rates, over all its threads. A multiply-add is two operations."""

    bytes_per_second: float
    int8_ops: float
    bf16_ops: float  # attention's, on a bf16 cache
    float_ops: float

    @classmethod
    def described(cls, bytes_per_second: float, int8_ops: float) -> Limits:
        """For a CPU whose vectors hold half as many bf16 values as bytes, and a quarter as many floats."""
        return cls(bytes_per_second, int8_ops, int8_ops / 2, int8_ops / 4)

    def ops(self, format: Format) -> float:
        return (
            self.int8_ops
            if format in INTEGER_FORMATS
            else self.bf16_ops
            if format == "bf16"
            else self.float_ops
        )


class Load(NamedTuple):
    """A step in which each of `batch` requests adds `new_tokens` to `context` cached ones."""

    batch: int
    context: int
    new_tokens: int
    hosts: int = 1  # that share the requests and the routed experts

    @property
    def own(self) -> Load:
        """The busiest host's requests."""
        return Load(-(-self.batch // self.hosts), self.context, self.new_tokens)

    def rows(self, op: Op) -> int:
        if op.stage is Stage.DRAFT:
            return 0
        if op.only is (Only.ABSORBED if self.new_tokens >= EXPAND_FROM else Only.EXPANDED):
            return 0
        return self.batch * (self.new_tokens if op.rows is Rows.TOKENS else 1)


class Cost(NamedTuple):
    """Of one op, on all the host's workers."""

    memory_seconds: float
    compute_seconds: float


def measure_limits(cpus: Sequence[int]) -> Limits:
    """With a pinned thread on each CPU, reading memory that it touched first. Takes about a second."""
    core, cpus = isa.core(), sorted(set(cpus))
    together = Barrier(len(cpus))

    def rate(work: Callable[[], tuple[float, float]]) -> float:
        together.wait()
        start = time.perf_counter()
        amount, _ = work()
        together.wait()
        return amount / (time.perf_counter() - start)

    def probe(cpu: int) -> list[float]:
        os.sched_setaffinity(0, [cpu])
        region = memory.private(max(_PROBE_BYTES // len(cpus), 64 << 20))
        region[:] = 0
        works = [partial(core.read_memory, region.ctypes.data, len(region))]
        works += [
            partial(core.spin_products, core.Format[name], 1 << 21) for name in ("INT8", "BF16", "FP32")
        ]
        rates = np.array([[rate(work) for work in works] for _ in range(_PROBE_TURNS)])
        # Bandwidth wanders with the neighbours' load; arithmetic only ever loses time to them.
        return [float(np.median(rates[:, 0])), *rates[:, 1:].max(axis=0).tolist()]

    with ThreadPoolExecutor(len(cpus)) as pool:
        return Limits(*np.sum(list(pool.map(probe, cpus)), axis=0).tolist())


def costed_ops(layout: Layout, load: Load) -> list[Op]:
    """The products and attention ops that a step runs."""
    return [op for op in layout.ops if op.kind in ("matmul", "attend", "select") and load.rows(op)]


def costs(layout: Layout, limits: Limits, load: Load) -> list[Cost]:
    """The least time of each of `costed_ops`. `layout` is the whole model's, on one worker."""
    kinds = {"matmul": _product, "attend": _attention, "select": _selection}
    return [
        Cost(*(seconds / load.hosts for seconds in _product(layout, op, limits, load)))
        if top_k(op)
        else kinds[op.kind](layout, op, limits, load.own)
        for op in costed_ops(layout, load)
    ]


def ceiling(layout: Layout, limits: Limits, load: Load) -> float:
    """Tokens a second if every op ran at the slower of the two limits, and nothing else took time."""
    return load.batch * load.new_tokens / sum(max(cost) for cost in costs(layout, limits, load))


def weight_bytes_read(layout: Layout, load: Load) -> float:
    """By a step's products, on all hosts."""
    products = (op for op in costed_ops(layout, load) if op.kind == "matmul")
    return sum(
        _bytes_read(layout, op, load) * (1 if top_k(op) else min(load.hosts, load.batch)) for op in products
    )


def expert_values(op: Op) -> list[int]:
    """How many weights a product holds of each expert. Without routing, each matrix or pair counts as one."""
    values = [outputs * width for outputs, width in op.reads["weight"].sizes]
    return [2 * gate for gate in values[::2]] if op.reads["finish"] == "gated" else values


def top_k(op: Op) -> int:
    """How many experts a row of this op visits; 0 if it is not routed."""
    return choices.width // 2 if op.kind == "matmul" and (choices := op.reads.get("choices")) else 0


def _values(weight: Weight) -> int:
    return sum(outputs * width for outputs, width in weight.sizes)


def _chance(op: Op) -> float:
    """That a row uses a given matrix, if routing is uniform."""
    return top_k(op) / len(expert_values(op)) if top_k(op) else 1


def _bytes_read(layout: Layout, op: Op, load: Load) -> float:
    return layout.weight_bytes(op.reads["weight"]) * (1 - (1 - _chance(op)) ** load.rows(op))


def _product(layout: Layout, op: Op, limits: Limits, load: Load) -> Cost:
    weight = op.reads["weight"]
    operations = 2 * load.rows(op) * _chance(op) * _values(weight)
    seconds = _bytes_read(layout, op, load) / limits.bytes_per_second
    return Cost(seconds, operations / limits.ops(weight.format))


def _contexts(op: Op, load: Load) -> NDArray[np.int64]:
    """How many positions each of a request's rows sees."""
    contexts = load.context + 1 + np.arange(load.new_tokens)
    return contexts if op.rows is Rows.TOKENS else contexts[-1:]


def _reading_seconds(layout: Layout, op: Op, limits: Limits, positions: int) -> float:
    return positions * layout.page_bytes(op.reads["cache"]) / int(layout.core.PAGE) / limits.bytes_per_second


def _attention(layout: Layout, op: Op, limits: Limits, load: Load) -> Cost:
    contexts, maps, most = _contexts(op, load), op.reads["maps"] or (), op.reads["top_k"]
    if most and load.new_tokens >= EXPAND_FROM:  # sparse attention parts a prompt's rows between its forms
        contexts = contexts[contexts <= most if maps else contexts > most]
    pairs = int(np.minimum(contexts, most or contexts).sum())
    length = min(int(contexts.max(initial=0)), pairs)
    keys: Format = layout.capacity.kv
    keys, values = (keys, keys) if keys != "int8" else ("bf16", "bf16") if maps else ("int8", "fp32")
    head_seconds = op.reads["queries"].width / limits.ops(keys) + op.out.width / limits.ops(values)
    seconds = 2 * pairs * op.out.heads * head_seconds
    seconds += sum(2 * length * _values(weight) / limits.ops(weight.format) for weight in maps)
    return Cost(load.batch * _reading_seconds(layout, op, limits, length), load.batch * seconds)


def _selection(layout: Layout, op: Op, limits: Limits, load: Load) -> Cost:
    contexts, queries = _contexts(op, load), op.reads["queries"]
    contexts = contexts[contexts > op.out.width]
    operations = 2 * int(contexts.sum()) * queries.heads * queries.width
    seconds = operations / limits.ops(layout.cache_format(op.reads["cache"]))
    reading = _reading_seconds(layout, op, limits, int(contexts.max(initial=0)))
    return Cost(load.batch * reading, load.batch * seconds)
