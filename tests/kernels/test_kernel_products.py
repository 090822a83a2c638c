import numpy as np
import pytest
from kernel_reference import (
    ACTIVATION_NORM,
    TINY,
    U,
    activation_steps,
    assert_within,
    exp_error,
    extremes,
    groups,
    int8_error,
    normal,
    operand,
    over_halves,
    padded,
    product,
    rotate,
    rounds_to_bf16,
    unpack,
    weight_error,
)
from kernel_rig import THREADS, Rig, assert_same_bits, chunk, multiply, pack, sized
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

from kp.ops import Only

ROWS = [*range(1, 14), 16, 17, 21, 25, 33, 97, 400]  # around the edges of tiles and matrix units


def check_quantised(actual, core, x, w):
    """Against the product of the unquantised operands, which the rotation leaves as it is."""
    rx, rw = rotate(x), rotate(w)
    dx, dw = int8_error(rx, activation_steps(core, rx)), weight_error(rw)
    most = (abs(rx) + dx) @ (abs(rw) + dw).T
    rounding = (len(groups(rx)) + 4) * (U * most + TINY)
    assert_within(actual, x.astype(np.float64) @ w.T, most - abs(rx) @ abs(rw).T + rounding)


@pytest.mark.parametrize("width", [1, 64, 100, 129, 320])
def test_activations_are_encoded_within_their_formats_precision(core, format, width, rng):
    x = np.vstack([normal(rng, 9, 320), extremes(rng, 320)])[:, :width]

    seen = operand(core, format, x)

    if format == "int8":
        assert_within(seen, rotate(x), int8_error(rotate(x), activation_steps(core, rotate(x))))
    else:
        rounded = format == "bf16" and rounds_to_bf16(core)
        assert_within(seen, padded(x.astype(bfloat16) if rounded else x).astype(np.float64), TINY)


def test_every_row_count_matches_float64_with_the_same_bits(core, format, rng):
    x, w = normal(rng, max(ROWS), 200), normal(rng, 83, 200)
    whole = multiply(core, format, x, w)

    assert_within(whole, *product(core, format, x, w))
    for rows in ROWS:
        assert_same_bits(multiply(core, format, x[-rows:], w), whole[-rows:])


@pytest.mark.parametrize(
    ("outputs", "width"),
    [
        (1, 1),
        (15, 63),
        (16, 64),
        (17, 65),
        (31, 127),
        (48, 128),
        (65, 129),
        (257, 192),
        (530, 257),
        (70, 1100),
    ],
)
def test_ragged_outputs_and_widths_match_float64(core, format, outputs, width, rng):
    x, w = normal(rng, 7, width), normal(rng, outputs, width)
    expected, bound = product(core, format, x, w)

    for rows in (1, 2, 7):
        assert_within(multiply(core, format, x[:rows], w), expected[:rows], bound[:rows])


@pytest.mark.parametrize("l2_bytes", [32 << 10, 2 << 20])
@pytest.mark.parametrize("rows", [1, 13, 400])
def test_products_have_the_same_bits_at_any_thread_count_and_cache_size(core, format, rows, l2_bytes, rng):
    x, w = normal(rng, rows, 130), normal(rng, sized(300, 300 if rows < 400 else 40), 130)
    expected = multiply(core, format, x, w)

    for threads in THREADS:
        assert_same_bits(multiply(core, format, x, w, threads=threads, l2_bytes=l2_bytes), expected)


@pytest.mark.parametrize("width", [50, 192, 7168])
def test_int8_is_within_its_quantisation_bound_despite_outliers(core, width, rng):
    x, w = normal(rng, 5, width), normal(rng, 37, width)
    x[:, 7] *= 1000

    check_quantised(multiply(core, "int8", x, w), core, x, w)


@pytest.mark.parametrize("width", [64, 128, 320])
def test_int8_sums_neither_saturate_nor_wrap(core, width, rng):
    # Every row meets itself and its negation, where a half's sum is the product of the two norms.
    x = extremes(rng, width)[:: sized(1, 1 if width == 128 else 3)]
    expected, bound = product(core, "int8", x, x)

    actual = multiply(core, "int8", x, x)

    assert_within(actual, expected, bound)
    check_quantised(actual, core, x, x)
    assert_same_bits(multiply(core, "int8", x[:1], x), actual[:1])


def test_the_extremes_nearly_fill_16_bits_at_the_largest_multiplier(core, rng):
    if "avx2" not in core.__name__:
        pytest.skip("sums are 32 bits wide")
    x = extremes(rng, 128)
    weights = unpack(pack(core, "int8", lambda rig: [rig.block(x)]), "int8", *x.shape)[0][: len(x)]
    steps = activation_steps(core, rotate(x))
    activations = np.round(operand(core, "int8", x) / steps)[np.ptp(steps, axis=1) < 1e-5 * steps[:, 0]]
    longest = activations[np.argsort((activations**2).sum(axis=1))[-8:]]

    sums = np.vstack([over_halves(np.sum, row * weights) for row in longest])

    assert (over_halves(np.sum, activations**2) <= ACTIVATION_NORM**2).all()
    assert 0.99 * 2**15 < sums.min(axis=1).max() <= sums.max() < 2**15
    assert -0.99 * 2**15 > sums.max(axis=1).min() >= sums.min() > -(2**15)


def normed_products(core, x, gain, w, balance):
    """The product of the normalised x with w, by each kind of op that may read a balanced input."""
    rig = Rig(core, "int8")
    program, source, block = rig.program, rig.new(x.shape[1]), rig.block(w)
    normed = program.norm(source, rig.block(gain), 0.0)
    if balance:
        program.balance(normed, block)
    outs = [linear("product", normed, [block]) for linear in (program.linear, program.host_linear)]
    return rig.run({source: x}, *outs)


@pytest.mark.parametrize("width", [128, 300])
def test_balancing_keeps_the_product_and_shrinks_its_error(core, width, rng):
    x, w = normal(rng, 32, width), normal(rng, 48, width)
    gain = rng.uniform(0.5, 1.5, width).astype(np.float32)
    gain[5::64] *= 40
    w[:, 5::64] /= 40
    normed = gain * x / np.sqrt((x.astype(np.float64) ** 2).mean(axis=1, keepdims=True))
    sizes = np.linalg.norm(w.astype(np.float64), axis=0)
    columns = np.clip((sizes / np.median(sizes)) ** -0.75, 0.5, 4)

    balanced, shared = normed_products(core, x, gain, w, balance=True)
    plain, _ = normed_products(core, x, gain, w, balance=False)

    check_quantised(balanced, core, normed / columns, w * columns)
    check_quantised(plain, core, normed, w)
    assert_same_bits(shared, balanced)
    # Both operands' errors grow with the input's norm, which falls about threefold.
    assert np.linalg.norm(balanced - normed @ w.T) < 0.5 * np.linalg.norm(plain - normed @ w.T)


def test_int8_sources_at_their_limits_multiply_correctly(core, rng):
    x = extremes(rng, 192)
    values = np.vstack([np.full((1, 192), -128), np.full((1, 192), 127), np.where(x[::9] < 0, -128, 127)])
    scales = rng.uniform(0.5, 2, (len(values), 1)).astype(np.float32)
    rig = Rig(core, "int8")
    source = rig.new(192)
    out = rig.program.linear("product", source, [rig.block(values.astype(np.int8), scales)])

    [actual] = rig.run({source: x}, out)

    assert_within(actual, *product(core, "int8", x, values.astype(np.float32) * scales))


@pytest.mark.parametrize("format", ["bf16", "fp16", "fp32"])
def test_float_products_keep_fp32s_range(core, format, rng):
    x = extremes(rng, 128)[-31:]
    w = np.clip(x, -65504, 65504) if format == "fp16" else x

    assert_within(multiply(core, format, x, w), *product(core, format, x, w))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_an_activation_that_is_not_finite_spoils_its_row_alone(core, format, value, rng):
    x, w = normal(rng, 5, 200), normal(rng, 20, 200)
    clean = multiply(core, format, x, w)
    x[1, 0] = x[3, 199] = value

    actual = multiply(core, format, x, w)

    assert not np.isfinite(actual[1::2]).any()
    assert_same_bits(actual[::2], clean[::2])


@pytest.mark.parametrize("width", [0, 150])
@pytest.mark.parametrize("fresh", [False, True])
def test_a_product_adds_to_a_sum_or_starts_one(core, format, fresh, width, rng):
    x, w, before = normal(rng, 9, 150), normal(rng, 45, 150), normal(rng, 9, 45)
    rig = Rig(core, format)
    source, total = rig.new(150), rig.new(45)
    weight = rig.program.weight([[rig.block(w).take_columns(range(width))]])
    into = total if fresh else rig.program.partial(total)
    rig.program.add_product("add", source.columns(0, width), weight, into, 0.375)

    [actual] = rig.run({source: x} if fresh else {source: x, total: before}, total, threads=3)

    term, bound = product(core, format, x, w) if width else (np.zeros((9, 45)), 0)
    expected = 0.375 * term + (0 if fresh else before)
    assert_within(actual, expected, 0.375 * bound + 2 * U * abs(expected))


@pytest.mark.parametrize("rows", [1, 8, 97])
def test_each_head_has_its_own_matrix_and_only_absorbed_rows_run(core, format, rows, rng):
    x, w = normal(rng, rows + 2, 3, 80), normal(rng, 3, 21, 70)
    rig = Rig(core, format)
    source, out = rig.new(3 * 80).split(80), rig.new(3 * 30).split(30)
    rig.program.per_head("heads", source.columns(4, 74), rig.weight(*w), out.columns(0, 21), Only.ABSORBED)
    chunks = [chunk(core, rows), chunk(core, 2, expanded=True)]

    actual = rig.run({source: x}, out, chunks=chunks, threads=2)[0].reshape(-1, 3, 30)

    for head in range(3):
        assert_within(actual[:rows, head, :21], *product(core, format, x[:rows, head, 4:74], w[head]))
    assert np.isnan(actual[rows:]).all()
    assert np.isnan(actual[..., 21:]).all()


def gated(core, format, x, gate, up, down=None, **options):
    """The gated product times `down`. Without that, an fp32 identity shows it exactly."""
    rig = Rig(core, format)
    source = rig.new(x.shape[1])
    hidden = rig.program.gated("gated", source, rig.weight(gate, up))
    last = (
        rig.weight(np.eye(len(gate), dtype=np.float32), format="fp32") if down is None else rig.weight(down)
    )
    out = rig.new(last.sizes[0][0])
    rig.program.add_product("down", hidden, last, out, 1.0)
    return rig.run({source: x}, out, **options)[0]


def check_gated(actual, core, format, x, gate, up):
    (g, dg), (u, du) = product(core, format, x, gate), product(core, format, x, up)
    silu = g * np.exp(-np.logaddexp(0, -g))
    # silu's slope is below 1.1. It has an exponential and three roundings, and clamps its argument at -64.
    dsilu = 1.1 * dg + (exp_error(np.minimum(abs(g), 64)) + 3 * U) * abs(silu) + np.exp(-63) * abs(g)
    assert_within(actual, silu * u, dsilu * (abs(u) + du) + abs(silu) * (du + 2 * U * abs(u)))


# With few groups of 128 outputs for each thread they are spilled; with many, or with one thread, fused.
@pytest.mark.parametrize(
    ("rows", "width"),
    [(1, 1), (1, 200), (2, 1100), (7, 129), (13, 64), (97, sized(333, 133)), (400, sized(520, 20))],
)
def test_gated_products_match_float64_fused_or_spilled(core, format, rows, width, rng):
    x, gate, up, down = normal(rng, rows, 70), *normal(rng, 2, width, 70) / 4, normal(rng, 19, width)

    hidden = gated(core, format, x, gate, up)

    check_gated(hidden, core, format, x, gate, up)
    expected = multiply(core, format, hidden, down)
    for threads in THREADS:
        assert_same_bits(gated(core, format, x, gate, up, down, threads=threads), expected)
    assert_same_bits(gated(core, format, x[-1:], gate, up, down), expected[-1:])


def test_silu_holds_far_from_zero(core, format, rng):
    x = normal(rng, 6, 64) * np.float32([[0], [1e-6], [3], [10], [1e3], [1e12]])
    gate, up = normal(rng, 2, 100, 64)

    check_gated(gated(core, format, x, gate, up), core, format, x, gate, up)


def mix(core, format, x, experts, widths, ids, gates, before=None, **options):
    """Half of the chosen experts' gated sum, from the first `widths` of each, added to `before`."""
    rig = Rig(core, format)
    program = rig.program
    source, total, choices = rig.new(x.shape[1]), rig.new(x.shape[1]), rig.new(2 * ids.shape[1])
    pairs, downs = [], []
    for (gate, up, down), width in zip(experts, widths, strict=True):
        pairs += [[rig.block(matrix).take_rows(0, width)] for matrix in (gate, up)]
        downs.append([rig.block(down).take_columns(range(width))])
    hidden = program.gated("gated", source, program.weight(pairs), choices)
    inputs = {source: x, choices: np.hstack([ids.astype(np.int32).view(np.float32), gates])}
    if before is not None:
        inputs[program.partial(total)] = before
    program.add_product("down", hidden, program.weight(downs), total, 0.5, choices)
    return rig.run(inputs, total, **options)[0]


def routed(rng, rows, count, hidden=75):
    """Rows, experts, and three choices a row: always expert 2, never expert 1."""
    experts = [(*normal(rng, 2, 256, hidden) / 8, normal(rng, hidden, 256)) for _ in range(count)]
    others = [0, *range(3, count)]
    ids = np.array([rng.permutation([2, *rng.choice(others, 2, replace=False)]) for _ in range(rows)])
    return normal(rng, rows, hidden), experts, ids, rng.random((rows, 3), np.float32)


@pytest.mark.parametrize(
    ("rows", "widths"),
    [
        (1, [128] * 6),
        (2, [0, 128, 256, 72, 0, 200]),
        (13, [200, 0, 0, 128, 1, 0]),
        (sized(400, 70), [0, 64, 136, 128, 0, 40]),
        (5, [0] * 6),
    ],
)
def test_experts_sum_to_float64_with_idle_experts_and_empty_slices(core, format, rows, widths, rng):
    x, experts, ids, gates = routed(rng, rows, len(widths))
    before = normal(rng, *x.shape)
    expected, bound, sizes = np.zeros((3, *x.shape))
    for index, ((gate, up, down), width) in enumerate(zip(experts, widths, strict=True)):
        chosen, slots = np.nonzero(ids == index)
        if width and len(chosen):
            hidden = gated(core, format, x[chosen], gate[:width], up[:width])
            check_gated(hidden, core, format, x[chosen], gate[:width], up[:width])
            term, error = product(core, format, hidden, down[:, :width])
            share = 0.5 * gates[chosen, slots, None]
            expected[chosen] += share * term
            bound[chosen] += share * error
            sizes[chosen] += share * abs(term)

    fresh = mix(core, format, x, experts, widths, ids, gates)
    added = mix(core, format, x, experts, widths, ids, gates, before)

    assert_within(fresh, expected, bound + 4 * U * sizes)  # three additions
    assert_within(added, expected + before, bound + 4 * U * (sizes + abs(before)))
    for threads in THREADS[1:]:
        assert_same_bits(mix(core, format, x, experts, widths, ids, gates, threads=threads), fresh)
    assert_same_bits(mix(core, format, x[-1:], experts, widths, ids[-1:], gates[-1:]), fresh[-1:])


def test_the_order_of_a_rows_choices_does_not_matter(core, rng):
    x, experts, ids, gates = routed(rng, 9, 6)

    forward = mix(core, "int8", x, experts, [128] * 6, ids, gates)

    assert_array_equal(mix(core, "int8", x, experts, [128] * 6, ids[:, ::-1], gates[:, ::-1]), forward)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_wide_first_tasks_and_narrow_ones_sum_experts_alike(core, threads, rng):
    x, experts, ids, gates = routed(rng, 5, 6, hidden=1096)
    wide, narrow = (
        mix(core, "int8", x, experts, [128] * 6, ids, gates, threads=threads, l2_bytes=l2_bytes)
        for l2_bytes in (2 << 20, 4 << 10)
    )
    assert_same_bits(wide, narrow)
    assert abs(wide).min() > 0
