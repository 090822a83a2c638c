from dataclasses import dataclass
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest
from kernel_reference import (
    FLOATS,
    ROTATION_ERROR,
    U_BF16,
    U,
    assert_within,
    exp_error,
    held,
    normal,
    operand,
    over_groups,
    product,
    rounds_to_bf16,
    unrotate,
)
from kernel_rig import THREADS, Rig, assert_same_bits, chunk, sized, write

from kp.ops import Cache, Home, Only, Rotary, Rows

EPSILON = 1e-6


@dataclass(frozen=True)
class Shape:
    form: str
    heads: int
    kv_heads: int
    width: int  # of a query
    turned: int
    value_width: int
    rank: int = 0  # expanded: of the latent

    @property
    def key_width(self):
        return self.rank + self.turned if self.form == "expanded" else self.width


SHAPES = {
    "multi-head": Shape("paged", 2, 2, 64, 64, 64),
    "grouped": Shape("paged", 6, 2, 22, 22, 22),
    "one kv head": Shape("paged", 7, 1, 40, 8, 17),
    "narrowest": Shape("paged", 1, 1, 2, 2, 1),
    "wide": Shape("paged", 1, 1, 130, 130, 136),
    "absorbed": Shape("absorbed", 5, 1, 48, 10, 38),
    "expanded": Shape("expanded", 3, 1, 28, 10, 21, rank=70),
}


class Layer:
    """Attention over random requests, by the kernels and in float64."""

    def __init__(self, core, rng, shape, kv, lengths, format="fp32", top_k=0):
        self.core, self.shape, self.kv, self.format = core, shape, kv, format
        self.rotary = Rotary(tuple(1e4 ** -(np.arange(0, shape.turned, 2) / shape.turned)), 1.1)
        self.scale = 1.5 * shape.width**-0.5
        self.gain = 1 + normal(rng, shape.value_width) / 4 if shape.form == "absorbed" else None
        if kv == "int8":  # a last bit could move a whole step, so what is rounded must be known exactly
            self.rotary, self.scale, self.gain = Rotary((0.0,) * (shape.turned // 2), 1.0), 0.25, None
        self.maps = [
            normal(rng, shape.heads, width, shape.rank) / 8
            for width in (shape.width - shape.turned, shape.value_width)
        ]
        sizes = [
            (shape.heads, shape.width),
            (shape.kv_heads, shape.key_width),
            (shape.kv_heads, shape.value_width),
        ]
        self.requests = [[normal(rng, length, *size) for size in sizes] for length in lengths]  # q, k, v
        counts = [-(-length // core.PAGE) for length in lengths]
        self.pages = np.split(rng.permutation(sum(counts)), np.cumsum(counts)[:-1])
        self.top_k = top_k
        for request in self.requests if top_k else ():
            chosen = [np.sort(rng.permutation(row + 1)[:top_k]) for row in range(len(request[0]))]
            request.append(np.int32([np.resize(row, top_k) for row in chosen]).view(np.float32))

    def run(self, steps, threads=1, last_only=False):
        """Each request's outputs. A step is a list of (request, start, stop)."""
        core, shape = self.core, self.shape
        rig = Rig(core, self.format)
        inputs, out = self._emit(rig, Rows.OUTPUTS if last_only else Rows.TOKENS)
        results = [
            np.full((len(q), shape.heads, shape.value_width), np.nan, np.float32) for q, *_ in self.requests
        ]
        tokens = max(sum(stop - start for _, start, stop in step) for step in steps)
        options = {
            "outputs": max(map(len, steps)),
            "pages": 1 + int(np.hstack(self.pages).max()),
            "kv": self.kv,
        }
        with rig.start(tokens, threads=threads, **options) as executor:
            for step in steps:
                asked = [(i, stop - 1 if last_only else start, stop) for i, start, stop in step]
                for which, (tensor, cuts) in enumerate(zip(inputs, (asked, step, step, asked), strict=False)):
                    write(executor, tensor, np.vstack([self.requests[i][which][a:b] for i, a, b in cuts]))
                expanded = shape.form == "expanded"
                executor.run(
                    [
                        chunk(core, b - a, a, pages=self.pages[i], outputs=1, expanded=expanded)
                        for i, a, b in step
                    ]
                )
                rows = executor.view(out)
                for i, a, b in asked:
                    results[i][a:b], rows = rows[: b - a], rows[b - a :]
        return results

    def _emit(self, rig, rows):
        shape, program = self.shape, rig.program
        paged = shape.form == "paged"
        home = Home.HOST if shape.form == "absorbed" else Home.LOCAL
        queries = rig.new(shape.heads * shape.width, rows, home).split(shape.width)
        keys, values = (rig.new(shape.kv_heads * n).split(n) for n in (shape.key_width, shape.value_width))
        cache = Cache(
            shape.kv_heads,
            shape.key_width,
            shape.value_width if paged else 0,
            Home.LOCAL if paged else Home.HOST,
        )
        gain = None if self.gain is None else rig.block(self.gain)
        program.store(cache, keys, values if paged else None, self.rotary, gain, EPSILON)
        if shape.form == "absorbed":
            out = queries.columns(0, shape.value_width)  # in place, as models have it
        else:
            out = rig.new(shape.heads * shape.value_width, rows).split(shape.value_width)
        maps = tuple(rig.weight(*each) for each in self.maps) if shape.form == "expanded" else None
        only = Only.ALL if paged else Only[shape.form.upper()]
        chosen = rig.new(self.top_k, rows) if self.top_k else None
        program.attend(cache, queries, out, self.rotary, self.scale, only, maps, chosen=chosen)
        return [queries, keys, values] + [chosen] * bool(chosen), out

    def check(self, actual, request=0):
        """Each quantity is a pair: its value, and a bound on the kernels' distance from that."""
        shape = self.shape
        q, k, v = (x.astype(np.float64) for x in self.requests[request][:3])
        q, k, v = self._rope(q * self.scale), self._rope(k), np.stack([v, 0 * v])
        spans = "bf16" if (self.kv, shape.form) == ("int8", "expanded") else self.kv
        narrow = spans == "bf16" and rounds_to_bf16(self.core)
        visible = np.tri(q.shape[1], dtype=bool)
        if self.top_k:
            visible[:] = False
            np.put_along_axis(visible, self.requests[request][3].view(np.int32), True, axis=1)
        if self.gain is not None:
            latent = k[0, ..., : shape.value_width]
            latent *= self.gain / np.sqrt((latent**2).mean(axis=-1, keepdims=True) + EPSILON)
            k[1, ..., : shape.value_width] = (
                ((shape.value_width + 3) / 2 + 5) * U * abs(latent)
            )  # as any norm
        q = self._stored(q, spans, operand) if narrow or spans == "int8" else q
        k, v = self._stored(k, self.kv), self._stored(v, self.kv)
        for head in range(shape.heads):
            keys, values = (x[:, :, head * shape.kv_heads // shape.heads] for x in (k, v))
            if shape.form == "absorbed":
                values = keys[..., : shape.value_width]
            elif shape.form == "expanded":
                latent = keys[0, :, : shape.rank].astype(np.float32)
                plain, values = (
                    self._stored(np.stack(product(self.core, self.format, latent, w[head])), spans)
                    for w in self.maps
                )
                keys = np.concatenate([plain, self._stored(keys[..., shape.rank :], spans)], axis=-1)
            assert_within(
                actual[:, head],
                *attention(q[:, :, head], keys, values, visible, self.core.SPAN_POSITIONS, narrow),
            )

    def _rope(self, x):
        """Turn the end of each head. Five roundings: the angle, a product, a sum, and the scale, twice."""
        plain, first, second = np.split(x, [-self.shape.turned, -self.shape.turned // 2], axis=-1)
        angles = np.arange(len(x))[:, None, None] * self.rotary.frequencies
        cos, sin = self.rotary.factor * np.cos(angles), self.rotary.factor * np.sin(angles)
        terms = np.stack(
            [
                np.dstack([plain, first * cos, second * cos]),
                np.dstack([0 * plain, -second * sin, first * sin]),
            ]
        )
        return np.stack([terms.sum(axis=0), 6 * U * abs(terms).sum(axis=0)])

    def _stored(self, pair, format, as_int8=held):
        """Round to a format. Rounding keeps order, so few bf16 values are left in any doubt."""
        value, error = pair
        if format == "int8":  # the error is that of working on rotated values, and rotating them back
            rotated = as_int8(self.core, "int8", value.reshape(-1, value.shape[-1]).astype(np.float32))
            pair = np.stack([unrotate(rotated), ROTATION_ERROR * over_groups(np.max, abs(rotated))])
            return pair[..., : value.shape[-1]].reshape(2, *value.shape)
        low, middle, high = (
            (value + side * error).astype(FLOATS[format]).astype(np.float64) for side in (-1, 0, 1)
        )
        return np.stack([middle, np.maximum(high - middle, middle - low)])


def attention(queries, keys, values, visible, span, narrow):
    """One head's attention, and a bound on its error, from (value, error) pairs."""
    (q, dq), (k, dk), (v, dv) = queries, keys, values
    count, width = q.shape
    scores = np.where(visible, q @ k.T, -np.inf)
    scores -= scores.max(axis=1, keepdims=True)
    p = np.exp(scores)
    p /= p.sum(axis=1, keepdims=True)
    # A weight's logarithm is off by its score's error, and by one exponential for each span merged.
    spans = -(-count // span)
    slip = (abs(q) + dq) @ dk.T + (dq + (width + 2) * U * abs(q)) @ abs(k).T
    slip += exp_error(np.maximum(scores, -64)) + spans * exp_error(0)
    # So it changes by at most its own factor and the mean factor, which bounds the denominator's.
    growth = np.exp(slip) * (p * np.exp(slip)).sum(axis=1, keepdims=True)
    # Both sums round once a position of a span and thrice a merge. Weights may be rounded to bf16.
    growth *= 1 + 2 * (np.minimum(np.arange(count), span)[:, None] + 3 * spans + 2) * U + narrow * U_BF16
    dropped = np.exp(-63) * visible  # weights below e^-64 count as zero
    return p @ v, (p * (growth - 1) + dropped) @ abs(v) + (p * growth) @ dv


def cut_at(*edges):
    return [[(0, start, stop)] for start, stop in pairwise(sorted(set(edges)))]


@pytest.fixture(params=["bf16", "int8", "fp32"])
def kv(request):
    return request.param


@pytest.mark.parametrize(
    ("name", "kv"),
    [(name, kv) for name in SHAPES for kv in ("bf16", "fp32")] + [("grouped", "int8"), ("absorbed", "int8")],
)
def test_attention_matches_float64_with_the_same_bits_however_it_is_cut(core, name, kv, rng):
    page, span = core.PAGE, core.SPAN_POSITIONS
    last = sized(2, 1) * span
    length = last + 7
    layer = Layer(core, rng, SHAPES[name], kv, [length])
    # Single tokens on both sides of each edge, and chunks from odd positions across them. With several
    # threads and so few queries, spans are shared out.
    single = cut_at(
        0, 1, 2, 3, *range(page - 1, page + 2), *range(span - 1, span + 3), last, length - 1, length
    )
    across = cut_at(0, 17, page + 3, span - 5, span + 4, last - 3, length)

    [whole] = layer.run(cut_at(0, length))

    layer.check(whole)
    assert_same_bits(layer.run(cut_at(0, length), threads=3)[0], whole)
    for threads, steps in zip(THREADS, [single, across, across, single], strict=True):
        assert_same_bits(layer.run(steps, threads)[0], whole)


@pytest.mark.parametrize("name", ["grouped", "absorbed", "expanded"])
def test_batch_mates_and_unwanted_rows_change_nothing(core, name, kv, rng):
    lengths = [core.SPAN_POSITIONS + 9, 3, core.PAGE + 1, sized(core.SPAN_POSITIONS, 0) + 40]
    layer = Layer(core, rng, SHAPES[name], kv, lengths)
    alone = layer.run([[(i, 0, length)] for i, length in enumerate(lengths)])
    steps = [[(i, 0, length - 2) for i, length in enumerate(lengths)]]
    steps += [[(i, lengths[i] - left, lengths[i] - left + 1) for i in (3, 1, 0, 2)] for left in (2, 1)]

    for threads in (1, 7):
        together, last = layer.run(steps, threads), layer.run(steps, threads, last_only=True)

        for i, expected in enumerate(alone):
            assert_same_bits(together[i], expected)
            assert_same_bits(last[i][-3:], expected[-3:])
    layer.check(alone[2], 2)


def test_spans_whose_parts_do_not_fit_at_once_run_in_waves(core, rng):
    # The parts get room for 11 of these 15 spans.
    lengths = [2 * core.SPAN_POSITIONS + 1 + i for i in range(5)]
    layer = Layer(core, rng, Shape("absorbed", 128, 1, 34, 2, 32), "bf16", lengths)
    steps = [[(i, 0, length - 1)] for i, length in enumerate(lengths)]
    steps += [[(i, length - 1, length) for i, length in enumerate(lengths)]]

    with patch("kp.cpu.layout._PARTS_BYTES_PER_THREAD", 11 * 128 * 4 * core.part_floats(32) // 3 + 4):
        in_waves = layer.run(steps, threads=3, last_only=True)

    for actual, expected in zip(in_waves, layer.run(steps, last_only=True), strict=True):
        assert_same_bits(actual[-1], expected[-1])


@pytest.mark.parametrize("kv", ["bf16", "fp32"])
def test_latents_expand_through_weights_of_every_format(core, format, kv, rng):
    layer = Layer(core, rng, Shape("expanded", 2, 1, 50, 16, 40, rank=150), kv, [77], format)

    layer.check(layer.run(cut_at(0, 31, 77), threads=2)[0])


@pytest.mark.parametrize(
    "shape", [Shape("absorbed", 16, 1, 576, 64, 512), Shape("expanded", 2, 1, 192, 64, 128, rank=512)]
)
def test_latent_attention_at_deepseeks_widths(core, shape, rng):
    layer = Layer(core, rng, shape, "bf16", [67], "int8")

    layer.check(layer.run(cut_at(0, 66, 67), threads=2)[0])


@pytest.mark.parametrize(
    "shape",
    [Shape("absorbed", 5, 1, 576, 64, 512), Shape("absorbed", 3, 1, 70, 10, 60), SHAPES["wide"]],
    ids=["DeepSeek's", "values end within a group", "two groups"],
)
def test_an_int8_cache_of_several_groups(core, shape, rng):
    layer = Layer(core, rng, shape, "int8", [67])

    layer.check(layer.run(cut_at(0, 66, 67), threads=2)[0])


@pytest.mark.parametrize(("key_width", "value_width"), [(64, 64), (128, 128), (576, 0)])
def test_an_int8_page_is_about_half_a_bf16_one(core, key_width, value_width):
    ours, theirs = (
        core.head_page_bytes(core.Format[name], key_width, value_width) for name in ("INT8", "BF16")
    )
    assert 0.5 < ours / theirs < 0.53


@pytest.mark.parametrize(("kv", "top_k"), [("fp32", 1), ("int8", 40), ("bf16", 300)])  # the last is two spans
def test_sparse_attention_reads_each_rows_own_positions(core, kv, top_k, rng):
    layer = Layer(core, rng, SHAPES["absorbed"], kv, [340, 45], top_k=top_k)

    whole = layer.run([[(0, 0, 340), (1, 0, 45)]])

    layer.check(whole[0])
    assert_same_bits(layer.run(cut_at(0, 39, 41, 299, 338, 339, 340), threads=3)[0], whole[0])
    for actual, expected in zip(
        layer.run([[(1, 0, 45), (0, 0, 340)]], 2, last_only=True), whole[:2], strict=True
    ):
        assert_same_bits(actual[-1], expected[-1])


def test_sparse_attention_expands_only_the_rows_that_attend_to_all_they_see(core, kv):
    sparse, dense = (
        Layer(core, np.random.default_rng(0), SHAPES["expanded"], kv, [90], top_k=k) for k in (70, 0)
    )

    [actual] = sparse.run(cut_at(0, 90), threads=2)

    assert_same_bits(actual[:70], dense.run(cut_at(0, 90))[0][:70])
    assert np.isnan(actual[70:]).all()


@pytest.mark.parametrize("trend", [-1, 0, 1], ids=["falling", "level", "rising"])
def test_scores_and_values_far_beyond_fp16_are_safe(core, kv, trend, rng):
    length = 2 * core.SPAN_POSITIONS + 7
    layer = Layer(core, rng, Shape("paged", sized(2, 1), 1, 16, 2, 16), kv, [length])
    q, k, v = layer.requests[0]
    q[..., 0], k[:, 0, 0] = 8, trend * np.arange(length) - 1000  # spans' peaks differ by hundreds
    v *= 1e15

    [whole] = layer.run(cut_at(0, length))

    layer.check(whole)
    assert_same_bits(layer.run(cut_at(0, length - 1, length), threads=3)[0], whole)


@pytest.mark.parametrize("name", ["grouped", "absorbed", "expanded"])
def test_a_page_left_by_a_failed_request_is_safe_to_reuse(core, name, kv, rng):
    layer = Layer(core, rng, SHAPES[name], kv, [core.PAGE, 21])
    layer.pages[1] = layer.pages[0]
    for x in layer.requests[0]:
        x[:] = np.nan

    results = layer.run([[(0, 0, core.PAGE)], [(1, 0, 19)], [(1, 19, 20)], [(1, 20, 21)]])

    assert np.isnan(results[0]).all()
    layer.check(results[1], 1)
