"""Gated MLPs and mixtures of them. Each adds this worker's part of its result to a partial sum."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kp.models.weights import Weights
from kp.ops import Block, Only, Routing, Tensor, Weight
from kp.program import Program
from kp.visits import Visits


class MLP(NamedTuple):
    gate: Block
    up: Block
    down: Block

    @classmethod
    def named(cls, weights: Weights, hidden: int, width: int) -> MLP:
        gate, up = (weights.weight(name, width, hidden) for name in ("gate_proj", "up_proj"))
        return cls(gate, up, weights.weight("down_proj", hidden, width))

    def add(self, p: Program, x: Tensor, total: Tensor, factor: float, bulk: bool) -> None:
        """`bulk` is as for Program.format_of."""
        mlp = self.sliced(p, factor, bulk)
        mlp.down(mlp.up(x), total)

    def sliced(self, p: Program, factor: float, bulk: bool) -> Sliced:
        return Sliced(p, "mlp", lambda _: self, [p.shard.share(len(self.gate.rows))], factor, bulk)


@dataclass(frozen=True)
class MoE:
    router: Block
    routing: Routing
    width: int
    expert: Callable[[int], MLP]
    shared: MLP | None = None

    def add(self, p: Program, x: Tensor, total: Tensor, factor: float, bulk: bool) -> None:
        logits = p.host_linear("router", x, [self.router], format="fp32")
        shared = self.shared.sliced(p, factor, bulk=False) if self.shared else None
        copies = p.shard.copies(self.router.tensor, logits.width)
        slices = p.shard.slices(copies, self.width)
        experts = Sliced(p, "experts", lambda index: self.expert(copies[index].expert), slices, factor, bulk)
        if not p.shard.spread.travels(self.router.tensor):
            if shared:  # here, it fills the wait for the other workers' logits
                shared.down(shared.up(x), total)
            choices = p.route(logits, self.routing, self.router.tensor)
            experts.down(experts.up(x, choices), total, choices)
            return

        # The shared expert and the early visitors go up while rows travel out, and down while sums return.
        visits = Visits(
            p, x, p.route(logits, self.routing, self.router.tensor), copies, self.width, experts.format
        )
        hidden = shared.up(x) if shared else x
        early = experts.up(visits.x, visits.choices, Only.EARLY)
        visits.arrive()
        experts.down(experts.up(visits.x, visits.choices, Only.LATE), visits.sums, visits.choices, Only.LATE)
        visits.send_back()
        if shared:
            shared.down(hidden, total)
        experts.down(early, visits.sums, visits.choices, Only.EARLY)
        visits.combine(total)


class Sliced:
    """Some MLPs, each over this worker's slice of its intermediate width."""

    def __init__(
        self,
        p: Program,
        label: str,
        mlp: Callable[[int], MLP],
        slices: Sequence[range],
        factor: float,
        bulk: bool,
    ) -> None:
        def gate_or_up(index: int) -> list[Block]:
            part = slices[index // 2]
            return [mlp(index // 2)[index % 2].take_rows(part.start, part.stop)]

        def down(index: int) -> list[Block]:
            return [mlp(index).down.take_columns(slices[index])]

        self._p, self._label, self._factor = p, label, factor
        hidden = len(mlp(0).down.rows)
        self.format = p.format_of(mlp(0)[:2], bulk)
        self._up = Weight(self.format, [(len(part), hidden) for part in slices for _ in range(2)], gate_or_up)
        self._down = Weight(p.format_of(mlp(0)[2:], bulk), [(hidden, len(part)) for part in slices], down)

    def up(self, x: Tensor, choices: Tensor | None = None, only: Only = Only.ALL) -> Tensor:
        return self._p.gated(f"{self._label} up", x, self._up, choices, only)

    def down(self, x: Tensor, total: Tensor, choices: Tensor | None = None, only: Only = Only.ALL) -> None:
        self._p.add_product(f"{self._label} down", x, self._down, total, self._factor, choices, only)
