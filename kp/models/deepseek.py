"""What DeepSeek's models and their relatives share: dense layers first, then routed and shared experts."""

from collections.abc import Callable
from dataclasses import replace

from kp.checkpoint.config import Config
from kp.models.attention import Attention, LatentAttention
from kp.models.checks import only, only_each, require
from kp.models.decoder import Decoder
from kp.models.feedforward import MLP, MoE
from kp.models.weights import Weights
from kp.ops import Routing


def decoder(
    config: Config,
    weights: Weights,
    routing: Routing,
    attention: Callable[[int, Weights], Attention] | None = None,
) -> Decoder:
    """A sigmoid router gets its layer's bias. Unless `attention` makes another kind, it is latent."""
    only(config, "moe_layer_freq", 1)
    hidden, kinds = config.size("hidden_size"), only_each(config, "mlp_layer_types", "dense", "sparse")

    def layer(index: int, scope: Weights) -> tuple[Attention, MLP | MoE]:
        own, mlp = scope.under("self_attn"), scope.under("mlp")
        attends = attention(index, own) if attention else LatentAttention(config, own)
        if kinds[index : index + 1] == ["dense"] if kinds else index < config.count("first_k_dense_replace"):
            return attends, MLP.named(mlp, hidden, config.size("intermediate_size"))
        return attends, _moe(config, mlp, routing)

    return Decoder(config, weights, layer, drafts=config.count("num_nextn_predict_layers", 0) > 0)


def _moe(config: Config, weights: Weights, routing: Routing) -> MoE:
    hidden, width = config.size("hidden_size"), config.size("moe_intermediate_size")
    experts, shared = config.size("n_routed_experts"), config.count("n_shared_experts", 0)
    size, all_kept = experts // routing.groups, routing.kept_groups == routing.groups
    require(config, experts % routing.groups == 0, "n_group does not divide n_routed_experts")
    require(config, routing.kept_groups <= routing.groups, "topk_group is above n_group")
    require(config, size > routing.by_best_two or all_kept, "n_group leaves one expert a group")
    require(config, routing.top_k <= size * routing.kept_groups, "num_experts_per_tok is above what is kept")
    bias = weights.tensor("gate.e_score_correction_bias", experts) if routing.sigmoid else None
    return MoE(
        weights.weight("gate", experts, hidden),
        replace(routing, bias=bias),
        width,
        lambda e: MLP.named(weights.under(f"experts.{e}"), hidden, width),
        MLP.named(weights.under("shared_experts"), hidden, shared * width) if shared else None,
    )
