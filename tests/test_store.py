"""The packed store holds the very bytes of packing at load, under any plan."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import quantized
import tiny
from test_checkpoint import refused

from kp import LLM, isa
from kp.checkpoint.config import Config
from kp.checkpoint.files import MANIFEST
from kp.checkpoint.tensors import Checkpoint
from kp.cli.app import run
from kp.convert import convert
from kp.cpu import load
from kp.engine.blueprint import Blueprint
from kp.engine.options import Options
from kp.numa.topology import Topology
from kp.plan import Copy, Spread

# Written by `kp convert` in version 1 of the format, from models of tiny.write. They are never written again.
# Beside each, logits.npy has transformers' logits for the tokens 0 to 11, from the original model.
OLD_STORES = [Path(__file__).parent / "data" / name for name in ("store-v1", "store-v1-tied")]


def loaded_bytes(folder, weights, workers, placement, spread=None):
    """All that the workers of a host take from a model's files."""
    topology, checkpoint = Topology.described(workers, 1, 1 << 30), Checkpoint(folder)
    options = Options(weights, placement=placement, cache_tokens=64)
    blueprint = Blueprint(Config.load(folder), options, topology, topology.seats(), spread=spread)
    load.check_tensors(checkpoint, blueprint.whole)
    for layout in blueprint.layouts:
        segments = [np.zeros(size, np.uint8) for size in layout.place_caches(0)[1]]
        for job in load.jobs(checkpoint, layout, *segments):
            job()
        for segment, start in zip(segments, layout.activation_bytes, strict=True):
            yield segment[start:].tobytes()
    yield from (load.read_floats(checkpoint, block).tobytes() for block in load.plain_blocks(blueprint.whole))


def check_same_bytes(source, store, weights, plans):
    for plan in plans:
        pairs = zip(*(loaded_bytes(folder, weights, *plan) for folder in (source, store)), strict=True)
        assert all(packed == copied for packed, copied in pairs), plan


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_every_family_loads_the_same_bytes_under_any_plan(checkpoint, tmp_path, name):
    convert(checkpoint(name), tmp_path)
    check_same_bytes(checkpoint(name), tmp_path, "int8", [(1, "auto"), (2, "whole"), (5, "sliced")])


def test_so_does_a_host_of_a_cluster_with_copies_of_experts(checkpoint, tmp_path):
    copies = sorted([*(Copy(e, e % 2, e % 3) for e in range(12)), Copy(2, 0, 0), Copy(5, 0, 1)])
    spread = Spread(((1, 1, 1),) * 2, {f"model.layers.{n}.mlp.gate.weight": tuple(copies) for n in (1, 2)})
    convert(checkpoint("deepseek"), tmp_path)
    check_same_bytes(checkpoint("deepseek"), tmp_path, "int8", [(3, "whole", spread), (3, "sliced", spread)])


@pytest.mark.parametrize(
    ("weights", "format"), [("int8", "fp8"), ("bf16", "w4a16"), ("fp16", "block-int8"), ("fp32", "w8a8")]
)
def test_so_does_every_format_when_packed_in_pieces_on_another_cpu(
    checkpoint, tmp_path, monkeypatch, weights, format
):
    source, _ = quantized.write_pair(checkpoint("deepseek"), tmp_path, format)
    with monkeypatch.context() as patch:
        patch.setenv("KP_ISA", isa.available()[-1])
        patch.setattr(load, "_JOB_VALUES", 10_000)
        patch.setattr("kp.convert.writer.FILE_BYTES", 1 << 20)
        assert convert(source, tmp_path / "store", weights=weights).files > 1
    check_same_bytes(source, tmp_path / "store", weights, [(3, "sliced")])


@pytest.mark.parametrize(
    ("name", "weights", "workers"), [("deepseek", "bf16", 3), ("llama-linear-tied", None, 2)]
)
def test_a_store_gives_the_same_logits_without_its_source(checkpoint, tmp_path, name, weights, workers):
    source, store = shutil.copytree(checkpoint(name), tmp_path / "source"), tmp_path / "store"
    tiny.add_tokenizer(source)
    tiny.edit_tensors(source, tiny.store_as_int8)  # the embedding too
    convert(source, store, weights=weights)
    prompts = tiny.prompt(30), tiny.prompt(200)  # absorbed and expanded
    with LLM(source, weights, workers, cache_tokens=512) as llm:
        expected = [llm.logits(prompt) for prompt in prompts], llm.tokenizer.encode("Hi")
    shutil.rmtree(source)

    with LLM(store, workers=workers, cache_tokens=512) as llm:
        np.testing.assert_equal(
            ([llm.logits(prompt) for prompt in prompts], llm.tokenizer.encode("Hi")), expected
        )


@pytest.mark.parametrize("folder", OLD_STORES, ids=lambda folder: folder.name)
def test_stores_of_version_1_still_open(folder):
    with LLM(folder, cache_tokens=64) as llm:
        errors = tiny.row_errors(llm.logits(range(12)), np.load(folder / "logits.npy"))
    assert np.median(errors) < tiny.INT8_BOUND


def test_a_store_refuses_what_it_cannot_serve(tmp_path):
    store = shutil.copytree(OLD_STORES[0], tmp_path / "store")
    with refused("weights is 'bf16', but .* is packed in int8"):
        LLM(store, "bf16")
    with refused("is a packed store, which cannot be converted"):
        convert(store, tmp_path / "again", "bf16")
    tiny.edit_json(store / "config.json", intermediate_size=140)
    with refused(r"no packed model\.layers\.0\.mlp\.gate_proj\.weight of shape \[140, 24\]"):
        LLM(store)
    for change, message in [
        ({"version": 2}, "version 2 in int8, and this kp reads up to version 1"),
        ({"version": 1, "weights": "int1"}, "version 1 in int1"),
        ({"version": "1"}, "lacks its version"),
    ]:
        tiny.edit_json(store / MANIFEST, **change)
        with refused(message):
            LLM(store)


def test_a_matrix_of_the_wrong_size_never_reaches_the_kernels(tmp_path):
    store = shutil.copytree(OLD_STORES[1], tmp_path / "store")
    [path] = store.glob("*.safetensors")
    path.write_bytes(path.read_bytes().replace(b"[2,1088]", b"[1,2176]", 1))
    with refused("damaged.*has the wrong size"):
        LLM(store)


def test_a_slow_load_suggests_converting_unless_it_is_of_a_store(checkpoint, monkeypatch, caplog):
    monkeypatch.setattr(load, "_SLOW_SECONDS", 0)
    for folder in (checkpoint("llama"), OLD_STORES[1]):
        LLM(folder, cache_tokens=64).close()
    assert ["kp convert" in message for message in caplog.messages] == [True]


def test_commands_that_prefer_fp32_know_that_a_store_has_none(checkpoint, tmp_path, capfd):
    convert(checkpoint("granite"), store := tmp_path / "store")
    tiny.add_tokenizer(store)
    assert run(["numa-test", str(store)]) == 0
    assert "in int8: " in capfd.readouterr().out
    assert run(["eval", str(store), __file__]) == 1
    assert "give --reference none" in capfd.readouterr().err
