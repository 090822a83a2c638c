"""Names a checkpoint's tensors, with the shapes that the config implies. Nothing is read here."""

from dataclasses import dataclass
from math import prod

from kp.ops import Block


@dataclass(frozen=True)
class Weights:
    prefix: str = ""

    def under(self, name: str) -> Weights:
        return Weights(f"{self.prefix}{name}.")

    def tensor(self, name: str, *shape: int) -> Block:
        return Block(self.prefix + name, shape, range(prod(shape[:-1])), range(shape[-1]))

    def weight(self, module: str, *shape: int) -> Block:
        return self.tensor(f"{module}.weight", *shape)
