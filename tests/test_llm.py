"""How the library behaves: ending, streaming, threads, lifetime, and bad input."""

import gc
import json
import os
import pickle
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from queue import SimpleQueue

import numpy as np
import pytest
import tiny
from scripted import parsed, tool, write_tokenizer

from kp import LLM, ContextError, KpError, SamplingParams
from kp.checkpoint.config import Config
from kp.engine.host import Host

PROMPT = tiny.prompt(10)
CHAT = [{"role": "user", "content": "Hello 中文"}]
CONTEXT = 512
EOS = 256


@pytest.fixture(scope="module")
def model(checkpoint, tmp_path_factory):
    folder = shutil.copytree(checkpoint("llama"), tmp_path_factory.mktemp("chat") / "model")
    tiny.add_tokenizer(folder)
    return folder


@pytest.fixture
def copy(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, max_context=CONTEXT) as llm:
        yield llm


@contextmanager
def refused(cause):
    """One line, with the cause and then a remedy."""
    with pytest.raises(KpError, match=cause) as caught:
        yield
    assert re.fullmatch(r"[^\n]+; [^\n]+\.", str(caught.value))


def letters(llm, max_tokens, **changes):
    """Parameters under which every token is a letter."""
    bias = dict.fromkeys(llm.tokenizer.encode("abcdefghijklmnopqrstuvwxyz"), 100)
    return tiny.params(max_tokens, logit_bias=bias, **changes)


def test_a_real_model_answers_and_ends_its_turn():
    with LLM(tiny.SMOL, max_context=256, cache_tokens=256) as llm:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        answer = llm.chat(question, SamplingParams(max_tokens=100, temperature=0))
        params = SamplingParams(temperature=0, regex="The capital of France is (Lyon|Paris|Rome)")
        assert llm.chat(question, params).text == "The capital of France is Paris"
    assert "Paris" in answer.text and "<|" not in answer.text
    assert answer.finish_reason == "stop"


def test_completions_keep_the_prompts_order_and_count_tokens(llm):
    prompts = [tiny.prompt(300), "text", np.array(PROMPT), (1,)]
    completions = llm.generate(prompts, tiny.params(5))
    assert [completion.usage.prompt_tokens for completion in completions] == [300, 4, 10, 1]
    for completion in completions:
        assert (completion.finish_reason, completion.usage.completion_tokens) == ("length", 5)
        assert completion.text == llm.tokenizer.decode(completion.token_ids)
        assert [step.token_id for step in completion.logprobs] == completion.token_ids
    assert llm.generate([]) == []


def test_greedy_takes_the_largest_logit(llm):
    [completion] = llm.generate([PROMPT], tiny.params(20, temperature=0))
    logits = llm.logits(PROMPT + completion.token_ids[:-1])
    assert (logits.dtype, logits.shape) == (np.float32, (29, tiny.VOCAB))
    assert logits[9:].argmax(axis=1).tolist() == completion.token_ids


def test_penalties_see_the_whole_history_without_its_being_resent(llm, monkeypatch):
    prompt, step, sizes = tiny.prompt(150, seed=9), llm.host.step, []
    llm.generate([prompt], tiny.params(1))  # with no penalties, and two pages stay cached
    monkeypatch.setattr(
        llm.host, "step", lambda chunks: sizes.append(len(pickle.dumps(chunks))) or step(chunks)
    )
    params = tiny.params(60, temperature=0, repetition_penalty=3.0, frequency_penalty=0.5)
    [answer] = llm.generate([prompt], params)
    assert answer.usage.cached_tokens == 128 and max(sizes) < 4 * len(prompt)

    for count, logits in enumerate(llm.logits(prompt + answer.token_ids)[len(prompt) - 1 : -1]):
        said = answer.token_ids[:count]
        seen = np.unique(prompt + said)
        logits[seen] *= np.where(logits[seen] > 0, 1 / 3, 3)
        assert (logits - 0.5 * np.bincount(said, minlength=len(logits))).argmax() == answer.token_ids[count]


def test_a_stop_string_that_spans_tokens_cuts_the_text(llm):
    text = llm.chat(CHAT, letters(llm, 40)).text
    params = letters(llm, 40, stop=["never!", text[20:25]])
    completion = llm.chat(CHAT, params)
    assert (completion.text, completion.finish_reason, len(completion.token_ids)) == (text[:20], "stop", 25)
    assert "".join(piece.text for piece in llm.stream(CHAT, params)) == text[:20]


def test_a_stop_token_is_listed_but_not_shown(llm):
    free = llm.chat(CHAT, letters(llm, 40))
    end = free.token_ids.index(free.token_ids[8])
    completion = llm.chat(CHAT, letters(llm, 40, stop_token_ids=[free.token_ids[end]]))
    assert (completion.token_ids, completion.text) == (free.token_ids[: end + 1], free.text[:end])
    assert completion.finish_reason == "stop"


def test_every_configured_end_token_ends_an_answer_unless_ignored(copy):
    tiny.edit_json(copy / "config.json", eos_token_id=5)
    tiny.edit_json(copy / "generation_config.json", eos_token_id=[6, 7])
    with LLM(copy) as llm:
        for token in (5, 6, 7, EOS):
            params = SamplingParams(max_tokens=3, logit_bias={token: 100})
            [ended] = llm.generate([PROMPT], params)
            assert (ended.token_ids, ended.text, ended.finish_reason) == ([token], "", "stop")
            [ignored] = llm.generate([PROMPT], replace(params, ignore_eos=True))
            assert (ignored.token_ids, ignored.finish_reason) == ([token] * 3, "length")


def test_unset_parameters_come_from_the_generation_config(copy, llm):
    tiny.edit_json(copy / "generation_config.json", top_k=1)
    with LLM(copy) as narrow:
        [completion] = narrow.generate([PROMPT], tiny.params(20))
    assert completion.token_ids == llm.generate([PROMPT], tiny.params(20, temperature=0))[0].token_ids


@pytest.mark.parametrize(("room", "max_tokens"), [(1, None), (12, None), (12, 10**12)])
def test_a_filled_context_ends_with_length(llm, room, max_tokens):
    [completion] = llm.generate([tiny.prompt(CONTEXT - room)], tiny.params(max_tokens))
    assert (completion.finish_reason, completion.usage.total_tokens) == ("length", CONTEXT)


def test_a_request_may_fill_the_whole_cache(model):
    with LLM(model, cache_tokens=128) as llm:
        completions = llm.generate([PROMPT, tiny.prompt(127), [1]], tiny.params(None))
        assert [completion.usage.total_tokens for completion in completions] == [128] * 3
        assert len(llm.logits(tiny.prompt(128))) == 128


@pytest.mark.parametrize("seed", range(5))
def test_a_stream_joins_to_the_chat(llm, seed):
    params = tiny.params(100, seed=seed, ignore_eos=False, stop="e!")
    *pieces, last = llm.stream(CHAT, params)
    completion = llm.chat(CHAT, params)
    assert "".join(piece.text for piece in [*pieces, last]) == completion.text
    assert last.completion == completion
    assert all(piece.text and not piece.completion for piece in pieces)


def submitted(llm, request, on_piece=lambda piece: None, stream=True):
    """All that a request's callbacks get, the last being its completion or its error."""
    events = SimpleQueue()
    llm.submit(request, lambda piece: (on_piece(piece), events.put(piece)), events.put, stream)
    seen = [events.get(timeout=30)]
    while not (isinstance(seen[-1], Exception) or seen[-1].completion):
        seen.append(events.get(timeout=30))
    return seen


def test_a_request_runs_many_times_and_its_pieces_join_to_its_completion(llm):
    request = llm.prepare(CHAT, tiny.params(30))
    assert llm.tokenizer.decode(request.token_ids) == "user: Hello 中文\nassistant:"
    [whole], pieces = submitted(llm, request, stream=False), submitted(llm, request)
    assert pieces[-1].completion == whole.completion and len(pieces) > 1
    for name in ("token_ids", "logprobs"):
        joined = [item for piece in pieces for item in getattr(piece, name)]
        assert joined == getattr(whole, name) == getattr(whole.completion, name)
    assert submitted(llm, request.with_seed(2))[-1].completion.token_ids != whole.token_ids


def test_a_callback_that_raises_fails_its_own_request_alone(llm, caplog):
    request = llm.prepare(CHAT, letters(llm, 30))
    other = llm.stream(CHAT, letters(llm, 30))
    first = next(other)
    [error] = submitted(llm, request, lambda piece: 1 / 0)
    assert isinstance(error, ZeroDivisionError)
    llm.submit(request, lambda piece: 1 / 0, pytest.fail, stream=False)
    assert first.text + "".join(piece.text for piece in other) == llm.chat(CHAT, request.params).text
    assert "ZeroDivisionError" in caplog.text


def test_a_request_cannot_reach_the_kernels_unchecked(llm, model):
    bias = {1: 100}
    request = llm.prepare(PROMPT, tiny.params(2, logit_bias=bias))
    bias[10**9] = 1
    assert submitted(llm, request)[-1].completion.token_ids == [1, 1]
    with LLM(model, max_context=8) as small:
        with refused("not made for this LLM"):
            submitted(small, request)
        with pytest.raises(ContextError, match=r"10 tokens.* 8 tokens"):
            small.prepare(PROMPT)


@pytest.mark.parametrize(("length", "max_tokens"), [(1, 0), (2, 1), (129, 3), (300, 0), (CONTEXT, 0)])
def test_prompt_logprobs_are_those_of_the_logits(llm, length, max_tokens):
    prompt = tiny.prompt(length)
    logits = llm.logits(prompt).astype(np.float64)  # this also fills the prefix cache
    exact = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    params = tiny.params(max_tokens, prompt_logprobs=2, repetition_penalty=1.5)
    [scored] = llm.generate([prompt], params)
    first, *steps = scored.prompt_logprobs
    assert first is None and [step.token_id for step in steps] == prompt[1:]
    for step, row in zip(steps, exact, strict=False):
        assert list(step.top) == np.argsort(-row)[:2].tolist()
        assert abs(step.logprob - row[step.token_id]) < 1e-5  # a few fp32 roundings of numbers below 16
    assert (len(scored.token_ids), scored.finish_reason) == (max_tokens, "length")
    if max_tokens:
        assert scored.logprobs == llm.generate([prompt], replace(params, prompt_logprobs=None))[0].logprobs


def test_grammars_hold_in_a_batch_across_workers_and_pre_emption(copy):
    schema = {"properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}
    with LLM(write_tokenizer(copy, "KIMI", "</think>"), workers=2, cache_tokens=256) as llm:
        params = SamplingParams(regex="[a-c]{90}!", seed=1, prompt_logprobs=0)
        prompts = [tiny.prompt(50, seed) for seed in range(4)]
        together = llm.generate(prompts, params)
        assert all(re.fullmatch("[a-c]{90}!", answer.text) for answer in together)
        assert together == [llm.generate([prompt], params)[0] for prompt in prompts]
        assert set(
            json.loads(llm.chat(CHAT, SamplingParams(json_schema=schema | {"type": "object"})).text)
        ) == {"on"}
        with refused("logit_bias forbids every token"):
            llm.chat(CHAT, SamplingParams(regex="a", logit_bias={llm.tokenizer.encode("a")[0]: -np.inf}))
    with LLM(copy) as llm:
        tools = [tool("set", schema)]
        answer = llm.chat(CHAT, tools=tools, tool_choice="required", parallel_tool_calls=False)
        assert parsed(answer) in ([("set", {"on": True})], [("set", {"on": False})])
        with refused("need the chat template"):
            llm.stream("text", tools=tools)


@pytest.fixture
def turnstile(llm, monkeypatch):
    """Each step waits for an item in this queue. Also returns the steps' sizes in chunks."""
    permits, sizes, step = SimpleQueue(), [], llm.host.step

    def held(chunks):
        sizes.append(len(chunks[0]))
        permits.get(timeout=30)
        return step(chunks)

    monkeypatch.setattr(llm.host, "step", held)
    return permits, sizes


def test_closing_a_stream_cancels_it(llm, turnstile):
    permits, sizes = turnstile
    stream = llm.stream(CHAT, letters(llm, None))
    permits.put(None)
    assert next(stream).text
    stream.close()
    for _ in range(CONTEXT):
        permits.put(None)
    llm.generate([PROMPT], tiny.params(5))
    assert set(sizes) == {1} and len(sizes) <= 1 + 1 + 5  # one step may have been under way


def test_threads_share_an_llm_and_get_their_own_answers(llm):
    def work(seed):
        prompt, params = tiny.prompt(5 + seed), tiny.params(30, seed=seed)
        streamed = "".join(piece.text for piece in llm.stream(CHAT, params))
        return llm.generate([prompt], params), llm.logits(prompt).tobytes(), streamed

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(16))) == list(map(work, range(16)))


def test_an_llm_outlives_the_thread_that_made_it(model, llm):
    with ThreadPoolExecutor(1) as pool:
        made = pool.submit(LLM, model)
    with made.result() as orphan:
        assert np.array_equal(orphan.logits(PROMPT), llm.logits(PROMPT))


def test_a_script_needs_no_main_guard_no_close_and_no_torch(model, python, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\n"
        "from kp import LLM\n"
        "llm = LLM(sys.argv[1], workers=2)\n"
        "print(llm.logits([1, 2]).shape, {'torch', 'transformers', 'mpi4py'} & set(sys.modules))\n"
    )
    process = python(script, model)
    # Workers inherit stderr, so it ends only when they have.
    assert process.communicate(timeout=60) == (f"(2, {tiny.VOCAB}) set()\n", "")
    assert process.returncode == 0


def test_close_frees_processes_and_memory(model, leftovers):
    llm = LLM(model, workers=2)
    logits = llm.logits(PROMPT)
    assert leftovers()
    llm.close()
    llm.close()
    assert not leftovers()
    assert np.isfinite(logits).all()
    for use in (lambda: llm.generate([PROMPT]), lambda: next(llm.stream(CHAT)), llm.take_profile):
        with refused("closed"):
            use()


def test_dropping_an_llm_closes_it(model, leftovers):
    LLM(model).generate(["text"], tiny.params(2, stop="!"))
    gc.collect()
    assert not leftovers()


def test_close_fails_open_requests(model, leftovers):
    with LLM(model) as llm:
        stream = llm.stream(CHAT, letters(llm, None))
        next(stream)
    with refused("closed"):
        list(stream)
    assert not leftovers()


def test_token_ids_need_no_tokenizer(checkpoint):
    with LLM(checkpoint("llama")) as llm:
        [completion] = llm.generate([PROMPT], tiny.params(3))
        assert (completion.text, len(completion.token_ids)) == ("", 3)
        with refused("no tokenizer.json"):
            llm.generate("text")


@pytest.mark.parametrize(
    ("prompts", "cause"),
    [
        ([[1] * CONTEXT], "512 tokens, and the context holds 512"),
        (["a" * 10**6], "1,000,000 characters"),
        ([PROMPT, []], "prompt 1 is empty"),
        ([""], "is empty"),
        ([[tiny.VOCAB]], "is 301; .* from 0 to 300"),
        ([[-1]], "is -1"),
        ([[2**40]], "token id"),
        ([[1.5]], "is 1.5"),
        ([[True]], "is True"),
        ([1, 2], "is int"),
        ([b"text"], "is bytes"),
        (CHAT, "is dict"),
        (None, "NoneType"),
    ],
)
def test_a_bad_prompt_is_refused_and_the_llm_goes_on(llm, prompts, cause):
    with refused(cause):
        llm.generate(prompts)
    assert len(llm.logits(PROMPT)) == len(PROMPT)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_tokens": 0},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"presence_penalty": "1"},
        {"logprobs": 21},
        {"stop": [""]},
        {"stop": ["a"] * 257},
        {"stop_token_ids": [tiny.VOCAB]},
        {"logit_bias": {tiny.VOCAB: 1}},
        {"logit_bias": dict.fromkeys(range(tiny.VOCAB), -np.inf)},
    ],
)
def test_bad_parameters_are_refused_by_name(llm, settings):
    with refused(next(iter(settings))):
        llm.stream(CHAT, SamplingParams(**settings))


@pytest.fixture
def before_loading(monkeypatch, leftovers):
    monkeypatch.setattr(Host, "_load", lambda *_: pytest.fail("loading began"))
    yield
    assert not leftovers()


@pytest.mark.usefixtures("before_loading")
class TestRefusedBeforeLoading:
    def test_missing_folder(self, tmp_path):
        with refused("there is no folder"):
            LLM(tmp_path / "absent")

    def test_truncated_shard(self, copy):
        shard = copy / "model.safetensors"
        os.truncate(shard, shard.stat().st_size - 1)
        with refused(r"model\.safetensors is damaged: it is truncated"):
            LLM(copy, workers=2)

    @pytest.mark.parametrize(
        ("changes", "cause"),
        [
            ({"model_type": "mamba"}, "architecture 'mamba'"),
            ({"rope_scaling": {"type": "longrope"}}, "rope_type is 'longrope'"),
            ({"attention_bias": True}, "attention_bias"),
            ({"num_key_value_heads": 4}, "num_key_value_heads"),
            ({"hidden_size": None}, "hidden_size is missing"),
            ({"intermediate_size": 300}, "has shape"),
            ({"num_hidden_layers": 3}, r"no tensor model\.layers\.2"),
            ({"hidden_size": 2**16, "intermediate_size": 2**24, "num_hidden_layers": 100}, "needs .* GiB"),
            ({"hidden_size": 10**9, "intermediate_size": 10**9}, "needs .* GiB"),
            ({"vocab_size": 10**30}, "vocab_size is 1000"),
        ],
    )
    def test_bad_config(self, copy, changes, cause):
        tiny.edit_json(copy / "config.json", **changes)
        with refused(cause):
            LLM(copy)

    @pytest.mark.parametrize(
        "options",
        [
            {"weights": "int3"},
            {"kv": "fp8"},
            {"placement": "anywhere"},
            {"speculate": "always"},
            {"workers": 0},
            {"threads": 1.5},
            {"max_context": 0},
            {"max_context": 10**6},
            {"max_context": 256, "cache_tokens": 128},
            {"cache_tokens": "many"},
        ],
        ids=str,
    )
    def test_bad_option(self, model, options):
        with refused(next(iter(options))):
            LLM(model, **options)

    def test_bad_instruction_set(self, model, monkeypatch):
        monkeypatch.setenv("KP_ISA", "mmx")
        with refused("KP_ISA is 'mmx'.*portable"):
            LLM(model)


@pytest.mark.parametrize("weights", ["int8", "fp32"])
@pytest.mark.parametrize("name", ["granite", "deepseek"])
def test_nan_fails_its_own_request_and_spoils_no_later_one(checkpoint, tmp_path, name, weights):
    folder = shutil.copytree(checkpoint(name), tmp_path / "model")
    tiny.edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][0, :1].fill_(np.nan))
    good = [[token or 1 for token in tiny.prompt(length)] for length in (5, 70, 201)]
    params = tiny.params(5, logit_bias={0: -np.inf})
    with LLM(folder, weights, cache_tokens=256, prefix_cache=False) as llm:
        expected = llm.generate(good, params)
        for bad in ([0] + [1] * 250, [1] * 20 + [0, 1]):  # the first leaves NaN in every page
            with refused("not finite"):
                llm.generate([bad], params)
            with refused("not finite"):
                llm.logits(bad)
        assert llm.generate(good, params) == expected


@pytest.mark.parametrize("weights", ["int8", "bf16", "fp16"])
@pytest.mark.parametrize("module", ["model.layers.0.self_attn.k_proj", "lm_head"])
def test_one_nan_in_a_matrix_is_not_packed_away(copy, module, weights):
    tiny.edit_tensors(copy, lambda tensors: tensors[f"{module}.weight"][3, 5:6].fill_(np.nan))
    with LLM(copy, weights) as llm, refused("not finite"):
        llm.generate([PROMPT], SamplingParams(max_tokens=1, temperature=0))


def test_a_declared_fp8_download_is_refused_before_its_weights_are_fetched(checkpoint, monkeypatch):
    folder, fetched = checkpoint("llama"), []
    values = Config.load(folder).values | {"quantization_config": {"quant_method": "fp8"}}
    monkeypatch.setattr("kp.llm.locate", lambda model: folder)
    monkeypatch.setattr("kp.llm.Config.load", lambda folder: Config(values))
    monkeypatch.setattr("kp.engine.host.locate", lambda *arguments, **options: fetched.append(arguments))
    with pytest.raises(KpError, match="stored as fp8"):
        LLM("owner/model")
    assert not fetched


def test_numpy_numbers_mean_what_python_numbers_do(checkpoint):
    with LLM(checkpoint("llama"), max_context=np.int16(400), cache_tokens=np.int16(400)) as llm:
        [completion] = llm.generate([[1, 2, 3]], tiny.params(np.uint8(254)))
        assert len(completion.token_ids) == 254
        with pytest.raises(KpError, match="prompts is dict"):
            llm.generate({"prompt": [1]})
