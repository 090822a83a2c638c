"""What a blueprint's workers would hold, and how fast they would run, before anything is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kp.cpu.layout import Layout
from kp.engine import cost
from kp.engine.blueprint import STEP_OUTPUTS, Blueprint
from kp.engine.cost import Limits, Load
from kp.engine.spreading import holdings, routers
from kp.engine.traffic import Link, traffic
from kp.ops import Op, Tensor

# Every fitted constant is here. `kp bench --profile` shows the times that they stand for.
STREAM_EFFICIENCY = 0.95  # of the measured bandwidth: each op starts with nothing prefetched
PRODUCT_EFFICIENCY = 0.72  # of the arithmetic rate: tiles' edges, scales, and the gated products' SiLU
ATTENTION_EFFICIENCY = 0.65  # of the same: softmax, and the masked half of diagonal tiles
EXPOSED_SHARE = 0.45  # of the shorter of an op's reading and arithmetic, which the longer fails to hide
OTHER_OPS_PER_VALUE = 60  # what a norm, an encoding or a sampler spends on a value, in peak fp32 operations
BARRIER_SECONDS = 0.5e-6  # a worker's threads meet after every op
MEETING_SECONDS = 3e-6  # several workers meet after some, across nodes
STEP_SECONDS = 100e-6  # the front end schedules a step, sends it and is woken
REQUEST_SECONDS = 10e-6  # and prepares and records each request
MESSAGE_SECONDS = 5e-6  # the courier starts and polls an exchange with one host
FRONT_END_BYTES = 32 << 20  # Python and its libraries
TOKENIZER_GROWTH = 12  # bytes of memory for each byte of tokenizer.json

_ROUTINGS = 512  # simulated steps, which find the busiest worker's load to about 1%


@dataclass(frozen=True)
class Holding:
    """One worker's part of a layer."""

    heads: int | None  # None: the host's threads share all the heads
    experts: int  # that it holds at least a slice of
    slice_widths: list[int]


def holding(layout: Layout) -> Holding:
    own = [op.out.heads for op in layout.ops if op.kind == "attend" and not op.host_wide]
    down = next((op for op in layout.ops if cost.top_k(op) and op.reads["finish"] == "add"), None)
    widths = [width for _, width in down.reads["weight"].sizes if width] if down else []
    return Holding(own[0] if own else None, len(widths), sorted(set(widths)))


def front_end_bytes(folder: Path) -> int:
    tokenizer = folder / "tokenizer.json"
    return FRONT_END_BYTES + TOKENIZER_GROWTH * (tokenizer.stat().st_size if tokenizer.exists() else 0)


def prefill_speed(blueprint: Blueprint, limits: Limits, prompt: int, link: Link | None = None) -> float:
    """Tokens a second for one prompt. Cost is linear in the context, so its middle step stands for all."""
    chunk = prompt // -(-prompt // blueprint.design.capacity.step_tokens)
    load = Load(1, (prompt - chunk) // 2, chunk, blueprint.design.spread.hosts)
    return chunk / step_seconds(blueprint, limits, load, link)


def decode_load(blueprint: Blueprint, batch: int, context: int) -> Load:
    hosts = blueprint.design.spread.hosts
    return Load(min(batch, hosts * STEP_OUTPUTS), context, 1, hosts)


def decode_speed(
    blueprint: Blueprint, limits: Limits, batch: int, context: int, link: Link | None = None
) -> float:
    """Tokens a second over all requests."""
    load = decode_load(blueprint, batch, context)
    return load.batch / step_seconds(blueprint, limits, load, link)


def step_seconds(blueprint: Blueprint, limits: Limits, load: Load, link: Link | None) -> float:
    """Every host is taken to be like this one. No transfer is taken to be hidden."""
    threads = [len(seat.cpus) for seat in blueprint.seats]
    shares = np.array(threads) / sum(threads)  # of the host's limits
    seconds = STEP_SECONDS + load.batch * REQUEST_SECONDS
    if link:
        moved = traffic(blueprint, load)
        seconds += moved.exchanges * (link.latency_seconds + load.hosts * MESSAGE_SECONDS)
        seconds += moved.busiest_bytes / link.bytes_per_second

    whole = blueprint.whole_layout
    own = ([op for op in cost.costed_ops(layout, load) if not cost.top_k(op)] for layout in blueprint.layouts)
    parts = zip(*own, strict=True)
    known: dict[object, tuple[float, float]] = {}  # layers repeat
    for op, least in zip(cost.costed_ops(whole, load), cost.costs(whole, limits, load), strict=True):
        key: object = op.label, least
        if not cost.top_k(op):
            ops = next(parts)
            known[key] = known.get(key) or imbalance(ops, shares)
        else:
            known[key] = known.get(key) or routed_imbalance(blueprint, load.rows(op))
        efficiency = ATTENTION_EFFICIENCY if op.kind == "attend" else PRODUCT_EFFICIENCY
        reading = least.memory_seconds * known[key][0] / STREAM_EFFICIENCY
        computing = least.compute_seconds * known[key][1] / efficiency
        seconds += max(reading, computing) + EXPOSED_SHARE * min(reading, computing)

    layout, value_seconds = blueprint.layouts[0], OTHER_OPS_PER_VALUE * sum(threads) / limits.float_ops
    for op, meets in zip(layout.ops, layout.meets, strict=True):
        seconds += MEETING_SECONDS if meets and len(threads) > 1 else BARRIER_SECONDS
        if op.kind not in ("matmul", "attend", "select", "post", "wait", "reply"):
            # Unless an op is the host's, every worker repeats it. A thread takes whole rows.
            rows = -(-load.own.rows(op) // (sum(threads) if op.host_wide else min(threads)))
            seconds += rows * _row_values(op) * value_seconds
    return seconds


def imbalance(ops: Sequence[Op], shares: NDArray[np.float64]) -> tuple[float, float]:
    """How many times longer than an even split the busiest worker reads, and computes. An op a worker."""
    if ops[0].host_wide:
        return 1, 1
    work = [op.out.heads if op.kind == "attend" else sum(cost.expert_values(op)) for op in ops]
    return (_busiest(np.array([work], np.float64), shares),) * 2


def routed_imbalance(blueprint: Blueprint, rows: int) -> tuple[float, float]:
    """The same for the routed experts, over the workers of every host. The first layer stands for all."""
    name, router = next(iter(routers(blueprint.whole).items()))
    copies, held = holdings(blueprint.design, name, router)
    experts = [copy.expert for copy in copies]
    visits = _visits(router.experts, router.top_k, rows)[:, experts]
    each = 1 / np.bincount(experts)[experts]  # of an expert's rows, to one copy
    threads = np.concatenate(blueprint.design.spread.threads)
    reading, computing = (
        _busiest(w @ held, threads / threads.sum()) for w in (1 - (1 - each) ** visits, visits * each)
    )
    return reading, computing


def _busiest(work: NDArray[np.float64], shares: NDArray[np.float64]) -> float:
    """work is [steps, workers]."""
    return float((work / shares).max(axis=1).sum() / work.sum())


@cache
def _visits(experts: int, top_k: int, rows: int) -> NDArray[np.int64]:
    """[steps, experts]: how many rows chose each expert, routed uniformly."""
    draw = np.random.default_rng(0)
    return draw.multivariate_hypergeometric([rows] * experts, rows * top_k, _ROUTINGS)


def _row_values(op: Op) -> int:
    tensors = (item for item in (*op.reads.values(), *op.writes.values()) if isinstance(item, Tensor))
    return max(tensor.heads * tensor.width for tensor in tensors)
