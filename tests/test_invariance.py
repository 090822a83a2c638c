"""A request's tokens and logprobs are the same bits, whatever else the engine is doing."""

from dataclasses import replace

import pytest
import tiny

from kp import LLM
from kp.engine.scheduler import Scheduler

# Around pages, the two forms of latent attention, spans and steps.
LENGTHS = [1, 2, 3, 63, 64, 65, 127, 169, 170, 171, 250, 256, 257, 520, 1100, *range(5, 90, 5)]
PROMPTS = [tiny.prompt(length, seed) for seed, length in enumerate(LENGTHS)]
PARAMS = tiny.params(16, top_p=0.9, repetition_penalty=1.1, frequency_penalty=0.2)


@pytest.fixture(scope="module", params=["granite-wide", "deepseek"])
def model(request, checkpoint):
    return checkpoint(request.param)


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, workers=1, threads=1, prefix_cache=False) as llm:
        yield llm


@pytest.fixture(scope="module")
def alone(llm):
    return one_by_one(llm, PROMPTS)


def together(llm, prompts, params=PARAMS):
    return [completion.logprobs for completion in llm.generate(prompts, params)]


def one_by_one(llm, prompts, params=PARAMS):
    return [together(llm, [prompt], params)[0] for prompt in prompts]


def test_batch_mates_and_their_order_change_nothing(llm, alone):
    assert len(PROMPTS) == 32
    assert together(llm, PROMPTS) == alone
    assert together(llm, PROMPTS[::-1]) == alone[::-1]


@pytest.mark.parametrize("threads", [2, 3])
def test_thread_count_changes_nothing(model, alone, monkeypatch, threads):
    monkeypatch.delenv("KP_SHARED_CORES")  # so that waits spin, as they do for users
    with LLM(model, workers=1, threads=threads, prefix_cache=False) as llm:
        assert together(llm, PROMPTS) == alone
        assert one_by_one(llm, PROMPTS) == alone


@pytest.mark.parametrize("placement", ["whole", "sliced"])
def test_two_workers_are_invariant_to_batch_and_threads(model, placement):
    with LLM(model, workers=2, threads=2, placement=placement, prefix_cache=False) as llm:
        alone = one_by_one(llm, PROMPTS)
        assert together(llm, PROMPTS) == alone
    with LLM(model, workers=2, threads=3, placement=placement) as llm:
        assert together(llm, PROMPTS) == alone


@pytest.mark.parametrize(
    ("earlier", "length", "cached"),
    [(150, 150, 128), (128, 128, 64), (70, 160, 64), (300, 600, 256)],
    ids=["same prompt", "every page cached", "absorbed", "expanded"],
)
def test_a_prefix_hit_changes_nothing(model, llm, earlier, length, cached):
    prompt = tiny.prompt(length)
    with LLM(model, workers=1) as caching:
        caching.generate([prompt[:earlier]], tiny.params(1))
        [hit] = caching.generate([prompt], PARAMS)
    [miss] = llm.generate([prompt], PARAMS)
    assert (hit.usage.cached_tokens, miss.usage.cached_tokens) == (cached, 0)
    assert hit.logprobs == miss.logprobs


def test_requests_that_share_a_prefix_match_those_that_run_alone(model, llm):
    # Long ones that find all but 20 tokens cached, short ones, and one that continues another's answer.
    shared = tiny.prompt(256)
    prompts = [shared[:length] + tiny.prompt(20, seed=seed) for length in (256, 128) for seed in (1, 2, 3)]
    with LLM(model, workers=1) as caching:
        [first] = caching.generate([shared], tiny.params(70))
        prompts.append(shared + first.token_ids)
        hits = caching.generate(prompts, PARAMS)
    assert [hit.logprobs for hit in hits] == [llm.generate([p], PARAMS)[0].logprobs for p in prompts]
    assert hits[0].usage.cached_tokens == 256


def test_a_prefix_shared_within_one_step_changes_nothing(model):
    prompts = [tiny.prompt(length) + tiny.prompt(9, seed) for length in (70, 200) for seed in (1, 2)]
    with LLM(model, workers=2) as caching:
        hits = caching.generate(prompts, PARAMS)
        assert [hit.usage.cached_tokens for hit in hits] == [0, 64, 0, 192]
    with LLM(model, workers=2, prefix_cache=False) as plain:
        assert [hit.logprobs for hit in hits] == together(plain, prompts)


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_pre_emption_changes_nothing(model, llm, monkeypatch, prefix_cache):
    prompts = [tiny.prompt(length, seed=1) for length in (60, 190, 120, 180, 10, 250)]
    params = replace(PARAMS, max_tokens=150)
    expected = together(llm, prompts, params)

    restarted, schedule = set(), Scheduler.schedule

    def watched(scheduler, prompt_tokens):
        work = schedule(scheduler, prompt_tokens)
        restarted.update(waiter.prompt_length for waiter in scheduler.waiting if waiter.output)
        return work

    monkeypatch.setattr(Scheduler, "schedule", watched)
    with LLM(model, workers=1, cache_tokens=640, prefix_cache=prefix_cache) as small:
        assert together(small, prompts, params) == expected
    assert min(restarted) < 170 < max(restarted)  # both forms of latent attention


def test_the_seed_alone_decides_the_draws(llm):
    def tokens(seed):
        return tuple(llm.generate([PROMPTS[3]], tiny.params(30, seed=seed, temperature=2))[0].token_ids)

    assert tokens(7) == tokens(7)
    assert len({tokens(seed) for seed in (0, 7, -1, 2**63, None, None)}) == 6
