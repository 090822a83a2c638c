"""`kp train` from end to end: resuming, several ranks, and serving what comes out."""

import json
import multiprocessing
import os
import shutil
import signal
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import tiny
import torch

from kp import LLM, SamplingParams
from kp.cli.app import run
from kp.engine.speculation import Speculation
from kp.text.tokenizer import Tokenizer
from kp.train import folder, tensors
from kp.train.data import draft_prompts

CONFIG = """
[model]
vocab_size = 300
hidden_size = 48
intermediate_size = 65
moe_intermediate_size = 24
n_routed_experts = 4
num_attention_heads = 2
q_lora_rank = 24
kv_lora_rank = 16
qk_nope_head_dim = 8
qk_rope_head_dim = 8
v_head_dim = 12
[data]
files = "prose.txt"
held_out_tokens = 1600
shuffle_tokens = 1
[train]
steps = 30
sequence_length = 32
batch = 8
micro_batch = 8
learning_rate = 1e-2
warmup_steps = 4
save_every = 4
"""
# All the state that a checkpoint can hold: scales between two refreshes, and weights that were frozen.
STATEFUL = [
    f"--set={change}"
    for change in (
        *("precision.format=hif8", "precision.refresh_every=5", "model.model_type=deepseek_v32"),
        *("model.index_topk=12", "train.indexer_warmup_steps=5", "train.activation_checkpointing=true"),
        *("train.micro_batch=1", "train.batch=2", "data.held_out_tokens=96"),
    )
] + ["--steps=10"]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("train") / "run.toml"
    path.with_name("prose.txt").write_text(" ".join(" ".join(topics.values()).split())[:400_000])
    path.write_text(CONFIG)
    return path


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def kp(capfd):
    def call(*words):
        status = run([*map(str, words), "--json"])
        out, err = capfd.readouterr()
        return json.loads(out) if status == 0 else err.splitlines()[-1]

    return call


def weights(output):
    return [path.read_bytes() for path in sorted(Path(output, "model").glob("*.safetensors"))]


def test_a_run_killed_while_saving_resumes_to_the_same_bits_on_one_rank_or_two(config, kp, python, tmp_path):
    whole, killed, shared = (tmp_path / name for name in ("whole", "killed", "shared"))
    expected = kp("train", config, *STATEFUL, "--output", whole)

    def die_in_the_second_save():
        write = tensors.write_files

        def write_and_die(path, *others):
            write(path, *others)
            if path.name.startswith("checkpoint-8"):
                os.kill(os.getpid(), signal.SIGKILL)

        tensors.write_files = write_and_die
        run(["train", str(config), *STATEFUL, "--output", str(killed)])

    child = multiprocessing.get_context("fork").Process(target=die_in_the_second_save)  # torch stays imported
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL and folder.RunFolder(killed).saved_steps() == [4]
    shutil.copytree(killed, shared)

    alone = kp("train", config, *STATEFUL, "--output", killed)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    process = python(*torchrun, "-m", "kp", "train", config, *STATEFUL, "--output", shared, "--json")
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0 and "2 x cpu" in err and "after step 4" in err, err
    assert "UserWarning" not in err

    for result in (alone, json.loads(out)):
        assert result["losses"] == expected["losses"] and len(result["losses"]) == 10
        assert result["held_out_loss"] == pytest.approx(expected["held_out_loss"], abs=1e-12)
        assert result["draft_accuracy"] == expected["draft_accuracy"]
    assert weights(whole) == weights(killed) == weights(shared) != []
    assert sorted(os.listdir(killed)) == sorted(os.listdir(shared)) == sorted(os.listdir(whole))


@pytest.mark.parametrize(
    "changes",
    [
        ["precision.format=mxfp8"],
        ["model.model_type=deepseek_v32", "model.index_topk=12", "model.index_n_heads=16"],
    ],
    ids=["v3", "v32"],
)
def test_kp_serves_the_model_as_the_trainer_measured_it(config, kp, tmp_path, monkeypatch, changes):
    result = kp(
        "train", config, "--output", tmp_path, "--set=train.save_every=99", *(f"--set={c}" for c in changes)
    )
    assert [*result][-1] == "losses" and result["held_out_loss"] < 0.7 * result["losses"][0]
    model, text = result["model"], result["held_out_text"]
    served = kp(
        "eval", model, text, "--context=32", "--tokens", result["held_out_tokens"], "--reference=none"
    )
    assert served["perplexity"] == pytest.approx(result["perplexity"], rel=0.01)

    monkeypatch.setattr(Speculation, "_choose", lambda _, offers, *__: [1] * len(offers))  # whatever it gains
    monkeypatch.setattr("kp.engine.speculation._WORTH_A_LOOK", 0)
    prompts = draft_prompts([], Tokenizer.load(model).encode(Path(text).read_text())[:1601])
    with LLM(model, "fp32", speculate="mtp") as llm:
        answers = llm.generate(prompts, SamplingParams(max_tokens=3, temperature=0, ignore_eos=True))
        logits = llm.logits(prompts[0])
    assert sum(answer.usage.drafted_tokens for answer in answers) == len(prompts)
    accepted = np.mean([answer.usage.accepted_tokens for answer in answers])
    assert accepted == pytest.approx(result["draft_accuracy"], abs=0.05) and accepted > 0.3
    assert tiny.row_errors(logits, tiny.oracle_logits(model, prompts[:1])[0]).max() < 1e-4


def test_earlier_output_is_kept(config, kp, tmp_path):
    words = "train", config, "--set=data.held_out_tokens=32", "--output"
    (tmp_path / "notes").write_text("mine")
    assert "is not a training run" in kp(*words, tmp_path) and os.listdir(tmp_path) == ["notes"]
    output = tmp_path / "run"
    first = kp(*words, output, "--steps=2")
    model = weights(output)
    assert "train.seed = 0, not 1" in kp(*words, output, "--set=train.seed=1")
    assert "already at step 2" in kp(*words, output, "--steps=1")
    assert kp(*words, output, "--steps=2") == first

    longer = kp(*words, output, "--steps=3", "--set=train.micro_batch=4", "--compare", output)
    assert longer["losses"][:2] == first["losses"] and weights(output) != model
    assert [path.read_bytes() for path in (output / "model-2").glob("*.safetensors")] == model
    assert Path(longer["plot"]).read_bytes().startswith(b"\x89PNG")

    with folder.RunFolder(output).claim(json.loads((output / "run.json").read_text())["settings"]):
        assert "another `kp train` is writing" in kp(*words, output)
    tiny.edit_json(output / "run.json", kp_train=2)
    assert "a run in format 2" in kp(*words, output)


def test_a_run_that_was_tidied_or_copied_keeps_its_log(config, kp, capfd, tmp_path):
    words = "train", config, "--set=data.held_out_tokens=32", "--steps=1", "--output"
    kp(*words, output := tmp_path / "run")
    log = (output / "log.jsonl").read_text()
    assert "in place of a link" in kp(*words, shutil.copytree(output, tmp_path / "copy"))
    shutil.rmtree(output / "checkpoint-1")
    assert "its checkpoint is gone" in kp(*words, output) and (output / "log.jsonl").read_text() == log

    other = *words, tmp_path / "other", "--set=precision.format=hif8", "--set=train.seed=1", "--compare"
    assert "is not a training run" in kp(*other, tmp_path)
    assert run([*map(str, other), str(output)]) == 0
    assert f"{output} differs in precision.format, train.seed\n" in capfd.readouterr().err


def test_a_step_without_memory_says_what_to_lower(config, kp, tmp_path, monkeypatch):
    monkeypatch.setattr("kp.train.trainer.Trainer.step", lambda *_: torch.empty(2**60))
    assert "memory ran out" in kp("train", config, "--output", tmp_path)


def test_a_run_starts_from_anothers_model_with_its_draft_layer(config, kp, tmp_path):
    words = "train", config, "--set=data.held_out_tokens=32", "--output"
    model = kp(*words, tmp_path / "first", "--steps=1")["model"]
    kp(*words, tmp_path / "second", "--steps=0", "--set=train.seed=1", f"--set=model.start_from={model}")
    assert weights(tmp_path / "second") == weights(tmp_path / "first") != []


def test_held_out_documents_end_as_trained_ones_do(config, kp, tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"text": "Title {i}"}}\n' for i in range(200)))
    changes = f"--set=data.files={tmp_path}/a.jsonl", "--set=data.held_out_tokens=32"
    result = kp("train", config, *changes, "--steps=0", "--output", tmp_path / "run")
    tokenizer = Tokenizer.load(result["model"])
    ids = [
        token
        for i in range(0, 200, 16)
        for token in (*tokenizer.encode(f"Title {i}"), tokenizer.eos_token_id)
    ]
    assert tokenizer.encode(Path(result["held_out_text"]).read_text()) == ids


def test_a_run_that_saved_nothing_takes_a_mended_tokenizer(config, kp, tmp_path):
    words = "train", config, "--set=data.held_out_tokens=32", "--steps=0", "--output"
    kp(*words, tmp_path / "first")
    words = *words, tmp_path / "second", f"--set=data.tokenizer={tmp_path}/first/tokenizer"
    tiny.edit_json(tmp_path / "first/tokenizer/tokenizer_config.json", eos_token=None)
    assert "names no eos_token" in kp(*words)
    tiny.edit_json(tmp_path / "first/tokenizer/tokenizer_config.json", eos_token="<|end|>")
    assert kp(*words)["steps"] == 0


def test_a_published_tokenizer_sets_the_vocabulary(kp, config, tmp_path):
    (tmp_path / "run.toml").write_text(CONFIG.replace("vocab_size = 300", ""))
    changes = (
        f"data.files={config.with_name('prose.txt')}",
        f"data.tokenizer={tiny.SMOL}",
        "data.held_out_tokens=32",
    )
    words = "--output", tmp_path / "run", "--steps=0", *(f"--set={change}" for change in changes)
    assert "the tokenizer has 49,152 tokens, and the model 300" in kp("train", config, *words)
    assert kp("train", tmp_path / "run.toml", *words)["perplexity"] == pytest.approx(49152, rel=0.1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("train.learning_rate=1e9", "is not finite at step"),
        ("model.hidden_size=100000000", "trim layers or experts"),
    ],
)
def test_a_hopeless_run_stops(config, kp, tmp_path, change, cause):
    assert cause in kp("train", config, "--output", tmp_path, "--set", change)


def test_without_the_extra_it_says_what_to_install(config, kp, monkeypatch):
    monkeypatch.setattr("kp.cli.train.find_spec", lambda name: name != "torch")
    assert "training needs torch; run `pip install '.[train]'`" in kp("train", config)
