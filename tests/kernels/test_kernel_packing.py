from importlib import import_module

import numpy as np
import pytest
from kernel_reference import (
    FLOATS,
    SCALE_ERROR,
    U_BF16,
    WEIGHT_NORM,
    assert_within,
    extremes,
    half_norms,
    held,
    int8_error,
    normal,
    over_groups,
    padded,
    rotate,
    unpack,
    weight_error,
    weight_steps,
)
from kernel_rig import multiply, pack
from numpy.testing import assert_array_equal

SOURCES = ["int8", "bf16", "fp16", "fp32"]


def stored(rng, source, outputs, width):
    """A checkpoint's values, their scales, and the floats that they stand for."""
    if source != "int8":
        values = normal(rng, outputs, width).astype(FLOATS[source])
        return values, None, values.astype(np.float32)
    values = rng.integers(-128, 128, (outputs, width), np.int8)
    values[0], values[-1, ::2] = -128, 127
    scales = rng.uniform(0.001, 0.01, (outputs, 1)).astype(np.float32)
    return values, scales, values * scales


def check_packed(packed, format, floats):
    values, scales = (part[: len(floats)] for part in unpack(packed, format, *floats.shape))
    if format != "int8":
        assert_array_equal(values, padded(floats.astype(FLOATS[format]).astype(np.float64)))
        return
    rotated = rotate(floats)
    # A step close to a bf16 value may be rounded up to it or to the next.
    steps = [weight_steps(rotated, error) for error in (-SCALE_ERROR, SCALE_ERROR)]
    rounded = [over_groups(np.min, abs(values * s - rotated) <= int8_error(rotated, s)) for s in steps]
    assert np.logical_or(*rounded).all()
    along = over_groups(np.sum, rotated * values)
    fitted = along > 1e-14
    best = over_groups(np.sum, rotated**2)[fitted] / along[fitted]
    assert_within(scales[fitted], best, (U_BF16 + SCALE_ERROR) * best)
    assert_within(values * scales, rotated, weight_error(rotated))
    assert abs(values).max() <= 127
    assert half_norms(values).max() <= WEIGHT_NORM


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_packs_to_the_documented_layout(core, format, source, rng):
    for size in [(1, 1), (15, 63), (16, 64), (17, 65), (33, 128), (5, 191), (40, 333)]:
        values, scales, floats = stored(rng, source, *size)
        check_packed(pack(core, format, lambda rig: [rig.block(values, scales)]), format, floats)  # noqa: B023


@pytest.mark.parametrize("source", SOURCES)
def test_cut_strided_and_transposed_blocks_stack_by_output(core, format, source, rng):
    values, scales, floats = stored(rng, source, 90, 101)

    def blocks(rig):
        whole = rig.block(values, scales)
        cut = whole.take_columns(range(3, 73))
        turned = whole.take_rows(20, 90).take_columns(range(5, 26))._replace(transposed=True)
        return [cut.take_rows(7, 18), cut.take_rows(0, 0), cut.take_rows(1, 40, 2), turned]

    expected = np.vstack([floats[7:18, 3:73], floats[1:40:2, 3:73], floats[20:, 5:26].T])
    check_packed(pack(core, format, blocks), format, expected)


@pytest.mark.parametrize("width", [64, 320])
def test_extreme_weights_reach_the_half_norm_and_keep_within_it(core, width, rng):
    w = extremes(rng, width)
    packed = pack(core, "int8", lambda rig: [rig.block(w)])

    check_packed(packed, "int8", w)
    assert half_norms(unpack(packed, "int8", *w.shape)[0][: len(w)]).max() > WEIGHT_NORM - 0.5


@pytest.mark.parametrize("source", SOURCES)
def test_packed_bytes_are_the_same_on_every_instruction_set(core, format, source, rng):
    values, scales, _ = stored(rng, source, 203, 448)
    if source == "fp32":
        values = np.vstack([values, extremes(rng, 448)])

    def blocks(rig):
        return [rig.block(values, scales)]

    assert_array_equal(
        pack(core, format, blocks), pack(import_module("kp._kernels_portable"), format, blocks)
    )


def test_bf16_rounds_ties_to_even(core):
    w = 1 + np.float32([[1, 3, 5, 7]]) * 2**-8

    assert_array_equal(
        held(core, "bf16", np.vstack([w, -w]))[:, :4] * [[1], [-1]] - 1, [[0, 2**-6, 2**-6, 2**-5]] * 2
    )


def test_every_finite_fp16_widens_exactly(core):
    w = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    w = w[np.isfinite(w)].reshape(-1, 64)

    assert_array_equal(held(core, "fp32", w), w)  # when packing
    assert_array_equal(multiply(core, "fp16", np.eye(64, dtype=np.float32), w).T, w)  # and in a product


@pytest.mark.parametrize("bits", [0x7F800000, 0xFF800000, 0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF], ids=hex)
def test_a_weight_that_is_not_finite_spoils_its_output_alone(core, format, bits, rng):
    w = normal(rng, 20, 200)
    w.view(np.uint32)[[3, 17], [5, 199]] = bits

    finite = np.isfinite(multiply(core, format, normal(rng, 2, 200), w))

    assert_array_equal(finite, [np.isfinite(w).all(axis=1)] * 2)
