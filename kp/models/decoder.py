"""The frame that every family shares: embedding, pre-norm layers, head."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from kp.checkpoint.config import Config
from kp.checkpoint.formats import declared_4_bit
from kp.models.attention import Attention
from kp.models.checks import only, require
from kp.models.draft import Draft
from kp.models.feedforward import MLP, MoE
from kp.models.layer import Layer
from kp.models.weights import Weights
from kp.program import Program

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
        drafts: bool = False,
    ) -> None:
        """`drafts` says that the layer after the last is DeepSeek's draft layer."""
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

        def build(index: int) -> Layer:
            scope = weights.under(f"model.layers.{index}")
            gains = [scope.weight(name, hidden) for name in ("input_layernorm", "post_attention_layernorm")]
            return Layer(*layer(index, scope), gains, self.epsilon, self.multipliers.residual)

        self.layers = [*map(build, range(count))]
        self._beyond = weights.under(f"model.layers.{count}")
        self.draft = Draft(self._beyond, hidden, build(count)) if drafts else None
        self._trained = declared_4_bit(config.values)

    def stops_short(self, holds: Callable[[str], bool]) -> bool:
        """Whether a checkpoint has a layer after the last, other than a draft layer."""
        layer, draft = (f"{self._beyond.prefix}{norm}.weight" for norm in ("input_layernorm", "enorm"))
        return holds(layer) and not holds(draft)

    def emit(self, p: Program) -> Program:
        """Write the main step, and the draft step if the plan has one."""
        p.trained = self._trained or p.trained
        draft = self.draft if p.shard.spread.mtp else None
        dense = not any(isinstance(layer.mlp, MoE) for layer in self.layers)
        residual = p.embed(self.embedding, self.multipliers.embedding)
        for layer in self.layers:
            stored = layer.store(p, residual)
            if layer is self.layers[-1] and not draft:  # later tokens need only this layer's cache
                residual = p.outputs_of(residual)
                stored = replace(stored, queries=p.outputs_of(stored.queries))
            layer.finish(p, stored, residual, dense)
        x = p.norm(p.outputs_of(residual) if draft else residual, self.final_gain, self.epsilon)
        p.sample(p.host_linear("head", x, [self.head], self.multipliers.logits))
        if draft:
            p.normalise(residual, self.final_gain, self.epsilon, residual)
            draft.emit(p, residual)
        return p
