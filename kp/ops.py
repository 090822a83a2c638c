"""Ops, and the logical tensors and weights that they name. A back end gives those layouts and addresses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, IntEnum
from typing import Any, Literal, NamedTuple

Precision = Literal["int8", "int4", "w8a16", "bf16", "fp16", "fp32"]  # the choices of `weights`
Format = Literal[Precision, "trained4"]  # a checkpoint's own 4-bit codes
INTEGER_FORMATS = "int8", "int4", "trained4"  # those that round activations too


class Rows(IntEnum):
    TOKENS = 0  # a row for every token of the step
    OUTPUTS = 1  # for those whose logits are wanted


class Only(IntEnum):
    """Which rows an op runs over."""

    ALL = 0  # the host's own
    ABSORBED = 1  # by the form of their latent attention
    EXPANDED = 2
    VISITORS = 3  # those of every host, its own first, as they come to its experts
    EARLY = 4  # the visitors whose experts run while the others travel: its own, or none
    LATE = 5


class Stage(IntEnum):
    """Which steps run an op. A program has these in order, so each kind of step is a run of its ops."""

    MAIN = 0
    BOTH = 1  # in the main step, they fill the draft layer's cache
    DRAFT = 2


class Home(Enum):
    LOCAL = "local"  # each worker has its own
    HOST = "host"  # one for all workers
    EXPORTED = "exported"  # each has its own, and the others read it


@dataclass(frozen=True, eq=False)
class Buffer:
    width: int  # in 32-bit words
    rows: Rows
    home: Home
    per_row: int = 1  # rows for each of the step's, as when a row visits several experts
    visitors: bool = False  # the step's rows are those of every host


@dataclass(frozen=True)
class Tensor:
    """[rows, heads, width] within a buffer."""

    buffer: Buffer
    width: int
    offset: int = 0
    heads: int = 1
    pitch: int = 0  # from one head to the next

    def columns(self, start: int, stop: int) -> Tensor:
        return replace(self, offset=self.offset + start, width=stop - start)

    def split(self, width: int) -> Tensor:
        return replace(self, width=width, heads=self.width // width, pitch=width)

    def some(self, heads: range) -> Tensor:
        return replace(self, offset=self.offset + heads.start * self.pitch, heads=len(heads))


class Block(NamedTuple):
    """A rectangle of a checkpoint's tensor, which is seen as [product of leading sizes, last size]."""

    tensor: str
    shape: tuple[int, ...]  # of the whole tensor, as the config implies it
    rows: range
    columns: range
    transposed: bool = False

    def take_rows(self, start: int, stop: int, step: int = 1) -> Block:
        return self._replace(rows=self.rows[start:stop:step])

    def take_columns(self, part: range) -> Block:
        return self._replace(columns=self.columns[part.start : part.stop])

    @property
    def size(self) -> tuple[int, int]:
        """(outputs, contracted width)"""
        sides = len(self.rows), len(self.columns)
        return sides[::-1] if self.transposed else sides


@dataclass(frozen=True, eq=False)
class Weight:
    """The matrices of one op. Each is blocks stacked by output, listed on demand: experts are many."""

    format: Format
    sizes: Sequence[tuple[int, int]]
    blocks: Callable[[int], Sequence[Block]]
    balance: Block | None = None  # see Program.balance


@dataclass(frozen=True, eq=False)
class Table:
    """Rows that are looked up, kept once a host as the checkpoint has them."""

    block: Block


@dataclass(frozen=True, eq=False)
class Cache:
    """What a layer keeps for each position. A latent cache has no separate values."""

    heads: int
    key_width: int
    value_width: int
    home: Home
    index: bool = False  # it holds an indexer's keys, and no values at all


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    factor: float  # on cosines and sines


@dataclass(frozen=True)
class Routing:
    top_k: int
    sigmoid: bool = False  # else softmax
    renormalize: bool = True
    factor: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    bias: Block | None = None
    by_best_two: bool = True  # a group ranks by the sum of its best two, else by its best


@dataclass
class Op:
    kind: str
    label: str
    rows: Rows
    writes: dict[str, Tensor | Cache]
    reads: dict[str, Any]
    only: Only = Only.ALL
    host_wide: bool = False  # the host's threads share it, instead of each worker doing its own
    stage: Stage = Stage.MAIN

    @property
    def out(self) -> Tensor:
        return self.tensor("out")

    def tensor(self, name: str) -> Tensor:
        tensor = self.writes.get(name) or self.reads[name]
        assert isinstance(tensor, Tensor)
        return tensor
