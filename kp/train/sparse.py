"""V3.2's attention, with an indexer that learns. Its memory is linear in the length of a sequence."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as v32

CHUNK_FLOATS = 2**21  # of a chunk's largest tensors: they stay in a CPU's last cache
_LEAST_ROWS = 16
_MASKED = -1e30  # finite, so that a probability of zero times its logarithm is zero


class SparseAttention(v32.DeepseekV32Attention):
    """In the absorbed form: all heads read the same latents, so a query gathers its positions once."""

    def forward(self, x: Tensor, angles: tuple[Tensor, Tensor], dense: bool) -> tuple[Tensor, Tensor]:
        """For x [batch, tokens, hidden]: the output, and the indexer's mean divergence from the attention."""
        plain, turned, rank = self.qk_nope_head_dim, self.qk_rope_head_dim, self.kv_lora_rank
        low = self.q_a_layernorm(self.q_a_proj(x))
        q, q_turned = self.q_b_proj(low).unflatten(-1, (self.num_heads, -1)).split([plain, turned], -1)
        latent, k_turned = self.kv_a_proj_with_mqa(x).split([rank, turned], -1)
        q_turned, k_turned = v32.apply_rotary_pos_emb_interleave(
            q_turned, k_turned[:, :, None], *angles, unsqueeze_dim=2
        )
        expand = self.kv_b_proj.weight.unflatten(0, (self.num_heads, -1))
        queries = torch.cat([torch.einsum("bthp,hpr->bthr", q, expand[:, :plain]), q_turned], -1)
        keys = torch.cat([self.kv_a_layernorm(latent), k_turned[:, :, 0]], -1)

        # Detached, so that the indexer's loss trains nothing else.
        index = self._index(x.detach(), low.detach(), angles)
        top_k = x.shape[1] if dense else self.indexer.index_topk
        sequences = zip(queries * self.scaling, keys, *index, strict=True)
        mixed, divergences = zip(*(_Attend.apply(top_k, *parts) for parts in sequences), strict=True)
        values = torch.einsum("bthr,hvr->bthv", torch.stack(mixed)[..., :rank], expand[:, plain:])
        return self.o_proj(values.flatten(2)), torch.stack(divergences).mean()

    def _index(self, x: Tensor, low: Tensor, angles: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """The indexer's queries, keys and head weights. transformers computes them without gradients."""
        indexer, turned = self.indexer, self.qk_rope_head_dim
        q = indexer.wq_b(low).unflatten(-1, (indexer.n_heads, -1))
        k = indexer.k_norm(indexer.wk(x))[:, :, None]
        q_turned, k_turned = v32.apply_rotary_pos_emb(
            q[..., :turned], k[..., :turned], *angles, unsqueeze_dim=2
        )
        return (
            torch.cat([q_turned, q[..., turned:]], -1),
            torch.cat([k_turned, k[..., turned:]], -1)[:, :, 0],
            indexer.weights_proj(x) * (indexer.n_heads * indexer.head_dim) ** -0.5,
        )


class _Sequence(NamedTuple):
    """In a chunk, both kinds of keys are [rows, positions, width], or [1, ...] if its rows share them."""

    queries: Tensor  # [tokens, heads, width]
    keys: Tensor  # [tokens, width]; they are the values too
    index_queries: Tensor
    index_keys: Tensor
    index_weights: Tensor  # [tokens, index heads]


class _Attend(torch.autograd.Function):
    """Keeps only its inputs and the chosen positions. The backward pass computes each chunk again."""

    @staticmethod
    def forward(context: Any, top_k: int, *parts: Tensor) -> tuple[Tensor, Tensor]:
        whole = _Sequence(*parts)
        chosen = _choose(whole, top_k) if top_k < len(whole.keys) else None
        context.save_for_backward(chosen, *whole)
        mixed, divergence = torch.empty_like(whole.queries), whole.keys.new_empty(len(whole.keys))
        for rows, positions, chunk in _chunks(whole, chosen):
            mixed[rows], divergence[rows] = _attend(chunk, _mask(rows, positions))
        if not any(context.needs_input_grad[1:3]):  # in the warm-up, so that later layers need no gradients
            context.mark_non_differentiable(mixed)
        return mixed, divergence

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        chosen, *parts = context.saved_tensors
        totals = {
            i: torch.zeros_like(part) for i, part in enumerate(parts) if context.needs_input_grad[1 + i]
        }
        for rows, positions, chunk in _chunks(_Sequence(*(part.detach() for part in parts)), chosen):
            leaves = [chunk[i].requires_grad_() for i in totals]
            with torch.enable_grad():
                outputs = zip(_attend(chunk, _mask(rows, positions)), gradients, strict=True)
                inner = torch.stack([(output * gradient[rows]).sum() for output, gradient in outputs]).sum()
            for (i, total), part in zip(totals.items(), torch.autograd.grad(inner, leaves), strict=True):
                if not _Sequence._fields[i].endswith("keys"):
                    total[rows] = part
                elif chosen is None:
                    total[: rows.stop] += part[0]
                else:
                    total.index_add_(0, positions.flatten(), part.flatten(0, 1))
        return None, *map(totals.get, range(len(parts)))


def _rows(tokens: int, floats_per_row: int) -> Iterator[slice]:
    step = max(CHUNK_FLOATS // floats_per_row, _LEAST_ROWS)
    return (slice(start, min(start + step, tokens)) for start in range(0, tokens, step))


def _chunks(whole: _Sequence, chosen: Tensor | None) -> Iterator[tuple[slice, Tensor, _Sequence]]:
    """Some rows, the positions [1 or rows, count] that they read, and their part of the sequence."""
    tokens, heads, width = whole.queries.shape
    heads = max(heads, whole.index_queries.shape[1])
    for rows in _rows(tokens, tokens * heads if chosen is None else chosen.shape[1] * max(heads, width)):
        both = whole.keys, whole.index_keys
        if chosen is None:
            positions = torch.arange(rows.stop, device=whole.keys.device)[None]
            keys, index_keys = (part[None, : rows.stop] for part in both)
        else:
            positions = chosen[rows].long()
            keys, index_keys = (torch.embedding(part, positions) for part in both)
        index = whole.index_queries[rows], index_keys, whole.index_weights[rows]
        yield rows, positions, _Sequence(whole.queries[rows], keys, *index)


def _choose(whole: _Sequence, top_k: int) -> Tensor:
    """[tokens, top_k]. A row that sees fewer positions is filled with later ones, which are masked."""
    tokens, heads, _ = whole.index_queries.shape
    chosen = whole.keys.new_empty((tokens, top_k), dtype=torch.int32)
    for rows in _rows(tokens, tokens * heads):
        stop = max(rows.stop, top_k)
        scores = _index_scores(
            whole.index_queries[rows], whole.index_keys[None, :stop], whole.index_weights[rows]
        )
        scores[:, rows.start :] += _mask(rows, torch.arange(rows.start, stop, device=scores.device))
        chosen[rows] = scores.topk(top_k, sorted=False).indices
    return chosen


def _mask(rows: slice, positions: Tensor) -> Tensor:
    return (positions > torch.arange(rows.start, rows.stop, device=positions.device)[:, None]) * _MASKED


def _dots(queries: Tensor, keys: Tensor) -> Tensor:
    """[rows, heads, positions]."""
    return (queries.reshape(len(keys), -1, keys.shape[2]) @ keys.mT).view(*queries.shape[:2], -1)


def _index_scores(queries: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
    return (weights[:, None] @ _dots(queries, keys).relu())[:, 0]


def _attend(chunk: _Sequence, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Each head's mix of the keys, and KL(the heads' mean attention || the indexer's softmax) of each row."""
    attention = (_dots(chunk.queries, chunk.keys) + mask[:, None]).softmax(-1)
    mixed = attention.view(len(chunk.keys), -1, mask.shape[1]) @ chunk.keys
    target = attention.detach().mean(1)
    guess = (_index_scores(chunk.index_queries, chunk.index_keys, chunk.index_weights) + mask).log_softmax(-1)
    return mixed.view_as(chunk.queries), (target * (target.clamp_min(1e-30).log_() - guess)).sum(-1)
