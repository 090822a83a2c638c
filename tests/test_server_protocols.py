"""The protocols without HTTP: what reaches the library, what is refused, and how pieces are written."""

import copy
import json
import math
import random
import re
import subprocess
import sys
from itertools import pairwise
from queue import SimpleQueue
from types import SimpleNamespace

import anthropic
import httpx2
import openai
import pytest
import scripted
from served import BODIES, HELLO, text_model

from kp import LLM, Completion, KpError, Piece, SamplingParams, TokenLogprob, Usage
from kp.request import ToolCallDelta
from kp.server.batch import CALLS, parse
from kp.server.history import History
from kp.server.wire import dumps

CHAT, COMPLETIONS, RESPONSES, MESSAGES = BODIES
SCHEMA = {"type": "object", "properties": {"path": {"enum": ["a", "b"]}}}
TOOL = {"type": "function", "function": {"name": "read", "description": "Reads.", "parameters": SCHEMA}}
CACHED = {"cache_control": {"type": "ephemeral"}}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def called(call_id, arguments, name="read"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


# One conversation, as agents send it in each protocol.
CONVERSATION = [
    {"role": "system", "content": "Be brief.\n\nBe right."},
    {"role": "user", "content": "Read é."},
    {
        "role": "assistant",
        "content": "Reading.",
        "reasoning_content": "Two files.",
        "tool_calls": [called("c1", '{"path": "é"}'), called("c2", "{}")],
    },
    {"role": "tool", "tool_call_id": "c1", "content": "text"},
    {"role": "tool", "tool_call_id": "c2", "content": "Error: no path"},
    {"role": "user", "content": "Go on."},
]
AGENT_BODIES = {
    CHAT: {"messages": CONVERSATION, "tools": [TOOL], "max_tokens": 3, "n": 2},
    MESSAGES: {
        "system": [text("Be brief."), text("Be right.") | CACHED],
        "messages": [
            {"role": "user", "content": "Read é."},
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": "Two files.", "signature": ""}],
            },
            {
                "role": "assistant",
                "content": [
                    text("Reading."),
                    {"type": "tool_use", "id": "c1", "name": "read", "input": {"path": "é"}},
                    {"type": "tool_use", "id": "c2", "name": "read", "input": {}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "c1", "content": [text("text")]},
                    {"type": "tool_result", "tool_use_id": "c2", "content": "no path", "is_error": True},
                    text("Go on.") | CACHED,
                ],
            },
        ],
        "tools": [{"name": "read", "description": "Reads.", "input_schema": SCHEMA} | CACHED],
        "thinking": {"type": "enabled", "budget_tokens": 31999},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "metadata": {"user_id": "someone"},
        "max_tokens": 3,
    },
    RESPONSES: {
        "instructions": "Be brief.\n\nBe right.",
        "input": [
            {"type": "message", "role": "user", "content": [text("Read é.", "input_text")]},
            {"type": "reasoning", "summary": [], "content": [text("Two files.", "reasoning_text")]},
            {"type": "message", "role": "assistant", "content": [text("Reading.", "output_text")]},
            {"type": "function_call", "call_id": "c1", "name": "read", "arguments": '{"path": "é"}'},
            {"type": "function_call", "call_id": "c2", "name": "read", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c1", "output": [text("text", "input_text")]},
            {"type": "function_call_output", "call_id": "c2", "output": "Error: no path"},
            {"role": "user", "content": "Go on."},
        ],
        "tools": [
            {"type": "function", "strict": False, **TOOL["function"]},
            {"type": "web_search", "external_web_access": False},
        ],
        "reasoning": {"effort": "medium", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "prompt_cache_key": "session",
        "max_output_tokens": 3,
    },
}


class Recorder:
    """Stands in for an LLM, to show what it is asked."""

    tokenizer = SimpleNamespace(
        token_bytes=lambda token: b"x",
        shows=lambda token, skip: True,
        chat=SimpleNamespace(switches_thinking=True),
    )

    def prepare(self, prompt, params, **options):
        self.prompt, self.params, self.options = prompt, params, options
        return SimpleNamespace(token_ids=(1,), params=params)


def recorded(url, body):
    parse(llm := Recorder(), url, body)
    return llm


@pytest.mark.parametrize("url", AGENT_BODIES)
def test_an_agents_conversation_reaches_the_library_whole(url, caplog):
    llm = recorded(url, AGENT_BODIES[url] | ({"reasoning_effort": "high"} if url == CHAT else {}))
    assert llm.prompt == CONVERSATION
    expected = {"tools": [TOOL], "tool_choice": "auto", "parallel_tool_calls": True}
    assert llm.options == expected | {"template_options": {"thinking": url == CHAT or "if_able"}}
    assert not caplog.records


@pytest.mark.parametrize("url", BODIES)
def test_sampling_options_reach_the_library(url):
    options = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "seed": 7, "regex": "a+"}
    options |= {"repetition_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": -1}
    options |= {"stop_token_ids": [4], "ignore_eos": True, "skip_special_tokens": False}
    own = {"stop_sequences" if url == MESSAGES else "stop": ["."], "logit_bias": {"5": -100}}
    params = recorded(url, BODIES[url] | options | own).params
    assert params == SamplingParams(**options, max_tokens=4, stop=["."], logit_bias={5: -100})


@pytest.mark.parametrize(
    ("url", "changes", "budget"),
    [
        (CHAT, {"reasoning_effort": "high"}, None),
        (CHAT, {"reasoning_effort": "low", "thinking_token_budget": 7}, 7),
        (RESPONSES, {"reasoning": {"effort": "low"}}, 2048),
        (MESSAGES, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "medium"}}, 8192),
    ],
)
def test_an_effort_is_a_budget(url, changes, budget):
    assert recorded(url, BODIES[url] | changes).params.thinking_token_budget == budget


def test_a_model_that_always_reasons_takes_messages_and_continues_an_answer():
    r1 = scripted.model("DEEPSEEK_V3", "<think>")

    def prepare(prompt, params=None, **options):
        if options:
            return r1.preparer.conversation(prompt, params, None, options["template_options"])
        return r1.preparer.raw([prompt], params)[0]

    def prompt(**changes):
        llm = SimpleNamespace(tokenizer=r1.tokenizer, prepare=prepare)
        return r1.tokenizer.decode(
            parse(llm, MESSAGES, BODIES[MESSAGES] | changes).requests[0].token_ids, False
        )

    assert prompt() == prompt(thinking={"type": "adaptive"}) == "Hello;<think>"
    assert prompt(messages=[*HELLO, {"role": "assistant", "content": "Hi"}]) == "Hello;<think></think>\n\nHi"


@pytest.mark.parametrize("url", BODIES)
def test_nulls_neutral_values_and_extras_change_nothing(url, caplog):
    nulls = dict.fromkeys(["temperature", "stream", "stop", "tools", "tool_choice", "logprobs", "audio"])
    neutral = {"n": 1, "best_of": 1, "echo": False, "suffix": "", "modalities": ["text"], "typical_p": 1.0}
    extras = {"user": "me", "store": True, "service_tier": "auto", f"trace of {url}": 1}
    assert vars(recorded(url, BODIES[url] | nulls | neutral | extras)) == vars(recorded(url, BODIES[url]))
    assert [record.args for record in caplog.records] == [(f"trace of {url}",)]


@pytest.mark.parametrize(
    ("url", "changes", "name"),
    [
        (CHAT, {"audio": {"voice": "ash"}}, "audio"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"mirostat": 2}, "mirostat"),
        (CHAT, {"num_beams": 4}, "num_beams"),
        (CHAT, {"enable_thinking": False}, "enable_thinking"),
        (CHAT, {"echo": True}, "echo"),
        (CHAT, {"temprature": 0}, "temprature is not an option; write temperature"),
        (CHAT, {"maxTokens": 1}, "write max_tokens"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"reasoning_effort": "off"}, "reasoning_effort is 'off'"),
        (CHAT, {"n": 129}, "n is 129"),
        (CHAT, {"n": True}, "n is True"),
        (CHAT, {"stream": "yes"}, "stream"),
        (CHAT, {"stream": True}, "a batch cannot stream"),
        (CHAT, {"stop": ["x"] * 257}, "stop"),
        (CHAT, {"logit_bias": {"cat": 1}}, "logit_bias"),
        (CHAT, {"messages": ["Hello"]}, "messages[0]"),
        (CHAT, {"response_format": {"type": "xml"}}, "response_format.type"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"best_of": 3}, "best_of"),
        (COMPLETIONS, {"max_tokens": 0}, "max_tokens"),
        (COMPLETIONS, {"prompt": [HELLO]}, "prompt"),
        (COMPLETIONS, {"tools": [TOOL]}, "tools"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"truncation": "auto"}, "truncation"),
        (RESPONSES, {"n": 2}, "n is 2"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "input[0].type"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "content[0].type"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "content[0].type"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact"}]}}, "edits[0].type"),
        (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(url, changes, name):
    with pytest.raises(KpError, match=re.escape(name)):
        recorded(url, BODIES[url] | changes)


@pytest.fixture(scope="module")
def llm(checkpoint, tmp_path_factory):
    with LLM(text_model(checkpoint("llama"), tmp_path_factory.mktemp("model")), threads=1) as llm:
        yield llm


def test_a_model_that_cannot_think_serves_agents_but_refuses_an_effort_in_chat(llm):
    [message], [response] = (parse(llm, url, AGENT_BODIES[url]).requests for url in (MESSAGES, RESPONSES))
    assert message.token_ids == response.token_ids == llm.prepare(CONVERSATION, tools=[TOOL]).token_ids
    with pytest.raises(KpError, match="thinking"):
        parse(llm, CHAT, BODIES[CHAT] | {"reasoning_effort": "high"})


def test_no_part_of_an_assistants_message_is_dropped(llm):
    def prompt(**said):
        return llm.prepare([*HELLO, {"role": "assistant", **said}, *HELLO]).token_ids

    assert prompt(refusal="No.") == prompt(content="No.")
    with pytest.raises(KpError, match="function_call"):
        prompt(function_call={"name": "read", "arguments": "{}"})


def test_no_mangled_body_does_worse_than_a_kp_error(llm):
    rng = random.Random(0)
    junk = [None, True, -1, 0, 2, 10**30, 0.5, "", "text", "\ud800", [], [[]], [{}], ["a"], {}, {"type": []}]
    options = [
        "top_k",
        "seed",
        "stop",
        "logit_bias",
        "tool_choice",
        "logprobs",
        "chat_template_kwargs",
        "regex",
    ]
    bodies = AGENT_BODIES | {
        COMPLETIONS: {"prompt": [[1], [2]], "echo": True, "logprobs": 1, "max_tokens": 2}
    }

    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    def answer(request):
        ends = SimpleQueue()
        llm.submit(request, ends.put, ends.put, stream=False)
        return ends.get().completion

    answered = 0
    for _ in range(600):
        url = rng.choice(list(bodies))
        body = copy.deepcopy(bodies[url]) | dict.fromkeys(options)
        node, key = rng.choice([place for place in places(body) if "max_" not in str(place[1])])
        node[key] = rng.choice(junk)
        try:
            call = parse(llm, url, body)
        except KpError:
            continue
        dumps(call.response([answer(request) for request in call.requests]))
        answered += 1
    assert 100 < answered < 500


CALLS_MADE = [called("c1", '{"path": "a"}'), called("c2", '{"path": "b"}')]
RICH = Completion("On it. ", [1], "tool_calls", None, Usage(9, 7, 4, 0, 0, 2), "Think.", CALLS_MADE)


def pieces_of(completion, rng):
    """Cut anywhere, so that one piece may end the reasoning, hold the text and start a call."""
    atoms = [("reasoning", char) for char in completion.reasoning] + [("text", c) for c in completion.text]
    for index, call in enumerate(completion.tool_calls):
        atoms.append(("call", ToolCallDelta(index, call["id"], call["function"]["name"], "")))
        atoms += [("call", ToolCallDelta(index, None, None, char)) for char in call["function"]["arguments"]]
    cuts = [0, *sorted(rng.sample(range(len(atoms)), rng.randrange(8))), len(atoms)]
    for start, stop in pairwise(cuts):
        said, thought, calls = (
            [v for k, v in atoms[start:stop] if k == kind] for kind in ("text", "reasoning", "call")
        )
        yield Piece("".join(said), completion if stop == len(atoms) else None, "".join(thought), calls)


class Replay:
    """The official clients, over a transport that replays what a call wrote."""

    def __init__(self):
        transport = httpx2.MockTransport(
            lambda _: httpx2.Response(200, text=self.text, headers={"content-type": "text/event-stream"})
        )
        settings = {"api_key": "k", "base_url": "http://127.0.0.1", "_strict_response_validation": True}
        gpt = openai.OpenAI(**settings, http_client=httpx2.Client(transport=transport))
        claude = anthropic.Anthropic(**settings, http_client=httpx2.Client(transport=transport))
        self._readers = {
            CHAT: (gpt.chat.completions, "get_final_completion"),
            RESPONSES: (gpt.responses, "get_final_response"),
            MESSAGES: (claude.messages, "get_final_message"),
        }

    def read(self, url, text):
        self.text = text
        resource, final = self._readers[url]
        with resource.stream(model="kp", **BODIES[url]) as stream:
            list(stream)
            return getattr(stream, final)().model_dump(warnings=False)


def covers(whole, part):
    """Whether every field of `part` is in `whole`. Items get new ids each time that they are written."""
    if isinstance(part, dict):
        return all(covers(whole.get(name), value) for name, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(covers, whole, part, strict=True))
    return whole == part or str(part).startswith(("rs_", "msg_", "fc_"))


@pytest.mark.parametrize("url", [CHAT, RESPONSES, MESSAGES])
def test_clients_join_any_pieces_to_the_unstreamed_reply(url):
    rng, replay = random.Random(0), Replay()
    for _ in range(15):
        call = CALLS[url](Recorder(), BODIES[url] | {"stream_options": {"include_usage": True}})
        events = [
            call.opening(),
            *(call.events(0, piece) + call.keep_alive for piece in pieces_of(RICH, rng)),
        ]
        joined = replay.read(url, "".join(events) + call.closing([RICH]))
        assert covers(joined, whole := call.response([RICH]))
    assert re.search(r"Think\..*c1.*c2", dumps(whole))
    assert "On it. " in dumps(whole)

    call = CALLS[url](Recorder(), BODIES[url])
    with pytest.raises((openai.APIError, anthropic.APIError), match="out of luck"):
        replay.read(
            url, call.opening() + call.events(0, Piece("So")) + call.failing(503, KpError("out of luck"))
        )


def test_a_namespaced_tool_comes_back_under_its_namespace():
    namespace = {"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "read"}]}
    call = parse(llm := Recorder(), RESPONSES, BODIES[RESPONSES] | {"tools": [namespace]})
    seen = llm.options["tools"][0]["function"]["name"]
    [item] = call.response(
        [Completion("", [1], "tool_calls", None, RICH.usage, None, [called("c", "{}", seen)])]
    )["output"]
    assert (item["namespace"], item["name"]) == ("files", "read")
    assert recorded(RESPONSES, {"input": [item]}).prompt[0]["tool_calls"] == [called("c", "{}", seen)]


def test_a_tool_call_cut_short_reports_the_limit():
    cut = Completion("", [1], "length", None, RICH.usage, None, [called("c", '{"pa')])
    message = parse(Recorder(), MESSAGES, BODIES[MESSAGES]).response([cut])
    assert (message["stop_reason"], message["content"][0]["input"]) == ("max_tokens", {})
    [item] = parse(Recorder(), RESPONSES, BODIES[RESPONSES]).response([cut])["output"]
    assert (item["status"], item["arguments"]) == ("incomplete", '{"pa')


@pytest.mark.parametrize(
    ("url", "asks"),
    [(CHAT, {"logprobs": True}), (COMPLETIONS, {"logprobs": 1}), (RESPONSES, {"top_logprobs": 1})],
)
def test_an_infinite_logprob_is_clamped(url, asks):
    end = Completion("x", [1], "stop", [TokenLogprob(1, -math.inf, {1: -math.inf})], RICH.usage)
    reply = parse(Recorder(), url, BODIES[url] | asks).response([end])
    assert json.dumps(reply, allow_nan=False).count("-9999.0") == 2


def test_history_forgets_the_oldest():
    history, messages = History(3000), [{"role": "user", "content": "x" * 1000}]
    for name in "abc":
        history.keep(name, messages)
    assert history.recall("b") == history.recall("c") == messages
    with pytest.raises(KpError, match="previous_response_id 'a'"):
        history.recall("a")


def test_batches_do_not_import_the_http_stack():
    code = "import sys, kp.server.batch; sys.exit(bool({'starlette', 'uvicorn'} & {*sys.modules}))"
    subprocess.run([sys.executable, "-c", code], check=True)
