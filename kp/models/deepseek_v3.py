"""DeepSeek-V3, V3.1 and R1: latent attention, and sigmoid routing within the best groups."""

from kp.checkpoint.config import Config
from kp.models import deepseek
from kp.models.checks import only
from kp.models.decoder import Decoder
from kp.models.weights import Weights
from kp.ops import Routing


def build(config: Config, weights: Weights) -> Decoder:
    return deepseek.decoder(config, weights, routing(config))


def routing(config: Config) -> Routing:
    only(config, "scoring_func", "sigmoid")
    only(config, "topk_method", "noaux_tc")
    return Routing(
        top_k=config.size("num_experts_per_tok"),
        sigmoid=True,
        renormalize=config.flag("norm_topk_prob", True),
        factor=config.number("routed_scaling_factor"),
        groups=config.size("n_group", 1),
        kept_groups=config.size("topk_group", 1),
    )
