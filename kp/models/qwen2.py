"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from kp.checkpoint.config import Config
from kp.models import llama
from kp.models.checks import only, only_each
from kp.models.decoder import Decoder
from kp.models.weights import Weights


def build(config: Config, weights: Weights) -> Decoder:
    require_full_attention(config)
    return llama.build(config, weights, biased=True)


def require_full_attention(config: Config) -> None:
    only(config, "use_sliding_window", False)
    only_each(config, "layer_types", "full_attention")
    only(config, "dual_chunk_attention_config")
