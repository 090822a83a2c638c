"""DeepSeek-V2, V2-Lite and V2.5: latent attention, and softmax routing that may keep to the best groups."""

from kp.checkpoint.config import Config
from kp.models import deepseek
from kp.models.checks import only
from kp.models.decoder import Decoder
from kp.models.weights import Weights
from kp.ops import Routing


def build(config: Config, weights: Weights) -> Decoder:
    only(config, "scoring_func", "softmax")
    only(config, "topk_method", "greedy", "group_limited_greedy")
    top_k, grouped = config.size("num_experts_per_tok"), config.text("topk_method", "greedy") != "greedy"
    # DeepSeek's code either renormalises the gates or scales them. transformers always scales.
    renormalize = config.flag("norm_topk_prob", False) and top_k > 1
    routing = Routing(
        top_k,
        renormalize=renormalize,
        factor=1.0 if renormalize else config.number("routed_scaling_factor", 1),
        groups=config.size("n_group") if grouped else 1,
        kept_groups=config.size("topk_group") if grouped else 1,
        by_best_two=False,
    )
    return deepseek.decoder(config, weights, routing)
