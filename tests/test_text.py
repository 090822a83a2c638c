"""Tokenizers and templates against transformers, and streaming against decoding all at once."""

import base64
import json
import random

import pytest
import tokenizers
from scripted import Scripted
from tokenizers import decoders, normalizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from kp import SamplingParams
from kp.checkpoint.hub import locate
from kp.errors import KpError
from kp.text.chat import Chat
from kp.text.filters import UntilStop
from kp.text.stream import TextStream
from kp.text.template import ChatTemplate
from kp.text.tokenizer import Tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXTS = ["Hello, world", "  two  spaces , it 's\n\n", "中文 😀 naïve 👩‍👩‍👧", "a \ufffd b", ""]
USER = {"role": "user", "content": "Is 1 < 2? 中文"}
CHAT = [{"role": "system", "content": "Be brief."}, USER, {"role": "assistant", "content": " Yes. "}, USER]
ECHO = "{% for m in messages %}{{ m.role + ':' + m.content }};{% endfor %}"


def encode_chat(tokenizer, messages):
    return tokenizer.encode(tokenizer.chat.render(messages), add_special_tokens=False)


def render(source, messages, **options):
    return Chat(ChatTemplate(source, {}), {}).render(messages, options=options)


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
    assert encode_chat(tokenizer, messages) == expected


def test_there_is_never_a_second_bos(pieces):
    tokenizer = Tokenizer.load(pieces)
    assert tokenizer.encode("<s>ab") == tokenizer.encode("ab")
    assert tokenizer.encode("ab").count(0) == encode_chat(tokenizer, [USER]).count(0) == 1


def test_a_continuation_keeps_its_first_space_and_an_answer_does_not(pieces):
    llm = Scripted(pieces)
    said = llm.tokenizer.encode("ab", add_special_tokens=False)
    assert llm.say(llm.preparer.raw(["Hello"], None)[0], said)[-1].completion.text == " ab"
    assert llm.answer(said, tools=None).text == "ab"


def test_lone_surrogates_are_refused(tokenizer):
    with pytest.raises(KpError, match=r"U\+D83D"):
        tokenizer.encode("a\ud83d")
    with pytest.raises(KpError, match="surrogate"):
        encode_chat(tokenizer, [{"role": "user", "content": "\udc80"}])


def test_absent_and_broken_tokenizer_files(tmp_path):
    assert Tokenizer.load(tmp_path) is None
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(KpError, match=r"tokenizer\.json is not a tokenizer"):
        Tokenizer.load(tmp_path)


def test_template_file_outranks_the_config(tmp_path):
    (tmp_path / "chat_template.jinja").write_text(ECHO)
    template = ChatTemplate.load(tmp_path, {"chat_template": "old"}, {})
    assert template.render([{"role": "user", "content": "a"}], {}) == "user:a;"


def test_jinja_dialect_matches_transformers(pieces):
    source = """
    {% for m in messages %}
        {% if not m.content %}{% continue %}{% endif %}
        {%- generation %}
        {{ m | tojson }} {{ m | tojson(indent=1) }}
        {% endgeneration -%}
    {% endfor %}
    {{ strftime_now('%%') }} {{ tools is none }} {{ mood }}"""
    expected = PreTrainedTokenizerFast.from_pretrained(pieces).apply_chat_template(
        CHAT, chat_template=source, add_generation_prompt=True, tokenize=False, mood="calm"
    )
    assert render(source, CHAT, mood="calm") == expected


def test_text_parts_are_joined_and_null_is_empty():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": None}]
    assert render(ECHO, messages) == "user:ab;assistant:;"


@pytest.mark.parametrize(
    ("source", "messages", "message"),
    [
        (None, [USER], "--raw"),
        (ECHO, [], "non-empty list"),
        (ECHO, "Hi", "non-empty list"),
        (ECHO, [USER, {"content": "a"}], r"messages\[1\] has no role"),
        (ECHO, [{"role": "user", "content": None}], "no text"),
        (ECHO, [{"role": "user", "content": [{"type": "image_url"}]}], "not text"),
        (ECHO, [USER | {"tool_calls": [{"function": {"name": "f"}}]}], "only the assistant's"),
        (ECHO, [{"role": "assistant", "tool_calls": [{"function": {}}]}], "malformed tool_calls"),
        (ECHO, [{"role": "assistant", "tool_calls": 1}], "malformed tool_calls"),
        (ECHO, [{"role": "tool", "content": "", "tool_call_id": []}], "list as its tool_call_id"),
        ("{{ messages[-1].content }}", [USER | {"role": "critic"}, USER], "leave out.*'critic'"),
        ("{{ raise_exception('roles must\nalternate') }}", [USER], "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", [USER], "unsafe"),
        ("{% set _ = messages.pop() %}" + ECHO, [USER], "leave out"),
        ("\n{% if %}", [USER], "broken at line 2"),
    ],
)
def test_what_cannot_be_rendered_faithfully_is_refused(source, messages, message):
    with pytest.raises(KpError, match=message) as caught:
        render(source, messages)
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
        stream, shown = TextStream(tokenizer, tokenizer.special if skip else set()), []
        until = UntilStop(stop, shown.append)
        for token in ids:
            until(stream.push(token))
        until(stream.flush())
        until.flush()

        ends = [(text.index(s) + len(s), text.index(s), s) for s in stop if s in text]
        _, cut, matched = min(ends, default=(None, None, None))
        assert ("".join(shown), until.stopped) == (text[:cut], matched)


def test_among_many_stops_the_longest_beginning_is_held_and_none_is_tried_in_turn(monkeypatch):
    monkeypatch.delattr("kp.text.filters.find")
    rng = random.Random(2)
    stop = tuple("".join(rng.choices("abcde", k=rng.randint(1, 7))) + "!" for _ in range(200))
    text, until = "", UntilStop(stop, (shown := []).append)
    for _ in range(200):
        until(new := "".join(rng.choices("abcdef", k=rng.randrange(5))))
        text += new
        safe = next(at for at in range(len(text) + 1)[-8:] if any(s.startswith(text[at:]) for s in stop))
        assert "".join(shown) == text[:safe]


def test_stream_holds_no_more_than_it_must(pieces):
    tokenizer, shown = Tokenizer.load(pieces), []
    stream = TextStream(tokenizer, tokenizer.special)
    until = UntilStop(("\n\n", "lo!"), lambda text: shown[-1].append(text))
    for token in tokenizer.encode("Hellé\n\nH"):
        shown.append([])
        until(stream.push(token))
    #                                   BOS space H    e    l   l    é, in two bytes, then \n, \n and H
    assert list(map("".join, shown)) == ["", "", "H", "e", "", "l", "", "lé", "", "", ""]
    assert until.stopped == "\n\n"


WORDS = ["中文", "Hello", "World", "'s", "World's", " HTTP", "Server", " HTTPServer", "123", "45", "12345"]
WORDS += ["文H", "oW", "34", "!\n", "  ", " a"]


@pytest.fixture
def moonshot(tmp_path):
    """A tiktoken.model in which a piece of the split text that is one of WORDS is one token."""
    tokens = [bytes([byte]) for byte in range(256)] + [word.encode() for word in WORDS]
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    added = {"300": ("[EOS]", True), "302": ("<|tool_calls_section_begin|>", False)}
    config = {
        "added_tokens_decoder": {
            key: {"content": text, "special": flag} for key, (text, flag) in added.items()
        },
        "eos_token": "[EOS]",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit")
    return tmp_path


def test_tiktoken_splits_han_case_digits_and_spaces(moonshot):
    tokenizer = Tokenizer.load(moonshot)
    parts = ["中文", "Hello", "World's", " HTTPServer", "123", "45", "!\n", "  ", " a", "[EOS]"]
    ids = tokenizer.encode("".join(parts))
    assert [tokenizer.token_bytes(token).decode() for token in ids] == parts
    assert ids[-1] == tokenizer.eos_token_id == 300
    assert tokenizer.decode([300, 301, 302, 97]) == "<|tool_calls_section_begin|>a"
    for text in [*TEXTS, " " * 10**6 + "a", "é" * 60_000]:
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("kind", ["pieces", "moonshot"])
def test_a_grammar_can_dictate_any_text_in_any_vocabulary(request, kind):
    llm, text = Scripted(request.getfixturevalue(kind), 303), " ab </s> [EOS] 中文 Hello"
    [dictated] = llm.preparer.raw(["a"], SamplingParams(regex=text.replace("[", r"\[")))
    assert llm.run(dictated, lambda allowed: allowed.argmax())[-1].completion.text == text


@pytest.mark.parametrize("text", ["", "YQ== 0\n", "? 1\n", "YQ==\n"])
def test_a_broken_tiktoken_file_is_refused(moonshot, text):
    (moonshot / "tiktoken.model").write_text(text)
    with pytest.raises(KpError, match=r"tiktoken\.model .* not a vocabulary"):
        Tokenizer.load(moonshot)
