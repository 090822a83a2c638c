"""DeepSeek's sparse attention: a light indexer chooses the positions that latent attention reads."""

from kp.checkpoint.config import Config
from kp.models.attention import LATENT_EPSILON, LatentAttention, Stored
from kp.models.checks import require
from kp.models.weights import Weights
from kp.ops import Tensor
from kp.program import Program

KEY_EPSILON = 1e-6  # whatever rms_norm_eps says
MOST_HEADS = 1024


class SparseAttention(LatentAttention):
    """The indexer rotates halves or `paired` neighbours. Its constant factors change no ranking."""

    def __init__(self, config: Config, weights: Weights, paired: bool) -> None:
        super().__init__(config, weights)
        hidden, heads = config.size("hidden_size"), config.size("index_n_heads")
        self.index_width, self.top_k = config.size("index_head_dim"), config.size("index_topk")
        require(config, heads <= MOST_HEADS, f"index_n_heads is above {MOST_HEADS}")
        require(config, self.index_width % 2 == 0, "index_head_dim is odd")
        require(config, self.index_width >= self.turned, "index_head_dim is below qk_rope_head_dim")
        self.paired = config.flag("indexer_rope_interleave", paired)
        indexer = weights.under("indexer")
        self.index_query = indexer.weight("wq_b", heads * self.index_width, config.size("q_lora_rank"))
        self.index_key = indexer.weight("wk", self.index_width, hidden)
        self.key_gain = indexer.weight("k_norm", self.index_width)
        self.key_bias = indexer.tensor("k_norm.bias", self.index_width)
        self.head_weights = indexer.weight("weights_proj", heads, hidden)

    def store(self, p: Program, x: Tensor) -> Stored:
        cache, down = self._store(p, x, [self.query_down, self.head_weights, self.index_key])
        start = down.width - self.index_width
        keys = down.columns(start, down.width)
        index = p.index(keys, self.key_gain, self.key_bias, KEY_EPSILON, self.rotary, self.paired)
        return Stored(cache, down.columns(0, start), index)

    def attend(self, p: Program, stored: Stored) -> tuple[Tensor, range]:
        assert stored.index
        x = p.norm(stored.queries.columns(0, self.q_rank), self.query_gain, LATENT_EPSILON)
        asking = p.host_linear("index_q", x, [self.index_query]).split(self.index_width)
        queries = self._queries(p, x)  # here, it fills the wait for the other workers' part of `asking`
        weights = stored.queries.columns(self.q_rank, stored.queries.width)
        chosen = p.select(stored.index, asking, weights, self.rotary, self.paired, self.top_k)
        return self._attend(p, stored.cache, queries, chosen)


class SharedSparseAttention(LatentAttention):
    """Reads the positions that the last indexer chose."""

    def attend(self, p: Program, stored: Stored) -> tuple[Tensor, range]:
        queries = self._queries(p, p.norm(stored.queries, self.query_gain, LATENT_EPSILON))
        return self._attend(p, stored.cache, queries, p.selected(queries.buffer.rows))
