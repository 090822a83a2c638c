"""A model with its optimiser: one step of training, and the measures on held-out text."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kp.errors import KpError, format_bytes
from kp.train.data import Windows
from kp.train.model import Model, Output
from kp.train.products import refresh_peaks, replace_linears, share_peaks
from kp.train.ranks import Ranks
from kp.train.settings import Precision, Train
from kp.train.tensors import local

_BETAS = 0.9, 0.95
_WEIGHT_BYTES = 16  # in fp32: a weight, its gradient and two moments
_LOSSES = ("loss", "draft_loss", "balance_loss", "indexer_loss")


class Trainer:
    """A micro-batch is computed alike on any rank, rounding included. Ranks change only the order of sums."""

    def __init__(self, config: dict[str, Any], train: Train, precision: Precision, ranks: Ranks) -> None:
        """The caller fills `weights`."""
        self._train, self._precision, self._ranks = train, precision, ranks
        self.model = model = Model(config, train.activation_checkpointing)
        self.size = sum(weight.numel() for weight in model.parameters())
        if (needed := self.size * _WEIGHT_BYTES // ranks.count) > (free := ranks.free_bytes()):
            raise KpError(
                f"{self.size:,} weights with their gradients and moments need {format_bytes(needed)} on each "
                f"rank, which has {format_bytes(free)}; trim layers or experts in [model], or add machines."
            )
        replace_linears(model, precision)
        ranks.shard([*model.layers, model])
        model.to_empty(device=ranks.device)
        self._parameters = dict(model.named_parameters())
        self.weights: dict[str, Tensor] = {**self._parameters, **dict(model.named_buffers())}
        self._peaks = share_peaks(model, ranks.device)
        self._indexer = [weight for name, weight in self._parameters.items() if ".indexer." in name]
        self._main = [weight for name, weight in self._parameters.items() if ".indexer." not in name]
        groups = [
            {"params": [w for w in model.parameters() if (w.ndim > 1) == decays], "weight_decay": decay}
            for decays, decay in ((True, train.weight_decay), (False, 0.0))
        ]
        self._optimiser = torch.optim.AdamW(groups, betas=_BETAS, fused=True)
        for weight in model.parameters():  # made now, so that a checkpoint can fill them
            moments = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
            self._optimiser.state[weight] = moments | {"step": torch.zeros((), device=ranks.device)}

    def state(self) -> dict[str, Tensor]:
        """All that a checkpoint holds of it. Writing to these tensors restores it."""
        state = self.weights | ({"hif8.peaks": self._peaks} if len(self._peaks) else {})
        for name, weight in self._parameters.items():
            for key, tensor in self._optimiser.state[weight].items():
                state[f"adam.{key}.{name}"] = tensor if tensor.ndim else tensor[None]
        return state

    def step(self, step: int, windows: Windows) -> dict[str, float]:
        """Steps count from 1, and every rank is given the whole batch."""
        train, ranks, model = self._train, self._ranks, self.model.train()
        warming = step <= train.indexer_warmup_steps
        for weight in self._main:
            weight.requires_grad_(not warming)
        factors = torch.tensor([1, train.mtp_weight, train.balance_weight, 1], device=ranks.device)
        batches = torch.from_numpy(windows).split(train.micro_batch)
        totals = torch.zeros(len(_LOSSES), dtype=torch.float64, device=ranks.device)
        loads = [
            torch.zeros_like(router.e_score_correction_bias, dtype=torch.int64) for router in model.routers
        ]
        for batch in batches[ranks.index :: ranks.count]:
            out: Output = model(batch.to(ranks.device, torch.int64), warming)
            draft = out.draft_losses.sum() / max(out.draft_losses.numel(), 1)
            losses = torch.stack([out.losses.mean(), draft, out.balance, out.divergence])
            (losses @ factors / len(batches)).backward()
            totals += losses.detach()
            for total, load in zip(loads, out.loads, strict=True):
                total += load
        record = dict(zip(_LOSSES, (ranks.reduce(totals) / len(batches)).tolist(), strict=True))
        # Each on its own, or the indexer's loss would change the model's steps.
        record["gradient_norm"] = math.hypot(self._clip(self._main), self._clip(self._indexer))
        if not all(map(math.isfinite, record.values())):
            raise KpError(
                f"the loss or its gradient is not finite at step {step}; "
                "lower train.learning_rate, and give a new --output."
            )
        record["learning_rate"] = learning_rate(train, step)
        for group in self._optimiser.param_groups:
            group["lr"] = record["learning_rate"]
        self._optimiser.step()
        self._optimiser.zero_grad()

        if loads:
            load = ranks.reduce(torch.stack(loads)).double()  # [layers, experts]
            mean = load.mean(1, keepdim=True)
            record["peak_load"] = (load / mean).max().item()
            for router, sign in zip(model.routers, (mean - load).sign().float(), strict=True):
                router.e_score_correction_bias += sign * (0 if warming else train.bias_rate)
        if len(self._peaks):
            ranks.reduce(self._peaks, largest=True)
            if (step - 1) % self._precision.refresh_every == 0:
                refresh_peaks(self._peaks)
        return record

    def _clip(self, weights: list[torch.nn.Parameter]) -> float:
        """Returns the norm. It is summed in fp64, so that how the weights are sharded does not show."""
        gradients = [local(weight.grad) for weight in weights if weight.grad is not None]
        if not gradients:
            return 0.0
        norms = torch.stack([torch.linalg.vector_norm(g, dtype=torch.float64) for g in gradients])
        norm = self._ranks.reduce(norms.square().sum()).sqrt().item()
        if norm > self._train.clip_norm:
            for gradient in gradients:
                gradient.mul_(self._train.clip_norm / norm)
        return norm

    @torch.no_grad()
    def held_out_loss(self, windows: Windows, lead: int) -> float:
        """In the run's number format. What follows the `lead` tokens of a window is not scored."""
        return self._mean(
            [self.model(batch).losses[:, lead:] * own for batch, own in self._passes(windows)],
            windows[:, lead + 1 :].size,
        )

    @torch.no_grad()
    def draft_accuracy(self, prompts: Windows) -> float:
        """After a prompt and the model's greedy token, how often the draft is the model's next greedy token.

        That is the acceptance of a server's first draft.
        """
        hits = []
        for batch, own in self._passes(prompts):
            windows = torch.nn.functional.pad(batch, (0, 2))
            windows[:, -2] = self.model(windows[:, :-1]).guesses[:, -1]
            out = self.model(windows)
            hits.append((out.draft_guesses[:, -1] == out.guesses[:, -1]) * own)
        return self._mean(hits, len(prompts))

    def _passes(self, windows: Windows) -> Iterator[tuple[Tensor, bool]]:
        """This rank's batches. All ranks must run as many, so the last may be another's, and is marked."""
        ranks, train = self._ranks, self._train
        rows = max(train.micro_batch * (train.sequence_length + 1) // windows.shape[1], 1)
        batches = torch.from_numpy(windows).to(ranks.device, torch.int64).split(rows)
        self.model.eval()
        for start in range(0, len(batches), ranks.count):
            index = start + ranks.index
            yield batches[index % len(batches)], index < len(batches)

    def _mean(self, parts: list[Tensor], count: int) -> float:
        return self._ranks.reduce(torch.stack([part.double().sum() for part in parts]).sum()).item() / count


def learning_rate(train: Train, step: int) -> float:
    """After the indexer's warm-up: a linear rise, then half a cosine down to the final rate, which stays."""
    if step <= train.indexer_warmup_steps:
        return train.indexer_warmup_rate
    step, steps = step - train.indexer_warmup_steps, train.steps - train.indexer_warmup_steps
    if step <= train.warmup_steps:
        return train.learning_rate * step / train.warmup_steps
    done = min((step - train.warmup_steps) / max(steps - train.warmup_steps, 1), 1)
    share = train.final_rate_share
    return train.learning_rate * (share + (1 - share) * (1 + math.cos(math.pi * done)) / 2)
