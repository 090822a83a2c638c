from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest
from kernel_reference import normal
from kernel_rig import Rig, chunk, write
from numpy.testing import assert_array_equal

from kp.ops import Rotary, Rows

EPSILON = 1e-6
# On a score, relative to the root of its terms' summed squares. int8 operands have about 0.7% of noise
# each, so a score has 1%, and six times that is never passed; fp32 rounds a few dozen times.
NOISE = {"fp32": 1e-5, "bf16": 0.06}


class Indexer:
    """An indexer over random requests, by the kernels and in float64."""

    def __init__(self, core, rng, lengths, top_k, heads=7, width=30, turned=12, paired=False):
        self.core, self.top_k, self.paired = core, top_k, paired
        self.rotary = Rotary(tuple(1e4 ** -(np.arange(0, turned, 2) / turned)), 1.1)
        self.gain, self.bias = 1 + normal(rng, width) / 4, normal(rng, width) / 2
        self.requests = [  # keys, queries, the heads' weights
            [3 + normal(rng, n, 1, width), normal(rng, n, heads, width), normal(rng, n, 1, heads)]
            for n in lengths
        ]
        counts = [-(-length // core.PAGE) for length in lengths]
        self.pages = np.split(rng.permutation(sum(counts)), np.cumsum(counts)[:-1])

    def run(self, steps, kv="fp32", threads=1, last=None):
        """Each request's positions, -1 where there are none. A step is a list of (request, start, stop).

        With `last`, only so many rows of each chunk are asked for.
        """
        rig, rows = Rig(self.core), Rows.OUTPUTS if last else Rows.TOKENS
        _, heads, width = self.requests[0][1].shape
        inputs = rig.new(width), rig.new(heads * width, rows).split(width), rig.new(heads, rows)
        norm = rig.block(self.gain), rig.block(self.bias), EPSILON
        cache = rig.program.index(inputs[0], *norm, self.rotary, self.paired)
        out = rig.keep(rig.program.select(cache, *inputs[1:], self.rotary, self.paired, self.top_k))
        results = [np.full((len(keys), self.top_k), -1) for keys, *_ in self.requests]
        tokens = max(sum(stop - start for _, start, stop in step) for step in steps)
        options = {"outputs": tokens, "pages": 1 + int(np.hstack(self.pages).max()), "kv": kv}
        with rig.start(tokens, threads=threads, **options) as executor:
            for step in steps:
                asked = [(i, stop - last if last else start, stop) for i, start, stop in step]
                for which, (tensor, cuts) in enumerate(zip(inputs, (step, asked, asked), strict=True)):
                    write(executor, tensor, np.vstack([self.requests[i][which][a:b] for i, a, b in cuts]))
                executor.run(
                    [chunk(self.core, b - a, a, pages=self.pages[i], outputs=last or 0) for i, a, b in step]
                )
                chosen = executor.view(out)[:, 0].view(np.int32)
                for i, a, b in asked:
                    listed = np.arange(self.top_k) <= np.arange(a, b)[:, None]
                    results[i][a:b], chosen = np.where(listed, chosen[: b - a], -1), chosen[b - a :]
        return results

    def check(self, actual, kv="fp32", request=0, first=0):
        """No position that was left out may beat one that was kept by more than their errors."""
        keys, queries, weights = (x.astype(np.float64) for x in self.requests[request])
        keys -= keys.mean(axis=-1, keepdims=True)
        keys = self._rope(
            keys / np.sqrt((keys**2).mean(axis=-1, keepdims=True) + EPSILON) * self.gain + self.bias
        )
        keys, queries = keys[:, 0], self._rope(queries)
        for row in range(first, len(keys)):
            seen, kept = keys[: row + 1], actual[row, : row + 1]
            assert kept[0] >= 0
            assert (np.diff(kept) > 0).all()
            scores = weights[row, 0] @ np.maximum(queries[row] @ seen.T, 0)
            sizes = np.linalg.norm(weights[row, 0, :, None] * queries[row]) * np.sqrt((seen**2).mean(axis=1))
            error = NOISE[kv] * sizes
            assert np.delete(scores - error, kept).max(initial=-np.inf) <= (scores + error)[kept].min()

    def _rope(self, x):
        half = len(self.rotary.frequencies)
        first, second = (
            (np.s_[0 : 2 * half : 2], np.s_[1 : 2 * half : 2])
            if self.paired
            else np.s_[:half, half : 2 * half]
        )
        turns = self.rotary.factor * np.exp(1j * np.arange(len(x))[:, None, None] * self.rotary.frequencies)
        turned = (x[..., first] + 1j * x[..., second]) * turns
        x[..., first], x[..., second] = turned.real, turned.imag
        return x


def cut_at(*edges):
    return [[(0, start, stop)] for start, stop in pairwise(edges)]


@pytest.fixture(params=["bf16", "fp32"], ids=["int8 keys", "fp32 keys"])
def kv(request):
    return request.param


# Blocks of 16 are skipped from 16 * top_k positions on.
@pytest.mark.parametrize(("top_k", "paired"), [(9, True), (70, False)])
def test_the_best_positions_are_kept_however_the_work_is_cut(core, kv, top_k, paired, rng):
    indexer = Indexer(core, rng, [260, 75], top_k, paired=paired)

    whole = indexer.run([[(0, 0, 260), (1, 0, 75)]], kv)

    indexer.check(whole[0], kv)
    indexer.check(whole[1], kv, request=1)
    assert_array_equal(indexer.run(cut_at(0, 1, 63, 64, 65, 69, 70, 71, 193, 259, 260), kv, 7)[0], whole[0])
    for room_bytes in (1, 3000):  # waves of a row or two, and of many
        with patch("kp.cpu.layout._PARTS_BYTES_PER_THREAD", room_bytes):
            in_waves = indexer.run([[(1, 0, 75), (0, 0, 260)]], kv, threads=3, last=20)
        for actual, expected in zip(in_waves, whole, strict=True):
            assert_array_equal(actual[-20:], expected[-20:])


@pytest.mark.parametrize(
    ("length", "top_k", "sizes"),
    [
        (200, 10, {"heads": 64, "width": 128, "turned": 64}),
        (5000, 256, {"heads": 3, "width": 8, "turned": 2}),
    ],
    ids=["DeepSeek's widths", "a long context"],
)
def test_the_indexer_at_larger_sizes(core, kv, length, top_k, sizes, rng):
    indexer = Indexer(core, rng, [length], top_k, **sizes)

    [actual] = indexer.run(cut_at(0, length // 2, length), kv, threads=2, last=2)

    indexer.check(actual, kv, first=length - 2)


def test_ties_go_to_the_earliest_positions(core, kv, rng):
    """Keys are of two kinds and are not turned, so that every row has two scores, or one."""
    indexer = Indexer(core, rng, [300], top_k=12)
    indexer.rotary = Rotary((0.0,), 1.0)
    keys, _, weights = indexer.requests[0]
    rare = rng.random(300) < 0.05
    keys[:] = keys[rare.astype(int)]
    weights[-1] = 0

    [actual] = indexer.run(cut_at(0, 300), kv, threads=2)

    indexer.check(actual, kv)
    assert_array_equal(actual[-1], range(12))
    for kept in actual[12:]:
        for kind in (rare, ~rare):
            assert_array_equal(kept[kind[kept]], np.flatnonzero(kind)[: kind[kept].sum()])


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf])
def test_scores_that_are_not_finite_still_choose_real_positions_and_spoil_no_page(core, kv, value, rng):
    indexer = Indexer(core, rng, [200, 150], top_k=5)
    indexer.pages[1] = indexer.pages[0]
    for x in indexer.requests[0]:
        x[rng.random(200) < np.linspace(0, 1, 200)] = value

    failed, following = indexer.run([[(0, 0, 200)], [(1, 0, 149)], [(1, 149, 150)]], kv)

    assert (np.diff(failed[5:], prepend=-1, append=np.arange(6, 201)[:, None]) > 0).all()
    indexer.check(following, kv, request=1)
