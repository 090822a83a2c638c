"""A run's settings, and its data from files to windows."""

import gzip
import json
from dataclasses import replace
from pathlib import Path

import pyarrow
import pytest
from numpy.testing import assert_array_equal
from pyarrow import parquet

from kp import KpError
from kp.train import documents
from kp.train.data import Corpus, Stream, held_out_windows
from kp.train.folder import RunFolder
from kp.train.settings import Data, Precision, load

TEXTS = [f"Document {i}: café\u2028{'word ' * i}\nend" for i in range(40)]
LINES = "".join(
    json.dumps({"id": i, "text": text}, ensure_ascii=False) + "\n" for i, text in enumerate(TEXTS)
)


class Bytes:
    """A tokenizer whose start token is 256."""

    def encode(self, text, start):
        return [256] * start + list(text.encode())


def texts(*paths):
    return [piece.text for piece in documents.read(documents.find([*map(str, paths)]), "text")]


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[1] / "examples").glob("train-*")), ids=str)
def test_the_examples_find_their_data(path):
    assert len(Corpus(load(path).data).held_out("")) > 90_000


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[train]\nstep = 3", r"train.step in .* the nearest is steps under \[train\]"),
        ("steps = 3", r"the nearest is steps under \[train\]"),
        ("[optimizer]\nkind = 3", "optimizer.kind in .* is not a setting"),
        ("[train]\nsteps = '3'", "train.steps is '3' .* a whole number from 1"),
        ("[train]\nbatch = true", "a whole number"),
        ("[train]\nlearning_rate = nan", "a number from 0"),
        ("[train]\nbatch = 8\nmicro_batch = 3", "does not divide"),
        ("[train]\nindexer_warmup_steps = 1000", "takes all 500 steps"),
        ("[precision]\nformat = 'fp8'", '"bf16" or "mxfp8" or "hif8"'),
        ("[precision]\nscaling = 'current'", "is for hif8, and the format is bf16"),
        ("[data]\nheld_out = [1]", "a list of paths"),
        ("[train", "is not TOML"),
    ],
)
def test_a_mistaken_setting_is_named(tmp_path, text, cause):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(KpError, match=cause):
        load(tmp_path / "run.toml", ["data.files=x"])


def test_paths_start_beside_the_config_and_changes_win(tmp_path):
    (tmp_path / "run.toml").write_text("\ufeff[data]\r\nfiles = 'a/*.txt'\r\n[train]\r\nlearning_rate = 1")
    settings = load(tmp_path / "run.toml", ["train.learning_rate=3e-4", "precision.format=hif8"])
    assert settings.data.files == (f"{tmp_path}/a/*.txt",)
    assert (settings.train.learning_rate, settings.precision.format) == (3e-4, "hif8")


def test_a_configs_folder_may_be_a_link_and_have_brackets(tmp_path):
    (folder := tmp_path / "far/try [2]").mkdir(parents=True)
    (tmp_path / "near [1]").symlink_to(folder)
    (folder / "run.toml").write_text("[data]\nfiles = ['*.txt', '../b [3].txt']")
    (folder / "a.txt").write_text("a")
    (tmp_path / "far/b [3].txt").write_text("b")
    assert sorted(texts(*load(tmp_path / "near [1]/run.toml").data.files)) == ["a", "b"]


def test_one_config_serves_every_format(tmp_path):
    path = tmp_path / "run.toml"
    path.write_text("[data]\nfiles = 'a'\n[precision]\nformat = 'hif8'\nscaling = 'current'")
    assert load(path, ["precision.format=bf16"]).precision == Precision()
    assert load(path, ["precision.format=hif8"]).precision.scaling == "current"
    with pytest.raises(KpError, match="is for mxfp8"):
        load(path, ["precision.scale_rule=floor", "precision.format=bf16"])


def test_every_kind_of_file_gives_the_same_documents(tmp_path):
    table = pyarrow.table({"title": range(42), "text": [None, "", *TEXTS]})
    parquet.write_table(table, tmp_path / "train-00000.parquet", row_group_size=7, compression="zstd")
    (tmp_path / "a [1].jsonl").write_bytes(("\ufeff" + LINES.replace("\n", "\r\n\r\n")).rstrip().encode())
    (tmp_path / "b.json.gz").write_bytes(gzip.compress(LINES.encode()))
    (tmp_path / "c.jsonl").write_text(LINES.replace("\\n", "\\r\\n"))
    assert [texts(path) for path in tmp_path.iterdir()] == [TEXTS] * 4
    assert texts(tmp_path) == TEXTS * 4


def test_a_text_file_is_one_document_in_bounded_pieces(tmp_path):
    text = "A line.\n" * 2000 + "x" * 30_000
    (tmp_path / "book").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    first, *middle, last = pieces = [*documents.read([tmp_path / "book"], "text")]
    assert "".join(piece.text for piece in pieces) == text and first.text.endswith("\n")
    assert max(len(piece.text) for piece in pieces) <= 2 * documents.PIECE_CHARACTERS
    assert first.first and last.last and not any(piece.first or piece.last for piece in middle)


def test_a_huge_document_is_cut_like_a_text_file(tmp_path):
    (tmp_path / "a.txt").write_text(text := "word " * 60_000)
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": text}))
    plain, record = ([*documents.read([tmp_path / name], "text")] for name in ("a.txt", "a.jsonl"))
    assert record == plain and len(plain) > 30


def test_a_runs_files_are_data_only_by_name(tmp_path):
    (tmp_path / "a.txt").write_text("mine")
    with RunFolder(run := tmp_path / "runs/one").claim({}):
        (run / "held-out.txt").write_text("held")
        (run / "tokenizer").mkdir()
        (run / "tokenizer/merges.txt").write_text("a b")
    assert texts(tmp_path) == texts(tmp_path / "**/*.txt") == ["mine"]
    assert texts(run / "held-out.txt") == ["held"]


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_a_file_of_the_wrong_kind_is_refused_at_the_start(tmp_path, names):
    (tmp_path / names[0]).write_text("A line.\n" * 20_000)
    (tmp_path / names[1]).write_bytes(b"\x89PNG")
    with pytest.raises(KpError, match="not UTF-8"):
        Corpus(Data((str(tmp_path),), held_out_tokens=10))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2 is not a JSON object"),
        ("a.json", b'[{"text": "a"}]', "line 1 is not a JSON object"),
        ("a.jsonl", b'{"body": "a"}', r"has no 'text'.*\(body\)"),
        ("a.jsonl", b'{"text": [1]}', "is not a string"),
        ("a.jsonl", b'{"text": "\\ud800"}', "surrogate"),
        ("a.txt", "café noir".encode("latin-1"), "not UTF-8 at b'caf"),
        ("a.txt", "text".encode("utf-16-le"), "NUL byte"),
        ("a.txt.gz", gzip.compress(b"text")[:-6], "cannot read"),
        ("a.parquet", b"PAR1 cut short", "cannot read"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("a.txt", b"one short document", "too short"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_bad_file_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(KpError, match=cause):
        Corpus(Data((str(tmp_path / name),)))


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "a.jsonl").write_text(LINES)
    return Corpus(Data((str(tmp_path / "a.jsonl"),), held_out_tokens=10))


def test_held_out_text_is_never_trained_on(corpus, tmp_path):
    assert corpus.held_out("|") == f"{TEXTS[0]}|{TEXTS[16]}|"
    assert [piece.text for piece in corpus.pieces()] == TEXTS[1:16] + TEXTS[17:]
    (tmp_path / "b.txt").write_text("apart")
    (tmp_path / "link.txt").symlink_to("b.txt")
    named = Corpus(Data((str(tmp_path),), (str(tmp_path / "b.txt"),)))
    assert named.held_out("|") == "apart|" and [piece.text for piece in named.pieces()] == TEXTS
    with pytest.raises(KpError, match="takes every file"):
        Corpus(Data((str(tmp_path),), (str(tmp_path),)))


def test_a_pass_predicts_every_token_in_shuffled_windows(corpus):
    ids = [token for piece in corpus.pieces() for token in (256, *piece.text.encode(), 257)]
    expected = [(ids + ids)[at : at + 51] for at in range(0, len(ids), 50)]
    stream = Stream(corpus, Bytes(), 257, 50, 10**6, seed=0)
    first = stream.take(len(expected)).tolist()
    assert not stream.started_over
    second = stream.take(len(expected)).tolist()
    assert stream.started_over
    assert sorted(first) == sorted(second) == sorted(expected) and expected != first != second


def test_a_stream_resumes_anywhere_unless_its_data_has_changed(corpus):
    def stream(cursor=None):
        made = Stream(corpus, Bytes(), 257, 100, 700, seed=1)
        made.cursor = cursor or made.cursor
        return made

    expected, walker = stream().take(140), stream()
    for taken in range(1, 120):  # over two passes
        walker.take(1)
        assert_array_equal(stream(replace(walker.cursor)).take(20), expected[taken : taken + 20])
    corpus.files[0].write_text(LINES.replace("word", "ward"))
    with pytest.raises(KpError, match="the data has changed"):
        stream(walker.cursor).take(1)


def test_held_out_windows_are_whole_unless_there_is_only_one():
    assert held_out_windows([99], [*range(9)], 4).tolist() == [[99, 0, 1, 2, 3], [99, 3, 4, 5, 6]]
    assert held_out_windows([], [*range(3)], 4).tolist() == [[0, 1, 2]]
