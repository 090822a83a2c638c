"""Which worker holds which weights: a pure function of sizes."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import accumulate
from math import gcd
from typing import Literal, NamedTuple

# Contracted widths are rotated and scaled in blocks of this size, which a slice must not cut.
ROTATION_BLOCK = 128

Placement = Literal["whole", "sliced"]


class Holder(NamedTuple):
    """What holds an expert: a worker, or a host that slices it over its workers, which counts as worker 0."""

    host: int
    worker: int
    size: float  # in proportion to the experts that it should take


class Copy(NamedTuple):
    expert: int
    host: int
    worker: int


Copies = tuple[Copy, ...]  # of one layer's routed experts, each at least once, in their order


@dataclass(frozen=True, eq=False)
class Spread:
    """Where the routed experts are."""

    threads: tuple[tuple[int, ...], ...] = ((1,),)  # of each worker of each host
    layers: Mapping[str, Copies] = field(default_factory=dict)  # by the name of the router's tensor
    recorded: bool = False  # count which experts are chosen together
    uniform: bool = False  # ignore the routers and use every expert equally: for measuring, never for answers
    mtp: bool = False  # whether the draft layer is held

    def travels(self, router: str) -> bool:
        """Whether a layer's rows go to other hosts. Every host holds all of the draft layer."""
        return self.hosts > 1 and router in self.layers

    @property
    def hosts(self) -> int:
        return len(self.threads)


@cache
def in_runs(experts: int, holders: Sequence[Holder]) -> Copies:
    """Consecutive experts together, which keeps routing groups on as few hosts as can be."""
    edges = list(accumulate(holder.size for holder in holders))
    homes = (holders[bisect_right(edges, (expert + 0.5) / experts * edges[-1])] for expert in range(experts))
    return tuple(Copy(expert, home.host, home.worker) for expert, home in enumerate(homes))


@dataclass(frozen=True)
class Shard:
    """One worker's part of the plan."""

    worker: int = 0
    workers: int = 1
    placement: Placement = "sliced"
    host: int = 0
    spread: Spread = field(default_factory=Spread, compare=False)

    def share(self, total: int, unit: int = ROTATION_BLOCK, turn: int = 0) -> range:
        """This worker's run of range(total), in whole units and perhaps empty.

        Shares differ by at most a unit; `turn` moves the larger ones on to other workers.
        """
        units = -(-total // unit)
        place = (self.worker + turn) % self.workers
        start, stop = (units * edge // self.workers * unit for edge in (place, place + 1))
        return range(min(start, total), min(stop, total))

    def heads(self, count: int, width: int) -> range:
        """This worker's heads, of which each feeds `width` columns to the output projection."""
        return self.share(count, _heads_per_unit(width))

    def splits_by_head(self, count: int, width: int) -> bool:
        """Whether every worker gets a head."""
        return -(-count // _heads_per_unit(width)) >= self.workers

    def copies(self, router: str, experts: int) -> Copies:
        """A layer that the spread does not list is shared evenly by this host's workers."""
        workers = tuple(Holder(self.host, worker, 1) for worker in range(self.workers))
        return self.spread.layers.get(router) or in_runs(experts, workers)

    def slices(self, copies: Copies, width: int) -> tuple[range, ...]:
        """This worker's slice of each copy's intermediate width."""
        return _slices(Shard(self.worker, self.workers, self.placement, self.host), copies, width)


def _heads_per_unit(width: int) -> int:
    return ROTATION_BLOCK // gcd(ROTATION_BLOCK, width)


@lru_cache(maxsize=1024)  # layers repeat
def _slices(shard: Shard, copies: Copies, width: int) -> tuple[range, ...]:
    def held(index: int, copy: Copy) -> range:
        if shard.placement == "sliced":
            return shard.share(width, turn=index)
        return range(width if copy.worker == shard.worker else 0)

    return tuple(held(i, copy) if copy.host == shard.host else range(0) for i, copy in enumerate(copies))
