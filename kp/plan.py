"""Which worker holds which weights: a pure function of sizes."""

from dataclasses import dataclass
from functools import cache
from math import gcd
from typing import Literal

# Contracted widths are rotated and scaled in blocks of this size, which a slice must not cut.
ROTATION_BLOCK = 128

Placement = Literal["whole", "sliced"]


@dataclass(frozen=True)
class Shard:
    """One worker's part of a host's plan."""

    worker: int = 0
    workers: int = 1
    placement: Placement = "sliced"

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

    def experts(self, count: int, width: int) -> tuple[range, ...]:
        """This worker's slice of each expert's intermediate width."""
        return _expert_slices(self, count, width)


def _heads_per_unit(width: int) -> int:
    return ROTATION_BLOCK // gcd(ROTATION_BLOCK, width)


@cache
def _expert_slices(shard: Shard, count: int, width: int) -> tuple[range, ...]:
    if shard.placement == "sliced":
        return tuple(shard.share(width, turn=expert) for expert in range(count))
    held = shard.share(count, unit=1)
    return tuple(range(width if expert in held else 0) for expert in range(count))
