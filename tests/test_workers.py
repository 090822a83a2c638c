"""Several workers against one. Run with -s to see the errors."""

import functools
from contextlib import ExitStack
from itertools import product

import numpy as np
import pytest
import tiny

from kp import LLM
from kp.ops import Home
from kp.plan import Shard

FP32_BOUND = 1e-4
# Absorbed; expanded, with decoding that crosses into a second span; and more than one step.
PROMPTS = [tiny.prompt(length) for length in (1, 70, 253, 1030)]


@pytest.fixture(scope="module")
def one_worker(checkpoint):
    with ExitStack() as stack:
        yield functools.cache(lambda name: stack.enter_context(LLM(checkpoint(name), "fp32", workers=1)))


def errors(llm, reference, new_tokens=6):
    """Row errors in prefill and in decode, an array for each prompt."""
    with llm:
        prefill = [tiny.row_errors(llm.logits(prompt), reference.logits(prompt)) for prompt in PROMPTS[:-1]]
        completions = llm.generate(PROMPTS, tiny.params(new_tokens))
        completions += llm.generate(PROMPTS[-1:], tiny.params(new_tokens))  # alone, its spans are shared out
    decode = [
        tiny.decode_errors(completion, reference.logits(prompt + completion.token_ids))
        for prompt, completion in zip(PROMPTS + PROMPTS[-1:], completions, strict=True)
    ]
    return prefill, decode


def assert_matches(label, llm, reference):
    prefill, decode = (np.concatenate(rows).max() for rows in errors(llm, reference))
    print(f"\n{label}: prefill {prefill:.1e}, decode {decode:.1e}")
    assert prefill < FP32_BOUND
    assert decode < FP32_BOUND


@pytest.mark.parametrize(
    ("name", "workers", "placement"),
    [
        *product(["granite-wide", "deepseek"], [2, 3], ["whole", "sliced"]),
        # Each count with both models and both placements. Sixteen leaves workers with no head or expert.
        *(("granite-wide", *plan) for plan in [(4, "sliced"), (6, "whole"), (16, "sliced")]),
        *(("deepseek", *plan) for plan in [(4, "whole"), (6, "sliced"), (16, "whole")]),
    ],
)
def test_fp32_workers_give_one_workers_logits(checkpoint, one_worker, name, workers, placement):
    llm = LLM(checkpoint(name), "fp32", workers, workers, placement=placement)
    assert len(set(llm.host.group.pids)) == workers
    assert llm.host.blueprint.layouts[-1].program.shard == Shard(workers - 1, workers, placement)
    by_head = name == "granite-wide" and workers <= 5
    assert llm.host.blueprint.layouts[0].caches[0].home is (Home.LOCAL if by_head else Home.HOST)
    assert_matches(f"{name}, {workers} workers, {placement}", llm, one_worker(name))


@pytest.mark.parametrize("name", ["llama", "granite", "granite-wide", "deepseek", "deepseek-lite"])
def test_workers_of_unequal_teams_give_one_workers_logits(checkpoint, one_worker, name):
    llm = LLM(checkpoint(name), "fp32", workers=2, threads=5)
    assert_matches(f"{name}, 2 workers, 5 threads", llm, one_worker(name))


@pytest.mark.parametrize(("workers", "placement"), [(2, "whole"), (3, "sliced"), (6, "sliced")])
@pytest.mark.parametrize("name", ["granite-wide", "deepseek"])
def test_int8_workers_stay_within_int8_rounding_of_fp32(checkpoint, one_worker, name, workers, placement):
    llm = LLM(checkpoint(name), "int8", workers, placement=placement)
    prefill, decode = errors(llm, one_worker(name), new_tokens=15)
    worst = max(map(np.median, [*prefill[1:], np.concatenate(decode)]))
    print(f"\n{name}, int8, {workers} workers, {placement}: median row {worst:.1e}")
    assert worst < tiny.INT8_BOUND
