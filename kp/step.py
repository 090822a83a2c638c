"""What a step is told, and what it leaves."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray


class Sampling(NamedTuple):
    settings: dict[str, float]  # the fields of Sampling in kernels/thread.pxi
    bias_tokens: bytes  # int32
    bias_values: bytes  # float32
    # These have an entry for each output row, from the chunk's first. Rows past the last have none.
    given: bytes = b""  # int32: the next token, which is scored instead of drawn
    masks: tuple[bytes, ...] = ()  # uint32, a bit for each token that may be drawn; empty allows all


class Chunk(NamedTuple):
    """Consecutive tokens of one request. A step is a list of these, the expanded ones last."""

    tokens: bytes  # int32
    position: int  # of the first
    pages: bytes  # int32, from position 0
    outputs: int  # how many of the last tokens want logits
    expanded: bool
    sampling: Sampling | None
    following: int = 0  # the token after these, where it is known
    state: int | None = None  # in a draft step: the row of the step before, whose state this one goes on from


Results = dict[str, NDArray[Any]]  # of a program, a row for each output


class Company(NamedTuple):
    """The other hosts' part in a step."""

    rows: Sequence[tuple[int, int]]  # tokens and outputs of each host, this one included
    early: bool  # see Only.EARLY
