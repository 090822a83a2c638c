"""Whole models in the formats that take less memory. Run with -s to see the errors."""

import shutil

import network
import numpy as np
import pytest
import quantized
import tiny

from kp import LLM
from kp.cli.app import run
from kp.convert import convert

TOKENS = tiny.prompt(180)


def formats(llm):
    ops = llm.host.blueprint.whole.ops
    return {op.label: op.reads["weight"].format for op in ops if op.kind == "matmul"}


def median_error(llm, floats):
    return np.median(tiny.row_errors(llm.logits(TOKENS), tiny.oracle_logits(floats, [TOKENS])[0]))


def four_bit(source, folder, **declared):
    """Every projection is packed; the config says which of them are."""
    stored, floats = quantized.write_pair(source, folder, "w4a16")
    config = quantized.DECLARED["w4a16"] | {"ignore": ["lm_head"]} | declared
    config["config_groups"] = {"g": config["config_groups"]["g"] | {"targets": ["Linear"]}}
    tiny.edit_json(stored / "config.json", quantization_config=config)
    return stored, floats


@pytest.mark.parametrize(
    ("name", "narrow"), [("deepseek", "experts"), ("granite", "experts"), ("llama", "mlp")]
)
def test_int4_rounds_the_bulk_and_a_store_of_it_has_the_same_bits(checkpoint, tmp_path, name, narrow):
    convert(checkpoint(name), tmp_path / "store", weights="int4")
    with LLM(checkpoint(name), "int4", 3) as llm, LLM(tmp_path / "store", workers=3) as packed:
        assert {label for label, format in formats(llm).items() if format == "int4"} == {
            f"{narrow} up",
            f"{narrow} down",
        }
        print(f"\n{name}: {(error := median_error(llm, checkpoint(name))):.3f}")
        assert tiny.INT8_BOUND / 5 < error < tiny.INT4_BOUND
        assert (packed.logits(TOKENS) == llm.logits(TOKENS)).all()


@pytest.mark.parametrize("name", ["deepseek", "granite"])
def test_w8a16_is_closer_than_int8(checkpoint, name):
    with LLM(checkpoint(name), "w8a16", 2) as wide, LLM(checkpoint(name), "int8", 2) as narrow:
        assert median_error(wide, checkpoint(name)) < median_error(narrow, checkpoint(name)) < tiny.INT8_BOUND


@pytest.mark.parametrize(
    ("ignore", "kept", "options"),
    [
        (
            ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj"],
            "experts",
            {"workers": 3},
        ),
        (
            ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj"],
            "experts",
            {"hosts": ["localhost"] * 2},
        ),
        ([], "experts mlp qkv_a q_b kv_b o_proj", {"workers": 2}),
    ],
)
def test_trained_4_bit_tensors_stay_4_bit(checkpoint, tmp_path, monkeypatch, ignore, kept, options):
    monkeypatch.setenv("KP_MPIEXEC", network.MPICH)
    stored, floats = four_bit(checkpoint("deepseek"), tmp_path, ignore=["lm_head", *ignore])
    convert(stored, tmp_path / "store")
    with LLM(stored, **options) as llm, LLM(tmp_path / "store", **options) as packed:
        assert {label.split()[0] for label, format in formats(llm).items() if format == "trained4"} == {
            *kept.split()
        }
        assert median_error(llm, floats) < tiny.INT8_BOUND
        assert (packed.logits(TOKENS) == llm.logits(TOKENS)).all()


def test_a_stale_declaration_of_4_bits_is_not_believed(checkpoint, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("KP_MPIEXEC", network.MPICH)
    stored, floats = four_bit(checkpoint("llama"), tmp_path)
    shutil.copy(stored / "config.json", stale := shutil.copytree(floats, tmp_path / "stale"))
    convert(stale, tmp_path / "store")
    for folder, hosts in ((stale, ["localhost"]), (tmp_path / "store", None)):
        with LLM(folder, hosts=hosts) as llm:
            assert {*formats(llm).values()} == {"int8"} and median_error(llm, floats) < tiny.INT8_BOUND
    assert run(["plan", str(stale), "--nodes", "1"]) == 0 and "weights in int8" in capfd.readouterr().out
