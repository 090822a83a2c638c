"""Prompts with tools and reasoning, against transformers and the publishers' own examples."""

import copy
import json
import re

import pytest
import tiny
from scripted import FIND, SAMPLES, TOOLS, tool, write_tokenizer
from transformers import PreTrainedTokenizerFast

from kp import KpError
from kp.checkpoint.hub import locate
from kp.text import formats
from kp.text.chat import Chat
from kp.text.template import ChatTemplate
from kp.text.tokenizer import Tokenizer
from kp.text.tools import MAX_TOOLS, Tools

DATA = tiny.PUBLISHED
published = pytest.mark.skipif(not DATA.is_dir(), reason="needs the published templates")

# template -> (format, whether it shows tools, what it takes arguments as, whether it reasons, or can switch)
TEMPLATES = {
    "DeepSeek-R1/tokenizer_config.json": ("DEEPSEEK_V3", False, str, True),
    "DeepSeek-R1-0528/vllm_tool_chat_template.jinja": ("DEEPSEEK_V3", True, dict, True),
    "DeepSeek-V3-0324/vllm_tool_chat_template.jinja": ("DEEPSEEK_V3", True, dict, False),
    "DeepSeek-V3-0324/xinference_chat_template.jinja": ("DEEPSEEK_V3", False, str, False),
    "DeepSeek-V3.1/tokenizer_config.json": ("DEEPSEEK_V31", False, str, "thinking"),
    "DeepSeek-V3.1/vllm_tool_chat_template.jinja": ("DEEPSEEK_V31", True, dict, "thinking"),
    "Kimi-K2-Instruct/llamacpp_chat_template.jinja": ("KIMI", True, str, False),
    "Kimi-K2-Thinking/llamacpp_chat_template.jinja": ("KIMI", True, str, True),
    "Llama-2-13b-chat/xinference_chat_template.jinja": ("QWEN", False, None, False),
    "Llama-3.1-8B-Instruct/chat_template.jinja": ("LLAMA_3", True, dict, False),
    "Moonlight-16B-A3B-Instruct/xinference_chat_template.jinja": ("QWEN", False, None, False),
    "Qwen3-30B-A3B/tokenizer_config.json": ("QWEN", True, str, "enable_thinking"),
}
every_template = pytest.mark.parametrize("path", TEMPLATES)
OFFERED = Tools.check(TOOLS, "auto", True)
SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is 1 < 2? 中文"}
CHAT = [SYSTEM, USER, {"role": "assistant", "content": " Yes. "}, USER]
ARGUMENTS = {"q": "中 <b>", "n": 1}
ECHO = "{% for m in messages %}{{ m.role + ':' + m.content }};{% endfor %}"


def turn(*ids, arguments=None):
    function = {"name": "find", "arguments": arguments or json.dumps(ARGUMENTS, ensure_ascii=False)}
    calls = [{"id": one, "type": "function", "function": function} for one in ids]
    return {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": calls}


def result(call_id, text="found"):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def load(path):
    text = (DATA / path).read_text()
    return from_source(json.loads(text)["chat_template"] if path.endswith(".json") else text)


def from_source(source):
    return Chat(ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"}), {})


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    folder = write_tokenizer(tmp_path_factory.mktemp("oracle"), "QWEN")
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, bos_token="<s>")
    return lambda chat, messages, **variables: tokenizer.apply_chat_template(
        messages, chat_template=chat.template.source, add_generation_prompt=True, tokenize=False, **variables
    )


@published
def test_every_published_template_is_tried():
    configs = (path for path in DATA.glob("*/tokenizer_config.json") if "chat_template" in path.read_text())
    assert {str(path.relative_to(DATA)) for path in [*DATA.glob("*/*.jinja"), *configs]} == set(TEMPLATES)


@published
@every_template
def test_prompts_equal_transformers(oracle, path):
    chat, (name, shows_tools, arguments, _) = load(path), TEMPLATES[path]
    assert chat.format is getattr(formats, name)
    for messages in [USER], CHAT, [USER, {"role": "assistant", "content": "<think>a</think>b"}, USER]:
        assert chat.render(messages) == oracle(chat, messages)
    tools = {"tools": TOOLS} if shows_tools else {}
    assert chat.render(CHAT, OFFERED if tools else None) == oracle(chat, CHAT, **tools)
    if arguments and name != "KIMI":  # transformers' sandbox cannot run Kimi's: they append to a list
        given = [SYSTEM, USER, turn("a") | {"content": None}, result("a")]
        theirs = [SYSTEM, USER, turn("a", arguments=ARGUMENTS if arguments is dict else None), result("a")]
        assert chat.render(given, OFFERED if tools else None) == oracle(chat, theirs, **tools)


@published
@every_template
def test_tools_calls_and_results_reach_every_prompt(path):
    chat, messages = load(path), [SYSTEM, USER, turn("a"), result("a")]
    before = copy.deepcopy(messages)
    prompt = chat.render(messages, OFFERED)
    call = chat.format.write([("find", ARGUMENTS)]).removesuffix(chat.format.closing)
    assert call in prompt and "Be brief." in prompt and "found" in prompt and "None" not in prompt
    assert "".join(json.dumps(FIND).split()) in "".join(prompt.split())
    assert messages == before


@published
@every_template
@pytest.mark.parametrize("thinking", [False, True])
def test_thinking_is_switched_or_already_so_or_refused(oracle, path, thinking):
    chat, reasons = load(path), TEMPLATES[path][3]
    if reasons is (not thinking):
        with pytest.raises(KpError, match="always reasons" if reasons else "does not reason"):
            chat.render(CHAT, None, {"thinking": thinking})
        return
    prompt = chat.render(CHAT, None, {"thinking": thinking})
    assert prompt == oracle(chat, CHAT, **{reasons: thinking} if isinstance(reasons, str) else {})
    assert (chat.reasoning_after(prompt) in ("open", "possible")) == thinking


@published
def test_deepseek_v31_is_told_of_tools_in_its_own_words_and_cannot_think_after_a_result(oracle):
    chat, edited = (
        load("DeepSeek-V3.1/tokenizer_config.json"),
        load("DeepSeek-V3.1/vllm_tool_chat_template.jinja"),
    )
    system = chat.render(CHAT, OFFERED).partition("<｜User｜>")[0]
    assert system.strip() == oracle(edited, CHAT, tools=TOOLS).partition("<｜User｜>")[0].strip()
    with pytest.raises(KpError, match="cannot turn it on"):
        chat.render([USER, turn("a"), result("a")], OFFERED, {"thinking": True})


@pytest.fixture
def deepseek_v32(tmp_path):
    (write_tokenizer(tmp_path, "QWEN") / "tokenizer_config.json").unlink()
    return Tokenizer.load(tmp_path).chat


@published
def test_the_deepseek_v32_vector_matches(deepseek_v32):
    given = json.loads((DATA / "DeepSeek-V3.2/encoding/test_input.json").read_text())
    expected = (DATA / "DeepSeek-V3.2/encoding/test_output_vllm_parity.txt").read_text().strip()
    # Tools follow the first system message. The vector was made with an empty one before the others.
    messages = [{"role": "system", "content": ""}, *given["messages"]]
    assert (
        deepseek_v32.render(messages, Tools.check(given["tools"], "auto", True), {"thinking": True})
        == expected
    )


def test_deepseek_v32_thinks_only_when_asked(deepseek_v32):
    start = f"<｜begin▁of▁sentence｜>Be brief.<｜User｜>{USER['content']}<｜Assistant｜>"
    assert deepseek_v32.render([SYSTEM, USER]) == start + "</think>"
    assert deepseek_v32.render([SYSTEM, USER], None, {"enable_thinking": True}) == start + "<think>"
    prompt = deepseek_v32.render([USER, turn("a"), result("a")], OFFERED, {"thinking": True})
    assert "<think>Hm.</think>\n\n<｜DSML｜function_calls>" in prompt
    assert prompt.endswith("<function_results>\n<result>found</result>\n</function_results>\n\n<think>")


def test_granite_shows_tools_itself_and_is_given_its_calls(oracle):
    chat = Tokenizer.load(locate("ibm-granite/granite-3.1-1b-a400m-instruct")).chat
    call = '<|tool_call|>[{"name": "find", "arguments": {"q": "中 <b>", "n": 1}}]'
    theirs = [SYSTEM, USER, {"role": "assistant", "content": call}, result("a")]
    assert chat.render([SYSTEM, USER, turn("a"), result("a")], OFFERED) == oracle(chat, theirs, tools=TOOLS)


def test_a_model_with_no_format_is_taught_one_and_results_follow_their_calls():
    prompt = from_source(ECHO).render([USER, turn("a", "b"), result("b", "2"), result("a", "1")], OFFERED)
    assert re.fullmatch(
        r"(?s)system:# Tools.*find\.all.*<tool_call>.*;user:.*;assistant:<tool_call>.*", prompt
    )
    assert prompt.endswith(
        ";user:<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>;"
    )


def test_kimi_gets_the_ids_that_it_writes():
    source = """{# <|tool_calls_section_begin|> #}{% for m in messages %}{{ m.content }}{{ m.tool_call_id }};
        {%- for call in m.tool_calls %}{{ call.id }}={{ call.function.arguments }};{% endfor %}{% endfor %}"""
    messages = [turn("x", arguments="{}"), result("x", ""), turn("x", arguments="{}"), result("x", "")]
    expected = "".join(f";functions.find:{n}={{}};functions.find:{n};" for n in range(2))
    assert from_source(source).render(messages) == expected


@pytest.mark.parametrize("name", SAMPLES)
def test_a_template_is_known_by_the_calls_in_it(name):
    role = {"GRANITE": "<|start_of_role|>", "LLAMA_3": "<|start_header_id|>"}.get(name, "")
    assert formats.detect(role + SAMPLES[name], ()) is getattr(formats, name)


def test_the_developer_is_the_system_unless_a_template_knows_better():
    messages = [SYSTEM, {"role": "developer", "content": "Rhyme."}]
    assert from_source(ECHO).render(messages) == "system:Be brief.\n\nRhyme.;"
    assert from_source("{# developer #}" + ECHO).render(messages) == "system:Be brief.;developer:Rhyme.;"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tools": TOOLS[0]}, "not a list"),
        ({"tools": TOOLS * MAX_TOOLS}, "at most 512"),
        ({"tools": TOOLS * 2}, "two tools are named 'find'"),
        ({"tools": ["find"]}, r"tools\[0\] is not a function"),
        ({"tools": [{"type": "web_search"}]}, "not a function"),
        ({"tools": [tool('a"b', {})]}, "no usable name"),
        ({"tools": [tool("a", "{}")]}, "str as its parameters"),
        ({"tools": [tool("a", {"type": "array"})]}, "not an object"),
        ({"choice": "any"}, "tool_choice is not understood"),
        ({"choice": tool("absent", {})}, "'absent', which is not in tools"),
        ({"choice": "required", "tools": []}, "no tools"),
        ({"parallel": "no"}, "parallel_tool_calls"),
        ({"options": {"mood": "calm"}}, "'mood' is not an option"),
        ({"options": {"messages": []}}, "'messages' is not an option"),
        ({"options": {"thinking": "yes"}}, "not one bool"),
        ({"options": {"thinking": False, "enable_thinking": True}}, "not one bool"),
        ({"messages": [USER, turn("a", arguments='{"q": ')]}, "not a JSON object"),
    ],
)
def test_mistakes_are_refused_by_name(changes, cause):
    given = {"messages": CHAT, "tools": TOOLS, "choice": "auto", "parallel": True, "options": None} | changes
    with pytest.raises(KpError, match=cause) as caught:
        tools = Tools.check(given["tools"], given["choice"], given["parallel"])
        from_source(ECHO).render(given["messages"], tools, given["options"])
    assert re.fullmatch(r"[^\n]+; [^\n]+\.", str(caught.value))
