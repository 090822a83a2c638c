"""Files of prompts, however they were saved, read as the same rows or are refused with the cause."""

import csv
import gzip
import io
import json
import random
import re
from contextlib import closing

import pytest

from kp import KpError, SamplingParams
from kp.batch import readers
from kp.batch.ledger import Ledger
from kp.batch.rows import Settings, arguments, openai_body

PROMPTS = ["Plain", 'Say "hi", then; stop.', "Café\u2028你好\x0c\x85|\tend"]
IDS = ["007", "b", "c"]


def settings(raw=False, system=None, **sampling):
    return Settings("model", None, raw, system, SamplingParams(**sampling))


@pytest.fixture
def load(tmp_path):
    def rows(name, content, form=None):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with closing(Ledger()) as ledger:
            ledger.load(path, form, settings())
            return list(ledger.pending())

    return rows


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


NAMED = [("id", "prompt"), *zip(IDS, PROMPTS, strict=True)]
FILES = {
    "prompts.txt": ("\n".join(PROMPTS) + "\n", [1, 2, 3]),
    "prompts.jsonl": (lines(*({"id": i, "prompt": p} for i, p in NAMED[1:])), IDS),
    "json-with-no-suffix": (lines(*({"prompt": p} for p in PROMPTS)), [1, 2, 3]),
    "commas.csv": (table(NAMED), IDS),
    "semicolons.csv": (table(NAMED, delimiter=";"), IDS),
    "tabs.tsv": (table(NAMED, delimiter="\t"), IDS),
    "quoted.CSV": (table(NAMED, quoting=csv.QUOTE_ALL), IDS),
    "titled.csv": ("My prompts, March\n\n" + table(NAMED), IDS),
    "excel.csv": ("sep=;\nPrompts;;\n" + table([(*row, "") for row in NAMED], delimiter=";") + ";;\n", IDS),
    "pandas.csv": (table([("", " Prompt", "ID"), *((0, p, i) for i, p in NAMED[1:])]), IDS),
    "joined.csv": (table(NAMED[:2]) + "\ufeff" + table([NAMED[0], *NAMED[2:]]), IDS),
    "one-column.csv": (table([p] for _, p in NAMED), [1, 2, 3]),
}
SAVINGS = {
    "plain": lambda text: text,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n\n"),
    "no final newline": lambda text: text.removesuffix("\n"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_rows(load, name):
    text, ids = FILES[name]
    for saving, save in SAVINGS.items():
        found = [(row.id, row.asked, row.fault) for row in load(name, save(text))]
        assert found == [(i, {"prompt": p}, None) for i, p in zip(ids, PROMPTS, strict=True)], saving


def test_any_table_that_csv_writes_comes_back(load):
    rng = random.Random(0)
    for _ in range(60):
        prompts = ["".join(rng.choices('a,;"\t| \né', k=rng.randrange(12))) + "z" for _ in range(5)]
        dialect = {"delimiter": rng.choice(",;\t|"), "lineterminator": rng.choice(["\n", "\r\n"])}
        rows = [("prompt", "note"), *((prompt, "") for prompt in prompts)]
        assert [row.asked["prompt"] for row in load("t.csv", table(rows, **dialect))] == prompts


def test_a_lone_column_keeps_its_commas_and_a_cell_its_line_breaks(load):
    rows = load("t.csv", 'prompt\r\nOne, two; three\r\n"a\r\n\r\nb"\r\nlast')
    assert [(row.line, row.asked["prompt"]) for row in rows] == [
        (2, "One, two; three"),
        (3, "a\n\nb"),
        (6, "last"),
    ]


def test_a_table_holds_options_too(load):
    (row,) = load("t.csv", "prompt,max_tokens,ignore_eos,stop,temperature\n12,5.0,TRUE,7,\n")
    assert row.asked == {"prompt": "12", "max_tokens": 5, "ignore_eos": True, "stop": "7"}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.txt", " \n\n", "is empty"),
        ("t.txt", "a\nb\n".encode("utf-16"), "line 1: a NUL byte, as in UTF-16"),
        ("t.jsonl.gz", gzip.compress(b"{}", mtime=0), "archive"),
        ("t.txt", "a\rb\r", "carriage return"),
        ("t.csv", 'id,prompt\r1,"a\nb"\r', "carriage return"),
        ("t.txt", "id\tprompt\n1\tHello\n", "--format"),
        ("t.txt", '{"prompt": "Hel\n{"prompt": "Hello"}\n', "--format"),
        ("t.json", '[\n{"prompt": "a"},\n{"prompt": "b"}\n]', "JSON array"),
        ("t.jsonl", lines({"question": "a"}), "Line 1: the row has no prompt.*question"),
        (
            "t.jsonl",
            lines(*({"id": i, "prompt": "a"} for i in (7, 8, "7"))),
            'line 3: the id "7" is on line 1',
        ),
        ("t.csv", "id,question\n1,a\n", "no column named `prompt`"),
        ("t.csv", "prompt,Prompt\na,b\n", "two columns"),
        ("t.csv", "id,prompt\n", "no rows"),
        ("t.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', "line 3: a quote opens"),
    ],
)
def test_a_fault_of_the_file_is_named(load, name, content, cause):
    with pytest.raises(KpError, match=cause):
        load(name, content)


def test_format_settles_a_doubt(load):
    assert [row.asked["prompt"] for row in load("t.txt", "prompt\nHello\n", "text")] == ["prompt", "Hello"]
    assert [row.asked["prompt"] for row in load("t.txt", "prompt\nHello\n", "csv")] == ["Hello"]


def test_an_endless_line_is_refused(load, monkeypatch):
    monkeypatch.setattr(readers, "MAX_ROW_CHARACTERS", 10)
    with pytest.raises(KpError, match="line 2: the line is over 10 characters"):
        load("t.txt", "short\n" + "x" * 11)


BAD_OBJECTS = [
    (b'{"prompt": "cut', "not JSON"),
    (b"[" * 100_000, "too deep"),
    (b'"Hello"', "not a JSON object"),
    (b'{"prompt": "caf\xe9"}', "not UTF-8"),
    (b'{"prompt": "\\ud800"}', "not UTF-8"),
    (b'{"prompt": " "}', "empty"),
    (b'{"prompt": 5}', "give a string"),
    (b'{"prompt": "a", "id": [1]}', r"the id is \[1\]"),
    (b'{"prompt": "a", "messages": []}', "both"),
    (b'{"messages": "a"}', "list of messages"),
    (b'{"prompt": "a", "stream": true}', "^stream"),
    (b'{"prompt": "a", "ignore_eos": "no"}', "true or false"),
    (b'{"prompt": "a", "n": 2}', "^n is not"),
    (b'{"prompt": "a", "temperature": NaN}', "^temperature"),
    (b'{"prompt": "a", "logit_bias": {"x": 1}}', "^logit_bias"),
    (b'{"prompt": "a", "max_tokens": 1, "max_new_tokens": 2}', "twice"),
    (b'{"url": "/v1/completions", "body": {"stream": true}}', "^stream"),
    (b'{"method": "GET", "url": "/v1/completions", "body": {}}', "POST"),
]
BAD_CELLS = [
    (b"x,Hello, world", "has 2 cells and this row has 3"),
    (b"x", "this row has 1"),
    (b"x,", "no prompt"),
    (b'x,"Hi" she said', "quote"),
    (b"x,caf\xe9", "CSV UTF-8"),
]


@pytest.mark.parametrize(
    ("name", "before", "after", "cases"),
    [
        ("t.jsonl", b'\n{"id": 2, "prompt": "a"}\n', b'\n{"id": "z", "prompt": "b"}', BAD_OBJECTS),
        ("t.csv", b"id,prompt\n2,a\n", b"\nz,b", BAD_CELLS),
    ],
)
def test_a_bad_row_fails_alone(load, name, before, after, cases):
    for bad, cause in cases:
        first, failed, last = load(name, before + bad + after)
        assert (first.fault, last.fault, last.id) == (None, None, "z")
        assert failed.line == 3 and failed.id in ("x", "row-2") and re.search(cause, failed.fault)


def test_a_row_overrides_the_flags():
    flags = settings(system="Be brief.", temperature=0.5, max_tokens=9)
    asked = {"prompt": "Hi", "max_completion_tokens": 3, "logit_bias": {"7": 1}, "n": 1, "stream": False}
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    params = SamplingParams(temperature=0.5, max_tokens=3, logit_bias={7: 1})
    assert arguments(asked, flags) == (messages, params, {})
    own = [{"role": "system", "content": "Ramble."}, messages[1]]
    assert arguments({"messages": own, "tools": []}, flags)[::2] == (own, {"tools": []})
    assert arguments({"prompt": "Hi", "system": "Ramble."}, flags)[0] == own
    assert arguments({"prompt": "Hi"}, settings(raw=True))[0] == "Hi"
    with pytest.raises(KpError, match="--raw"):
        arguments({"messages": own}, settings(raw=True))

    body = {"messages": messages[1:], "max_tokens": 3, "temperature": None}
    assert openai_body({"url": "/v1/chat/completions", "body": body}, flags) == {
        "messages": messages,
        "max_tokens": 3,
        "temperature": 0.5,
    }
