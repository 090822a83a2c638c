"""Qwen3-MoE: Qwen3's attention, and softmax routing in the layers that the config names."""

from kp.checkpoint.config import Config
from kp.models.attention import GroupedAttention
from kp.models.checks import require
from kp.models.decoder import Decoder
from kp.models.feedforward import MLP, MoE
from kp.models.qwen2 import require_full_attention
from kp.models.weights import Weights
from kp.ops import Routing


def build(config: Config, weights: Weights) -> Decoder:
    require_full_attention(config)
    hidden, width = config.size("hidden_size"), config.size("moe_intermediate_size")
    # transformers saves the count under the second name.
    experts = config.size("num_experts", config.count("num_local_experts", 0) or None)
    routing = Routing(config.size("num_experts_per_tok"), renormalize=config.flag("norm_topk_prob", False))
    require(config, routing.top_k <= experts, "num_experts_per_tok is above num_experts")
    dense, step = config.listed("mlp_only_layers", int), config.size("decoder_sparse_step", 1)

    def layer(index: int, scope: Weights) -> tuple[GroupedAttention, MLP | MoE]:
        attention, mlp = GroupedAttention(config, scope.under("self_attn"), normed=True), scope.under("mlp")
        if index in dense or (index + 1) % step:
            return attention, MLP.named(mlp, hidden, config.size("intermediate_size"))

        def expert(e: int) -> MLP:
            return MLP.named(mlp.under(f"experts.{e}"), hidden, width)

        return attention, MoE(mlp.weight("gate", experts, hidden), routing, width, expert)

    return Decoder(config, weights, layer)
