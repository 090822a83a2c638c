import numpy as np
import pytest
from kernel_reference import U, assert_within, exp_error, normal
from kernel_rig import THREADS, Rig, assert_same_bits, chunk, int32_bytes, sized
from numpy.testing import assert_array_equal

from kp.ops import Home, Rows
from kp.request import MAX_LOGPROBS
from kp.step import Sampling

DRAWS = 4000
NEUTRAL = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "seed": 0,
    "logprobs": -1,
    "given_logprobs": 0,
    "prompt_length": 0,
}


def request(core, count=1, position=0, history=(), bias=None, given=(), allowed=(), **settings):
    """A chunk that samples `count` rows. With a history, they are its last positions."""
    bias = bias or {}
    values = np.float32(list(bias.values())).tobytes()
    sampling = Sampling(NEUTRAL | settings, int32_bytes(list(bias)), values)
    masks = (np.packbits(np.pad(flags, (0, -len(flags) % 32)), bitorder="little") for flags in allowed)
    sampling = sampling._replace(given=int32_bytes(given), masks=tuple(mask.tobytes() for mask in masks))
    if history:
        return chunk(core, len(history), tokens=history, outputs=count, sampling=sampling)
    return chunk(core, count, position, outputs=count, sampling=sampling)


def sample(core, logits, chunks, **options):
    """Tokens and logprobs: for each row the one drawn, then the likeliest."""
    logits = np.broadcast_to(logits, (sum(c.outputs for c in chunks), logits.shape[-1]))
    rig = Rig(core)
    source = rig.new(logits.shape[1], Rows.OUTPUTS, Home.HOST)
    rig.program.sample(source)
    results = (rig.program.results[name] for name in ("tokens", "logprobs"))
    tokens, logprobs = rig.run({source: logits}, *results, chunks=chunks, **options)
    return tokens.view(np.int32), logprobs


def adjusted(logits, history=(), bias=None, **settings):
    s = NEUTRAL | settings
    logits = logits.astype(np.float64)
    for token, value in (bias or {}).items():
        logits[token] += value
    for token in set(history):
        logits[token] *= s["repetition_penalty"] ** (-1 if logits[token] > 0 else 1)
        if count := history[s["prompt_length"] :].count(token):
            logits[token] -= s["presence_penalty"] + count * s["frequency_penalty"]
    return logits


def distribution(logits, **settings):
    """vLLM's order. Each filter sees what the last one left, and keeps ties with its last token."""
    s = NEUTRAL | settings
    logits = adjusted(logits, **settings)
    p = np.exp((logits - logits.max()) / s["temperature"])
    p[p < s["min_p"]] = 0
    if 0 < s["top_k"] < len(p):
        p[p < np.sort(p)[-s["top_k"]]] = 0
    if s["top_p"] < 1:
        falling = np.sort(p)[::-1]
        p[p < falling[np.searchsorted(falling.cumsum(), s["top_p"] * p.sum())]] = 0
    return p / p.sum()


def check_draws(tokens, p):
    counts, expected = np.bincount(tokens, minlength=len(p)), len(tokens) * p
    assert not counts[p == 0].any()
    common = expected >= 20  # each is missed with a chance of e^-20
    assert counts[common].all()
    # Rare tokens are pooled, in order, into bins of about that size.
    rare = np.where(common, 0, expected).cumsum()
    bins = np.where(common, np.arange(len(p)), len(p) + np.minimum(rare // 20, max(rare[-1] // 20 - 1, 0)))
    counts, expected = (np.bincount(bins.astype(int), each) for each in (counts, expected))
    counts, expected = counts[expected > 0], expected[expected > 0]
    # Laurent and Massart: chi-square with k degrees exceeds k + 2 sqrt(k x) + 2 x with a chance below e^-x.
    k, x = len(expected) - 1, 14
    assert ((counts - expected) ** 2 / expected).sum() <= k + 2 * np.sqrt(k * x) + 2 * x


def peaked(rng, vocab=603):
    """Twenty likely tokens, the first and the last among them, above a long tail."""
    logits = normal(rng, vocab) / 2 - 6
    likely = [vocab - 1, 0, *rng.choice(np.arange(1, vocab - 1), 18, replace=False).tolist()]
    logits[likely] = np.linspace(1, -1.5, 20)
    return logits, likely


@pytest.mark.parametrize("vocab", [1, 2, 15, 16, 17, 63, 65, 257, 4099])
def test_greedy_takes_the_first_largest_logit(core, vocab, rng):
    logits = normal(rng, 40, vocab) - 10  # below any padding of zeros
    logits[20:] = logits[20:].round()
    logits[0, -1], logits[1] = -1, -3

    tokens, _ = sample(core, logits, [request(core, 40, temperature=0)], threads=2)

    assert_array_equal(tokens[:, 0], logits.argmax(axis=1))


@pytest.mark.parametrize("vocab", [1, 9, 17, 48, 100, 257])
def test_the_peak_is_found_in_any_lane(core, vocab):
    tokens, _ = sample(core, 500 * np.eye(vocab, dtype=np.float32) - 900, [request(core, vocab)])

    assert_array_equal(tokens[:, 0], np.arange(vocab))


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0.5}, {"temperature": 3.0}, {"top_k": 603}, {"top_k": 2**31}], ids=str
)
def test_draws_follow_the_softmax(core, settings, rng):
    logits, _ = peaked(rng)

    tokens, _ = sample(core, logits, [request(core, DRAWS, seed=1, **settings)])

    check_draws(tokens[:, 0], distribution(logits, **settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 1},
        {"top_k": 7},
        {"top_k": 20},  # beyond the first, rough cut
        {"top_p": 0.0},
        {"top_p": 0.5},
        {"top_p": 0.85},
        {"min_p": 0.3},
        {"min_p": 1.0},
        {"top_k": 10, "top_p": 0.7},
        {"top_k": 15, "min_p": 0.5},
        {"min_p": 0.2, "top_p": 0.8},
        {"temperature": 2.0, "min_p": 0.35, "top_k": 12, "top_p": 0.9},
        {"temperature": 0.5, "top_p": 0.9},
    ],
    ids=str,
)
def test_filters_keep_exactly_their_tokens_in_proportion(core, settings, rng):
    logits, _ = peaked(rng)
    p = distribution(logits, **settings)

    tokens, _ = sample(core, logits, [request(core, DRAWS, seed=2, **settings)])

    assert_array_equal(np.unique(tokens[:, 0]), np.flatnonzero(p))
    check_draws(tokens[:, 0], p)


@pytest.mark.parametrize(
    "settings", [{"top_k": 300}, {"top_p": 0.97}, {"top_k": 500, "top_p": 0.99}], ids=str
)
def test_filters_reach_into_the_tail(core, settings, rng):
    logits, _ = peaked(rng)

    tokens, _ = sample(core, logits, [request(core, DRAWS, seed=3, **settings)])

    check_draws(tokens[:, 0], distribution(logits, **settings))


@pytest.mark.parametrize("settings", [{"top_k": 2}, {"top_p": 0.5}], ids=str)
def test_ties_with_the_last_token_kept_are_kept(core, settings):
    tokens, _ = sample(core, np.float32([1, 0, 2, 1, 0, 1]), [request(core, 500, **settings)])

    assert set(tokens[:, 0]) == {0, 2, 3, 5}


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 3.0},
        {"repetition_penalty": 0.4},
        {"presence_penalty": 1.5},
        {"frequency_penalty": -0.5},
        {"repetition_penalty": 2.0, "presence_penalty": -1.0, "frequency_penalty": 0.7},
    ],
    ids=str,
)
def test_bias_and_then_penalties_shape_the_draws(core, settings, rng):
    logits, likely = peaked(rng, 70)
    prompt, output = [likely[i] for i in (0, 0, 1, 15, 19)], [likely[i] for i in (1, 2, 2, 2, 16, 3)]
    bias = {likely[4]: -np.inf, likely[19]: 3.0, likely[3]: -1.5}  # the last two change signs
    settings = settings | {"history": prompt + output, "prompt_length": len(prompt), "bias": bias}
    many = normal(rng, 300, 70) / 2 + logits

    drawn, _ = sample(core, logits, [request(core, seed=seed, **settings) for seed in range(DRAWS)])
    greedy, _ = sample(core, many, [request(core, temperature=0, **settings)] * len(many))

    check_draws(drawn[:, 0], distribution(logits, **settings))
    assert_array_equal(greedy[:, 0], [adjusted(row, **settings).argmax() for row in many])


def test_penalties_count_only_the_tokens_up_to_each_row(core):
    chunks = [request(core, 4, history=[0, 1, 2, 3], temperature=0, presence_penalty=2.0)]

    tokens, _ = sample(core, -np.arange(6, dtype=np.float32) / 10, chunks)

    assert tokens[:, 0].tolist() == [1, 2, 3, 4]


def test_a_draw_depends_on_its_seed_and_position_alone(core, rng):
    logits = normal(rng, 60, 300)
    settings = {"seed": 2**64 - 1, "top_p": 0.9, "logprobs": 3}
    expected = sample(core, logits, [request(core, 60, 100, **settings)])
    order = rng.permutation(60)
    mates = [request(core, history=[5, 6], repetition_penalty=2.0, top_k=4), chunk(core, 1, outputs=1)]
    chunks = mates + [request(core, 1, 100 + int(row), **settings) for row in order]

    for threads in THREADS:
        actual = sample(core, logits[[0, 0, *order]], chunks, threads=threads)

        for part, whole in zip(actual, expected, strict=True):
            assert_same_bits(part[2:, :4], whole[order, :4])


def test_neighbouring_seeds_and_positions_draw_independently(core):
    first, second = (
        sample(core, np.zeros(8, np.float32), [request(core, DRAWS + 1, seed=seed)])[0][:, 0]
        for seed in (7, 8)
    )

    for a, b in [(first, second), (first[1:], second[:-1]), (first[:-1:2], first[1::2])]:
        check_draws(8 * a + b, np.full(64, 1 / 64))


@pytest.mark.parametrize("count", [0, 1, 5, MAX_LOGPROBS])
@pytest.mark.parametrize("vocab", [3, 65, sized(129_280, 4099)])
def test_logprobs_are_the_models_own_before_any_setting(core, vocab, count, rng):
    logits = normal(rng, 4, vocab) * np.float32([[1], [4], [30], [2]])
    logits[3] = logits[3].round() - 1000  # ties
    settings = {"temperature": 0.7, "top_k": 2, "bias": {1: 500.0}, "repetition_penalty": 1.2}

    tokens, logprobs = sample(core, logits, [request(core, history=[1, 2], logprobs=count, **settings)] * 4)

    stop = 1 + min(count, vocab)
    assert_array_equal(tokens[:, 1:stop], np.argsort(-logits, axis=1, kind="stable")[:, : stop - 1])
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    exact = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    expected = np.take_along_axis(exact, tokens[:, :stop], axis=1)
    # The total has its exponentials' mean error and fp32 sums of 256 terms; three roundings follow.
    total = (np.exp(exact) * exp_error(shifted)).sum(axis=1, keepdims=True) + min(vocab, 256) * U
    assert_within(logprobs[:, :stop], expected, total + 4 * U * abs(expected))


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_fail_their_row_alone(core, value, temperature, rng):
    logits = normal(rng, 38, 37)
    logits[np.arange(37), np.arange(37)] = value

    tokens, _ = sample(core, logits, [request(core, 38, temperature=temperature, logprobs=2)])

    assert (tokens[:37, 0] == -1).all()
    assert 0 <= tokens[37, 0] < 37


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 1e-6}, {"temperature": 1e6}, {"top_k": 3}, {"top_p": 0.9}], ids=str
)
def test_the_largest_finite_logits_still_sample(core, settings):
    tokens, _ = sample(core, np.float32([-3e38, 0, 3e38, 1e30, -1]), [request(core, 50, **settings)])

    assert (tokens[:, 0] == 2).all()


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("vocab", [31, 64, 301])
def test_each_row_obeys_its_own_mask_as_it_would_a_bias(core, vocab, temperature):
    rng = np.random.default_rng(vocab)
    logits = np.float32(rng.standard_normal((40, vocab)))
    allowed = rng.random((40, vocab)) < np.linspace(0, 1.2, 40)[:, None]
    allowed[0, -1] = allowed[1:, 5] = True
    settings = {"temperature": temperature, "top_k": 9, "logprobs": 2}
    bias = [dict.fromkeys(np.flatnonzero(~row).tolist(), -np.inf) for row in allowed]
    expected = sample(core, logits, [request(core, 1, i, bias=bias[i], **settings) for i in range(40)])
    tokens, logprobs = sample(core, logits, [request(core, 40, allowed=allowed, **settings)])
    assert allowed[range(40), tokens[:, 0]].all()
    assert_array_equal(tokens[:, :3], expected[0][:, :3])
    assert_array_equal(logprobs[:, :3], expected[1][:, :3])


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_row_with_nothing_to_choose_says_so(core, temperature):
    chunks = [request(core, allowed=[np.arange(40) == 7], bias={7: -np.inf}, temperature=temperature)]
    assert sample(core, np.zeros((1, 40), np.float32), chunks)[0][0, 0] == -2


def test_given_tokens_are_scored_and_later_rows_are_drawn(core):
    logits = np.float32(np.random.default_rng(0).standard_normal((5, 301)))
    chunks = [request(core, 5, given=[300, 0, 17, 17], bias={9: 100}, given_logprobs=1, logprobs=0)]
    tokens, logprobs = sample(core, logits, chunks)
    assert tokens[:, 0].tolist() == [300, 0, 17, 17, 9]
    assert_array_equal(tokens[:4, 1], logits[:4].argmax(axis=1))
    exact = logits - np.log(np.exp(logits.astype(np.float64)).sum(axis=1, keepdims=True))
    assert np.abs(logprobs[:, 0] - exact[range(5), tokens[:, 0]]).max() < 1e-5  # a few roundings below 16
