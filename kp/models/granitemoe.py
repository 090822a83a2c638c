"""Granite MoE: grouped attention, softmax routing, four multipliers, and experts stacked in two tensors."""

from kp.checkpoint.config import Config
from kp.models.attention import GroupedAttention
from kp.models.checks import require
from kp.models.decoder import Decoder, Multipliers
from kp.models.feedforward import MLP, MoE
from kp.models.weights import Weights
from kp.ops import Routing


def build(config: Config, weights: Weights) -> Decoder:
    hidden, width = config.size("hidden_size"), config.size("intermediate_size")
    experts, top_k = config.size("num_local_experts"), config.size("num_experts_per_tok")
    require(config, top_k <= experts, "num_experts_per_tok is above num_local_experts")
    require(config, config.number("logits_scaling", 1) != 0, "logits_scaling is 0")

    def layer(index: int, scope: Weights) -> tuple[GroupedAttention, MoE]:
        moe = scope.under("block_sparse_moe")
        inputs = moe.weight("input_linear", experts, 2 * width, hidden)
        outputs = moe.weight("output_linear", experts, hidden, width)

        def expert(e: int) -> MLP:
            gate, up = (inputs.take_rows(half * width, (half + 1) * width) for half in (2 * e, 2 * e + 1))
            return MLP(gate, up, outputs.take_rows(e * hidden, (e + 1) * hidden))

        attention = GroupedAttention(
            config, scope.under("self_attn"), config.number("attention_multiplier", 1)
        )
        return attention, MoE(moe.weight("router.layer", experts, hidden), Routing(top_k), width, expert)

    multipliers = Multipliers(
        embedding=config.number("embedding_multiplier", 1),
        residual=config.number("residual_multiplier", 1),
        logits=1 / config.number("logits_scaling", 1),
    )
    return Decoder(config, weights, layer, multipliers)
