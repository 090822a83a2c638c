"""Logits against transformers', in prefill and in cached decode. Run with -s to see the errors."""

import shutil

import numpy as np
import pytest
import tiny
import torch

from kp import LLM
from kp.checkpoint.hub import locate
from kp.engine.scheduler import EXPAND_FROM

FP32_BOUND = 1e-3
# One token; around a page; both forms of latent attention; and past a span and the largest step here.
LENGTHS = (1, 63, EXPAND_FROM - 1, EXPAND_FROM, 250, 1100)
TEXT = (
    "The lighthouse keeper kept two logs: one of the ships that passed, and one of the weather. "
    "In 1887, after 23 winters, he noticed that the second predicted the first.\n"
    "def mean(xs):\n    return sum(xs) / len(xs)\n"
)


def errors(llm, oracle_folder, prompts, new_tokens=10):
    """Row errors in prefill and in decode, for each prompt. The LLM closes before the oracle loads."""
    with llm:
        prefills = [llm.logits(prompt) for prompt in prompts]
        completions = llm.generate(prompts, tiny.params(new_tokens))
    wholes = [prompt + completion.token_ids for prompt, completion in zip(prompts, completions, strict=True)]
    reversed_rows = set()
    while True:  # once, unless a sequence first goes wrong where an indexer could choose either way
        with tiny.close_calls(reversed_rows) as close:
            expected = tiny.oracle_logits(oracle_folder, wholes)
        prefill = [tiny.row_errors(a, b[: len(a)]) for a, b in zip(prefills, expected, strict=True)]
        decode = list(map(tiny.decode_errors, completions, expected, strict=True))
        wrong = (np.append(a[:-1], b) > FP32_BOUND / 10 for a, b in zip(prefill, decode, strict=True))
        firsts = {(len(rows) + 1, rows.argmax()) for rows in wrong}
        if firsts & close <= reversed_rows:
            return prefill, decode
        reversed_rows |= firsts & close


def assert_matches(label, *arguments):
    prefill, decode = (np.concatenate(rows).max() for rows in errors(*arguments))
    print(f"\n{label}: prefill {prefill:.1e}, decode {decode:.1e}")
    assert prefill < FP32_BOUND
    assert decode < FP32_BOUND


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_fp32_matches_transformers_on_tiny_models(checkpoint, name):
    llm = LLM(checkpoint(name), "fp32")
    assert llm.host.blueprint.design.capacity.step_tokens < max(LENGTHS)
    assert_matches(name, llm, checkpoint(name), [tiny.prompt(length) for length in LENGTHS])


@pytest.mark.parametrize("model", [tiny.SMOL, tiny.GRANITE])
def test_fp32_matches_transformers_on_real_models(model):
    llm = LLM(model, "fp32", max_context=256, cache_tokens=256)
    assert_matches(model, llm, locate(model), [llm.tokenizer.encode(TEXT)])


@pytest.mark.parametrize("name", ["granite", "deepseek"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sharded_half_precision_checkpoints_are_read_exactly(tmp_path, name, dtype):
    tiny.write(tmp_path, name, dtype, max_shard_size="500KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    prompts = [tiny.prompt(20), tiny.prompt(200)]
    assert_matches(f"{name} stored as {dtype}", LLM(tmp_path, "fp32"), tmp_path, prompts)


@pytest.mark.parametrize("name", ["llama-linear-tied", "granite", "deepseek"])
def test_per_channel_int8_checkpoints_are_read_exactly(checkpoint, tmp_path, name):
    stored = shutil.copytree(checkpoint(name), tmp_path / "int8")
    tiny.edit_tensors(stored, tiny.store_as_int8)
    restored = shutil.copytree(stored, tmp_path / "fp32")
    tiny.edit_tensors(restored, tiny.restore_from_int8)
    prompts = [tiny.prompt(20), tiny.prompt(200)]
    assert_matches(f"{name} stored as int8", LLM(stored, "fp32", workers=2), restored, prompts)


@pytest.mark.parametrize("name", ["llama", "granite", "deepseek"])
@pytest.mark.parametrize(
    ("weights", "kv", "bound"),
    [
        ("int8", "bf16", tiny.INT8_BOUND),
        ("int8", "fp32", tiny.INT8_BOUND),
        ("bf16", "bf16", tiny.BF16_BOUND),
        ("fp16", "fp32", tiny.FP16_BOUND),
        ("fp32", "bf16", tiny.BF16_BOUND),
        ("fp32", "int8", tiny.INT8_BOUND),
    ],
)
def test_narrow_formats_add_only_their_rounding(checkpoint, name, weights, kv, bound):
    llm = LLM(checkpoint(name), weights, kv=kv)
    prefill, decode = errors(llm, checkpoint(name), [tiny.prompt(100), tiny.prompt(300)], new_tokens=30)
    worst = max(map(np.median, prefill + decode))
    print(f"\n{name}, weights {weights}, kv {kv}: median row {worst:.1e}")
    assert bound / 100 < worst < bound  # the first shows that the format was used
