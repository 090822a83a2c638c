"""Whatever a grammar lets a model say reads back as what was asked for, which pydantic and re check."""

import datetime
import functools
import json
import re
from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict, Field
from scripted import FIND, SAMPLES, TOOLS, Forbidden, calls_of, model, parsed, tool

from kp import KpError, SamplingParams
from kp.reply import Reply
from kp.text import lark
from kp.text.grammar import Grammar
from kp.text.schema import MAX_DEPTH

every_format = pytest.mark.parametrize("name", SAMPLES)
STRICT = [tool("find", FIND, strict=True), TOOLS[1]]


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Place(Closed):
    name: str = Field(max_length=4)
    within: Place | None = None


class Trip(Closed):
    note: str
    code: str = Field(pattern=r"^[0-9]{2}$")
    mode: Literal["air", "sea", 'a "b"'] | None
    days: int = Field(ge=1, le=30)
    alias: str | None = Field(None, min_length=1, max_length=4)
    stops: list[Place] = Field([], max_length=2)
    start: Place


def wander(llm, request, seed):
    """An answer of random tokens, which favours markers and JSON's punctuation so that it comes to an end."""
    rng = np.random.default_rng(seed)
    weights = np.where(np.arange(llm.vocab_size) < 256, 1.0, 40)
    weights[llm.tokenizer.encode('" } ] , <\n')] = 40

    def choose(allowed):
        odds = np.cumsum(weights * allowed)
        return np.searchsorted(odds, rng.random() * odds[-1], "right")

    return llm.run(request, choose)[-1].completion


@every_format
@pytest.mark.parametrize(("ending", "parallel"), [("assistant:", False), ("<think>", True)])
def test_required_calls_fit_their_schemas(name, ending, parallel):
    llm, tools = (
        model(name, ending),
        [tool("plan", Trip.model_json_schema(), strict=True), tool("rest", None)],
    )
    request, names = llm.prepare(SamplingParams(max_tokens=500), tools, "required", parallel), set()
    for seed in range(8):
        answer = wander(llm, request, seed)
        ended = answer.finish_reason == "tool_calls"
        assert answer.text == "" if ended else len(answer.token_ids) == 500
        for call in answer.tool_calls[: None if ended else -1]:
            names.add(called := call["function"]["name"])
            (Trip if called == "plan" else Closed).model_validate_json(call["function"]["arguments"])
    assert names == {"plan", "rest"}


@every_format
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_what_a_family_writes_is_allowed(name, choice):
    before = "Well, " if choice == "auto" and name != "LLAMA_3" else ""
    for thought in "", "<think>No <tool_call> yet.</think>\n\n":
        answer = accepted(model(name), thought + before + SAMPLES[name], tools=STRICT, choice=choice)
        assert (parsed(answer), answer.text) == (calls_of(name), before.strip())


def accepted(llm, text, *arguments, **options):
    """Says a text with the longest token that is allowed at each step."""
    left = text.encode()
    spellings = sorted(enumerate(map(llm.tokenizer.token_bytes, range(301))), key=lambda pair: -len(pair[1]))

    def choose(allowed):
        nonlocal left
        for token, data in spellings:
            if allowed[token] and data and (left.startswith(data) if left else data == b"</s>"):
                left = left[len(data) :]
                return token
        raise Forbidden(left)

    answer = llm.run(llm.prepare(*arguments, **options), choose)[-1].completion
    if left:
        raise Forbidden(left)
    return answer


@every_format
def test_strict_tools_leave_text_free_but_not_arguments(name):
    for text in "", "Just <b>words</b>.", '{"name": "Ann"}':
        assert accepted(model(name), text, tools=STRICT).text == text
    for wrong in SAMPLES[name].replace("3", "[3]"), SAMPLES[name].replace("q", "z"):
        with pytest.raises(Forbidden):
            accepted(model(name), wrong, tools=STRICT)


@every_format
def test_a_named_choice_makes_that_one_call(name):
    request = model(name).prepare(tools=[TOOLS[0], tool("now", None)], choice=tool("now", None))
    for seed in range(3):
        assert parsed(wander(model(name), request, seed)) == [("now", {})]


@every_format
def test_with_a_schema_and_tools_the_answer_is_either(name):
    params = SamplingParams(json_schema=Place.model_json_schema() | {"type": "object"})
    assert accepted(model(name), '{"name": "Ann"}', params).text == '{"name": "Ann"}'
    assert parsed(accepted(model(name), SAMPLES[name], params)) == calls_of(name)
    with pytest.raises(Forbidden):
        accepted(model(name), "Words", params)


@pytest.mark.parametrize("ending", ["assistant:", "<think>", "</think>"])
def test_a_schema_or_a_pattern_holds_once_reasoning_ends(ending):
    llm, pattern = model("QWEN", ending), r"[ <]\d{1,3}(/\w+|.{0,9}é)"
    as_json = llm.prepare(SamplingParams(json_schema=Trip.model_json_schema()), None)
    any_json = llm.prepare(SamplingParams(json_schema={"type": "object"}), None)
    matching = llm.prepare(SamplingParams(regex=pattern, ignore_eos=True), None)
    for seed in range(10):
        answers = [wander(llm, request, seed) for request in (as_json, any_json, matching)]
        Trip.model_validate_json(answers[0].text)
        assert isinstance(json.loads(answers[1].text), dict)
        assert re.fullmatch(pattern, answers[2].text, re.ASCII)
        assert {answer.finish_reason for answer in answers} == {"stop"}
        assert ending != "<think>" or all(answer.usage.reasoning_tokens for answer in answers)


def test_json_may_be_indented_but_not_padded_without_end():
    params, text = SamplingParams(json_schema={"type": "object"}), json.dumps({"a": [1, {"b": 2}]}, indent=4)
    assert accepted(model("QWEN"), text, params, None).text == text
    with pytest.raises(Forbidden):
        accepted(model("QWEN"), "{" + " \n" * 50 + "}", params, None)


def test_reasoning_cannot_end_the_turn_in_place_of_the_answer():
    with pytest.raises(Forbidden):
        accepted(model("QWEN", "<think>"), "Hm.", SamplingParams(regex="yes|no"), None)


def nested(depth):
    return functools.reduce(lambda inner, _: {"type": "array", "items": inner}, range(depth - 1), {})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, '"not"'),
        ({"json_schema": {"type": "string", "format": "planet"}}, "planet"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"type": 1}}, "json_schema cannot"),
        ({"json_schema": {"const": {1}}}, "not JSON"),
        ({"json_schema": {"const": "\ud800"}}, "not JSON"),
        ({"json_schema": {"maximum": float("inf")}}, "not JSON"),
        ({"json_schema": nested(MAX_DEPTH + 2)}, "more than 64 deep"),
        ({"json_schema": nested(10**4)}, "more than 64 deep"),
        ({"json_schema": {"enum": ["a" * 2**20]}}, "longer than"),
        ({"json_schema": "{}"}, "as a dict"),
        ({"json_schema": {}, "regex": "a"}, "both"),
        ({"regex": "("}, "unclosed group"),
        ({"regex": "a\\"}, "regex cannot"),
        ({"regex": r"(a)\1"}, "backreferences"),
        ({"regex": r"[^\s\S]"}, "no text fits"),
        ({"regex": "\ud800"}, "Unicode"),
    ],
)
def test_what_cannot_be_enforced_is_refused(settings, cause):
    with pytest.raises(KpError, match=cause) as caught:
        model("QWEN", "<think>").prepare(SamplingParams(**settings), None)
    assert re.fullmatch(r"[^\n]+; [^\n]+\.", str(caught.value))


def test_a_schema_at_the_depth_limit_is_enforced():
    params = SamplingParams(json_schema=nested(MAX_DEPTH))
    assert accepted(model("QWEN"), "[[[]]]", params, None).text == "[[[]]]"


@every_format
@pytest.mark.parametrize("odd", [{"type": "array", "uniqueItems": True}, {"$ref": "#/absent"}, {"type": {}}])
def test_only_a_strict_tool_must_be_enforceable(name, odd):
    schema = {"type": "object", "properties": {"a": odd}, "required": ["a"]}
    request = model(name).prepare(SamplingParams(max_tokens=300), [tool("f", schema)], "required")
    assert wander(model(name), request, 0).tool_calls[0]["function"]["name"] == "f"
    with pytest.raises(KpError, match="strict tool 'f' cannot be enforced"):
        model(name).prepare(tools=[tool("f", schema, strict=True)])


def test_a_text_format_is_enforced_where_a_value_may_be_json_and_else_refused():
    schema = {"properties": {"on": {"type": "string", "format": "date"}}, "required": ["on"]}
    tools = [tool("f", schema, strict=True)]
    request = model("DEEPSEEK_V32").prepare(tools=tools, choice="required", parallel=False)
    [(_, arguments)] = parsed(wander(model("DEEPSEEK_V32"), request, 0))
    datetime.date.fromisoformat(arguments["on"])
    with pytest.raises(KpError, match="format, in 'on'"):
        model("GLM_45").prepare(tools=tools)


@pytest.mark.parametrize("marker", [["</think>"], ["</", "think", ">"]])
def test_a_budget_closes_reasoning_between_two_characters(marker, monkeypatch):
    llm = model("QWEN", "<think>")
    request = llm.prepare(SamplingParams(thinking_token_budget=4, regex="a"), None)
    encode = llm.tokenizer.encode
    spelled = [token for part in marker for token in encode(part)]
    monkeypatch.setattr(
        llm.tokenizer, "encode", lambda text, **how: spelled if text == "</think>" else encode(text, **how)
    )
    wanted = iter(encode("中" * 9))  # three tokens each

    def choose(allowed):
        return allowed.argmax() if allowed.sum() == 1 else next(wanted)

    answer = llm.run(request, choose)[-1].completion
    assert (answer.reasoning, answer.text) == ("中中", "a")


def test_rules_are_written_once_and_only_for_their_equals(monkeypatch):
    llm, write, written = model("KIMI"), lark.write, []
    monkeypatch.setattr(lark, "write", lambda *source: written.append(source) or write(*source))
    for value in 71, True, 1, 71, 1:  # to Python, True equals 1
        request = llm.prepare(SamplingParams(json_schema={"const": value}), None)
        assert wander(llm, request, 0).text.endswith(json.dumps(value))
    assert len(written) == 3


def test_few_requests_share_a_lexer():
    raw, params = model("QWEN").preparer.raw, SamplingParams(regex="a+")
    first, second = ([request.grammar for request in raw([[1]] * 300, params)] for _ in range(2))
    assert len(set(first)) == len(set(first[100:228])) == 32 and set(first).isdisjoint(second)


def test_a_steps_masks_take_one_call_for_each_depth_of_draft(monkeypatch):
    llm, fill, calls = model("QWEN"), Grammar._fill, []
    start, encode = (
        llm.preparer.raw([[1]], SamplingParams(regex="a[bc][de]f"))[0].grammar,
        llm.tokenizer.encode,
    )
    grammars = [start.copy() for _ in range(5)]
    for grammar in grammars:
        grammar.advance(*encode("a"))
    monkeypatch.setattr(Grammar, "_fill", lambda some: calls.append(len(some)) or fill(some))

    masks = Grammar.masks(grammars, [*map(encode, ["", "x", "bx", "ce", "bdfa"])])

    def allowed(mask):
        return llm.tokenizer.decode(
            np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").nonzero()[0]
        )

    assert [" ".join(map(allowed, own)) for own in masks] == ["bc", "bc", "bc de", "bc de f", "bc de f"]
    assert calls == [5, 3, 2, 1] and len({id(mask) for own in masks for mask in own}) == 3
    assert {allowed(grammar.mask) for grammar in grammars} == {"bc"}


def test_an_answer_that_cannot_go_on_fails_alone():
    llm = model("QWEN")
    request = llm.prepare(SamplingParams(regex="a[bc]d"), None)
    pieces, errors = [], []
    replies = [Reply(llm.preparer, request, pieces.append, errors.append, False) for _ in range(2)]
    for reply, text in zip(replies, ["ax", "ab"], strict=True):
        for token in llm.tokenizer.encode(text):
            reply._grammar.advance(token)
    assert [*map(len, Reply.masks(replies))] == [0, 1]
    replies[0].sequence.on_end()
    assert not pieces and "cannot be enforced" in str(*errors)
