"""DeepSeek-V3.2: V3 with sparse attention."""

from kp.checkpoint.config import Config
from kp.models import deepseek, deepseek_v3
from kp.models.decoder import Decoder
from kp.models.sparse import SparseAttention
from kp.models.weights import Weights


def build(config: Config, weights: Weights) -> Decoder:
    routing = deepseek_v3.routing(config)
    return deepseek.decoder(
        config, weights, routing, lambda _, own: SparseAttention(config, own, paired=False)
    )
