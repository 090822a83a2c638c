"""GLM-5: DeepSeek-V3.2, except that the indexer rotates neighbours, and that layers may share one."""

from kp.checkpoint.config import Config
from kp.models import deepseek, deepseek_v3
from kp.models.attention import Attention
from kp.models.checks import only_each, require
from kp.models.decoder import Decoder
from kp.models.sparse import SharedSparseAttention, SparseAttention
from kp.models.weights import Weights


def build(config: Config, weights: Weights) -> Decoder:
    def attention(index: int, own: Weights) -> Attention:
        if index < config.size("num_hidden_layers") and _shares(config, index):
            return SharedSparseAttention(config, own)
        return SparseAttention(config, own, paired=True)

    require(config, not _shares(config, 0), "indexer_types or its schedule gives the first layer no indexer")
    return deepseek.decoder(config, weights, deepseek_v3.routing(config), attention)


def _shares(config: Config, index: int) -> bool:
    """Configs say it with a list, a string of F and S, or a period; the first that is given counts."""
    for key in ("indexer_types", "index_topk_pattern"):
        if given := config.values.get(key):
            kinds = list(given) if type(given) is str else only_each(config, key, "full", "shared")
            require(config, index < len(kinds), f"{key} is shorter than num_hidden_layers")
            require(config, kinds[index] in ("full", "shared", "F", "S"), f"{key} is not made of F and S")
            return kinds[index] in ("shared", "S")
    period = max(config.count("index_topk_freq", 1), 1)
    return max(index - config.count("index_skip_topk_offset", 2) + 1, 0) % period != 0
