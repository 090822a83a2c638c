"""What sets each family apart, beyond the comparison of tiny.CONFIGS in test_models.py."""

import copy
import json
import shutil

import numpy as np
import pytest
import tiny
import torch
from numpy.testing import assert_array_equal
from test_models import assert_matches
from transformers import AutoConfig
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2TopkRouter

from kp import LLM, KpError, models
from kp.checkpoint.config import Config
from kp.engine.blueprint import Blueprint
from kp.engine.cost import Limits, Load, costed_ops, costs
from kp.engine.forecast import decode_speed, prefill_speed
from kp.engine.options import Options
from kp.models.sparse import SparseAttention
from kp.numa.topology import Topology

DATA = tiny.PUBLISHED
PROMPTS = [tiny.prompt(length) for length in (1, 70, 253)]  # both forms of latent attention; two spans
FAMILIES = {config["model_type"]: name for name, config in tiny.CONFIGS.items()}


@pytest.mark.parametrize("name", [*FAMILIES.values(), "qwen2"])
def test_three_workers_match_transformers(checkpoint, name):
    assert_matches(f"{name}, 3 workers", LLM(checkpoint(name), "fp32", 3), checkpoint(name), PROMPTS)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("model_type", ["kimi_k2", "kimi_k25"])
def test_kimi_is_deepseek_v3_under_other_names(checkpoint, tmp_path, model_type, workers):
    folder = shutil.copytree(checkpoint("deepseek"), tmp_path / "kimi")
    path = folder / "config.json"
    tiny.edit_json(path, model_type="kimi_k2")

    def nest(tensors):
        tensors |= {f"language_model.{name}": tensors.pop(name) for name in list(tensors)}
        tensors["vision_tower.patch_embed.proj.weight"] = torch.ones(4, 3, 2, 2)

    if model_type == "kimi_k25":
        path.write_text(json.dumps({"model_type": model_type, "text_config": json.loads(path.read_text())}))
        tiny.edit_tensors(folder, nest)

    llm = LLM(folder, "fp32", workers)
    assert_matches(f"{model_type}, {workers} workers", llm, checkpoint("deepseek"), PROMPTS)


@pytest.mark.parametrize("name", ["deepseek-v32", "qwen2-wide"])
def test_sparse_attention_and_int8_caches_give_the_same_bits_under_any_load(checkpoint, name):
    """Alone on one thread a worker; then together, in other chunks, on more threads; then from the cache."""
    prompts, params = [tiny.prompt(length) for length in (20, 150, 171, 1100)], tiny.params(12)
    with LLM(checkpoint(name), workers=2, threads=2, kv="int8", prefix_cache=False) as llm:
        alone = [llm.generate([prompt], params)[0].logprobs for prompt in prompts]
    with LLM(checkpoint(name), workers=2, threads=3, kv="int8") as llm:
        first, again = llm.generate(prompts, params), llm.generate(prompts, params)

    assert [done.usage.cached_tokens for done in again] == [0, 128, 128, 1088]
    assert [done.logprobs for done in first] == alone == [done.logprobs for done in again]


def test_an_indexer_that_keeps_every_position_changes_nothing(checkpoint, tmp_path):
    logits = []
    for change in ({"index_topk": 256}, {"model_type": "deepseek_v3"}):
        folder = shutil.copytree(checkpoint("deepseek-v32"), tmp_path / str(len(logits)))
        tiny.edit_json(folder / "config.json", **change)
        with LLM(folder) as llm:
            logits.append(np.vstack([llm.logits(prompt) for prompt in PROMPTS]))

    assert_array_equal(*logits)


@pytest.mark.parametrize(
    "schedule",
    [
        {},
        {"index_topk_freq": 4, "index_skip_topk_offset": 3},
        {"index_topk_freq": 3},
        {"index_topk_pattern": "FFSSFSFS", "index_topk_freq": 4},
        {"indexer_types": ["full", "shared"] * 4, "index_topk_pattern": "FFFFFFFF"},
    ],
    ids=str,
)
def test_glm_layers_share_indexers_as_in_transformers(schedule):
    values = tiny.CONFIGS["glm-dsa"] | {"num_hidden_layers": 8, "index_topk_pattern": None} | schedule

    decoder = models.build(Config(values))

    kinds = ["full" if isinstance(layer.attention, SparseAttention) else "shared" for layer in decoder.layers]
    assert kinds == AutoConfig.for_model(**copy.deepcopy(values)).indexer_types


def test_sparse_attentions_memory_is_linear_in_the_context():
    """At V3.2's widths. Scores of a step's rows by the context would be 4 KB a position; the cache is 1.3."""
    values = tiny.CONFIGS["deepseek-v32"] | {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
    values |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "max_position_embeddings": 163840}
    topology = Topology.described(1, 32, 1 << 40)
    short, long = (
        Blueprint(
            Config(values), Options(max_context=n, cache_tokens=n), topology, topology.seats()
        ).footprints()[0]
        for n in (4096, 163840)
    )

    assert long.working == short.working
    assert long.cache == 40 * short.cache == 163840 * 2 * (2 * 576 + 132)


def test_only_the_indexers_predicted_cost_grows_past_top_k():
    topology = Topology.described(1, 1, 1 << 30)
    layout = Blueprint(
        Config(tiny.CONFIGS["deepseek-v32"]), Options(), topology, topology.seats()
    ).whole_layout

    def operations(kind, load):
        pairs = zip(costed_ops(layout, load), costs(layout, Limits(1, 1, 1, 1), load), strict=True)
        return sum(cost.compute_seconds for op, cost in pairs if op.kind == kind)

    for context in (100, 2000):  # two layers, and two operations a product
        assert operations("attend", Load(1, context, 1)) == 4 * 24 * 5 * (150 + 138)
        assert operations("select", Load(1, context, 1)) == 4 * (context + 1) * 20 * 30
    assert operations("select", Load(1, 23, 1)) == 0


def test_a_nested_config_reads_as_a_flat_one():
    inner = {"model_type": "kimi_k2", "hidden_size": 8, "eos_token_id": None, "dtype": "float32"}
    config = Config({"model_type": "kimi_k25", "eos_token_id": 5, "dtype": "bfloat16", "text_config": inner})

    assert config.values == {
        "model_type": "kimi_k25",
        "hidden_size": 8,
        "eos_token_id": 5,
        "dtype": "float32",
    }


def test_v2_renormalises_its_gates_instead_of_scaling_them(checkpoint, tmp_path, monkeypatch):
    """DeepSeek's own code does; transformers ignores norm_topk_prob."""
    folder = shutil.copytree(checkpoint("deepseek-v2"), tmp_path / "v2")
    tiny.edit_json(folder / "config.json", norm_topk_prob=True)
    scaled = DeepseekV2TopkRouter.forward

    def renormalised(router, x):
        logits, gates, ids = scaled(router, x)
        return logits, gates / gates.sum(-1, keepdim=True), ids

    monkeypatch.setattr(DeepseekV2TopkRouter, "forward", renormalised)
    assert_matches("V2, renormalised", LLM(folder, "fp32"), folder, PROMPTS[1:2])


def test_a_config_may_name_fewer_layers_than_its_lists_and_tensors_have(checkpoint, tmp_path, caplog):
    ours, theirs = (shutil.copytree(checkpoint("glm-lite"), tmp_path / name) for name in ("ours", "theirs"))
    tiny.edit_json(ours / "config.json", num_hidden_layers=2)
    tiny.edit_json(theirs / "config.json", num_hidden_layers=2, mlp_layer_types=["sparse", "dense"])

    assert_matches("two layers of three", LLM(ours, "fp32"), theirs, PROMPTS[1:2])
    assert "num_hidden_layers is 2" in caplog.text and "the weights have more" in caplog.text


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen2", "use_sliding_window", True),
        ("qwen2", "dual_chunk_attention_config", {"chunk_size": 64}),
        ("qwen3", "layer_types", ["full_attention", "sliding_attention"]),
        ("qwen3", "attention_bias", True),
        ("qwen3-moe", "use_sliding_window", True),
        ("qwen3-moe", "mlp_only_layers", "1"),
        ("qwen3-moe", "num_experts_per_tok", 8),
        ("deepseek-v2", "scoring_func", "sigmoid"),
        ("deepseek-v2", "topk_method", "noaux_tc"),
        ("deepseek-v2", "moe_layer_freq", 2),
        ("deepseek-v2-groups", "n_group", 5),
        ("glm-lite", "mlp_layer_types", ["dense", "hashed", "sparse"]),
        ("glm-lite", "text_config", 3),
        ("deepseek-v32", "q_lora_rank", None),
        ("deepseek-v32", "index_head_dim", 10),
        ("deepseek-v32", "index_topk", 0),
        ("glm-dsa", "index_topk_pattern", "FSXF"),
        ("glm-dsa", "index_topk_pattern", "FS"),
        ("glm-dsa", "indexer_types", ["shared", "full", "full", "full"]),
    ],
)
def test_settings_that_kp_would_get_wrong_are_refused_by_name(name, key, value):
    models.build(Config(tiny.CONFIGS[name]))
    with pytest.raises(KpError, match=key):
        models.build(Config(tiny.CONFIGS[name] | {key: value}))


@pytest.mark.skipif(not DATA.exists(), reason="the published configs are not here")
@pytest.mark.parametrize(
    ("model", "billions"),  # as published; DeepSeek's counts leave out the MTP layer
    [
        ("DeepSeek-V2-Lite", 15.7),
        ("DeepSeek-V3", 671),
        ("DeepSeek-R1", 671),
        ("DeepSeek-V3.1", 671),
        ("DeepSeek-V3.2", 672),
        ("Kimi-K2-Instruct", 1026),
        ("Kimi-K2.5", 1026),
        ("Llama-3.1-8B-Instruct", 8.03),
        ("Qwen3-30B-A3B", 30.5),
    ],
)
def test_published_configs_are_planned_at_their_published_size(model, billions):
    topology = Topology.described(1, 64, 4 << 40)
    blueprint = Blueprint(Config.load(DATA / model), Options(weights="bf16"), topology, topology.seats())
    limits = Limits.described(400e9, 20e12)

    blueprint.check_memory()
    assert blueprint.footprints()[0].weights / 2e9 == pytest.approx(billions, rel=0.005)
    assert 1 < decode_speed(blueprint, limits, 1, 4096) < prefill_speed(blueprint, limits, 4096)
