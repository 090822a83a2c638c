"""DeepSeek-V3 and R1: latent attention; dense layers first, then routed and shared experts."""

from kp.checkpoint.config import Config
from kp.models.attention import LatentAttention
from kp.models.checks import only, require
from kp.models.decoder import Decoder
from kp.models.feedforward import MLP, MoE
from kp.models.weights import Weights
from kp.program import Routing


def build(config: Config, weights: Weights) -> Decoder:
    only(config, "scoring_func", "sigmoid")
    only(config, "topk_method", "noaux_tc")
    only(config, "moe_layer_freq", 1)

    def layer(index: int, scope: Weights) -> tuple[LatentAttention, MLP | MoE]:
        attention = LatentAttention(config, scope.under("self_attn"))
        if index >= config.count("first_k_dense_replace"):
            return attention, _moe(config, scope.under("mlp"))
        return attention, MLP.named(
            scope.under("mlp"), config.size("hidden_size"), config.size("intermediate_size")
        )

    return Decoder(config, weights, layer)


def _moe(config: Config, weights: Weights) -> MoE:
    hidden, width = config.size("hidden_size"), config.size("moe_intermediate_size")
    experts, shared = config.size("n_routed_experts"), config.count("n_shared_experts", 0)
    routing = Routing(
        top_k=config.size("num_experts_per_tok"),
        sigmoid=True,
        renormalize=config.flag("norm_topk_prob", True),
        factor=config.number("routed_scaling_factor"),
        groups=config.size("n_group", 1),
        kept_groups=config.size("topk_group", 1),
        bias=weights.tensor("gate.e_score_correction_bias", experts),
    )
    size = experts // routing.groups
    require(config, experts % routing.groups == 0, "n_group does not divide n_routed_experts")
    require(config, routing.kept_groups <= routing.groups, "topk_group is above n_group")
    require(config, size >= 2 or routing.kept_groups == routing.groups, "n_group leaves one expert a group")
    require(config, routing.top_k <= size * routing.kept_groups, "num_experts_per_tok is above what is kept")
    return MoE(
        weights.weight("gate", experts, hidden),
        routing,
        width,
        lambda e: MLP.named(weights.under(f"experts.{e}"), hidden, width),
        MLP.named(weights.under("shared_experts"), hidden, shared * width) if shared else None,
    )
