"""Reasoning and tool calls are read from an answer, with one result however its tokens divide it."""

import random
from dataclasses import replace

import pytest
from scripted import CALLS, MARKERS, SAMPLES, calls_of, model, parsed

from kp import SamplingParams
from kp.cli.options import SamplingOptions
from kp.cli.output import write_answer
from kp.text import formats
from kp.text.parser import Parser, join_deltas

every_format = pytest.mark.parametrize("name", SAMPLES)


@every_format
def test_each_format_is_read_and_written(name):
    before = "" if name == "LLAMA_3" else "Let me look."
    answer = model(name).answer(f"<think>\nHm, <b>.\n</think>\n\n{before}\n\n{SAMPLES[name]}\n")
    assert (answer.reasoning, answer.text, answer.finish_reason) == ("Hm, <b>.", before, "tool_calls")
    assert parsed(answer) == calls_of(name)
    assert len({call["id"] for call in answer.tool_calls}) == len(calls_of(name))
    assert getattr(formats, name).write(calls_of(name)).lstrip() == SAMPLES[name]


@every_format
def test_long_arguments_are_streamed_as_they_come(name):
    said = getattr(formats, name).write([("find", {"q": "abcdefghij"})])
    deltas = [delta for piece in model(name).say(model(name).prepare(), said) for delta in piece.tool_calls]
    assert set("abcdefghij") <= {delta.arguments for delta in deltas}
    assert [bool(delta.id and delta.name) for delta in deltas] == [True] + [False] * (len(deltas) - 1)


def outputs(rng, name):
    """An answer in this format: whole, cut short, or with parts lost, doubled or out of place."""
    junk = [*MARKERS, *'{}[]"\\,:<`\n 中😀', "Sure.", "STOP", "ST", '{"name": "Ann"}', '"arguments": ']
    thought = rng.choice(["", "<think>\nHm </thin \n</think>\n\n", "So.</think>", " \n<think>"])
    text = thought + rng.choice(["", "\n", "Well STO "]) + SAMPLES[name] + rng.choice(["", " Done. ", "\n"])
    for _ in range(rng.choice([0, 0, 1, 2, 5])):
        start = rng.randrange(len(text) + 1)
        new = rng.choice([rng.choice(junk), "", text[rng.randrange(len(text) + 1) :][:40]])
        text = text[:start] + new + text[start + rng.choice([0, 1, 9]) :]
    return text[: rng.choice([None, rng.randrange(len(text) + 1)])]


def read(syntax, stop, parts):
    parser = Parser(syntax, stop)
    for part in parts:
        parser.push(part)
    parser.push("", last=True)
    calls = [replace(call, id=bool(call.id)) for call in join_deltas(parser.deltas)]
    return "".join(parser.reasoning), "".join(parser.text), calls, parser.stop_string, parser.cut


@every_format
def test_every_split_of_the_text_reads_as_the_whole(name):
    rng, base = random.Random(name), model(name).prepare().syntax
    for trial in range(150):
        text, stop = outputs(rng, name), rng.choice([(), ("STOP", "TO", "\n\n"), ("ell STO <", " D")])
        syntax = replace(
            base,
            reasoning=rng.choice([None, "open", "closed", "possible", "possible"]),
            tools=rng.choice([base.tools, base.tools, replace(base.tools, parallel=False), None]),
            structured=rng.random() < 0.1,
        )
        whole = read(syntax, stop, [text])
        assert read(syntax, stop, text) == whole, text
        for _ in range(3):
            cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(30)))
            assert (
                read(syntax, stop, map(text.__getitem__, map(slice, [0, *cuts], [*cuts, None], strict=True)))
                == whole
            )
        for cut in range(len(text) if trial < 5 else 0):
            assert read(syntax, stop, [text[:cut], text[cut:]]) == whole
        if not (syntax.reasoning or stop or whole[2]):
            assert whole[1] == text  # without a call, nothing is lost


@every_format
def test_streamed_equals_unstreamed_for_any_tokens(name):
    rng, llm = random.Random(name), model(name)
    by_bytes = {llm.tokenizer.token_bytes(token)[0]: token for token in range(256)}
    seen = set()
    for _ in range(40):
        usual = llm.tokenizer.encode(outputs(rng, name))
        usual = [t for t in usual if t not in llm.tokenizer.special - llm.tokenizer.chat.markers]
        spelled = [[by_bytes[byte] for byte in llm.tokenizer.token_bytes(token)] for token in usual]
        other = [t for token, alone in zip(usual, spelled, strict=True) for t in rng.choice([[token], alone])]
        request = llm.prepare(SamplingParams(stop=rng.choice([None, "STOP", "O "])))
        [only] = llm.say(request, usual, stream=False)
        expected = only.completion
        seen.add(expected.finish_reason)
        for pieces in [only], llm.say(request, usual), llm.say(request, other):
            answer = pieces[-1].completion
            assert "".join(piece.text for piece in pieces) == answer.text == expected.text
            assert "".join(piece.reasoning for piece in pieces) == (expected.reasoning or "")
            assert [token for piece in pieces for token in piece.token_ids] == answer.token_ids
            assert (answer.finish_reason, answer.stop_string) == (
                expected.finish_reason,
                expected.stop_string,
            )
            calls = []
            for delta in (delta for piece in pieces for delta in piece.tool_calls):
                if delta.id:
                    function = {"name": delta.name, "arguments": ""}
                    calls.append({"id": delta.id, "type": "function", "function": function})
                assert delta.index == len(calls) - 1
                calls[-1]["function"]["arguments"] += delta.arguments
            assert calls == answer.tool_calls
            assert [call["function"] for call in calls] == [call["function"] for call in expected.tool_calls]
    assert seen >= {"stop", "tool_calls"}


@every_format
def test_a_cut_answer_reports_length(name):
    llm = model(name)
    tokens = llm.tokenizer.encode(SAMPLES[name])
    for limit in range(1, len(tokens), 7):
        assert llm.answer(tokens, SamplingParams(max_tokens=limit)).finish_reason == "length"
    broken = llm.answer(SAMPLES[name][: SAMPLES[name].index("中")])  # the model itself ends within a call
    assert (broken.finish_reason, broken.text) == ("length", "")
    assert broken.tool_calls[0]["function"] == {"name": "find", "arguments": '{"q": "a \\"b\\" }\\n<'}


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("LLAMA_3", '{"name": "Ann", "parameters": {"age": 3}}'),
        ("LLAMA_3", '{"name": "find"}'),
        ("LLAMA_3", ' {"name": "find", "description": "A tool", "parameters": {}} \n'),
        ("LLAMA_3", 'Write {"name": "find", "parameters": {}}'),
        ("LLAMA_3", "<|python_tag|>print(1)"),
        ("QWEN", '{"name": "find", "arguments": {}}'),
        ("QWEN", "Use <tool_call> and </tool_call>, or <tool_c"),
        ("QWEN", '<tool_call>\n{"arguments": {"q": "x"}}\n</tool_call>'),
        ("GLM_45", "The <tool_call> tag starts one."),
        ("GRANITE", '[{"name": "find", "arguments": {}}]'),
        ("DEEPSEEK_V31", "a <think> b </think> c"),
    ],
)
def test_text_that_only_resembles_a_call_is_kept(name, said):
    answer = model(name).answer(said)
    assert (answer.text, answer.reasoning, answer.tool_calls, answer.finish_reason) == (
        said,
        None,
        [],
        "stop",
    )


@pytest.mark.parametrize(
    ("name", "said", "arguments"),
    [
        ("GRANITE", '<tool_call>[{"arguments": {"q": "x"}, "name": "find"}]', {"q": "x"}),
        ("QWEN", '<tool_call> { "name":"find" , "arguments":{"q":"x"}, "why": [1] }</tool_call>', {"q": "x"}),
        ("QWEN", '<tool_call>{"name": "find", "arguments": "{\\"q\\": \\"x\\"}"}</tool_call>', {"q": "x"}),
        ("QWEN", '<tool_call>{"name": "find"}</tool_call>', {}),
        ("QWEN", '<tool_call>{"name": "find", "arguments": {}}', {}),
        ("LLAMA_3", '<|python_tag|>{"type": "function", "name": "find", "parameters": {}}; more', {}),
        (
            "DEEPSEEK_V31",
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>find<｜tool▁sep｜><｜tool▁call▁end｜>",
            {},
        ),
        (
            "GLM_47",
            "<tool_call>find\n<arg_key>q</arg_key> <arg_value> 12</arg_value></tool_call>",
            {"q": " 12"},
        ),
        ("GLM_47", "<tool_call>find<arg_key>n</arg_key><arg_value>NaN</arg_value></tool_call>", {"n": "NaN"}),
        (
            "GLM_47",
            "<tool_call>find<arg_key>new</arg_key><arg_value>[1]</arg_value></tool_call>",
            {"new": [1]},
        ),
    ],
)
def test_the_liberties_that_models_take_are_understood(name, said, arguments):
    answer = model(name).answer(said)
    assert (parsed(answer), answer.text, answer.finish_reason) == ([("find", arguments)], "", "tool_calls")


@pytest.mark.parametrize(
    ("ending", "said", "reasoning", "text", "tokens"),
    [
        ("<think>\n", "ab</think>\n\nc", "ab", "c", 3),
        ("<think>", "<think>ab</think>c", "ab", "c", 4),
        ("<think>", "never ends ", "never ends", "", 12),
        ("</think>", "\n<think>a</think>", None, "<think>a</think>", 0),
        ("assistant:", "\n<think>a</think>b </think>", "a", "b </think>", 4),
        ("assistant:", " a\n", None, " a\n", 0),
    ],
)
def test_reasoning_starts_as_the_prompt_leaves_it(ending, said, reasoning, text, tokens):
    answer = model("QWEN", ending).answer(said, tools=None)
    assert (answer.reasoning, answer.text) == (reasoning, text)
    assert answer.usage.reasoning_tokens == min(tokens, len(answer.token_ids) - 1)


def test_stop_strings_end_the_text_but_not_reasoning_or_arguments():
    answer = model("QWEN").answer(f"<think>b</think>{SAMPLES['QWEN']}a b c", SamplingParams(stop="b"))
    assert (answer.reasoning, parsed(answer), answer.text, answer.stop_string) == ("b", CALLS, "a ", "b")


@every_format
def test_one_call_ends_the_answer_unless_calls_may_be_parallel(name):
    answer = model(name).answer(SAMPLES[name], parallel=False)
    assert (parsed(answer), answer.text, answer.finish_reason) == (CALLS[:1], "", "tool_calls")


def test_raw_prompts_and_answers_without_tools_hold_no_calls():
    llm = model("LLAMA_3")
    assert llm.answer(SAMPLES["LLAMA_3"], choice="none").text == SAMPLES["LLAMA_3"]
    [raw] = llm.preparer.raw(["<think>"], SamplingParams(skip_special_tokens=False))
    answer = llm.say(raw, "<think>a</think>b")[-1].completion
    assert (answer.reasoning, answer.text) == (None, "<think>a</think>b")


def test_the_command_line_keeps_reasoning_off_stdout_and_reads_a_schema(tmp_path, capsys):
    llm, said = model("QWEN", "<think>"), []
    (tmp_path / "schema.json").write_text('{"type": "array"}')
    request = llm.prepare(SamplingOptions(json_schema=tmp_path / "schema.json").params(), None)
    write_answer((piece for piece in llm.say(request, "Hm,\x1b so.</think>[1]")), said)
    assert (capsys.readouterr(), "".join(said)) == (("[1]\n", "Hm, so.\n\n"), "[1]")
