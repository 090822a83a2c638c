"""Places one layer's experts, and copies of the hot ones, so that a recorded load falls evenly."""

from collections.abc import Sequence
from math import gcd

import numpy as np
from numpy.typing import NDArray

from kp.plan import Copies, Copy, Holder

_EVEN_ENOUGH = 1.01  # the busiest holder's load over the mean, below which no more copies are made

Floats = NDArray[np.float64]


def balance(load: Sequence[float], groups: int, holders: Sequence[Holder], most_copies: int) -> Copies:
    """The placement with the fewest extra copies that is even enough, or else the most even one."""
    weights = np.asarray(load, np.float64) + 1  # an expert that was never seen still takes room
    most_copies = min(most_copies, len(load) * (len(holders) - 1))
    best: tuple[float, Copies] = np.inf, ()
    for extra in sorted({most_copies >> shift for shift in range(most_copies.bit_length() + 1)}):
        copies = _place(weights, _multiply(weights, extra, len(holders)), groups, holders)
        if (excess := busiest(weights, copies, holders)) < best[0]:
            best = excess, copies
        if excess <= _EVEN_ENOUGH:
            break
    return best[1]


def busiest(load: Sequence[float] | Floats, copies: Copies, holders: Sequence[Holder]) -> float:
    """The busiest holder's load over the mean, by size. An expert's copies share its load equally."""
    experts = [copy.expert for copy in copies]
    index = {holder[:2]: i for i, holder in enumerate(holders)}
    shares = (np.asarray(load) / np.bincount(experts))[experts]
    loads = np.bincount([index[copy[1:]] for copy in copies], shares, len(holders))
    sizes = np.array([holder.size for holder in holders])
    return float((loads / sizes).max() * sizes.sum() / loads.sum())


def _multiply(load: Floats, extra: int, most: int) -> NDArray[np.int64]:
    """How often each expert is held."""
    counts = np.ones(len(load), np.int64)
    for _ in range(extra):
        counts[np.argmax(np.where(counts < most, load / counts, 0))] += 1
    return counts


def _place(load: Floats, counts: NDArray[np.int64], groups: int, holders: Sequence[Holder]) -> Copies:
    """First over islands of hosts, then within each. A routing group's experts stay on one island, so that
    a token visits few hosts; their further copies go wherever the load is least."""
    hosts = holders[-1].host + 1
    count = gcd(groups, hosts)
    islands = [[holder for holder in holders if holder.host * count // hosts == i] for i in range(count)]
    sizes = [sum(holder.size for holder in island) for island in islands]
    if min(sizes) < 0.8 * max(sizes):  # whole groups could not even out such hosts
        islands, sizes = [list(holders)], [sum(sizes)]
    shares = load / counts
    bundles = [group.tolist() for group in np.split(np.arange(len(load)), groups)]
    further = [[expert] for expert in np.repeat(np.arange(len(load)), counts - 1).tolist()]
    held: list[list[int]] = [[] for _ in islands]
    for items in (bundles, further):
        _pack(items, shares, sizes, held)

    copies = []
    for island, experts in zip(islands, held, strict=True):
        parts: list[list[int]] = [[] for _ in island]
        _pack([[expert] for expert in experts], shares, [holder.size for holder in island], parts)
        copies += [
            Copy(e, *holder[:2]) for holder, part in zip(island, parts, strict=True) for e in set(part)
        ]
    return tuple(sorted(copies))


def _pack(items: list[list[int]], shares: Floats, sizes: Sequence[float], bins: list[list[int]]) -> None:
    """Add equally long lists of experts to the bins: the heaviest first, each to the bin that it leaves
    least loaded. Bins take numbers in proportion to their sizes, so that memory fills evenly too."""
    size = np.array(sizes)
    room = np.ceil(len(items) * size / size.sum() - 1e-9)
    loads = np.array([shares[held].sum() for held in bins])
    holding: dict[int, list[int]] = {}
    for item in sorted(items, key=lambda item: -shares[item].sum()):
        weight = shares[item].sum()
        costs = np.where(room > 0, (loads + weight) / size, np.inf)
        costs[holding.setdefault(item[0], [])] += shares.sum() / size.min()  # a second copy there is no use
        chosen = int(costs.argmin())
        bins[chosen] += item
        holding[item[0]].append(chosen)
        loads[chosen] += weight
        room[chosen] -= 1
