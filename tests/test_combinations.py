"""Random combinations of features. KP_COMBINATIONS sets their number; run with -s to see the errors."""

import json
import os
import random
import re
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import quantized
import tiny
from test_weights import four_bit

from kp import LLM, KpError
from kp.convert import convert

COMBINATIONS = int(os.environ.get("KP_COMBINATIONS", "10"))
# On the median row, of weights and of caches.
BOUNDS = {"int4": tiny.INT4_BOUND, "int8": tiny.INT8_BOUND, "w8a16": tiny.INT8_BOUND, "bf16": tiny.BF16_BOUND}
BOUNDS |= {"fp16": tiny.FP16_BOUND, "fp32": 1e-4}
OPTIONS = {
    "weights": [*BOUNDS],
    "kv": ["bf16", "int8", "fp32"],
    "workers": [1, 2, 3],
    "hosts": [None, None, None, ["localhost"] * 2, ["localhost"] * 2, ["localhost"] * 3],
    "placement": ["whole", "sliced"],
    "prefix_cache": [False, True],
    "cache_tokens": [384, 4096],  # in the first, requests wait and are pre-empted
    "speculate": ["auto", "off", "ngram", "mtp"],
}
PATTERN = "(ab{1,2}c?,){6}"
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 4, "maxItems": 4}
FEW = range(65, 68)  # three letters, whose runs repeat by chance
BLANKS = range(188, 221)  # a random model would fill its JSON with them
SETTINGS = [
    tiny.params(40, temperature=0),
    tiny.params(40, logit_bias=dict.fromkeys(FEW, 12.0), repetition_penalty=1.1, prompt_logprobs=0),
    tiny.params(40, logit_bias=dict.fromkeys(FEW, 12.0), top_p=0.9),
    tiny.params(100, regex=PATTERN, ignore_eos=False),
    tiny.params(100, json_schema=SCHEMA, logit_bias=dict.fromkeys(BLANKS, -100), ignore_eos=False),
]


def stored(draw, source, folder, weights):
    """A checkpoint in some number format, perhaps packed; and the floats that it stands for."""
    model = floats = source = shutil.copytree(source, folder / "plain")
    # Rounding makes an indexer swap its last choices, and among few positions a swap changes much.
    tiny.edit_json(source / "config.json", index_topk=160)
    if format := draw.choice([None, None, None, "fp8", "channel-int8", "w4a16"]):
        write = four_bit if format == "w4a16" else partial(quantized.write_pair, format=format)
        model, floats = write(source, folder)
    if draw.random() < 0.3:
        convert(model, model := folder / f"{model.name}-packed", weights=weights)
    return model, floats


def guess_among_few(llm, draw):
    """A random draft layer is never right, but a guess among the favoured letters often is."""
    speculation = llm._engine._speculation
    if run := speculation and speculation._mtp:

        def guessing(chunks):
            results = run(chunks)
            for own, result in zip(chunks, results, strict=True):
                for row in range(len(own)):
                    result["tokens"][row, 0] = draw.choice(FEW)
            return results

        speculation._mtp = guessing


def check_grammar(params, answer):
    if params.regex:
        assert re.fullmatch(PATTERN, answer.text)
    elif params.json_schema:
        assert [*map(type, json.loads(answer.text))] == [bool] * 4
    elif params.temperature == 0:
        assert all(step.logprob == max(step.top.values()) for step in answer.logprobs)
    assert answer.finish_reason == ("length" if params.ignore_eos else "stop")


@pytest.mark.parametrize("seed", range(COMBINATIONS))
def test_a_combination_is_right_or_refused_by_name(drafting, eager, tmp_path, seed):
    draw = random.Random(seed)
    name, options = draw.choice([*tiny.CONFIGS]), {key: draw.choice(one) for key, one in OPTIONS.items()}
    model, floats = stored(draw, drafting(name), tmp_path, options["weights"])
    print(f"\n{name} from {model.name}: {options}")
    if options["speculate"] == "mtp" and not name.startswith("deepseek"):
        with pytest.raises(KpError, match=r"no draft layer.*speculate"):
            LLM(model, **options)
        options["speculate"] = "auto"

    # They share prefixes, and lie on both sides of a page, of latent attention's change of form, and a span.
    text = tiny.prompt(256, seed)
    prompts = [text[: draw.randrange(n - 40, n)] + tiny.prompt(3, n) for n in (41, 90, 160, 210, 256)]
    settings = draw.sample(SETTINGS, len(SETTINGS))
    with LLM(model, **options) as llm:
        guess_among_few(llm, draw)
        requests = [*map(llm.prepare, prompts, settings, strict=True)]
        together = llm._run(requests)
        alone = [llm._run([request])[0] for request in requests]  # with other drafts, hosts and cache hits
        stats = llm.stats()

    for params, answer, again in zip(settings, together, alone, strict=True):
        assert replace(answer, usage=None) == replace(again, usage=None)
        check_grammar(params, answer)
    assert stats.held_tokens == 0 and bool(stats.accepted_tokens) == (options["speculate"] != "off")
    assert options["prefix_cache"] or not any(answer.usage.cached_tokens for answer in together + alone)
    wholes = [prompt + answer.token_ids for prompt, answer in zip(prompts, together, strict=True)]
    errors = [*map(tiny.decode_errors, together, tiny.oracle_logits(floats, wholes), strict=True)]
    formats = {options["weights"], options["kv"]}
    if "index_topk" in tiny.CONFIGS[name] and formats != {"fp32"}:
        formats.add("int8")  # as an indexer's keys usually are; any rounding makes it swap choices
    bound = max(map(BOUNDS.get, formats))
    print(f"{(worst := max(map(np.median, errors))) / bound:.2f} of the bound")
    assert worst < bound
