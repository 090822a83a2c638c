"""Costs, ceilings and forecasts against figures worked out by hand."""

import numpy as np
import pytest

from kp.checkpoint.config import Config
from kp.engine import cost, forecast
from kp.engine.blueprint import Blueprint
from kp.engine.cost import Limits, Load
from kp.engine.options import Options
from kp.numa.topology import Topology

V3 = {
    "model_type": "deepseek_v3", "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
    "num_hidden_layers": 61, "first_k_dense_replace": 3, "max_position_embeddings": 163840,
    "num_attention_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64, "v_head_dim": 128, "moe_intermediate_size": 2048, "n_routed_experts": 256,
    "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4,
    "routed_scaling_factor": 2.5,
}  # fmt: skip
SHORT_V3 = V3 | {"num_hidden_layers": 2, "first_k_dense_replace": 0}
LLAMA = {
    "model_type": "llama", "vocab_size": 1024, "hidden_size": 512, "intermediate_size": 1024,
    "num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}  # fmt: skip
UNIT = Limits(1, 1, 1, 1)  # seconds are then bytes and operations
SCALED = 130 / 128  # bytes for each int8 weight
EXPERT = 3 * 7168 * 2048
ROUTERS = 58 * 256 * 7168


def plan(values: dict[str, object], nodes: int = 1, **options: str) -> Blueprint:
    topology = Topology.described(nodes, 38, 1 << 40)
    return Blueprint(Config(values), Options(**options), topology, topology.seats())


def totals(blueprint: Blueprint, load: Load, kind: str) -> list[float]:
    layout = blueprint.whole_layout
    pairs = zip(cost.costed_ops(layout, load), cost.costs(layout, UNIT, load), strict=True)
    return np.sum([one for op, one in pairs if op.kind == kind], axis=0).tolist()


@pytest.fixture(scope="module")
def v3() -> Blueprint:
    return plan(V3)


def test_a_v3_token_reads_36_6_billion_weights(v3: Blueprint) -> None:
    attention = 7168 * (1536 + 576) + 1536 * 128 * 192 + 512 * 128 * 256 + 128 * 128 * 7168
    weights = 61 * attention + 3 * 3 * 7168 * 18432 + 58 * 9 * EXPERT + ROUTERS + 129280 * 7168
    read, operations = totals(v3, Load(1, 0, 1), "matmul")
    assert round(weights / 1e9, 1) == 36.6
    assert operations == pytest.approx(2 * weights, rel=1e-12)
    assert read == pytest.approx((weights - ROUTERS) * SCALED + 4 * ROUTERS, rel=0.002)  # routers are fp32
    assert cost.weight_bytes_read(v3.whole_layout, Load(1, 0, 1)) == pytest.approx(read)


def test_a_batch_reads_each_chosen_expert_once(v3: Blueprint) -> None:
    one, many = (cost.weight_bytes_read(v3.whole_layout, Load(batch, 0, 1)) for batch in (1, 32))
    chosen = 163.3  # 256 * (1 - (31 / 32) ** 32)
    assert many - one == pytest.approx(58 * (chosen - 8) * EXPERT * SCALED, rel=0.002)


def test_latent_attention_is_absorbed_in_decode_and_expanded_in_prefill(v3: Blueprint) -> None:
    read, operations = totals(v3, Load(3, 999, 1), "attend")
    assert operations == 3 * 61 * 1000 * 2 * 128 * (576 + 512)
    assert read == 3 * 61 * 1000 * 576 * 2
    pairs = 60 * 512 * 513 // 2 + 512  # the last layer attends for the last token alone
    expansion = 61 * 512 * 2 * 512 * 128 * 256
    assert totals(v3, Load(1, 0, 512), "attend")[1] == pairs * 2 * 128 * (192 + 128) + expansion


def test_the_ceiling_takes_the_slower_limit_for_any_number_of_workers() -> None:
    qkv, rest, head = 512 * 768, 512 * 512 + 3 * 512 * 1024, 1024 * 512
    decode_bytes = 4 * (2 * (qkv + rest) + head) + 2 * 100 * 2 * 128 * 4
    # Past its keys and values, the last layer runs for one token.
    prefill_operations = 2 * (10 * (2 * qkv + rest) + rest + head) + (55 + 10) * 2 * 8 * 128
    for nodes in 1, 2:
        layout = plan(LLAMA, nodes, weights="fp32").whole_layout
        slow_memory, slow_cores = Limits(1e9, *[np.inf] * 3), Limits(np.inf, np.inf, np.inf, 1e9)
        assert cost.ceiling(layout, slow_memory, Load(1, 99, 1)) == pytest.approx(1e9 / decode_bytes)
        assert cost.ceiling(layout, slow_cores, Load(1, 0, 10)) == pytest.approx(10e9 / prefill_operations)


@pytest.mark.parametrize(
    ("placement", "workers", "used"),
    [("whole", 2, 0.79), ("whole", 4, 0.57), ("whole", 16, 0.25), ("sliced", 16, 1.0)],
)
def test_one_token_leaves_whole_experts_idle(placement: str, workers: int, used: float) -> None:
    slower = forecast.routed_imbalance(plan(SHORT_V3, workers, placement=placement), rows=1)
    assert [1 / factor for factor in slower] == pytest.approx([used, used], abs=0.02)


def test_a_forecast_is_below_the_ceiling_and_follows_the_placement() -> None:
    limits = Limits.described(400e9, 20e12)
    sliced, whole = (plan(SHORT_V3, 4, placement=placement) for placement in ("sliced", "whole"))
    decode, prefill = (cost.ceiling(sliced.whole_layout, limits, Load(1, *n)) for n in ((512, 1), (0, 512)))
    assert 0.5 * decode < forecast.decode_speed(sliced, limits, 1, 512) < decode
    assert 0.3 * prefill < forecast.prefill_speed(sliced, limits, 512) < prefill
    assert forecast.decode_speed(whole, limits, 1, 512) < 0.85 * forecast.decode_speed(sliced, limits, 1, 512)
    assert forecast.holding(sliced.layouts[1]) == forecast.Holding(32, 256, [512])
    assert forecast.holding(whole.layouts[1]) == forecast.Holding(32, 64, [2048])
