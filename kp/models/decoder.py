"""The frame that every family shares: embedding, pre-norm layers, head."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from kp.checkpoint.config import Config
from kp.checkpoint.formats import declared_4_bit
from kp.models.attention import Attention
from kp.models.checks import only, require
from kp.models.feedforward import MLP, MoE
from kp.models.weights import Weights
from kp.program import Block, Program

MOST_LAYERS = 1024


@dataclass(frozen=True)
class Multipliers:
    embedding: float = 1.0
    residual: float = 1.0
    logits: float = 1.0


class Decoder:
    def __init__(
        self,
        config: Config,
        weights: Weights,
        layer: Callable[[int, Weights], tuple[Attention, MLP | MoE]],
        multipliers: Multipliers | None = None,
    ) -> None:
        only(config, "hidden_act", "silu")
        only(config, "mlp_bias", False)
        self.vocab_size, hidden = config.size("vocab_size"), config.size("hidden_size")
        self.max_context = config.size("max_position_embeddings")
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        self.multipliers = multipliers or Multipliers()
        self.embedding = weights.weight("model.embed_tokens", self.vocab_size, hidden)
        tied = config.flag("tie_word_embeddings", False)
        self.head = self.embedding if tied else weights.weight("lm_head", self.vocab_size, hidden)
        self.final_gain = weights.weight("model.norm", hidden)
        count = config.size("num_hidden_layers")
        require(config, count <= MOST_LAYERS, f"num_hidden_layers is above {MOST_LAYERS}")
        self._weights, self._hidden, self._layer = weights, hidden, layer
        self.layers = [self.layer(index) for index in range(count)]
        self._dense = not any(isinstance(mlp, MoE) for _, mlp, _ in self.layers)
        self._trained = declared_4_bit(config.values)

    def layer(self, index: int) -> tuple[Attention, MLP | MoE, list[Block]]:
        """A layer's parts, and the gains of the norms before them. It may lie past the main step's."""
        scope = self._weights.under(f"model.layers.{index}")
        gains = [scope.weight(name, self._hidden) for name in ("input_layernorm", "post_attention_layernorm")]
        return *self._layer(index, scope), gains

    def emit(self, p: Program) -> Program:
        """Write the main step."""
        factor, p.trained = self.multipliers.residual, self._trained or p.trained
        residual = p.embed(self.embedding, self.multipliers.embedding)
        for index, (attention, mlp, gains) in enumerate(self.layers):
            stored = attention.store(p, p.norm(residual, gains[0], self.epsilon))
            if index == len(self.layers) - 1:  # later tokens need only this layer's cache
                residual = p.outputs_of(residual)
                stored = replace(stored, queries=p.outputs_of(stored.queries))
            heads, columns = attention.attend(p, stored)
            total = p.partial(residual)
            p.add_product(
                "o_proj", heads, p.weight([[attention.output.take_columns(columns)]]), total, factor
            )
            p.reduce(total, residual)

            total = p.partial(residual)
            mlp.add(
                p,
                p.norm(residual, gains[1], self.epsilon),
                total,
                factor,
                bulk=isinstance(mlp, MoE) or self._dense,
            )
            p.reduce(total, residual)
        x = p.norm(residual, self.final_gain, self.epsilon)
        p.sample(p.host_linear("head", x, [self.head], self.multipliers.logits))
        return p
