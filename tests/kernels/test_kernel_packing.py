from importlib import import_module
from itertools import product

import ml_dtypes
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

from kp.checkpoint.tensors import Rectangle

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


def decoded(core, rectangle, format="FP32", dtype=np.float32):
    out = np.empty((len(rectangle.codes), len(rectangle.columns)), dtype)
    scales = np.empty((len(out), 1), np.float32)
    core.decode_rows(rectangle.source(core), core.Format[format], out.ctypes.data, scales.ctypes.data)
    return (out, scales) if format == "INT8" else out


def test_every_fp8_code_decodes_exactly(core):
    codes = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).reshape(2, 128)
    floats = decoded(core, Rectangle("fp8", codes, range(128), np.float32([[1], [0.3]]), 128))

    assert_array_equal(floats, codes.astype(np.float32) * np.float32([[1], [0.3]]))
    assert np.isnan(floats).sum() == 2 and floats[0, -2] == 448


@pytest.mark.parametrize("source", ["int8", "fp8", "int4"])
def test_any_columns_decode_under_their_groups_scales(core, source, rng):
    for _ in range(60):
        width, group = int(rng.integers(1, 200)), int(rng.choice([1, 7, 32, 128]))
        start = int(rng.integers(width))
        columns = range(start, int(rng.choice([rng.integers(start, width) + 1, width])))
        # The codes end with their last row, so that a checked build sees a read past them.
        codes = rng.integers(256, size=(3, -(-width // 2) if source == "int4" else width), dtype=np.uint8)
        if source == "int4":
            values = np.stack([codes & 15, codes >> 4], axis=-1).reshape(3, -1) - np.float32(8)
        else:
            values = codes.view(np.int8 if source == "int8" else ml_dtypes.float8_e4m3fn).astype(np.float32)
        scales = normal(rng, 3, -(-width // group))
        touched = scales[:, start // group : -(-columns.stop // group)].copy()

        floats = decoded(core, Rectangle(source, codes, columns, touched, group))

        assert_array_equal(floats, values[:, columns] * scales.repeat(group, axis=1)[:, columns])


def test_rows_narrow_to_bf16_and_to_channel_int8(core, rng):
    w = normal(rng, 5, 333)
    w[1], w[2, 7], w[3, 332] = 0, np.nan, np.inf
    rectangle = Rectangle("fp32", w, range(333))

    halves = decoded(core, rectangle, "BF16", ml_dtypes.bfloat16)
    assert_array_equal(halves.astype(np.float32), w.astype(ml_dtypes.bfloat16).astype(np.float32))
    codes, scales = decoded(core, rectangle, "INT8", np.int8)
    assert np.isnan(scales[2:4]).all() and not codes[1].any() and scales[1] > 0
    w, codes, scales = (part[[0, 4]].astype(np.float64) for part in (w, codes, scales))
    assert_array_equal(abs(codes).max(axis=1), 127)
    assert_within(codes * scales, w, scales * (0.5 + 127 * 2.0**-22))  # a reciprocal and a product round too


def test_a_copy_from_a_packed_matrix_equals_packing_that_part(core, format, rng):
    w = normal(rng, 70, 461)
    whole, kind = pack(core, format, lambda rig: [rig.block(w)]), core.Format[format.upper()]
    stacks = [[range(70)], [range(16, 48), range(3, 40)], [range(5), range(5, 64, 2), range(6, 64, 2)]]
    for stack, columns in product(stacks, [range(461), range(128, 256), range(128, 461), range(384, 461)]):
        part = np.vstack([w[rows][:, columns] for rows in stack])
        copy, first = np.zeros(core.packed_bytes(kind, *part.shape), np.uint8), 0
        for rows in stack:
            core.copy_rows(kind, copy.ctypes.data, first, whole.ctypes.data, 461, rows, columns)
            first += len(rows)

        assert_array_equal(copy, pack(core, format, lambda rig: [rig.block(part)]))  # noqa: B023
