"""Attention layers. `store` writes the cache for every token; `attend` may then run on fewer rows."""

from dataclasses import dataclass
from typing import Protocol

from kp.checkpoint.config import Config
from kp.models.checks import only, require
from kp.models.rope import rotary, softmax_correction
from kp.models.weights import Weights
from kp.ops import Block, Cache, Home, Only, Tensor
from kp.program import Program

LATENT_EPSILON = 1e-6  # DeepSeek's two latent norms ignore rms_norm_eps


@dataclass(frozen=True)
class Stored:
    cache: Cache
    queries: Tensor  # or what they are made from
    index: Cache | None = None  # the indexer's


class Attention(Protocol):
    output: Block

    def store(self, p: Program, x: Tensor) -> Stored: ...

    def attend(self, p: Program, stored: Stored) -> tuple[Tensor, range]:
        """This worker's columns of the heads' outputs, and which they are."""


def _scaled(part: range, width: int) -> range:
    return range(part.start * width, part.stop * width)


class GroupedAttention:
    """Multi-head and grouped-query attention.

    Queries, keys and values may be `biased`, and each head of the first two `normed`.
    """

    def __init__(
        self,
        config: Config,
        weights: Weights,
        scale: float | None = None,
        biased: bool = False,
        normed: bool = False,
    ) -> None:
        if not biased:
            only(config, "attention_bias", False)
        hidden, self.heads = config.size("hidden_size"), config.size("num_attention_heads")
        self.kv_heads = config.size("num_key_value_heads", self.heads)
        require(config, self.heads % self.kv_heads == 0, "num_key_value_heads does not divide the heads")
        self.width = config.size("head_dim", max(hidden // self.heads, 1))
        self.group_width = self.heads // self.kv_heads * self.width
        self.scale = self.width**-0.5 if scale is None else scale
        self.rotary = rotary(config, self.width)
        self.query = weights.weight("q_proj", self.heads * self.width, hidden)
        self.key = weights.weight("k_proj", self.kv_heads * self.width, hidden)
        self.value = weights.weight("v_proj", self.kv_heads * self.width, hidden)
        self.output = weights.weight("o_proj", hidden, self.heads * self.width)
        counts = {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads} if biased else {}
        self.biases = {of: weights.tensor(f"{of}_proj.bias", n * self.width) for of, n in counts.items()}
        self.gains = {of: weights.weight(f"{of}_norm", self.width) for of in ("qk" if normed else "")}
        self.epsilon = config.number("rms_norm_eps", 1e-6)

    def store(self, p: Program, x: Tensor) -> Stored:
        p.balance(x, self.value)  # of the three, the one whose rounding errors matter most
        local, mine = self._held(p)
        q, kv = _scaled(mine, self.group_width), _scaled(mine, self.width)
        blocks = [self.query.take_rows(q.start, q.stop)]
        blocks += [block.take_rows(kv.start, kv.stop) for block in (self.key, self.value)]
        qkv = p.linear("qkv", x, blocks) if local else p.host_linear("qkv", x, blocks)
        keys, values = (qkv.columns(at, at + len(kv)).split(self.width) for at in (len(q), len(q) + len(kv)))
        cache = Cache(len(mine), self.width, self.width, qkv.buffer.home)
        biases = self._bias("k", kv), self._bias("v", kv)
        p.store(cache, keys, values, self.rotary, self.gains.get("k"), self.epsilon, *biases)
        return Stored(cache, qkv.columns(0, len(q)))

    def attend(self, p: Program, stored: Stored) -> tuple[Tensor, range]:
        queries = stored.queries
        out = p.new(queries.width, queries.buffer.rows, stored.cache.home)
        local, heads = self._held(p)
        columns = _scaled(heads, self.group_width)
        p.attend(
            stored.cache,
            queries.split(self.width),
            out.split(self.width),
            self.rotary,
            self.scale,
            gain=self.gains.get("q"),
            epsilon=self.epsilon,
            bias=self._bias("q", columns),
        )
        if local:
            return out, columns
        mine = p.shard.share(out.width)
        return out.columns(mine.start, mine.stop), mine

    def _held(self, p: Program) -> tuple[bool, range]:
        """Whether this worker has a cache of its own, and the KV heads in the one that it uses.

        With too few heads to go round, the host has one cache and its threads share the attending.
        """
        local = p.shard.splits_by_head(self.kv_heads, self.group_width)
        return local, p.shard.heads(self.kv_heads, self.group_width) if local else range(self.kv_heads)

    def _bias(self, of: str, columns: range) -> Block | None:
        return self.biases[of].take_columns(columns) if self.biases else None


class LatentAttention:
    """DeepSeek's MLA. The host has one cache of latents, which all heads share."""

    def __init__(self, config: Config, weights: Weights) -> None:
        only(config, "attention_bias", False)
        hidden, self.heads = config.size("hidden_size"), config.size("num_attention_heads")
        self.q_rank, self.rank = config.count("q_lora_rank", 0), config.size("kv_lora_rank")
        self.plain, self.turned = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
        self.value_width = config.size("v_head_dim")
        require(config, self.plain % 2 == self.rank % 2 == 0, "qk_nope_head_dim or kv_lora_rank is odd")
        self.interleaved = config.flag("rope_interleave", True)
        self.rotary = rotary(config, self.turned)
        self.query_width = self.plain + self.turned
        self.scale = softmax_correction(config) * self.query_width**-0.5
        self.query_down = weights.weight("q_a_proj", self.q_rank, hidden)
        self.query_gain = weights.weight("q_a_layernorm", self.q_rank)
        self.query = weights.weight(
            "q_b_proj" if self.q_rank else "q_proj", self.heads * self.query_width, self.q_rank or hidden
        )
        self.latent = weights.weight("kv_a_proj_with_mqa", self.rank + self.turned, hidden)
        self.latent_gain = weights.weight("kv_a_layernorm", self.rank)
        self.expand = weights.weight("kv_b_proj", self.heads * (self.plain + self.value_width), self.rank)
        self.output = weights.weight("o_proj", hidden, self.heads * self.value_width)

    def store(self, p: Program, x: Tensor) -> Stored:
        cache, down = self._store(p, x, [self.query_down] if self.q_rank else [])
        return Stored(cache, down if self.q_rank else self._queries(p, x))

    def attend(self, p: Program, stored: Stored) -> tuple[Tensor, range]:
        queries = stored.queries
        if self.q_rank:
            queries = self._queries(p, p.norm(queries, self.query_gain, LATENT_EPSILON))
        return self._attend(p, stored.cache, queries)

    def _store(self, p: Program, x: Tensor, blocks: list[Block]) -> tuple[Cache, Tensor]:
        """The written cache, and x times the blocks, which shares a product with the latents."""
        down = p.host_linear("qkv_a", x, blocks + self._halved(self.latent))
        cache = Cache(1, self.rank + self.turned, 0, Home.HOST)
        start = down.width - cache.key_width
        p.store(cache, down.columns(start, down.width), None, self.rotary, self.latent_gain, LATENT_EPSILON)
        return cache, down.columns(0, start)

    def _attend(
        self, p: Program, cache: Cache, queries: Tensor, chosen: Tensor | None = None
    ) -> tuple[Tensor, range]:
        rows, queries = queries.buffer.rows, queries.split(self.query_width)
        mine = p.shard.heads(self.heads, self.value_width)
        starts = [head * (self.plain + self.value_width) for head in mine]
        keys = [self.expand.take_rows(at, at + self.plain) for at in starts]
        to_values = p.weight(
            [[self.expand.take_rows(at + self.plain, at + self.plain + self.value_width)] for at in starts]
        )
        joined = p.new(len(mine) * self.value_width, rows)
        out = joined.split(self.value_width)

        # Absorbed: queries move to the latent's space, where the host attends with all heads at once.
        width, which = cache.key_width, Only.ALL if chosen else Only.ABSORBED
        absorbed = p.new(self.heads * width, rows, Home.HOST).split(width)
        latents = absorbed.columns(0, self.rank)
        to_latents = p.weight([[block._replace(transposed=True)] for block in keys])
        p.per_head("kv_b", queries.columns(0, self.plain), to_latents, latents.some(mine), which)
        turned = queries.columns(self.plain, self.query_width)
        p.copy(turned, absorbed.some(mine).columns(self.rank, width), which)
        p.attend(cache, absorbed, latents, self.rotary, self.scale, which, chosen=chosen)
        p.per_head("kv_b", latents.some(mine), to_values, out, which)

        maps = p.weight([[block] for block in keys]), to_values
        p.attend(cache, queries, out, self.rotary, self.scale, Only.EXPANDED, maps, chosen=chosen)
        return joined, _scaled(mine, self.value_width)

    def _queries(self, p: Program, x: Tensor) -> Tensor:
        starts = (head * self.query_width for head in p.shard.heads(self.heads, self.value_width))
        heads = (self.query.take_rows(at, at + self.query_width) for at in starts)
        return p.linear("q_b", x, [block for head in heads for block in self._halved(head)])

    def _halved(self, block: Block) -> list[Block]:
        """Reorder a block's last, rotary outputs from adjacent pairs to two halves. Scores are unchanged."""
        if not self.interleaved:
            return [block]
        end = len(block.rows)
        start = end - self.turned
        return [block.take_rows(0, start), block.take_rows(start, end, 2), block.take_rows(start + 1, end, 2)]
