"""`kp convert`: the folders that other tools read, and what happens when a run goes wrong."""

import errno
import json
import os
import shutil
import signal
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import quantized
import tiny
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file
from test_checkpoint import refused, save_raw

from kp import LLM
from kp.checkpoint.files import INDEX, JOURNAL
from kp.checkpoint.formats import refuse_declared_format
from kp.checkpoint.tensors import Checkpoint
from kp.convert import convert, writer

FILE_BYTES = 300_000
# Dies as it is about to give a file its name, after so many others.
KILLED = f"""
import os, signal, sys
from kp.convert import convert, destination, writer
writer.FILE_BYTES, left, publish = {FILE_BYTES}, int(sys.argv[3]), writer.publish
def dying(path):
    global left
    if (left := left - 1) < 0:
        os.kill(os.getpid(), signal.SIGKILL)
    publish(path)
writer.publish = destination.publish = dying
convert(sys.argv[1], sys.argv[2], "bf16")
"""


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(writer, "FILE_BYTES", FILE_BYTES)
    monkeypatch.setattr(writer, "_COPY_BYTES", 10_000)
    monkeypatch.setattr("kp.cpu.load._JOB_VALUES", 10_000)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def llama(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama"), tmp_path / "llama")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def interrupt(source, out, *arguments):
    def stop(done_bytes, total_bytes):
        if done_bytes > total_bytes * 0.8:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(source, out, *arguments, progress=stop)


@pytest.mark.parametrize(("name", "format"), [("deepseek", "fp8"), ("granite", "w4a16")])
def test_bf16_is_the_dequantised_model_and_transformers_reads_it(checkpoint, tmp_path, name, format):
    source, floats = quantized.write_pair(checkpoint(name), tmp_path, format)
    tiny.add_tokenizer(source)
    convert(source, out := tmp_path / "out", "bf16")

    written, expected = quantized.load(out), quantized.load(floats)
    assert written.keys() == expected.keys() == json.loads((out / INDEX).read_text())["weight_map"].keys()
    for key, values in expected.items():
        if values.ndim > 1 and not key.endswith(("mlp.gate.weight", "router.layer.weight")):
            expected[key] = values.astype(ml_dtypes.bfloat16)
        assert_array_equal(written[key], expected[key], strict=True)
    assert config_of(out) == config_of(floats) | {"dtype": "bfloat16"}
    assert (out / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    save_file(expected, floats / "model.safetensors", {"format": "pt"})
    assert_array_equal(*(tiny.oracle_logits(folder, [tiny.prompt(9)]) for folder in (out, floats)))


def test_channel_int8_has_meituans_tensors_and_a_compressed_tensors_config(checkpoint, tmp_path):
    source, floats = quantized.write_pair(checkpoint("deepseek"), tmp_path, "fp8")
    convert(source, out := tmp_path / "out", "channel-int8")

    written, stored, ignored = quantized.load(out), quantized.load(source), set()
    for name, values in quantized.load(floats).items():
        if f"{name}_scale_inv" not in stored:
            assert_array_equal(written.pop(name), values, strict=True)
            ignored |= {name.removesuffix(".weight")} if values.ndim > 1 else set()
            continue
        codes, scales = written.pop(name), written.pop(f"{name}_scale")
        assert_array_equal(scales, abs(values).max(axis=1, keepdims=True) / 127, strict=True)
        assert codes.dtype == np.int8 and abs(values / scales - codes).max() < 0.5001
    declared = config_of(out)["quantization_config"]
    assert not written and set(declared["ignore"]) == ignored and declared["format"] == "int-quantized"
    refuse_declared_format(config_of(out))
    with LLM(out, "fp32", cache_tokens=64) as llm:
        errors = tiny.row_errors(
            llm.logits(tiny.prompt(40)), tiny.oracle_logits(floats, [tiny.prompt(40)])[0]
        )
    assert np.median(errors) < tiny.INT8_BOUND


@pytest.mark.parametrize("to", ["bf16", "channel-int8"])
def test_tensors_that_kp_never_runs_are_carried_over_aligned(tmp_path, to):
    weight = np.random.default_rng(0).standard_normal((3, 5), np.float32)
    kept = {
        "model.layers.61.eh_proj.weight": weight.astype(ml_dtypes.bfloat16),
        "model.layers.61.self_attn.indexer.weights_proj.weight": weight.astype(ml_dtypes.bfloat16),
        "rotary_emb.inv_freq": weight[0],
        "position_ids": np.arange(3),
        "temperature": np.array(2, np.float32),
        "nothing": np.zeros((0, 4), np.float32),
    }
    module = "model.layers.61.self_attn.indexer.wk"
    parts = {f"{module}.weight{name}": part for name, part in quantized.quantize(weight, "w8a8")[0].items()}
    save_file(kept | parts | {f"{module}.input_scale": weight[0, :1]}, tmp_path / "model.safetensors")
    nested = {"torch_dtype": "float16", "quantization_config": quantized.DECLARED["fp8"]}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "unknown", "text_config": nested}))
    convert(tmp_path, out := tmp_path / "out", to)

    written, config = quantized.load(out), config_of(out)
    assert written.keys() - kept.keys() == ({f"{module}.weight"} if to == "bf16" else parts.keys())
    for name, values in kept.items():
        assert_array_equal(written[name], values, strict=True)
    for name, file in Checkpoint(out).files.items():
        dtype, _, _, offset = file.extent(name)
        assert offset % dtype.itemsize == 0
    assert config["text_config"].get("quantization_config") == config.get("quantization_config")
    assert config["text_config"]["torch_dtype"] == ("bfloat16" if to == "bf16" else "float16")


def test_offsets_past_four_gib_are_written(tmp_path):
    entries = [writer.Entry("hole", "U8", (2**32 + 64,)), writer.Entry("w", "F32", (2,))]
    item = writer.Item(entries, lambda: [lambda write: write("w", 0, np.float32([1, 2]))])
    writer.write_files(tmp_path, [writer.File("model.safetensors", [item])], 1, lambda done: None)
    with Checkpoint(tmp_path).read("w", range(1)) as rectangle:
        assert rectangle.floats().tolist() == [[1, 2]]


@pytest.mark.parametrize("published", [0, 2, -1], ids=["no journal", "one file", "all but the config"])
def test_a_killed_run_is_never_taken_for_whole_and_resumes(llama, tmp_path, python, published):
    before, whole, out = contents(llama), tmp_path / "whole", tmp_path / "out"
    report = convert(llama, whole, "bf16")
    count = published % (len(contents(whole)) + 1)  # the journal, and then each file
    assert report.files > 2 and python("-c", KILLED, llama, out, count).wait() == -signal.SIGKILL

    with refused("half written" if published else "no config.json"):
        LLM(out)
    with pytest.raises((OSError, ValueError)):
        tiny.oracle_logits(out, [[1]])
    finished = {path: path.stat().st_mtime_ns for path in out.glob("*.safetensors")}
    resumed = convert(llama, out, "bf16")

    assert contents(out) == contents(whole) and contents(llama) == before
    assert len(finished) == min(max(count - 1, 0), report.files)
    assert finished == {path: path.stat().st_mtime_ns for path in finished}
    assert resumed.kept_bytes == sum(path.stat().st_size for path in finished)


def test_resuming_notices_other_options_another_layout_and_a_changed_source(llama, tmp_path, monkeypatch):
    interrupt(llama, out := tmp_path / "out")
    begun = contents(out)
    for options in ({"to": "bf16"}, {"weights": "fp16"}):
        with refused("begun with --to packed --weights int8"):
            convert(llama, out, **options)
    with monkeypatch.context() as patch, refused("another version of kp"):
        patch.setattr(writer, "FILE_BYTES", 1 << 30)
        convert(llama, out)
    tiny.edit_tensors(llama, lambda tensors: tensors["model.norm.weight"].neg_())
    with refused("have changed since"):
        convert(llama, out)
    assert contents(out) == begun

    with refused("changed while it was read"):
        convert(llama, tmp_path / "other", progress=lambda *_: (llama / "config.json").touch())
    assert (tmp_path / "other" / JOURNAL).exists()


def test_nothing_of_anybody_elses_is_overwritten(llama, tmp_path):
    (tmp_path / "link").symlink_to(llama)
    (tmp_path / "dangling").symlink_to("nowhere")
    convert(llama, tmp_path / "done")
    before = contents(llama), contents(tmp_path / "done")
    for out, message in [
        (llama, "the model itself"),
        (tmp_path / "link", "the model itself"),
        (tmp_path, "already holds files"),
        (tmp_path / "done", "already holds files"),
        (llama / "config.json", "not a folder"),
        (llama / "config.json/below", "cannot write"),
        (tmp_path / "dangling", "not a folder"),
        ("", "empty"),
    ]:
        with refused(message):
            convert(llama, out)
    assert (contents(llama), contents(tmp_path / "done")) == before

    with refused("another `kp convert` is writing"):
        convert(llama, tmp_path / "out", progress=lambda *_: convert(llama, tmp_path / "out"))


def test_disk_space_is_checked_first_and_a_full_disk_can_be_resumed(llama, tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    out, disk = tmp_path / "new/out", SimpleNamespace(free=FILE_BYTES)
    monkeypatch.setattr("kp.convert.destination._SPARE_BYTES", 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    with refused("needs .* and its disk has"):
        convert(llama, out, "bf16")
    assert not out.parent.exists()

    disk.free = 1 << 30
    with monkeypatch.context() as patch, refused("No space left.*run the same command again"):
        patch.setattr(os, "pwrite", full)
        convert(llama, out, "bf16")
    interrupt(llama, out, "bf16")
    disk.free = 1.5 * FILE_BYTES  # enough only for what is missing
    assert convert(llama, out, "bf16").total_bytes > disk.free


def test_a_model_that_cannot_be_converted_leaves_no_folder(llama, tmp_path):
    out = tmp_path / "out"
    with refused("leave it out with --to bf16"):
        convert(llama, out, "bf16", "int8")
    tiny.edit_tensors(llama, lambda tensors: tensors.pop("lm_head.weight"))
    with refused(r"no tensor lm_head\.weight"):
        convert(llama, out)
    save_raw(llama, {"p.qweight": {"dtype": "I32", "shape": [1], "data_offsets": [0, 4]}}, bytes(4))
    with refused("GPTQ or AWQ"):
        convert(llama, out, "bf16")
    assert not out.exists()


def test_the_command_reports_on_stdout_and_its_store_can_be_planned(llama, tmp_path, python):
    out = tmp_path / "out"
    output, errors = python("-m", "kp", "convert", llama, out, "--json").communicate()
    assert json.loads(output)["total_bytes"] == sum(path.stat().st_size for path in out.glob("*.safetensors"))
    assert errors.startswith("converting: 0% of")

    output, _ = python("-m", "kp", "plan", out, "--nodes", 2, "--json").communicate()
    assert json.loads(output)["fits"]
