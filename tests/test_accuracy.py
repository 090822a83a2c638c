"""With default settings, real models are about as close to fp32 as they are in llama.cpp's Q8_0."""

import functools
from pydoc_data.topics import topics
from statistics import fmean
from unittest.mock import patch

import pytest
import torch
from tiny import GRANITE, SMOL
from torch.nn.functional import linear
from transformers import AutoModelForCausalLM, AutoTokenizer

from kp import LLM

TEXTS, TOKENS = 8, 256
Q8_BLOCK = 32
# Q8_0's divergence takes a minute to simulate and owes nothing to kp, so it is recorded, by the reference's
# mean entropy. Other texts or weights, as with another Python's help topics, have it simulated.
RECORDED = {2.52: 0.006480, 2.112: 0.003153}  # SmolLM2, Granite
MEASURED = {}  # kp's divergences, which tests share


def q8(x):
    blocks = x.reshape(-1, Q8_BLOCK)
    scales = blocks.abs().amax(1, keepdim=True).clamp_min(1e-20) / 127
    return (blocks / scales).round_().mul_(scales).reshape(x.shape)


def mean_divergence(logprobs, logits):
    """KL(reference || other) over all tokens, from a [tokens, vocabulary] of each for every text."""
    rows = (row for text in zip(logprobs, logits, strict=True) for row in zip(*text, strict=True))
    return fmean(p.exp() @ (p - q.log_softmax(-1)) for p, q in rows)  # a row stays in the CPU's cache


@torch.inference_mode()
def measure(name):
    """The texts' tokens, their logprobs in fp32, and Q8_0's divergence from those."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    texts = sorted(topics.values(), key=len, reverse=True)[:TEXTS]
    tokens = torch.tensor([tokenizer(text)["input_ids"][:TOKENS] for text in texts])
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, experts_implementation="eager")
    routers = {id(weight) for key, weight in model.named_parameters() if "router" in key}
    assert len(routers) == (model.config.num_hidden_layers if name == GRANITE else 0)

    def q8_linear(x, weight, bias=None):
        return linear(x, weight, bias) if id(weight) in routers else linear(q8(x), q8(weight), bias)

    logprobs = model(tokens, use_cache=False).logits.log_softmax(-1)
    entropy = round(-fmean(p.exp() @ p for p in logprobs.flatten(0, 1)), 3)
    if not (divergence := RECORDED.get(entropy)):
        with patch("torch.nn.functional.linear", q8_linear):
            divergence = mean_divergence(logprobs, model(tokens, use_cache=False).logits)
        print(f"\n{name}: entropy {entropy}, Q8_0 {divergence:.6f}")
    return tokens.tolist(), logprobs, divergence


@pytest.fixture(scope="module")
def reference():
    return functools.lru_cache(1)(measure)


def kp_divergence(reference, name, options):
    if (key := (name, str(options))) not in MEASURED:
        tokens, logprobs, _ = reference(name)
        with LLM(name, cache_tokens=1024, **options) as llm:
            MEASURED[key] = mean_divergence(logprobs, (torch.from_numpy(llm.logits(text)) for text in tokens))
    return MEASURED[key]


@pytest.mark.parametrize(
    ("name", "plan"),
    [
        (SMOL, {}),
        *((GRANITE, plan) for plan in ({}, {"workers": 3}, {"workers": 2, "hosts": ["localhost"] * 2})),
    ],
    ids=str,
)
def test_default_settings_are_as_accurate_as_q8_0(reference, name, plan):
    divergence, q8_divergence = kp_divergence(reference, name, plan), reference(name)[2]

    ratio = divergence / q8_divergence
    print(f"\n{name}, {plan}: KL {divergence:.5f}, Q8_0 {q8_divergence:.5f}, ratio {ratio:.3f}")
    assert ratio <= 1.1


def test_an_int8_cache_adds_little_divergence(reference):
    default, narrow = (kp_divergence(reference, GRANITE, options) for options in ({}, {"kv": "int8"}))

    print(f"\n{GRANITE}: KL {narrow:.5f} with an int8 cache, {default:.5f} with bf16")
    assert 0 < narrow - default <= 0.002


def test_int4_is_no_larger_and_no_further_than_q4_k_m(reference):
    """llama.cpp's file of Granite has 822 MB, and docs/models.md compares the two on one text."""
    tokens, logprobs, _ = reference(GRANITE)
    with LLM(GRANITE, "int4", cache_tokens=1024) as llm:
        divergence = mean_divergence(logprobs, (torch.from_numpy(llm.logits(text)) for text in tokens))
        held = sum(footprint.weights for footprint in llm.host.blueprint.footprints())

    print(f"\n{GRANITE} in int4: KL {divergence:.4f}, {held / 1e6:.0f} MB")
    assert divergence < 0.080 and held < 822e6
