from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from kernel_reference import FLOATS, TINY, U, assert_within, normal, product
from kernel_rig import THREADS, Machine, Rig, assert_same_bits, chunk, multiply, write
from numpy.testing import assert_array_equal

from kp.ops import Home, Only, Rotary, Rows


def norm(core, x, gain, epsilon, *products, **options):
    """The norm, shown exactly by an fp32 identity; or its product with each (format, weights)."""
    rig = Rig(core)
    source = rig.new(x.shape[1])
    normed = rig.program.norm(source, rig.block(gain), epsilon)
    products = products or [("fp32", np.eye(x.shape[1], dtype=np.float32))]
    outs = [rig.program.host_linear("next", normed, [rig.block(w)], format=format) for format, w in products]
    return rig.run({source: x}, *outs, **options)


@pytest.mark.parametrize("width", [1, 15, 64, 65, 127, 128, 333, 1100])
def test_rms_norm_matches_float64_at_any_thread_count(core, width, rng):
    x = normal(rng, 7, width) * np.float32([[1], [0], [1e-30], [1e-3], [1e5], [1e15], [1]])
    x[-1, -1] = 1e4
    gain = normal(rng, width).astype(FLOATS["bf16"])
    exact = x.astype(np.float64)
    expected = exact / np.sqrt((exact**2).mean(axis=1, keepdims=True) + 1e-5) * gain.astype(np.float64)

    [actual] = norm(core, x, gain, 1e-5)

    # The root halves the width + 3 roundings under it; four follow.
    assert_within(actual, expected, ((width + 3) / 2 + 5) * U * abs(expected) + TINY)
    for threads in THREADS[1:]:
        assert_same_bits(norm(core, x[-1:], gain, 1e-5, threads=threads)[0], actual[-1:])


def test_one_norm_feeds_products_of_two_formats(core, format, rng):
    x, gain, w = normal(rng, 5, 333), normal(rng, 333), normal(rng, 20, 333)
    [normed] = norm(core, x, gain, 1e-6)

    for formats in [(format, "fp32"), ("int8", format)]:
        results = norm(core, x, gain, 1e-6, *((each, w) for each in formats), threads=2)

        for each, actual in zip(formats, results, strict=True):
            assert_same_bits(actual, multiply(core, each, normed, w))


def test_a_norm_that_overflows_is_not_taken_for_zeros(core, format, rng):
    x = normal(rng, 2, 100) * np.float32([[1e25], [1]])

    [actual] = norm(core, x, normal(rng, 100), 1e-6, (format, normal(rng, 20, 100)))

    assert np.isnan(actual[0]).all()
    assert np.isfinite(actual[1]).all()


@pytest.mark.parametrize("width", [1, 16, 37])
@pytest.mark.parametrize("table", ["bf16", "fp16", "fp32"])
def test_embedding_scales_the_tokens_rows(core, table, width, rng):
    values = normal(rng, 50, width).astype(FLOATS[table])
    tokens = [49, 0, 7, 7, 31]
    rig = Rig(core)
    out = rig.program.embed(rig.block(values), 12.0)
    chunks = [chunk(core, 2, tokens=tokens[:2]), chunk(core, 3, 9, tokens=tokens[2:])]

    [actual] = rig.run({}, out, chunks=chunks, table=table, threads=2)

    expected = 12 * values[tokens].astype(np.float64)
    assert_within(actual, expected, U * abs(expected))


def test_angles_are_exact_at_distant_positions(core):
    frequencies = 1e4 ** -(np.arange(9) / 9)
    positions = np.array([0, 1, 4095, 163_839, 2**24 + 1])
    rig = Rig(core)
    out = rig.program.angles(Rotary(tuple(frequencies), 1.37), Rows.TOKENS)

    [actual] = rig.run({}, out, chunks=[chunk(core, 1, int(at)) for at in positions], threads=3)

    angles = positions[:, None] * frequencies
    expected = 1.37 * np.hstack([np.cos(angles), np.sin(angles)])
    assert_within(actual, expected, 2 * U * abs(expected))  # doubles, rounded once


@pytest.mark.parametrize("home", [Home.LOCAL, Home.HOST])
def test_output_rows_are_the_last_of_their_chunks(core, home, rng):
    x = normal(rng, 12, 37)
    rig = Rig(core)
    source = rig.new(37, home=home)
    chunks = [chunk(core, 4, outputs=1), chunk(core, 3), chunk(core, 5, outputs=3, expanded=True)]

    [actual] = rig.run({source: x}, rig.program.outputs_of(source), chunks=chunks, threads=3)

    assert_array_equal(actual, x[[3, 9, 10, 11]])


def test_a_copy_keeps_to_its_columns_heads_and_rows(core, rng):
    x = normal(rng, 5, 2, 10)
    rig = Rig(core)
    source, out = rig.new(20).split(10), rig.new(27).split(9)
    rig.program.copy(source.columns(3, 10), out.some(range(1, 3)).columns(1, 8), Only.ABSORBED)

    [actual] = rig.run({source: x}, out, chunks=[chunk(core, 3), chunk(core, 2, expanded=True)], threads=2)

    expected = np.full((5, 3, 9), np.nan)
    expected[:3, 1:, 1:8] = x[:3, :, 3:]
    assert_array_equal(actual, expected.reshape(5, -1))


@pytest.mark.parametrize(("workers", "threads"), [(2, 1), (3, 2)])
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (1, 700), (5, 129)])
def test_workers_parts_are_summed_in_their_order(core, workers, threads, rows, width, rng):
    before, *parts = normal(rng, 1 + workers, rows, width)
    machine = Machine(core, workers, threads, 1 << 20, 1 << 20)

    def work(worker):
        rig = Rig(core, worker=worker, workers=workers)
        residual = rig.new(width, home=Home.HOST)
        part = rig.keep(rig.program.partial(residual))
        rig.program._started.add(part.buffer)  # the test writes it, and no op
        rig.program.reduce(part, residual)
        inputs = {part: parts[worker]} | ({} if worker else {residual: before})
        return rig.run(inputs, residual, machine=machine)[0]

    with ThreadPoolExecutor(workers) as pool:
        for actual in pool.map(work, range(workers)):
            assert_same_bits(actual, sum(parts, before))


def test_a_trace_shows_each_ops_result_and_ends_as_a_run_does(core, rng):
    table, first, second = normal(rng, 30, 70), normal(rng, 90, 70), normal(rng, 11, 90)
    rig = Rig(core, "int8")
    program = rig.program
    middle = program.linear("first", program.embed(rig.block(table), 1.0), [rig.block(first)])
    program.results["out"] = out = program.linear("second", middle, [rig.block(second)])
    chunks = [chunk(core, 3, tokens=[4, 29, 0])]

    with rig.start(3, threads=2) as executor:
        seen = {op.label: views["out"][:, 0].copy() for op, views in executor.trace(chunks)}
        write(executor, out, np.zeros((3, 11)))
        executor.run(chunks)
        assert_same_bits(executor.view(out)[:, 0], seen["second"])
        assert set(executor.take_profile()) == set(seen)

    assert_array_equal(seen["embed"], table[[4, 29, 0]])
    assert_within(seen["first"], *product(core, "int8", seen["embed"], first))
    assert_within(seen["second"], *product(core, "int8", seen["first"], second))


def test_a_step_that_does_not_fit_is_refused(core):
    rig = Rig(core)
    rig.program.outputs_of(rig.new(8))
    steps = [
        [chunk(core, 5)],
        [chunk(core, 0)],
        [chunk(core, 2, outputs=2)],
        [chunk(core, 1, outputs=2)],
        [chunk(core, 2, core.PAGE - 1, pages=[0])],
        [chunk(core, 1, expanded=True), chunk(core, 1)],
    ]

    with rig.start(4, outputs=1) as executor:
        for chunks in steps:
            with pytest.raises(ValueError, match="chunk"):
                executor.run(chunks)
