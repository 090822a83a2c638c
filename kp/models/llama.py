"""Llama 2 and 3, and the models that share their layout."""

from kp.checkpoint.config import Config
from kp.models.attention import GroupedAttention
from kp.models.decoder import Decoder
from kp.models.feedforward import MLP
from kp.models.weights import Weights


def build(config: Config, weights: Weights, biased: bool = False, normed: bool = False) -> Decoder:
    def layer(index: int, scope: Weights) -> tuple[GroupedAttention, MLP]:
        mlp = MLP.named(scope.under("mlp"), config.size("hidden_size"), config.size("intermediate_size"))
        return GroupedAttention(config, scope.under("self_attn"), biased=biased, normed=normed), mlp

    return Decoder(config, weights, layer)
