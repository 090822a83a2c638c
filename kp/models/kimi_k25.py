"""Kimi K2.5, for text alone: Kimi K2 beside a vision tower, which is not read."""

from kp.checkpoint.config import Config
from kp.models import kimi_k2
from kp.models.decoder import Decoder
from kp.models.weights import Weights


def build(config: Config, weights: Weights) -> Decoder:
    return kimi_k2.build(config, weights.under("language_model"))
