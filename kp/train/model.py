"""DeepSeek V3 and V3.2 with their training losses. Parameters are named as in the published checkpoints."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, DeepseekV3Config
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as v3

from kp.train.sparse import SparseAttention

HEAD_ROWS = 2048  # tokens whose logits exist at once
Angles = tuple[Tensor, Tensor]


def _causal_attention(_: Any, q: Tensor, k: Tensor, v: Tensor, *__: Any, scaling: float, **___: Any) -> Any:
    """The CPU's fused kernel, whose memory is linear, takes only values as wide as the keys."""
    width = max(k.shape[-1], v.shape[-1])
    padded = (pad(part, (0, width - part.shape[-1])) for part in (q, k, v))
    mixed = scaled_dot_product_attention(*padded, is_causal=True, scale=scaling)
    return mixed[..., : v.shape[-1]].transpose(1, 2), None


AttentionInterface.register("kp", _causal_attention)


class Output(NamedTuple):
    """For windows [batch, tokens + 1]. Without a draft layer, its two tensors are empty."""

    losses: Tensor  # [batch, tokens]: the cross-entropy of each next token
    guesses: Tensor  # the likeliest next tokens; only in evaluation
    draft_losses: Tensor  # [batch, tokens - 1]: the same of the token after the next
    draft_guesses: Tensor
    balance: Tensor  # summed over the layers, like the next
    divergence: Tensor  # of the indexers
    loads: list[Tensor]  # the tokens that chose each expert, for each of Model.routers


class MoE(nn.Module):
    """Each expert is a module, so that its products can be rounded. transformers stacks their weights."""

    def __init__(self, config: DeepseekV3Config) -> None:
        super().__init__()
        width = config.moe_intermediate_size
        self.gate = v3.DeepseekV3TopkRouter(config)
        self.experts = nn.ModuleList(v3.DeepseekV3MLP(config, width) for _ in range(config.n_routed_experts))
        self.shared_experts = v3.DeepseekV3MLP(config, width * config.n_shared_experts)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The output, the sequence balance loss, and the load."""
        logits, weights, chosen = self.gate(x)
        load = chosen.flatten().bincount(minlength=len(self.experts))
        order = chosen.flatten().argsort(stable=True)
        tokens, flat = order // self.gate.top_k, x.flatten(0, 1)
        # An expert with no token runs too: every rank must have a gradient for every weight.
        inputs = flat.index_select(0, tokens).split(load.tolist())
        outputs = torch.cat([expert(rows) for expert, rows in zip(self.experts, inputs, strict=True)])
        y = self.shared_experts(flat).index_add(0, tokens, outputs * weights.flatten()[order, None])
        return y.view_as(x), balance_loss(logits.sigmoid().unflatten(0, x.shape[:2]), self.gate.top_k), load


def balance_loss(scores: Tensor, top_k: int) -> Tensor:
    """Of scores [batch, tokens, experts], without their bias. It is 1 where each sequence is balanced."""
    picks = torch.zeros_like(scores).scatter_(-1, scores.topk(top_k).indices, scores.shape[-1] / top_k)
    return (picks.mean(1) * (scores / scores.sum(-1, keepdim=True)).mean(1)).sum(-1).mean()


class Layer(nn.Module):
    def __init__(self, config: DeepseekV3Config, index: int, sparse: bool, recompute: bool) -> None:
        super().__init__()
        self.recompute = recompute
        self.input_layernorm, self.post_attention_layernorm = _norm(config), _norm(config)
        self.self_attn = (SparseAttention if sparse else v3.DeepseekV3Attention)(config, index)
        self.mlp = v3.DeepseekV3MLP(config) if index < config.first_k_dense_replace else MoE(config)

    def forward(self, x: Tensor, angles: Angles, dense: bool) -> Any:
        # Through a view, this layer's gradients for x are summed before any other's, as they are under FSDP.
        return _run(self.compute, self.recompute, x.view_as(x), angles, dense)

    def compute(self, x: Tensor, angles: Angles, dense: bool) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The state, the balance loss, the indexer's loss and the experts' load."""
        balance, divergence, load = x.new_zeros(()), x.new_zeros(()), None
        if isinstance(self.self_attn, SparseAttention):
            y, divergence = self.self_attn(self.input_layernorm(x), angles, dense)
        else:
            y, _ = self.self_attn(self.input_layernorm(x), angles, None)
        x = x + y
        y = self.mlp(self.post_attention_layernorm(x))
        if isinstance(self.mlp, MoE):
            y, balance, load = y
        return x + y, balance, divergence, load


class Draft(Layer):
    """Multi-token prediction: from a final state and the next token, the state for the token after."""

    def __init__(self, config: DeepseekV3Config, index: int, sparse: bool, recompute: bool) -> None:
        super().__init__(config, index, sparse, recompute)
        self.enorm, self.hnorm = _norm(config), _norm(config)
        self.eh_proj = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.shared_head = nn.ModuleDict({"norm": _norm(config)})

    def compute(self, x: Tensor, angles: Angles, dense: bool) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """`x` is the embedding and the state, stacked."""
        joined = self.eh_proj(torch.cat([self.enorm(x[0]), self.hnorm(x[1])], -1))
        state, balance, divergence, load = super().compute(joined, angles, dense)
        return self.shared_head["norm"](state), balance, divergence, load


class Model(nn.Module):
    """Its weights have no storage yet. `recompute` keeps only each layer's input for the backward pass."""

    def __init__(self, values: dict[str, Any], recompute: bool) -> None:
        super().__init__()
        own = {key: value for key, value in copy.deepcopy(values).items() if key != "model_type"}
        config = DeepseekV3Config(**own, attn_implementation="kp")
        self.depth, sparse = values["num_hidden_layers"], values["model_type"] == "deepseek_v32"
        kinds = [Layer] * self.depth + [Draft] * values["num_nextn_predict_layers"]
        with torch.device("meta"):
            self.layers = [kind(config, index, sparse, recompute) for index, kind in enumerate(kinds)]
            embedding = nn.Embedding(config.vocab_size, config.hidden_size)
            parts = {"embed_tokens": embedding, "layers": nn.ModuleList(self.layers), "norm": _norm(config)}
            self.model = nn.ModuleDict(parts)
            self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.routers = [layer.mlp.gate for layer in self.layers if isinstance(layer.mlp, MoE)]
        self.angles = v3.DeepseekV3RotaryEmbedding(config).forward  # not a submodule, which would be emptied

    def forward(self, windows: Tensor, dense: bool = False) -> Output:
        """`dense` makes V3.2 attend to every position, whatever its indexer says."""
        embedded = x = self.model["embed_tokens"](windows[:, :-1])
        cos, sin = self.angles(x, torch.arange(x.shape[1], device=x.device)[None])
        extras = []
        for layer in self.layers[: self.depth]:
            x, *extra = layer(x, (cos, sin), dense)
            extras.append(extra)
        x = self.model["norm"](x)
        main, draft = self._score(x, windows[:, 1:]), (x.new_zeros(len(x), 0), windows[:, :0])
        for layer in self.layers[self.depth :]:
            x, *extra = layer(torch.stack([embedded[:, 1:], x[:, :-1]]), (cos[:, :-1], sin[:, :-1]), dense)
            extras.append(extra)
            draft = self._score(x, windows[:, 2:])
        balances, divergences, loads = zip(*extras, strict=True)
        sums = torch.stack(balances).sum(), torch.stack(divergences).sum()
        return Output(*main, *draft, *sums, [load for load in loads if load is not None])

    def _score(self, states: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        def head(rows: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
            logits = self.lm_head(rows)
            guesses = wanted if self.training else logits.argmax(-1)
            return cross_entropy(logits, wanted, reduction="none"), guesses

        chunks = zip(states.flatten(0, 1).split(HEAD_ROWS), targets.flatten().split(HEAD_ROWS), strict=True)
        losses, guesses = zip(
            *(_run(head, targets.numel() > HEAD_ROWS, *chunk) for chunk in chunks), strict=True
        )
        # FSDP warns of wrong gradients if the losses are a view.
        return torch.cat(losses).view_as(targets).clone(), torch.cat(guesses).view_as(targets)


def _norm(config: DeepseekV3Config) -> nn.Module:
    return v3.DeepseekV3RMSNorm(config.hidden_size, config.rms_norm_eps)


def _run(function: Callable[..., Any], recompute: bool, *inputs: Any) -> Any:
    return checkpoint(function, *inputs, use_reentrant=False) if recompute else function(*inputs)
