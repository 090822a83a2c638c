"""A step's chunks, as the one block of bytes that its kernels read.

It holds the tokens' rows, the outputs' rows, their draws and the prompts' tiles, at places that depend on the
counts alone, so that a graph can be replayed. Pages, biases and masks follow, where those point.
"""

from collections.abc import Sequence
from struct import Struct
from typing import NamedTuple

import numpy as np

from kp.request import MAX_LOGIT_BIAS
from kp.step import Chunk, Sampling

PAGE = 64  # positions, as in kernels/common.cuh
TILE = 16  # queries that attend together
ROW = Struct("4i")  # kernels/common.cuh
_DRAW = Struct("6dQ2q6i")  # kernels/sample.cu
_TILE = Struct("2i")
_SETTINGS = (
    *("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("seed", "top_k", "prompt_length"),
)


class Shape(NamedTuple):
    """All that a step's launches depend on."""

    tokens: int
    outputs: int
    decoded: int  # the first of the tokens: those of chunks that want every output. The rest lie in tiles
    tiles: int

    @property
    def outputs_at(self) -> int:
        return self.tokens * ROW.size

    @property
    def draws_at(self) -> int:
        return self.outputs_at + self.outputs * ROW.size

    @property
    def tiles_at(self) -> int:
        return self.draws_at + self.outputs * _DRAW.size

    @property
    def fixed_bytes(self) -> int:
        return self.tiles_at + self.tiles * _TILE.size


def most_bytes(tokens: int, outputs: int, max_context: int, vocab_size: int) -> int:
    """No more requests run at once than a step has outputs."""
    words = max_context // PAGE + 1 + 2 * MAX_LOGIT_BIAS + vocab_size // 32 + 1
    return Shape(tokens, outputs, 0, tokens).fixed_bytes + 4 * outputs * words


def pack(chunks: Sequence[Chunk]) -> tuple[Shape, bytes]:
    """Outputs keep the order of the chunks. Tokens, pages and the size of masks are trusted."""
    counts = [len(chunk.tokens) // 4 for chunk in chunks]
    prompts = [count for chunk, count in zip(chunks, counts, strict=True) if chunk.outputs < count]
    total, tile_count = sum(counts), sum(-(-count // TILE) for count in prompts)
    shape = Shape(total, sum(chunk.outputs for chunk in chunks), total - sum(prompts), tile_count)
    rest, start = bytearray(), shape.fixed_bytes

    def add(data: bytes) -> int:
        """Where it lies, in words."""
        rest.extend(data)
        return (start + len(rest) - len(data)) // 4

    decoded, tiled, outputs, draws, tiles = (bytearray() for _ in range(5))
    for chunk, count in zip(chunks, counts, strict=True):
        pages, in_tiles = add(chunk.pages), chunk.outputs < count
        first = shape.decoded + len(tiled) // ROW.size if in_tiles else len(decoded) // ROW.size
        rows = _rows(chunk, pages, first)
        (tiled if in_tiles else decoded).extend(rows)
        outputs += rows[len(rows) - chunk.outputs * ROW.size :]
        for row in range(0, count if in_tiles else 0, TILE):
            tiles += _TILE.pack(first - shape.decoded + row, min(TILE, count - row))
        if not (sampling := chunk.sampling):
            draws += bytes(chunk.outputs * _DRAW.size)
            continue
        bias = add(sampling.bias_tokens + sampling.bias_values)
        masks = [add(mask) if mask else 0 for mask in sampling.masks[: chunk.outputs]]
        for row in range(chunk.outputs):
            draws += _draw(sampling, row, masks[row] if row < len(masks) else 0, bias)
    return shape, b"".join((decoded, tiled, outputs, draws, tiles, rest))


def _rows(chunk: Chunk, pages: int, first: int) -> bytes:
    if len(chunk.tokens) == 4:  # NumPy would take most of the time between two steps
        return ROW.pack(int.from_bytes(chunk.tokens, "little"), chunk.position, pages, first)
    index = np.arange(len(chunk.tokens) // 4, dtype=np.int32)
    fields = np.frombuffer(chunk.tokens, np.int32), chunk.position + index, np.full_like(index, pages)
    return np.column_stack([*fields, first + index]).tobytes()


def _draw(sampling: Sampling, row: int, mask: int, bias: int) -> bytes:
    settings, given = sampling.settings, sampling.given[4 * row : 4 * row + 4]
    scoring = (
        settings["given_logprobs" if given else "logprobs"],
        int.from_bytes(given, "little") if given else -1,
    )
    return _DRAW.pack(*map(settings.get, _SETTINGS), *scoring, mask, bias, len(sampling.bias_tokens) // 4, 1)
