"""What a step sends between hosts, if routing is uniform within the groups that a router keeps."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kp.cpu.layout import stride_bytes
from kp.engine.blueprint import Blueprint
from kp.engine.cost import Load
from kp.plan import Copies

_ROWS = 4096  # simulated, which finds the hosts that a row visits to about 1%


class Link(NamedTuple):
    bytes_per_second: float  # each way, at each host
    latency_seconds: float


class Traffic(NamedTuple):
    exchanges: int
    total_bytes: float  # over all links, both ways
    busiest_bytes: float  # that one host sends while others wait, summed over the exchanges


def traffic(blueprint: Blueprint, load: Load) -> Traffic:
    exchanges, total, busiest, visited = 0, 0.0, 0.0, 0.0
    for op in blueprint.layouts[0].ops if load.hosts > 1 else ():
        if op.kind == "route":
            shape = op.out.width // 2, op.reads["groups"], op.reads["kept_groups"]
            visited = _hosts_visited(op.reads["copies"], *shape) * (1 - 1 / load.hosts)  # other than its own
        elif op.kind == "post":
            row_bytes = visited * stride_bytes(op.tensor("outbox").buffer)
            exchanges += 1
            total += load.rows(op) * row_bytes
            busiest += load.own.rows(op) * row_bytes
    return Traffic(exchanges, total, busiest)


@lru_cache(maxsize=1)  # layers repeat
def _hosts_visited(copies: Copies, top_k: int, groups: int, kept_groups: int) -> float:
    draw = np.random.default_rng(0)
    experts, hosts = np.array([copy[:2] for copy in copies]).T
    counts = np.bincount(experts)
    dropped = draw.random((_ROWS, groups)).argsort(axis=1) >= kept_groups
    ranks = draw.random((_ROWS, len(counts))) + np.repeat(dropped, len(counts) // groups, axis=1)
    chosen = ranks.argpartition(top_k - 1, axis=1)[:, :top_k]
    homes = np.sort(hosts[np.searchsorted(experts, chosen) + draw.integers(counts[chosen])], axis=1)
    return 1 + np.count_nonzero(np.diff(homes)) / _ROWS
