"""Qwen3: Llama with a norm on each head of the queries and keys."""

from kp.checkpoint.config import Config
from kp.models import llama
from kp.models.decoder import Decoder
from kp.models.qwen2 import require_full_attention
from kp.models.weights import Weights


def build(config: Config, weights: Weights) -> Decoder:
    require_full_attention(config)
    return llama.build(config, weights, normed=True)
