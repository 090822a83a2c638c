"""The formats whose weights a tile widens first: int4, w8a16, and a checkpoint's own 4 bits."""

from importlib import import_module

import numpy as np
import pytest
from kernel_reference import (
    GROUP,
    RUN,
    STRIP,
    TINY,
    U,
    assert_within,
    extremes,
    held,
    normal,
    operand,
    padded,
    rotate,
)
from kernel_rig import Rig, assert_same_bits, multiply, pack
from ml_dtypes import bfloat16

from kp.ops import Block

LEVELS = np.array([2, 7, 12, 17, 23, 30, 38, 51])
ROWS = [*range(1, 9), 13, 97]  # in registers up to a tile's, and unpacked beyond
SHAPES = [(1, 1), (17, 65), (83, 200), (70, 1100)]


def int4_rig(core, w):
    rig = Rig(core, "int4")
    return rig, rig.weight(w, format="int4")


def trained_rig(core, codes, scales):
    """As compressed-tensors stores it: column 8j + k, plus 8, in bits 4k to 4k + 3 of word j."""
    rig = Rig(core, "trained4")
    nibbles = np.pad(codes + 8, [(0, 0), (0, -codes.shape[1] % 8)]).astype(np.uint32)
    words = sum(nibbles[:, k::8] << 4 * k for k in range(8)).view(np.int32)
    rig._tensors = {
        "w.weight_packed": words,
        "w.weight_scale": scales,
        "w.weight_shape": np.int32(codes.shape),
    }
    return rig, rig.program.weight([[Block("w.weight", codes.shape, *map(range, codes.shape))]], "trained4")


def times(x, rig, weight, **options):
    source, out = rig.new(x.shape[1]), rig.new(weight.sizes[0][0])
    rig.program.emit("matmul", "product", out, x=source, weight=weight, finish="store", factor=1.0)
    return rig.run({source: x}, out, **options)[0], rig.packed(weight).copy()


def decoded_int4(packed, outputs, depth):
    """From the documented layout."""
    strips = packed.reshape(-(-outputs // STRIP), -1)
    header = strips.shape[1] - STRIP * depth // 2
    scales = strips[:, :header].copy().view(bfloat16).reshape(len(strips), -1, STRIP).transpose(0, 2, 1)
    words = strips[:, header:].reshape(len(strips), -1, STRIP, 1, 4).transpose(0, 2, 1, 3, 4)
    nibbles = np.concatenate([words & 15, words >> 4], axis=3).reshape(-1, depth)
    scales = scales.reshape(len(nibbles), -1).astype(np.float64).repeat(GROUP, axis=1)[:, :depth]
    return (np.where(nibbles & 8, -1, 1) * LEVELS[nibbles & 7] * scales)[:outputs]


def assert_rows_agree(whole, x, product):
    for rows in ROWS:
        assert_same_bits(product(x[-rows:], threads=1 + rows % 3), whole[-rows:])


@pytest.mark.parametrize(("outputs", "width"), SHAPES)
def test_int4_matches_float64_with_the_same_bits_at_every_row_count(core, outputs, width, rng):
    x, w = normal(rng, max(ROWS), width), normal(rng, outputs, width)
    whole, packed = times(x, *int4_rig(core, w))

    seen, kept = operand(core, "int8", x), decoded_int4(packed, outputs, padded(w).shape[1])
    assert_within(whole, seen @ kept.T, (width // GROUP + 8) * (U * abs(seen) @ abs(kept).T + TINY))
    assert_rows_agree(whole, x, lambda rows, **options: times(rows, *int4_rig(core, w), **options)[0])


def test_int4_sums_neither_saturate_nor_wrap(core, rng):
    x = extremes(rng, 128)
    actual, packed = times(x, *int4_rig(core, x))
    seen, kept = operand(core, "int8", x), decoded_int4(packed, *x.shape)
    assert_within(actual, seen @ kept.T, 9 * (U * abs(seen) @ abs(kept).T + TINY))


def test_int4_beats_the_best_fixed_levels_with_the_same_bytes_on_every_cpu(core, rng):
    w = normal(rng, 64, 1024) * np.exp(3 * normal(rng, 64, 1))
    w[:, 5] *= 8
    _, packed = times(w[:1], *int4_rig(core, w))
    error = ((decoded_int4(packed, *w.shape) - rotate(w)) ** 2).sum(axis=1) / (w**2).sum(axis=1)
    assert error.mean() < 0.009497  # Max (1960): sixteen levels for a normal variable
    assert (packed == times(w[:1], *int4_rig(import_module("kp._kernels_portable"), w))[1]).all()


@pytest.mark.parametrize("value", [np.inf, np.nan, 0])
def test_an_int4_weight_that_is_not_finite_spoils_its_output_alone(core, value, rng):
    w = normal(rng, 20, 130)
    w[3], w[7, 129] = 0, value
    actual, _ = times(normal(rng, 2, 130), *int4_rig(core, w))
    assert (np.isfinite(actual).all(axis=0) == (np.arange(20) != 7) | (value == 0)).all()
    assert not actual[:, 3].any()


@pytest.mark.parametrize(("outputs", "width"), SHAPES)
def test_w8a16_is_int8s_weights_times_unrounded_activations(core, outputs, width, rng):
    x, w = normal(rng, max(ROWS), width), normal(rng, outputs, width)
    whole, kept = multiply(core, "w8a16", x, w), held(core, "int8", w)

    rotation = 12 * U * np.linalg.norm(x, axis=1, keepdims=True) * abs(kept).sum(axis=1)
    assert_within(
        whole, rotate(x) @ kept.T, rotation + (kept.shape[1] + 3) * U * abs(rotate(x)) @ abs(kept).T
    )
    assert_rows_agree(whole, x, lambda rows, **options: multiply(core, "w8a16", rows, w, **options))
    assert (
        pack(core, "w8a16", lambda rig: [rig.block(w)]) == pack(core, "int8", lambda rig: [rig.block(w)])
    ).all()


@pytest.mark.parametrize(("outputs", "width"), SHAPES)
def test_trained_weights_are_kept_exactly(core, outputs, width, rng):
    codes = rng.integers(-8, 8, (outputs, width))
    scales = normal(rng, outputs, -(-width // RUN)).astype(bfloat16)
    w = codes * scales.astype(np.float64).repeat(RUN, axis=1)[:, :width]

    def product(rows, **options):
        return times(rows, *trained_rig(core, codes, scales), **options)[0]

    # A lone activation is a whole number of its run's steps, to within the 4096 multiples of AVX2's scales.
    np.testing.assert_allclose(
        product(np.eye(width, dtype=np.float32)[:300]), w.T[:300], rtol=4 * U + 1 / 4096
    )
    x = normal(rng, max(ROWS), width)
    x[:, 0] *= 1000  # it coarsens its own run alone
    x[-1] = 1
    runs = np.linalg.norm(padded(x).reshape(len(x), -1, RUN), axis=2).repeat(RUN, axis=1)[:, :width]
    assert_within(whole := product(x), x @ w.T, (runs * 2**0.5 / 127 / 2) @ abs(w).T * 1.01 + TINY)
    assert_rows_agree(whole, x, product)
