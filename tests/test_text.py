"""Tokenizers and templates against transformers, and streaming against decoding all at once."""

import json
import random
from pathlib import Path

import pytest
import tokenizers
from tokenizers import decoders, normalizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from kp.checkpoint.hub import locate
from kp.errors import KpError
from kp.text.stream import TextStream
from kp.text.template import ChatTemplate
from kp.text.tokenizer import Tokenizer

DATA = Path(__file__).parents[2] / "shared/data"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXTS = ["Hello, world", "  two  spaces , it 's\n\n", "中文 😀 naïve 👩‍👩‍👧", "a \ufffd b", ""]
USER = {"role": "user", "content": "Is 1 < 2? 中文"}
CHAT = [{"role": "system", "content": "Be brief."}, USER, {"role": "assistant", "content": " Yes. "}, USER]
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
TOOL_CHAT = [
    USER,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "2"},
]
ECHO = "{% for m in messages %}{{ m.role + ':' + m.content }};{% endfor %}"


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """A folder with a tokenizer built like Llama 2's: a BOS, a leading space, and bytes as a fallback."""
    names = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abeloH\ufffd", "▁a", "ab", "▁▁"]
    merges = [("▁", "a"), ("a", "b"), ("▁", "▁")]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({name: i for i, name in enumerate(names)}, merges, byte_fallback=True)
    )
    backend.add_special_tokens(["<s>", "</s>"])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    folder = tmp_path_factory.mktemp("pieces")
    backend.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": {"__type": "AddedToken", "content": "<s>"},
        "eos_token": "</s>",
        "chat_template": [
            {"name": "rag", "template": "no"},
            {"name": "default", "template": "{{ bos_token }}" + ECHO},
        ],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module", params=[SMOL, GRANITE, "pieces"])
def folder(request, pieces):
    return pieces if request.param == "pieces" else locate(request.param)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer.load(folder)


@pytest.fixture(scope="module")
def oracle(folder):
    return AutoTokenizer.from_pretrained(folder)


def test_encoding_and_decoding_match_transformers(tokenizer, oracle):
    assert tokenizer.eos_token_id == oracle.eos_token_id
    for text in [*TEXTS, f"a{oracle.eos_token} b"]:
        ids = oracle.encode(text)
        assert tokenizer.encode(text) == ids
        for skip in (True, False):
            expected = oracle.decode(ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False)
            assert tokenizer.decode(ids, skip) == expected


@pytest.mark.parametrize("messages", [[USER], CHAT])
def test_chat_matches_transformers(tokenizer, oracle, messages):
    expected = oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert tokenizer.encode_chat(messages) == expected


def test_there_is_never_a_second_bos(pieces):
    tokenizer = Tokenizer.load(pieces)
    assert tokenizer.encode("<s>ab") == tokenizer.encode("ab")
    assert tokenizer.encode("ab").count(0) == tokenizer.encode_chat([USER]).count(0) == 1


def test_lone_surrogates_are_refused(tokenizer):
    with pytest.raises(KpError, match=r"U\+D83D"):
        tokenizer.encode("a\ud83d")
    with pytest.raises(KpError, match="surrogate"):
        tokenizer.encode_chat([{"role": "user", "content": "\udc80"}])


def test_absent_and_broken_tokenizer_files(tmp_path):
    assert Tokenizer.load(tmp_path) is None
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(KpError, match=r"tokenizer\.json is not a tokenizer"):
        Tokenizer.load(tmp_path)


def test_template_file_outranks_the_config(tmp_path):
    (tmp_path / "chat_template.jinja").write_text(ECHO)
    template = ChatTemplate.load(tmp_path, {"chat_template": "old"}, {})
    assert template.render([{"role": "user", "content": "a"}]) == "user:a;"


def transformers_render(pieces, source, messages, **variables):
    oracle = PreTrainedTokenizerFast.from_pretrained(pieces)
    return oracle.apply_chat_template(
        messages, chat_template=source, add_generation_prompt=True, tokenize=False, **variables
    )


def test_jinja_dialect_matches_transformers(pieces):
    source = """
    {% for m in messages %}
        {% if not m.content %}{% continue %}{% endif %}
        {%- generation %}
        {{ m | tojson }} {{ m | tojson(indent=1) }}
        {% endgeneration -%}
    {% endfor %}
    {{ strftime_now('%%') }} {{ tools is none }} {{ mood }}"""
    expected = transformers_render(pieces, source, CHAT, mood="calm")
    assert ChatTemplate(source, {}).render(CHAT, mood="calm") == expected


@pytest.mark.skipif(not DATA.is_dir(), reason="needs the published templates")
@pytest.mark.parametrize(
    ("model", "messages", "variables"),
    [
        ("DeepSeek-R1", CHAT, {}),
        ("DeepSeek-V3.1", CHAT, {"thinking": True}),
        ("Qwen3-30B-A3B", CHAT, {"enable_thinking": False}),
        ("Qwen3-30B-A3B", [USER, {"role": "assistant", "content": "<think>a</think>b"}, USER], {}),
        ("Llama-3.1-8B-Instruct", CHAT, {}),
        ("Llama-3.1-8B-Instruct", TOOL_CHAT, {"tools": [CALL]}),
    ],
)
def test_published_templates_match_transformers(pieces, model, messages, variables):
    path = DATA / model / "tokenizer_config.json"
    config = json.loads(path.read_text()) if path.exists() else {}
    template = ChatTemplate.load(DATA / model, config, {"bos_token": "<s>", "eos_token": "</s>"})
    expected = transformers_render(pieces, template.source, messages, **variables)
    assert template.render(messages, **variables) == expected


@pytest.mark.skipif(not DATA.is_dir(), reason="needs the published templates")
@pytest.mark.parametrize(
    ("model", "call"),
    [
        ("DeepSeek-R1", 'function<｜tool▁sep｜>add\n```json\n{"a": 1}\n```'),
        ("DeepSeek-V3.1", 'add<｜tool▁sep｜>{"a": 1}'),
    ],
)
def test_deepseek_shows_tool_calls_beside_null_content(model, call):
    config = json.loads((DATA / model / "tokenizer_config.json").read_text())
    text = ChatTemplate.load(DATA / model, config, {}).render(TOOL_CHAT)
    assert f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>" in text and "None" not in text


def test_text_parts_are_joined_and_null_is_empty():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": None}]
    assert ChatTemplate(ECHO, {}).render(messages) == "user:ab;assistant:;"


@pytest.mark.parametrize(
    ("source", "messages", "message"),
    [
        (None, [USER], "--raw"),
        (ECHO, [], "non-empty list"),
        (ECHO, "Hi", "non-empty list"),
        (ECHO, [USER, {"content": "a"}], r"messages\[1\] has no role"),
        (ECHO, [{"role": "user", "content": None}], "no text"),
        (ECHO, [{"role": "user", "content": [{"type": "image_url"}]}], "not text"),
        (ECHO, TOOL_CHAT, r"leave out a tool call of messages\[1\]"),
        ("{{ messages[-1].content }}", [USER | {"role": "developer"}, USER], "leave out.*'developer'"),
        ("{{ raise_exception('roles must\nalternate') }}", [USER], "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", [USER], "unsafe"),
        ("{{ messages.pop() }}", [USER], "unsafe"),
        ("\n{% if %}", [USER], "broken at line 2"),
    ],
)
def test_what_cannot_be_rendered_faithfully_is_refused(source, messages, message):
    with pytest.raises(KpError, match=message) as caught:
        ChatTemplate(source, {}).render(messages)
    assert "\n" not in str(caught.value)


def random_ids(rng, tokenizer):
    """Real text cut at any token, among stray bytes, special tokens and ids beyond the vocabulary."""
    ids = []
    for _ in range(rng.randrange(8)):
        text = tokenizer.encode(rng.choice(TEXTS))
        stray = rng.choice([rng.randrange(270), rng.randrange(50000)])
        ids += rng.choice([text, text[: rng.randrange(20)], [stray]])
    return ids


@pytest.mark.parametrize("model", [SMOL, GRANITE])
def test_byte_level_decoding_of_any_ids_matches_the_library(model):
    tokenizer = Tokenizer.load(locate(model))
    library = tokenizers.Tokenizer.from_file(str(locate(model) / "tokenizer.json"))
    rng = random.Random(0)
    for _ in range(300):
        ids, skip = random_ids(rng, tokenizer), rng.random() < 0.5
        assert tokenizer.decode(ids, skip) == library.decode(ids, skip_special_tokens=skip)


def test_a_cut_character_spoils_nothing_before_it(pieces):
    tokenizer = Tokenizer.load(pieces)
    assert tokenizer.decode(tokenizer.encode("a\n中文")[:-1]) == "a\n中\ufffd"


def test_stream_joins_to_the_decoded_text_cut_at_the_first_stop(tokenizer):
    rng = random.Random(1)
    for _ in range(400):
        ids, skip = random_ids(rng, tokenizer), rng.random() < 0.5
        text = tokenizer.decode(ids, skip)
        starts = rng.sample(range(len(text)), min(len(text), rng.randrange(3)))
        stop = tuple(text[i : i + rng.randint(1, 6)] + rng.choice(["", "~"]) for i in starts)
        stream, shown, pushed = TextStream(tokenizer, stop, skip), "", 0
        while pushed < len(ids) and not stream.stopped:
            shown += stream.push(ids[pushed])
            pushed += 1
        shown += stream.flush()

        text = tokenizer.decode(ids[:pushed], skip)
        cuts = [text.index(string) for string in stop if string in text]
        assert (shown, bool(stream.stopped)) == (text[: min(cuts, default=None)], bool(cuts))


def test_stream_holds_no_more_than_it_must(pieces):
    tokenizer = Tokenizer.load(pieces)
    stream = TextStream(tokenizer, ("\n\n", "lo!"), True)
    shown = [stream.push(token) for token in tokenizer.encode("Hellé\n\nH")]
    #                BOS space H    e    l   l    é, in two bytes, then \n, \n and H
    assert shown == ["", "", "H", "e", "", "l", "", "lé", "", "", ""]
    assert stream.stopped and stream.flush() == ""
