"""The GPU against the CPU core and transformers. Run with -s to see the errors."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import tiny
import torch
from test_models import assert_matches, errors

from kp import LLM, KpError, SamplingParams, isa
from kp.checkpoint.config import Config
from kp.checkpoint.tensors import Checkpoint
from kp.cpu import load as cpu_load
from kp.cpu.executor import Crew
from kp.cpu.executor import Executor as CpuExecutor
from kp.cpu.layout import Capacity
from kp.cpu.layout import Layout as CpuLayout
from kp.cuda.layout import Layout, operand_of
from kp.engine.contents import Contents
from kp.numa import memory
from kp.step import Chunk

driver = pytest.importorskip("kp.cuda.driver", reason="needs the cuda extra")
try:
    driver.find_card()
except KpError as error:
    pytest.skip(f"needs an NVIDIA GPU: {error}", allow_module_level=True)

DENSE = [name for name, config in tiny.CONFIGS.items() if config["model_type"] in ("llama", "qwen2", "qwen3")]
PAGES = 64
# Steps of (first page, position, tokens, outputs): each form of product and of attention, and their edges.
STEPS = [
    [(0, 0, 1, 1)],
    [(0, 1, 700, 0), (20, 0, 17, 1)],
    [(0, 701, 1, 1)],
    [(0, 702, 3, 3), (20, 17, 5, 5)],
    [(0, 705, 9, 9)],
    [(30, 0, 30, 2), (20, 22, 2, 2)],
    [(20, 24, 1, 1), (0, 714, 70, 1), (30, 30, 33, 33)],
    [(40, 0, 128, 128)],
]


def gpu(folder, weights="fp32", **options):
    return LLM(folder, weights, device="cuda", **options)


def chunks_of(step):
    def words(values):
        return np.asarray(values, np.int32).tobytes()

    return [
        Chunk(
            words(tiny.prompt(count, at)),
            at,
            words(PAGES - 1 - np.arange(page, page + 16)),
            outputs,
            False,
            None,
        )
        for page, at, count, outputs in step
    ]


@contextmanager
def cpu_executor(program, capacity, checkpoint):
    core, affinity = isa.core(), os.sched_getaffinity(0)
    layout = CpuLayout(core, program, capacity)
    own, host, *barriers = map(memory.private, (*layout.place_caches(PAGES)[1], *[core.BARRIER_BYTES] * 2))
    for job in cpu_load.jobs(checkpoint, layout, own, host):
        job()
    crew = Crew([[min(affinity)]], *(barrier.ctypes.data for barrier in barriers), 0, 1 << 20, 0)
    executor = CpuExecutor(layout, checkpoint, PAGES, [own], host, crew)
    os.sched_setaffinity(0, affinity)
    yield executor
    executor.close()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen2", {}),
        ("qwen3", {"head_dim": 128, "hidden_size": 4200, "intermediate_size": 2200}),
        ("llama", {"hidden_size": 144, "head_dim": 256, "num_attention_heads": 18, "num_key_value_heads": 1}),
    ],
    ids=["biased", "normed-and-wide", "one-large-group"],
)
@pytest.mark.parametrize(
    ("weights", "bound"),
    [("fp32", 1e-4), ("fp16", tiny.FP16_BOUND), ("bf16", tiny.BF16_BOUND), ("w8a16", tiny.INT8_BOUND / 2)],
)
def test_each_op_matches_the_cpu_core_in_fp32(tmp_path, name, changes, weights, bound):
    from kp.cuda.executor import Executor
    from kp.cuda.load import load

    folder = tiny.write(tmp_path, name, **changes)
    config, checkpoint = Config.load(folder), Checkpoint(folder)
    exact, program = (Contents(format, "fp32", False).whole(config) for format in ("fp32", weights))
    layout = Layout(program, Capacity(1024, 128, 1024, operand_of(weights), "fp32"))
    worst = {}
    with driver.on_gpu(), cpu_executor(exact, Capacity(1024, 128, 1024, "fp32", "fp32"), checkpoint) as cpu:
        executor = Executor(layout, PAGES)
        load(checkpoint, layout, executor.memory.address, 2, iter)
        for step in STEPS:
            in_tiles = np.concatenate([[outputs < count] * count for *_, count, outputs in step])
            orders = np.argsort(in_tiles, kind="stable"), np.arange(sum(outputs for *_, outputs in step))
            theirs = ((op, views) for op, views in cpu.trace(chunks_of(step)) if op.label != "encode")
            for (op, actual), (other, views) in zip(executor.trace(chunks_of(step)), theirs, strict=True):
                assert op.label == other.label
                if actual is not None:
                    expected = views["out"][orders[op.rows]].reshape(len(actual), -1)[:, : actual.shape[1]]
                    error = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
                    assert error.max() < bound, (op.label, step)
                    worst[op.label] = max(worst.get(op.label, 0), error.max())
        executor.close()
    print(f"\n{name} in {weights}:", ", ".join(f"{label} {error:.1e}" for label, error in worst.items()))


@pytest.mark.parametrize("name", DENSE)
def test_fp32_matches_transformers(checkpoint, name):
    prompts = [tiny.prompt(length) for length in (1, 63, 250, 2200)]  # the last takes two steps
    assert_matches(name, gpu(checkpoint(name)), checkpoint(name), prompts)


@pytest.mark.parametrize(
    ("weights", "kv", "bound"),
    [
        ("int8", None, tiny.INT8_BOUND),
        ("bf16", None, tiny.BF16_BOUND),
        ("fp16", None, tiny.FP16_BOUND),
        ("fp16", "fp32", tiny.FP16_BOUND),
        ("fp32", "bf16", tiny.BF16_BOUND),
    ],
)
def test_narrow_formats_add_only_their_rounding(checkpoint, weights, kv, bound):
    llm = gpu(checkpoint("qwen3"), weights, kv=kv)
    prefill, decode = errors(llm, checkpoint("qwen3"), [tiny.prompt(100), tiny.prompt(300)], new_tokens=30)
    worst = max(map(np.median, prefill + decode))
    print(f"\nweights {weights}, kv {kv}: median row {worst:.1e}")
    assert bound / 100 < worst < bound  # the first shows that the format was used


@pytest.mark.parametrize(("dtype", "weights"), [(torch.float16, "fp16"), (torch.bfloat16, "bf16")], ids=str)
def test_a_sharded_checkpoint_is_read_exactly_and_runs_in_its_own_floats(tmp_path, dtype, weights):
    tiny.write(tmp_path, "qwen2-wide", dtype, max_shard_size="300KB")
    assert_matches(f"stored as {dtype}", gpu(tmp_path), tmp_path, [tiny.prompt(50)])
    with gpu(tmp_path, None) as llm:
        assert llm.host.blueprint.design.weights == weights


def test_an_int8_checkpoint_is_read_exactly(checkpoint, tmp_path):
    stored = shutil.copytree(checkpoint("llama-linear-tied"), tmp_path / "int8")
    tiny.edit_tensors(stored, tiny.store_as_int8)
    restored = shutil.copytree(stored, tmp_path / "fp32")
    tiny.edit_tensors(restored, tiny.restore_from_int8)
    assert_matches("stored as int8", gpu(stored), restored, [tiny.prompt(50)])


def test_int8_weights_give_the_same_in_slabs(checkpoint, monkeypatch):
    with gpu(checkpoint("llama"), "int8") as llm:
        whole = llm.logits(tiny.prompt(100))
    monkeypatch.setattr("kp.cuda.layout._WIDENED_VALUES", 128 * 192)
    monkeypatch.setattr("kp.cuda.load._PIECE_BYTES", 5000)
    with gpu(checkpoint("llama"), "int8") as llm:
        assert tiny.row_errors(llm.logits(tiny.prompt(100)), whole).max() < tiny.BF16_BOUND


SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0.3},
    {"top_k": 1},
    {"top_k": 40},
    {"top_p": 0.5, "temperature": 0.2},
    {"top_k": 500, "top_p": 0.3},
    {"min_p": 0.2},
    {"temperature": 0, "repetition_penalty": 1.7},
    {"temperature": 0, "presence_penalty": -2.0, "frequency_penalty": 0.4},
    {"top_k": 5, "logit_bias": {7: 6.0, 9: 5.5, 11: -np.inf}, "frequency_penalty": 0.5},
    {"temperature": 0, "prompt_logprobs": 3},
    {"top_k": 20, "regex": "[a-f]{3}-[0-9]{4}", "ignore_eos": False},
]


@pytest.mark.parametrize("vocab", [tiny.VOCAB, 40_001])
def test_draws_and_logprobs_are_those_of_the_cpu(tmp_path, vocab):
    tiny.add_tokenizer(tiny.write(tmp_path, "llama", vocab_size=vocab))
    answers = []
    for device in ("cpu", "cuda"):
        with LLM(tmp_path, "fp32", threads=2, device=device) as llm, ThreadPoolExecutor(4) as pool:
            ask = lambda changes: llm.generate([tiny.prompt(70)], tiny.params(12, **changes))[0]  # noqa: E731
            answers.append([*pool.map(ask, SAMPLINGS)])
    for changes, expected, actual in zip(SAMPLINGS, *answers, strict=True):
        assert actual.token_ids == expected.token_ids, changes
        steps = [one.logprobs + (one.prompt_logprobs or [None])[1:] for one in (actual, expected)]
        for ours, theirs in zip(*steps, strict=True):
            assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)
            assert [*ours.top.values()] == pytest.approx([*theirs.top.values()], abs=1e-4)
            assert len(ours.top.keys() ^ theirs.top.keys()) <= 2  # the last may be a close call


@pytest.mark.usefixtures("eager")
def test_crowds_drafts_reuse_and_preemption_leave_answers_as_they_are_alone(checkpoint):
    prompts = [tiny.prompt(70) + tiny.prompt(1 + index % 9, index) * 5 for index in range(150)]
    params = tiny.params(40, top_k=2, logprobs=None)
    with gpu(checkpoint("qwen3"), prefix_cache=False, speculate="off") as llm:
        alone = [llm.generate([prompt], params)[0].token_ids for prompt in prompts]
    with gpu(checkpoint("qwen3"), cache_tokens=3000) as llm:
        together = [completion.token_ids for completion in llm.generate(prompts, params)]
        stats = llm.stats()
    assert stats.preemptions and stats.cached_tokens and stats.accepted_tokens
    # Sums differ by 1e-6 with the batch, which can turn one of these 6,000 draws.
    assert sum(ours != theirs for ours, theirs in zip(together, alone, strict=True)) <= 1


@pytest.mark.parametrize("weights", ["fp32", "fp16", "int8"])
def test_a_request_that_overflows_fails_alone_and_spoils_no_later_one(checkpoint, tmp_path, weights):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    tiny.edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][5].fill_(np.inf))
    good, params = [[6, 7, 8]], tiny.params(8)
    with gpu(folder, weights, cache_tokens=128, prefix_cache=False) as llm:
        [before] = llm.generate(good, params)
        with pytest.raises(KpError, match="not finite"):
            llm.generate([[5] * 100], params)
        assert llm.generate(good, params)[0].logprobs == before.logprobs


def test_a_mask_and_a_bias_that_leave_nothing_are_named(drafting):
    with gpu(drafting("llama")) as llm, pytest.raises(KpError, match="forbids every token"):
        [token] = llm.tokenizer.encode("a")
        llm.generate([[1]], SamplingParams(regex="a", logit_bias={token: -np.inf}))


def test_a_cache_beyond_the_card_is_refused(checkpoint):
    with pytest.raises(KpError, match="leave room for"):
        gpu(checkpoint("llama"), cache_tokens=2**31 - 1)
