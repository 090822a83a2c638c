"""Places one layer's experts, and copies of the hot ones, so that a recorded load falls evenly."""

from collections import Counter
from collections.abc import Sequence
from math import gcd

import numpy as np
from numpy.typing import NDArray

from kp.plan import Copies, Copy, Holder

# Texts differ in load as tokens do, along the experts that are chosen together, but less: by this share of
# the tokens' covariance. Spreading such experts keeps a placement even on other texts than the recorded one.
_DRIFT = 0.2

_TIE = 1.05  # copies stay unless the busiest holder is this much busier with them than without

Floats = NDArray[np.float64]


def balance(pairs: NDArray[np.int64], groups: int, holders: Sequence[Holder], most_copies: int) -> Copies:
    """pairs[i, j] counts the rows that chose both experts."""
    load = pairs.diagonal().astype(np.float64) + 1  # an expert that was never seen still takes room
    rows = load.sum() ** 2 / (
        pairs.sum() + len(load)
    )  # each adds top_k to the diagonal, and its square in all
    squares = (1 - _DRIFT) * np.outer(load, load) + _DRIFT * rows * pairs
    extras = 0, min(most_copies, len(load) * (len(holders) - 1))
    plain, copied = (
        _place(load, squares, _multiply(load, extra, len(holders)), groups, holders) for extra in extras
    )
    return copied if _busiest(load, copied, holders) < _TIE * _busiest(load, plain, holders) else plain


def _busiest(load: Floats, copies: Copies, holders: Sequence[Holder]) -> float:
    counts, loads = Counter(copy.expert for copy in copies), Counter[tuple[int, int]]()
    for expert, host, worker in copies:
        loads[host, worker] += load[expert] / counts[expert]
    return max(loads[host, worker] / size for host, worker, size in holders)


def _multiply(load: Floats, extra: int, most: int) -> NDArray[np.int64]:
    """How often each expert is held."""
    counts = np.ones(len(load), np.int64)
    for _ in range(extra):
        counts[np.argmax(np.where(counts < most, load / counts, 0))] += 1
    return counts


def _place(
    load: Floats, squares: Floats, counts: NDArray[np.int64], groups: int, holders: Sequence[Holder]
) -> Copies:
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

    copies, squares = set(), squares / np.outer(counts, counts)
    for island, experts in zip(islands, held, strict=True):
        parts: list[list[int]] = [[] for _ in island]
        _pack([[expert] for expert in experts], shares, sizes := [holder.size for holder in island], parts)
        order, homes = np.concatenate(parts).astype(int), np.repeat(range(len(parts)), [*map(len, parts)])
        _swap(squares[np.ix_(order, order)], homes, np.array(sizes))
        copies |= {Copy(e, *island[home][:2]) for e, home in zip(order.tolist(), homes, strict=True)}
    return tuple(sorted(copies))


def _swap(squares: Floats, homes: NDArray[np.int64], sizes: Floats) -> None:
    """Swap items' homes while that lowers the cost: the sum of each home's expected square
    of load over its size. `squares` is that expectation for each pair of items."""
    own, items = squares.diagonal(), np.arange(len(homes))
    apart = own[:, None] + own - 2 * squares
    sums = np.array([squares[homes == home].sum(axis=0) for home in range(len(sizes))])
    while True:
        with_home = sums[homes]  # [i, j]: of j with all at i's home
        cost = float((with_home[items, items] / sizes[homes]).sum())
        change = (2 * (with_home - with_home[items, items, None]) + apart) / sizes[homes, None]
        change = np.where(homes[:, None] == homes, 0, change + change.T)
        i, j = np.unravel_index(change.argmin(), change.shape)
        if change[i, j] > -1e-5 * cost:
            return
        sums[homes[[i, j]]] += squares[[j, i]] - squares[[i, j]]
        homes[[i, j]] = homes[[j, i]]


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
