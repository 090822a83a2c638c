"""Gated MLPs and mixtures of them. Each adds this worker's part of its result to a partial sum."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kp.models.weights import Weights
from kp.program import Block, Program, Routing, Tensor, Weight


class MLP(NamedTuple):
    gate: Block
    up: Block
    down: Block

    @classmethod
    def named(cls, weights: Weights, hidden: int, width: int) -> "MLP":
        gate, up = (weights.weight(name, width, hidden) for name in ("gate_proj", "up_proj"))
        return cls(gate, up, weights.weight("down_proj", hidden, width))

    def add(self, p: Program, x: Tensor, total: Tensor, factor: float) -> None:
        _add_slices(p, "mlp", x, lambda _: self, [p.shard.share(len(self.gate.rows))], None, total, factor)


@dataclass(frozen=True)
class MoE:
    router: Block
    routing: Routing
    width: int
    expert: Callable[[int], MLP]
    shared: MLP | None = None

    def add(self, p: Program, x: Tensor, total: Tensor, factor: float) -> None:
        logits = p.host_linear("router", x, [self.router], format="fp32")
        if self.shared:  # here, it fills the wait for the other workers' logits
            self.shared.add(p, x, total, factor)
        slices = p.shard.experts(logits.width, self.width)
        _add_slices(p, "experts", x, self.expert, slices, p.route(logits, self.routing), total, factor)


def _add_slices(
    p: Program,
    label: str,
    x: Tensor,
    mlp: Callable[[int], MLP],
    slices: Sequence[range],
    choices: Tensor | None,
    total: Tensor,
    factor: float,
) -> None:
    """Run each MLP over its slice of the intermediate width."""

    def gate_or_up(index: int) -> list[Block]:
        part = slices[index // 2]
        return [mlp(index // 2)[index % 2].take_rows(part.start, part.stop)]

    def down(index: int) -> list[Block]:
        return [mlp(index).down.take_columns(slices[index])]

    gate_up = Weight(p.format, [(len(part), x.width) for part in slices for _ in range(2)], gate_or_up)
    hidden = p.gated(f"{label} up", x, gate_up, choices)
    weight = Weight(p.format, [(x.width, len(part)) for part in slices], down)
    p.add_product(f"{label} down", hidden, weight, total, factor, choices)
