"""The trainer's model and losses, against transformers and against the formulas."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import quantized
import tiny
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from kp import KpError
from kp.train import model, sparse
from kp.train.origin import Origin
from kp.train.ranks import Ranks
from kp.train.settings import Train, load
from kp.train.trainer import Trainer, learning_rate

EXAMPLE = Path(__file__).parents[1] / "examples/train-v3-bf16.toml"
WINDOWS = np.array([tiny.prompt(61, seed) for seed in range(2)], np.int32)
V32 = "model.model_type=deepseek_v32"


def start(folder, *changes):
    """A trainer in fp32, whose step is of WINDOWS."""
    usual = f"model.start_from={folder}", "precision.format=fp32", "train.micro_batch=1"
    settings = load(EXAMPLE, [*usual, "model.num_nextn_predict_layers=0", *changes])
    origin = Origin(settings)
    trainer = Trainer(origin.config, settings.train, settings.precision, Ranks(torch.device("cpu")))
    origin.fill(trainer.weights, origin.fetch(trainer.weights))
    return trainer


def gradients(trainer, loss):
    trainer.model.zero_grad()
    loss(trainer.model(torch.tensor(WINDOWS).long())).backward()
    return {
        name: w.grad for name, w in trainer.model.named_parameters() if w.grad is not None and w.grad.any()
    }


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(sparse, "CHUNK_FLOATS", 1)
    monkeypatch.setattr(model, "HEAD_ROWS", 50)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("deepseek", []), ("deepseek-lite", []), ("deepseek-v32", [V32, "train.activation_checkpointing=true"])],
)
def test_the_loss_and_its_gradients_are_transformers(checkpoint, name, changes):
    trainer, windows = start(checkpoint(name), *changes), torch.tensor(WINDOWS).long()
    oracle = AutoModelForCausalLM.from_pretrained(checkpoint(name), experts_implementation="eager")
    logits = oracle(windows[:, :-1], use_cache=False).logits
    expected = torch.nn.functional.cross_entropy(logits.mT, windows[:, 1:], reduction="none")
    expected.mean().backward()

    assert_allclose(trainer.model(windows).losses.detach(), expected.detach(), atol=1e-4)
    ours = gradients(trainer, lambda out: out.losses.mean())
    theirs = {
        key: w.grad for key, w in oracle.named_parameters() if w.grad is not None and ".experts." not in key
    }
    assert theirs.keys() == {key for key in ours if ".experts." not in key}  # so none is the indexer's
    for key, gradient in theirs.items():
        assert_allclose(ours[key], gradient, atol=1e-4 * gradient.abs().max(), err_msg=key)


@pytest.mark.parametrize("top_k", [7, 50])
def test_chunked_attention_and_the_indexers_loss_follow_the_formulas(top_k):
    draw = torch.Generator().manual_seed(0)
    shapes = (50, 3, 10), (50, 10), (50, 24, 6), (50, 6), (50, 24), (50, 3, 10)
    *parts, probe = (torch.randn(shape, generator=draw).double().requires_grad_() for shape in shapes)
    q, k, index_q, index_k, weights = parts
    index = (torch.einsum("thd,sd->ths", index_q, index_k).relu() * weights[..., None]).sum(1)
    rows = []
    for t in range(50):
        kept = index[t, : t + 1].argsort(descending=True)[:top_k]
        attention = (q[t] @ k[kept].T).softmax(-1)
        target = (attention.sum(0) / attention.sum()).detach()
        rows.append((attention @ k[kept], (target * (target / index[t, kept].softmax(-1)).log()).sum()))
    expected = [*map(torch.stack, zip(*rows, strict=True))]

    actual = sparse._Attend.apply(top_k, *parts)

    def with_gradients(mixed, divergence):
        loss = (mixed * probe).sum() + (divergence * probe[:, 0, 0]).sum()
        return mixed, divergence, *torch.autograd.grad(loss, parts)

    torch.testing.assert_close(with_gradients(*actual), with_gradients(*expected))


def test_the_indexers_loss_trains_only_the_indexers(checkpoint):
    trainer = start(checkpoint("deepseek-v32"), V32)
    indexer = {name for name in trainer.weights if ".indexer." in name}
    assert gradients(trainer, lambda out: out.divergence).keys() == indexer


def test_the_warm_up_attends_densely_and_freezes_all_but_a_new_indexer(checkpoint):
    changes = V32, "model.index_topk=8", "train.indexer_warmup_steps=3", "train.activation_checkpointing=true"
    trainer = start(checkpoint("deepseek"), *changes)
    before = {name: weight.detach().clone() for name, weight in trainer.weights.items()}
    records = [trainer.step(step, WINDOWS) for step in (1, 2, 3)]

    def changed():
        return {name for name, weight in trainer.weights.items() if not weight.equal(before[name])}

    assert changed() == {name for name in before if ".indexer." in name}
    assert records[0]["indexer_loss"] > records[1]["indexer_loss"] > records[2]["indexer_loss"]
    dense = start(checkpoint("deepseek")).step(1, WINDOWS)["loss"]
    assert [record["loss"] for record in records] == pytest.approx([dense] * 3, abs=1e-5)
    assert trainer.step(4, WINDOWS)["loss"] != pytest.approx(dense, abs=1e-3)
    assert changed() >= {name for name in before if ".experts." not in name}


def test_balancing_follows_the_formulas(checkpoint):
    trainer, seen = start(checkpoint("deepseek"), "model.num_hidden_layers=2"), []
    [router] = trainer.model.routers
    router.register_forward_hook(lambda _, __, out: seen.append([part.detach().numpy() for part in out]))
    bias = router.e_score_correction_bias.numpy().copy()

    record = trainer.step(1, WINDOWS)

    load = np.bincount(np.ravel([chosen for *_, chosen in seen]), minlength=12)
    assert_allclose(router.e_score_correction_bias, bias + 0.001 * np.sign(load.mean() - load), atol=1e-7)
    losses = []
    for logits, *_ in seen:  # a sequence each
        scores = 1 / (1 + np.exp(-np.float64(logits)))
        picks = np.bincount(np.argsort(-scores)[:, :3].ravel(), minlength=12)
        losses.append(picks * 12 / (3 * 60) @ (scores / scores.sum(1, keepdims=True)).mean(0))
    assert record["balance_loss"] == pytest.approx(np.mean(losses), rel=1e-5)


def test_a_step_descends_the_weighted_sum_whatever_the_micro_batch(checkpoint):
    changes = "model.num_nextn_predict_layers=1", "train.balance_weight=0.5", "train.clip_norm=0.01"
    trainer = start(checkpoint("deepseek"), *changes)
    whole = gradients(
        trainer, lambda out: out.losses.mean() + 0.3 * out.draft_losses.mean() + 0.5 * out.balance
    )
    trainer.model.zero_grad()
    norm = torch.cat([gradient.flatten() for gradient in whole.values()]).double().norm().item()

    assert trainer.step(1, WINDOWS)["gradient_norm"] == pytest.approx(norm, rel=1e-5)

    state = trainer.state()
    for name, gradient in whole.items():
        expected = 0.1 * gradient * 0.01 / norm  # Adam's first moment, of the clipped gradient
        assert_allclose(
            state[f"adam.exp_avg.{name}"], expected, atol=1e-4 * expected.abs().max(), err_msg=name
        )


def test_the_rate_rises_falls_and_stays():
    train = Train(steps=115, learning_rate=1, warmup_steps=10, indexer_warmup_steps=5)
    rates = [learning_rate(train, step) for step in (5, 6, 15, 65, 115, 900)]
    assert rates == pytest.approx([1e-3, 0.1, 1, 0.55, 0.1, 0.1])


def test_trimming_an_fp8_checkpoint_keeps_the_first_layers_of_each_kind(tmp_path):
    source = tiny.write(tmp_path / "source", "deepseek", first_k_dense_replace=2, num_hidden_layers=4)
    stored, floats = quantized.write_pair(source, tmp_path, "fp8")
    trims = "model.num_hidden_layers=2", "model.first_k_dense_replace=1", "model.n_routed_experts=8"
    expected = load_file(floats / "model.safetensors")
    for name, weight in start(stored, *trims).weights.items():
        assert_array_equal(
            weight.detach(), expected[name.replace("layers.1.", "layers.2.")][: len(weight)], name
        )


def test_only_the_files_of_the_kept_layers_are_needed(tmp_path):
    source = tiny.write(tmp_path / "source", "deepseek", max_shard_size="1MB")
    homes = json.loads((source / "model.safetensors.index.json").read_text())["weight_map"]
    kept = {file for name, file in homes.items() if ".layers.2." not in name}
    folder = shutil.copytree(source, tmp_path / "part", ignore=lambda *_: set(homes.values()) - kept)
    losses = [start(path, "model.num_hidden_layers=2").step(1, WINDOWS)["loss"] for path in (source, folder)]
    assert losses[0] == losses[1]
    with pytest.raises(KpError, match="holds a layer that is kept"):
        start(folder)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("llama", V32, "is a llama model"),
        ("deepseek", "model.hidden_size=64", "only layers and experts can be trimmed"),
        ("deepseek", "model.n_routed_experts=16", "asks for 16 experts"),
        ("deepseek", "model.n_routed_experts=10", r"n_group does not divide n_routed_experts in \[model\]"),
        ("deepseek", "model.index_topk=8", "is for V3.2"),
    ],
)
def test_what_cannot_be_trimmed_is_refused(checkpoint, name, change, cause):
    with pytest.raises(KpError, match=cause):
        start(checkpoint(name), change)
