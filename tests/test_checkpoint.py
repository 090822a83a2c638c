"""Configs, safetensors and the hub cache. Files are written by the safetensors library."""

import json
import pickle
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import ml_dtypes
import numpy as np
import psutil
import pytest
import tiny
from huggingface_hub import errors
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

from kp.checkpoint.config import Config
from kp.checkpoint.files import INDEX
from kp.checkpoint.hub import locate
from kp.checkpoint.store import stored_weights
from kp.checkpoint.tensors import Checkpoint
from kp.errors import KpError

DATA = tiny.PUBLISHED
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INT8 = np.arange(-16, 16, dtype=np.int8).reshape(4, 8)


def refused(pattern):
    """A KpError of one line."""
    return pytest.raises(KpError, match=rf"\A[^\n]*{pattern}[^\n]*\Z")


def save(folder, *shards):
    homes = {}
    for number, tensors in enumerate(shards):
        save_file(tensors, folder / f"part{number}.safetensors")
        homes |= dict.fromkeys(tensors, f"part{number}.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": homes}))
    return folder


def save_raw(folder, header, data=b"", gap=0):
    """For files that the library will not write. The gap before the data is sparse."""
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.seek(gap, 1)
        file.write(data)
    return folder


def test_config_loads_with_a_bom_and_survives_pickling(tmp_path):
    values = {"model_type": "llama", "a": 3, "b": 0, "c": None, "d": False, "eos_token_id": 7}
    (tmp_path / "config.json").write_text(json.dumps(values), encoding="utf-8-sig")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [8, 9], "top_p": 0.5}')
    config = pickle.loads(pickle.dumps(Config.load(tmp_path)))

    assert (config.model_type, config.size("a"), config.count("b", 5), config.size("c", 4)) == (
        "llama",
        3,
        0,
        4,
    )
    assert (config.flag("d", True), config.text("e", ""), repr(config.number("a"))) == (False, "", "3.0")
    assert (config.eos_token_ids, config.generation["top_p"]) == ({7, 8, 9}, 0.5)


@pytest.mark.parametrize(
    ("accessor", "values"),
    [
        ("size", [None, 0, True, 1.5, "8"]),
        ("count", [-1, False]),
        ("number", [float("nan"), float("inf"), 10**400, "1", True]),
        ("flag", [0, "false"]),
        ("text", [3]),
    ],
)
def test_bad_config_values_name_the_key_and_the_file(accessor, values):
    for value in values:
        with refused(r"width is .* config\.json"):
            getattr(Config({"width": value}), accessor)("width")


@pytest.mark.parametrize(
    ("content", "message"), [(b'{\n"a": 1\n"b": 2}', "line 3"), (b"[]", "object"), (b"\xff\xfe{", "UTF-8")]
)
def test_broken_config_file_is_named(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with refused(rf"config\.json .*{message}"):
        Config.load(tmp_path)


def test_rope_spellings_agree():
    expected = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 4}
    assert Config({"rope_theta": 5e4, "rope_scaling": {"type": "yarn", "factor": 4}}).rope.values == expected
    assert Config({"rope_parameters": expected, "rope_scaling": None}).rope.values == expected
    assert Config({"rope_theta": None}).rope.values == {"rope_type": "default", "rope_theta": 10000}
    with refused("rope_parameters"):
        _ = Config({"rope_parameters": {"full_attention": expected}}).rope


@pytest.mark.skipif(not DATA.is_dir(), reason="needs the published configs")
def test_published_kimi_config():
    config = Config.load(DATA / "Kimi-K2-Instruct")
    rope = config.rope
    assert (rope.text("rope_type"), rope.number("rope_theta"), rope.number("factor")) == ("yarn", 50000, 32)
    assert config.eos_token_ids == {163585, 163586}


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("shape", "start", "stop"), [((6,), 0, 1), ((5, 6), 1, 4), ((2, 3, 6), 2, 6), ((2, 6), 2, 2)]
)
def test_rows_are_a_read_only_view_that_outlives_the_block(tmp_path, dtype, shape, start, stop):
    tensor = np.random.default_rng(0).standard_normal(shape).astype(dtype)
    save_file({"w": tensor}, tmp_path / "model.safetensors")
    checkpoint = Checkpoint(tmp_path)
    checkpoint.check("w", shape)
    with checkpoint.read("w", range(start, stop)) as rectangle:
        values = rectangle.codes
        assert rectangle.scales is None and not values.flags.writeable and not values.flags.owndata
    assert checkpoint.dtype("w") == dtype
    del checkpoint, rectangle
    assert_array_equal(values, tensor.reshape(-1, 6)[start:stop], strict=True)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(4,), (4, 1)])
def test_int8_scales_come_from_another_shard(tmp_path, dtype, shape):
    scale = np.array([0.5, 1, 2, 3], dtype).reshape(shape)
    checkpoint = Checkpoint(save(tmp_path, {"p.weight": INT8}, {"p.weight_scale": scale}))
    checkpoint.check("p.weight", (4, 8))
    with checkpoint.read("p.weight", range(1, 3)) as rectangle:
        assert_array_equal(rectangle.codes, INT8[1:3], strict=True)
        assert_array_equal(rectangle.scales, np.float32([[1], [2]]), strict=True)


def test_offsets_past_four_gib(tmp_path):
    gap, data = 2**32 + 4, np.float32([1, 2, 3, 4])
    header = {"w": {"dtype": "F32", "shape": [2, 2], "data_offsets": [gap, gap + 16]}}
    with Checkpoint(save_raw(tmp_path, header, data.tobytes(), gap)).read("w", range(1, 2)) as rectangle:
        assert rectangle.floats().tolist() == [[3, 4]]


def test_threads_read_rows_and_leave_nothing_resident(tmp_path):
    tensor = np.random.default_rng(0).random((2048, 1000), np.float32)
    checkpoint = Checkpoint(save(tmp_path, {"w": tensor}))

    def resident():
        return sum(m.rss for m in psutil.Process().memory_maps() if m.path.startswith(str(tmp_path)))

    def matches(start):
        with checkpoint.read("w", range(start, start + 16)) as rectangle:
            return np.array_equal(rectangle.codes, tensor[start : start + 16])

    with checkpoint.read("w", range(2048)) as rectangle:
        assert rectangle.codes.sum() > 0 and resident() >= tensor.nbytes
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(matches, range(0, 2048, 64)))  # with gaps, as a worker reads its slices
    assert resident() == 0
    del rectangle  # the last view: with it go the mapping and its page tables
    assert not [m for m in psutil.Process().memory_maps() if m.path.startswith(str(tmp_path))]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: None, "missing"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:20], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: data.replace(b"dtype", b"dtypo"), "malformed"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_damaged_shard_is_named(tmp_path, damage, message):
    path = save(tmp_path, {"a": INT8}, {"b": INT8}) / "part1.safetensors"
    data = damage(path.read_bytes())
    path.unlink()
    if data is not None:
        path.write_bytes(data)
    with refused(rf"part1\.safetensors .*{message}"):
        Checkpoint(tmp_path)


def test_shape_that_overruns_its_bytes_is_refused(tmp_path):
    save_raw(tmp_path, {"w": {"dtype": "F32", "shape": [4], "data_offsets": [0, 8]}}, bytes(16))
    with refused("do not match its shape"):
        Checkpoint(tmp_path).check("w", (4,))


def test_folders_without_usable_weights(tmp_path):
    with refused(r"no \.safetensors"):
        Checkpoint(tmp_path)
    (tmp_path / "pytorch_model.bin").touch()
    with refused("pickled"):
        Checkpoint(tmp_path)
    for outside in ("../other.safetensors", str(tmp_path / "other.safetensors")):
        (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"w": outside}}))
        with refused("outside its folder"):
            Checkpoint(tmp_path)


def test_locate_takes_folders_and_explains_other_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "model").mkdir()
    (tmp_path / "config.json").touch()
    assert locate("~/model") == locate(tmp_path / "model", weights=True) == tmp_path / "model"
    mistakes = {"~/config.json": "is a file", "~/m.gguf": "GGUF", "./gone": "no folder", "": "give a folder"}
    for model, message in mistakes.items():
        with refused(message):
            locate(model)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the hub's client that serves hub.remote into an empty cache."""
    remote, repo = tmp_path / "remote", tmp_path / "cache/models--me--model"
    snapshot = repo / "snapshots/abc"
    remote.mkdir()
    save(remote, {"a": INT8}, {"b": INT8})
    for name in (
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "consolidated.safetensors",
        "m.py",
    ):
        (remote / name).write_text("{}")
    state = SimpleNamespace(remote=remote, snapshot=snapshot, error=None)

    def download(name, allow_patterns, revision=None):
        if state.error:
            raise state.error
        for folder in (snapshot, repo / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        (repo / "refs/main").write_text("abc")
        for path in remote.iterdir():
            if any(map(path.match, allow_patterns)):
                shutil.copy(path, snapshot)
        return str(snapshot)

    def listing(name, **options):
        return [huggingface_hub.RepoFile(path=path.name, size=2**30, oid="") for path in remote.iterdir()]

    monkeypatch.setattr("kp.checkpoint.hub.HF_HUB_CACHE", str(repo.parent))
    monkeypatch.setattr("kp.checkpoint.hub.snapshot_download", download)
    monkeypatch.setattr("kp.checkpoint.hub.list_repo_tree", listing)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=state.free_bytes))
    state.free_bytes = 2**40
    return state


def test_hub_fetches_small_files_then_only_the_needed_weights(hub):
    small = {"config.json", "tokenizer.json", "tokenizer_config.json", INDEX}
    assert {path.name for path in locate("me/model").iterdir()} == small
    fetched = {path.name for path in locate("me/model", weights=True).iterdir()}
    assert fetched == small | {"part0.safetensors", "part1.safetensors"}

    hub.error = ConnectionError("no route")
    assert locate("me/model") == locate("me/model", weights=True) == hub.snapshot


def test_hub_fetches_a_tiktoken_vocabulary_and_other_tools_files_only_if_asked(hub):
    (hub.remote / "tokenizer.json").rename(hub.remote / "tiktoken.model")
    assert (locate("me/model") / "tiktoken.model").exists() and not (hub.snapshot / "m.py").exists()
    assert (locate("me/model", weights=True, others=True) / "m.py").exists()

    hub.error = ConnectionError("no route")
    assert locate("me/model", weights=True) == hub.snapshot


def test_hub_fetches_only_the_files_of_wanted_tensors(hub):
    homes = json.loads((hub.remote / "model.safetensors.index.json").read_text())["weight_map"]
    hub.free_bytes = 3 << 29  # room for one file of the two

    folder = locate("me/model", weights=lambda name: name == "b")

    assert [path.name for path in folder.glob("*.safetensors")] == [homes["b"]]
    hub.error = AssertionError("it is cached")
    assert locate("me/model", weights=lambda name: name == "b") == folder


def test_hub_fetches_a_packed_store(hub):
    shutil.rmtree(hub.remote)
    shutil.copytree(Path(__file__).parent / "data/store-v1", hub.remote)
    assert stored_weights(locate("me/model"), None) == "int8" and not list(hub.snapshot.glob("*.safetensors"))
    assert "lm_head.weight" in Checkpoint(locate("me/model", weights=True))


def test_hub_resumes_and_counts_only_missing_files_against_the_disk(hub):
    hub.free_bytes = 2**30
    with refused(r"needs 2\.0 GiB .* has 1\.0 GiB free"):
        locate("me/model", weights=True)
    shutil.copy(hub.remote / "part0.safetensors", hub.snapshot)
    assert (locate("me/model", weights=True) / "part1.safetensors").exists()


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.GatedRepoError, "gated"),
        (errors.RepositoryNotFoundError, "neither a folder nor a model"),
        (errors.LocalEntryNotFoundError, "check the name, the network"),
    ],
)
def test_hub_failures_are_one_line(hub, kind, message):
    hub.error = kind.__new__(kind)  # the constructors want an HTTP response
    hub.error.args = ("first line\nsecond line",)
    with refused(message):
        locate("me/model")


def test_cached_model_opens_without_the_hub_client():
    folder = locate(SMOL, weights=True)
    Checkpoint(folder).check("model.embed_tokens.weight", (49152, 576))
    script = (
        "import sys; from kp.checkpoint.hub import locate; "
        f"print(locate({SMOL!r}), locate({SMOL!r}, weights=True), *sys.modules, sep='\\n')"
    )
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert lines[:2] == [str(folder)] * 2
    assert not [name for name in lines[2:] if re.match(r"httpx|numpy|huggingface_hub\.hf_api", name)]
