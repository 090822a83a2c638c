"""Drafts change no answer, and the draft layer is transformers'. Run with -s to see the errors."""

import random
from array import array
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from kp import LLM, KpError, isa
from kp.convert import convert
from kp.engine.guess import Lookup
from kp.engine.scheduler import Scheduler
from kp.engine.sequence import Sequence
from kp.engine.step_cost import StepCost

FEW = dict.fromkeys(range(65, 68), 12.0)  # a bias towards three letters, whose runs repeat by chance
PROMPTS = [tiny.prompt(length) for length in (1, 60, 190)]  # answers cross pages; both forms of attention


def coach(llm, truth, seen):
    """A random draft layer is never right, so most of its guesses are replaced by truth(position)."""
    speculation, draw = llm._engine._speculation, random.Random(0)
    run = speculation._mtp

    def coached(chunks):
        results = run(chunks)
        for own, result in zip(chunks, results, strict=True):
            for row, chunk in enumerate(own):
                depth = chunk.position + 1 - llm._engine._dispatcher.schedulers[0].running[0].computed
                seen.append((depth, chunk.position, chunk.following, result["logits"][row].copy()))
                result["tokens"][row, 0] = truth(chunk.position + 2) if draw.random() < 0.8 else 7
        return results

    speculation._mtp = coached


def all_settings():
    yield tiny.params(70, temperature=0, logit_bias=FEW)
    yield tiny.params(70, temperature=0.7, top_p=0.9, logit_bias=FEW, prompt_logprobs=1)
    yield tiny.params(70, temperature=1.5, logit_bias=FEW, repetition_penalty=1.2, frequency_penalty=0.05)
    yield tiny.params(70, logit_bias=FEW, stop=["CABC", "BBBA"])
    yield tiny.params(70, regex="(ab{1,2}c?,){9}", ignore_eos=False)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("granite", {"workers": 2, "kv": "int8", "cache_tokens": 384}),  # requests are pre-empted
        ("deepseek", {"weights": "int4"}),
        ("deepseek-v32", {"workers": 3}),
        ("deepseek", {"hosts": ["localhost"] * 2}),
    ],
    ids=str,
)
def test_answers_are_those_without_drafts(drafting, eager, name, options):
    with LLM(drafting(name), speculate="off", **options) as plain, LLM(drafting(name), **options) as llm:
        assert llm.host.blueprint.design.spread.mtp == name.startswith("deepseek")
        for params in all_settings():
            for ours, theirs in zip(
                llm.generate(PROMPTS, params), plain.generate(PROMPTS, params), strict=True
            ):
                assert replace(ours, usage=None) == replace(theirs, usage=None)
                assert theirs.usage.drafted_tokens == 0
        stats = llm.stats()
        assert 0 < stats.accepted_tokens < stats.drafted_tokens and stats.held_tokens == 0

        # Pages that accepted drafts filled serve later prompts.
        longer = [PROMPTS[1] + llm.generate(PROMPTS[1:2], params := next(all_settings()))[0].token_ids]
        [hit], [fresh] = llm.generate(longer, params), plain.generate(longer, params)
        assert hit.usage.cached_tokens == 128 and hit.logprobs == fresh.logprobs


@pytest.mark.parametrize("workers", [1, 3])
@torch.no_grad()
def test_the_draft_layers_logits_are_transformers(drafting, eager, workers):
    folder, params = drafting("deepseek"), tiny.params(30)
    main = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    main._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3.*"]
    oracle, errors = MtpModel.from_pretrained(main), {}
    with LLM(folder, "fp32", workers, speculate="mtp") as llm:
        for prompt in (PROMPTS[1], tiny.prompt(1030)):  # the second takes two steps, and then hits the cache
            tokens = prompt + llm.generate([prompt], params)[0].token_ids
            run = llm._engine._speculation._mtp
            coach(llm, tokens.__getitem__, seen := [])
            [completion] = llm.generate([prompt], params)
            llm._engine._speculation._mtp = run
            assert prompt + completion.token_ids == tokens and completion.usage.accepted_tokens > 5

            states = main.model(torch.tensor([tokens])).last_hidden_state
            for depth, position, token, logits in seen[:12]:
                if depth == 0:
                    inputs, following = states[:, : position + 1], tokens[1 : position + 1]
                following = [*following, token]
                places = torch.arange(1, position + 2)[None]
                output = oracle.forward_layer(0, inputs, places, None, input_ids=torch.tensor([following]))[
                    :, -1:
                ]
                error = tiny.row_errors(logits[None], main.lm_head(output)[0].numpy())[0]
                errors[depth], inputs = max(errors.get(depth, 0), error), torch.cat([inputs, output], dim=1)
    print(f"\n{workers} workers, by depth: {errors}")
    assert sorted(errors) == [0, 1, 2] and max(errors.values()) < 1e-4


def test_a_store_keeps_the_draft_layer_and_a_checkpoint_may_lack_it(drafting, checkpoint, tmp_path, caplog):
    convert(drafting("deepseek"), tmp_path / "store")
    with LLM(tmp_path / "store", speculate="mtp") as packed, LLM(checkpoint("deepseek")) as without:
        assert packed.host.blueprint.design.spread.mtp and not without.host.blueprint.design.spread.mtp
    assert not caplog.messages  # a draft layer is not one that the config has left out
    for name, message in (
        ("deepseek", "lacks the tensors of its draft layer"),
        ("llama", "has no draft layer"),
    ):
        with pytest.raises(KpError, match=message):
            LLM(checkpoint(name), speculate="mtp")


@pytest.mark.parametrize("seed", range(20))
def test_the_longest_matches_are_the_latest_of_their_length(seed):
    tokens = random.Random(seed).choices(range(2 + seed % 4), k=1 + seed * 9)
    matches = [
        (n, end)
        for end in range(1, len(tokens))
        for n in range(1, min(end, 6) + 1)
        if tokens[end - n : end] == tokens[-n:]
    ]
    best = max(matches, default=(0, 0))[0]
    ends = [end for n, end in reversed(matches) if n == best]
    assert isa.core().longest_matches(array("i", tokens), 6) == (best, ends[:8])


def test_a_lookup_grows_bold_while_it_is_right_and_shy_when_it_is_not():
    def chance(following):
        lookup = Lookup(tokens := array("i", [*range(100), 0, 1]), isa.core().longest_matches)
        for token in following:
            tokens.append(token)
            lookup.follow()
        return next(lookup.chances()), lookup.draft(3)

    bold, draft = chance(range(2, 80))
    assert bold > 0.98 and draft == [80, 81, 82]
    assert chance(random.Random(0).sample(range(100), 60))[0] < 0.08
    assert chance([7, 9, 7, 9, 7])[1] == [9, 7, 9]


@pytest.mark.parametrize("slope", [0.1, 0.8])
def test_the_cost_of_rows_is_learnt_though_the_machine_drifts(slope):
    cost, rng, before, mood = StepCost(), np.random.default_rng(0), (1, 1.0), 1.0
    for growth in rng.choice([1, 2, 3, 5, 8], 100):
        mood *= 1.02
        seconds = growth**slope * mood * rng.uniform(0.95, 1.05) * (3 if rng.random() < 0.03 else 1)
        cost.learn(before[0], growth, seconds / before[1])
        before = growth, seconds
    assert cost.relative(np.array([2.0, 8])) == pytest.approx([2**slope, 8**slope], rel=0.1)


def test_rows_that_seem_to_save_time_do_not_make_a_draft_of_no_match(checkpoint):
    with LLM(checkpoint("llama")) as llm:
        for _ in range(50):
            llm._engine._speculation._costs[1].learn(1, 2, 0.97)
        assert len(llm.generate([[1, 2, 3]], tiny.params(9))[0].token_ids) == 9


@pytest.mark.parametrize(("pages", "length", "room"), [(1, 60, 4), (1, 65, 0), (2, 65, 0), (3, 65, 9)])
def test_a_draft_takes_no_page_that_is_scarce(pages, length, room):
    scheduler = Scheduler(pages, 64, 512, 128, reuse=False, latent=False)
    scheduler.waiting.append(sequence := Sequence(range(length - 1), lambda: None))
    scheduler.schedule(512)
    sequence.tokens.append(0)
    assert scheduler.make_room(sequence, 9) == room
