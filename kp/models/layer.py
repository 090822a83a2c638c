"""A pre-norm layer: attention, then an MLP or a mixture of them."""

from dataclasses import dataclass

from kp.models.attention import Attention, Stored
from kp.models.feedforward import MLP, MoE
from kp.ops import Block, Tensor
from kp.program import Program


@dataclass(frozen=True)
class Layer:
    attention: Attention
    mlp: MLP | MoE
    gains: list[Block]  # of the norms before the two
    epsilon: float
    factor: float  # on what each adds to the residual

    def store(self, p: Program, residual: Tensor) -> Stored:
        """All that later tokens need."""
        return self.attention.store(p, p.norm(residual, self.gains[0], self.epsilon))

    def finish(self, p: Program, stored: Stored, residual: Tensor, dense_model: bool = False) -> None:
        heads, columns = self.attention.attend(p, stored)
        total = p.partial(residual)
        weight = p.weight([[self.attention.output.take_columns(columns)]])
        p.add_product("o_proj", heads, weight, total, self.factor)
        p.reduce(total, residual)

        total, bulk = p.partial(residual), dense_model or isinstance(self.mlp, MoE)
        self.mlp.add(p, p.norm(residual, self.gains[1], self.epsilon), total, self.factor, bulk)
        p.reduce(total, residual)
