"""The official OpenAI and Anthropic clients, against a real server over a tiny model."""

import json
from functools import partial
from typing import Literal

import anthropic
import numpy as np
import openai
import pydantic
import pytest
import tiny
import tokenizers
import torch
from served import BODIES, HELLO, Server, text_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of /v1/completions

KEY = "sesame"
CONTEXT = 2048
END_THINK = 258
PROMPT = "user: Hello\nassistant:</think>"
# The tiny model is random, and may say nothing at all unless it is held to letters.
LETTERS = {"regex": "[a-z]{12}", "seed": 3}


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    rain: bool


SCHEMA = Weather.model_json_schema() | {"additionalProperties": False}


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    """Its template opens or closes a thinking block, as DeepSeek-V3.1's does."""
    folder = text_model(checkpoint("granite"), tmp_path_factory.mktemp("served"))
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(["<think>", "</think>"])
    backend.save(str(folder / "tokenizer.json"))
    config = folder / "tokenizer_config.json"
    template = json.loads(config.read_text())["chat_template"] + "{{ '<think>' if thinking else '</think>' }}"
    tiny.edit_json(config, chat_template=template)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = "--name", "tiny", "--weights", "fp32", "--max-context", str(CONTEXT)
    with Server(folder, *flags, key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def gpt(server):
    """Strict: each reply must fit the client's own types."""
    settings = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.url}/v1", **settings) as client:
        yield client


@pytest.fixture(scope="module")
def claude(server):
    settings = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=server.url, **settings) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def complete(server):
    """Not strict: the client's types forbid the nulls that OpenAI itself sends here."""
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield partial(client.completions.create, model="tiny")


def test_both_clients_list_the_model(gpt, claude):
    assert [model.id for model in gpt.models.list()] == ["tiny"]
    assert [model.id for model in claude.models.list()] == ["tiny"]
    assert gpt.models.retrieve("some/other").id == "tiny"


def test_every_protocol_gives_the_greedy_answer_of_transformers(gpt, claude, complete, folder, tokenizer):
    prompt = tokenizer.encode(PROMPT).ids
    extra = {"temperature": 0, "ignore_eos": True}
    chat = gpt.chat.completions.create(
        model="tiny", messages=HELLO, max_completion_tokens=16, extra_body=extra | {"return_token_ids": True}
    )
    [choice] = chat.choices
    [logits] = tiny.oracle_logits(folder, [prompt + choice.token_ids])

    assert choice.token_ids == logits[len(prompt) - 1 : -1].argmax(axis=1).tolist()
    assert (choice.finish_reason, chat.usage.total_tokens) == ("length", len(prompt) + 16)
    response = gpt.responses.create(model="tiny", input="Hello", max_output_tokens=16, extra_body=extra)
    message = claude.messages.create(model="tiny", messages=HELLO, max_tokens=16, extra_body=extra)
    completion = complete(prompt=prompt, extra_body=extra)
    texts = choice.message.content, response.output_text, message.content[0].text, completion.choices[0].text
    assert set(texts) == {tokenizer.decode(choice.token_ids)}
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert message.stop_reason == "max_tokens"


def test_a_chat_stream_joins_to_the_unstreamed_reply(gpt):
    options = {"model": "tiny", "messages": HELLO, "n": 3, "seed": 5, "max_tokens": 60, "stop": ["e", "ab"]}
    options |= {"logprobs": True, "top_logprobs": 2}
    whole = gpt.chat.completions.create(**options)
    with gpt.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        joined = stream.until_done().current_completion_snapshot

    def facts(choice):
        return choice.message.content, choice.finish_reason, choice.logprobs.model_dump()["content"]

    assert [*map(facts, joined.choices)] == [*map(facts, whole.choices)]
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert joined.usage.total_tokens == whole.usage.total_tokens
    assert whole.usage.completion_tokens == sum(len(choice.logprobs.content) for choice in whole.choices)


def test_echo_scores_a_prompt_as_transformers_does(complete, folder, tokenizer):
    text = "Snow in Tromsø."
    tokens = tokenizer.encode(text).ids
    [logits] = tiny.oracle_logits(folder, [tokens])
    expected = torch.log_softmax(torch.tensor(logits[:-1]), dim=1).numpy()

    for choice in complete(prompt=[text, text], echo=True, logprobs=1, max_tokens=0).choices:
        scores = choice.logprobs
        assert choice.text == text
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        assert scores.tokens[-4:] == ["s", "bytes:\\xc3", "bytes:\\xb8", "."]
        assert scores.text_offset[-4:] == [12, 13, 13, 14]
        # fp32 on both sides, summed in different orders
        assert np.allclose(scores.token_logprobs[1:], expected[range(len(expected)), tokens[1:]], atol=1e-4)
        assert np.allclose([max(top.values()) for top in scores.top_logprobs[1:]], expected.max(1), atol=1e-4)


@pytest.mark.parametrize("logprobs", [None, 2])
@pytest.mark.parametrize("echo", [False, True])
def test_a_completions_stream_joins_to_the_unstreamed_reply(complete, echo, logprobs):
    options = {"prompt": [[40, 41], [42]], "n": 2, "seed": 1, "max_tokens": 30}
    whole = complete(**options, echo=echo, logprobs=logprobs)
    chunks = [c.choices[0] for c in complete(**options, echo=echo, logprobs=logprobs, stream=True)]

    assert whole.usage.prompt_tokens == 3
    for choice, prompt in zip(whole.choices, ["IJ", "IJ", "K", "K"], strict=True):
        parts = [part for part in chunks if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert choice.text.startswith(prompt) == echo
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for name, column in choice.logprobs or ():
            assert [value for part in parts for value in getattr(part.logprobs, name)] == column


def test_usage_counts_cached_tokens(gpt, claude):
    messages = [{"role": "user", "content": "A long and repeated question. " * 20}]
    first, second = (gpt.chat.completions.create(model="x", messages=messages, max_tokens=1) for _ in "12")
    cached = second.usage.prompt_tokens_details.cached_tokens
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert 500 < cached < second.usage.prompt_tokens

    response = gpt.responses.create(model="x", input=messages, max_output_tokens=1)
    assert response.usage.input_tokens_details.cached_tokens == cached
    with claude.messages.stream(model="x", messages=messages, max_tokens=1) as stream:
        usage = stream.get_final_message().usage
    assert (usage.cache_read_input_tokens, usage.input_tokens) == (cached, first.usage.prompt_tokens - cached)


def test_parse_helpers_return_the_model(gpt, claude):
    chat = {"model": "tiny", "messages": HELLO, "response_format": Weather}
    response = {"model": "tiny", "input": "Hello", "text_format": Weather}
    message = {"model": "tiny", "messages": HELLO, "max_tokens": 500, "output_format": Weather}
    parsed = [
        gpt.chat.completions.parse(**chat).choices[0].message.parsed,
        gpt.responses.parse(**response).output_parsed,
        claude.messages.parse(**message).parsed_output,
    ]
    with gpt.chat.completions.stream(**chat) as stream:
        parsed.append(stream.get_final_completion().choices[0].message.parsed)
    with gpt.responses.stream(**response) as stream:
        parsed.append(stream.get_final_response().output_parsed)
    with claude.messages.stream(**message) as stream:
        parsed.append(stream.get_final_message().parsed_output)
    assert [type(value) for value in parsed] == [Weather] * 6


def test_chat_calls_a_tool_and_takes_its_result(gpt):
    options = {"model": "tiny", "tools": [openai.pydantic_function_tool(Weather)], "seed": 2}
    forced = options | {"messages": HELLO, "tool_choice": "required", "parallel_tool_calls": False}
    [whole] = gpt.chat.completions.parse(**forced).choices
    with gpt.chat.completions.stream(**forced) as stream:
        [joined] = stream.get_final_completion().choices

    [call], [same] = whole.message.tool_calls, joined.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)
    assert (same.function.name, same.function.arguments) == ("Weather", call.function.arguments)
    assert whole.finish_reason == joined.finish_reason == "tool_calls"
    messages = [*HELLO, whole.message, {"role": "tool", "tool_call_id": call.id, "content": "wet"}]
    assert gpt.chat.completions.create(**options, messages=messages, max_tokens=1).choices


def test_responses_calls_a_tool_and_continues_a_stored_conversation(gpt):
    tools = [{"type": "function", "name": "look", "parameters": SCHEMA, "strict": True}]
    options = {"model": "tiny", "tools": tools, "parallel_tool_calls": False}
    choice = {"type": "function", "name": "look"}
    with gpt.responses.stream(**options, input=HELLO, tool_choice=choice) as stream:
        deltas = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        first = stream.get_final_response()
    [call] = first.output
    assert (call.name, call.arguments) == ("look", "".join(deltas))
    Weather.model_validate_json(call.arguments)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "wet"}
    options |= {"max_output_tokens": 8, "temperature": 0, "store": False}
    stored = gpt.responses.create(**options, input=[result], previous_response_id=first.id)
    resent = gpt.responses.create(**options, input=[*HELLO, call, result])
    assert (stored.usage.input_tokens, stored.output_text) == (resent.usage.input_tokens, resent.output_text)
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        gpt.responses.create(**options, input="Go on", previous_response_id=stored.id)


def test_a_responses_stream_joins_to_the_unstreamed_reply(gpt):
    options = {"model": "tiny", "input": "Hello", "top_logprobs": 2, "extra_body": LETTERS}
    [whole] = gpt.responses.create(**options).output[0].content
    events = list(gpt.responses.create(**options, stream=True))
    deltas = [event for event in events if event.type == "response.output_text.delta"]

    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[-1].type, events[-1].response.output[0].content) == ("response.completed", [whole])
    assert "".join(event.delta for event in deltas) == whole.text
    assert "".join(score.token for event in deltas for score in event.logprobs) == whole.text


def test_messages_calls_a_tool_and_counts_the_next_turn(claude):
    options = {"model": "tiny", "tools": [{"name": "look", "input_schema": SCHEMA}]}
    forced = options | {"messages": HELLO, "max_tokens": 500, "extra_body": {"seed": 4}}
    forced["tool_choice"] = {"type": "any", "disable_parallel_tool_use": True}
    whole = claude.messages.create(**forced)
    with claude.messages.stream(**forced) as stream:
        joined = stream.get_final_message()

    [call], [same] = whole.content, joined.content
    assert (same.name, same.input) == ("look", Weather(**call.input).model_dump())
    assert whole.stop_reason == joined.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "no signal", "is_error": True}
    messages = [*HELLO, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    usage = claude.messages.create(**options, messages=messages, max_tokens=1).usage
    counted = claude.messages.count_tokens(**options, messages=messages)
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens


def test_reasoning_comes_apart_from_the_answer(gpt, claude):
    extra = {"seed": 1, "regex": "yes", "logit_bias": {END_THINK: 4}}
    ask = {"model": "tiny", "extra_body": extra}
    chat = gpt.chat.completions.create(**ask, messages=HELLO, reasoning_effort="low")
    thought = chat.choices[0].message.reasoning_content
    assert (bool(thought), chat.choices[0].message.content) == (True, "yes")
    assert 0 < chat.usage.completion_tokens_details.reasoning_tokens < chat.usage.completion_tokens

    with gpt.responses.stream(**ask, input="Hello", reasoning={"effort": "low"}) as stream:
        assert [item.content[0].text for item in stream.get_final_response().output] == [thought, "yes"]
    with claude.messages.stream(
        **ask, messages=HELLO, max_tokens=999, thinking={"type": "adaptive"}
    ) as stream:
        thinking, answer = stream.get_final_message().content
    assert (thinking.thinking, answer.text) == (thought, "yes")


@pytest.mark.parametrize("form", [{}, {"regex": "yes"}])
def test_reasoning_is_closed_at_its_budget(claude, form):
    bias = dict.fromkeys(range(64, 90), 50)  # the letters, so that it would never end
    ask = {"model": "tiny", "messages": HELLO, "max_tokens": 9, "extra_body": {"logit_bias": bias} | form}
    thinking, answer = claude.messages.create(**ask, thinking={"type": "enabled", "budget_tokens": 5}).content
    assert (len(thinking.thinking), len(answer.text)) == (5, 3)
    assert answer.text == form.get("regex", answer.text)


def test_messages_names_its_stop_sequence(claude):
    options = {"model": "tiny", "messages": HELLO, "max_tokens": 50, "extra_body": {"regex": "one two three"}}
    with claude.messages.stream(**options, stop_sequences=["one four", "o th"]) as stream:
        assert "".join(stream.text_stream) == "one tw"
        message = stream.get_final_message()
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "o th")
    assert claude.messages.create(**options).stop_reason == "end_turn"


def test_messages_continues_the_assistants_turn(complete, claude):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    message = claude.messages.create(model="tiny", messages=messages, max_tokens=16, extra_body={"seed": 1})
    raw = complete(prompt=PROMPT + "Well,", seed=1)
    assert message.content[0].text == raw.choices[0].text


def test_errors_become_the_clients_exceptions(gpt, claude):
    long = [{"role": "user", "content": "x" * 3000}]
    with pytest.raises(openai.BadRequestError, match=r"3,018 tokens.*2,048") as caught:
        gpt.chat.completions.create(model="tiny", messages=long, stream=True)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match=r"3,018 tokens.*2,048") as caught:
        claude.messages.create(model="tiny", messages=long, max_tokens=1, stream=True)
    assert caught.value.body["error"]["type"] == "invalid_request_error"
    assert claude.messages.count_tokens(model="tiny", messages=long).input_tokens == 3018
    with pytest.raises(openai.AuthenticationError):
        gpt.copy(api_key="wrong").models.list()
    with pytest.raises(anthropic.AuthenticationError):
        claude.copy(api_key="wrong").messages.create(model="tiny", messages=HELLO, max_tokens=1)
    with pytest.raises(openai.NotFoundError, match="/v1/embeddings"):
        gpt.embeddings.create(model="tiny", input="Hello")


def test_an_answer_that_fills_the_context_ends_with_length(complete):
    reply = complete(prompt=[1] * (CONTEXT - 3), max_tokens=10**30, extra_body={"ignore_eos": True})
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", CONTEXT)


def test_tokenize_and_detokenize(server, tokenizer):
    text = "Tromsø</s>"
    tokens = server.ask("/tokenize", {"prompt": text}).json["tokens"]
    assert tokens == tokenizer.encode(text).ids == server.ask("/tokenize", {"content": text}).json["tokens"]
    assert server.ask("/detokenize", {"tokens": tokens}).json["prompt"] == text
    chat = server.ask("/tokenize", {"messages": HELLO}).json["tokens"]
    assert tokenizer.decode(chat) == PROMPT
    assert server.ask("/detokenize", {"tokens": [tiny.VOCAB]}).status == 400


def test_only_the_page_and_health_need_no_key(server):
    assert server.ask("/health", Authorization="").status == 200
    assert server.ask("/page/missing.js", Authorization="").status == 404
    for path in ("/stats", "/metrics", "/v1/models", "/tokenize", *BODIES):
        assert server.ask(path, Authorization="").status == 401
    assert server.ask("/stats", Host="kp.example").status == 200  # with a key, any name will do


def test_stats_and_metrics_follow_the_work(server):
    before, routed = server.metrics, np.sum(server.stats["expert_load"]["by_expert"])
    server.ask("/v1/completions", {"prompt": [1, 2, 3], "max_tokens": 5, "ignore_eos": True})
    server.ask("/v1/completions", {})
    server.wait_for_open(0)

    changes = {name: value - before.get(name, 0) for name, value in server.metrics.items()}
    expected = {"kp_prompt_tokens_total": 3, "kp_generated_tokens_total": 5, "kp_errors_total 400": 1}
    assert changes.items() >= (expected | {"kp_answers_total length": 1, "kp_held_tokens": 0}).items()
    stats = server.stats
    assert (stats["model"], stats["state"], stats["failure"]) == ("tiny", "ok", None)
    assert np.sum(stats["expert_load"]["by_worker"]) >= np.sum(stats["expert_load"]["by_expert"]) > routed


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"", 400, "not JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"prompt": "\xff"}', 400, "UTF-8"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "NaN"),
        (b'{"prompt": "a", "metadata": 1e999}', 400, "1e999"),
        (b'{"prompt": "\\ud800"}', 400, "surrogate"),
        (b'{"metadata": ' + b"[" * 128 + b"]" * 128 + b"}", 400, "128 levels"),
        (b"[" * 100_000, 400, "128 levels"),
        (json.dumps({"prompt": ["a"] * 9, "n": 128}).encode(), 400, "1,152 answers"),
        (b" " * (16 * 2**20 + 1), 413, "16 MiB"),
        ([b" " * 2**20] * 17, 413, "16 MiB"),  # chunked
    ],
    ids=range(11),
)
def test_a_bad_body_is_explained(server, body, status, words):
    reply = server.ask("/v1/completions", body)
    assert (reply.status, words in reply.json["error"]["message"]) == (status, True)
