"""From texts to windows of tokens. Their order depends on the seed alone, never on the number of ranks."""

import zlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from kp.errors import KpError
from kp.measure.perplexity import cut_windows
from kp.text.tokenizer import Tokenizer
from kp.train import documents
from kp.train.documents import PIECE_CHARACTERS, Piece
from kp.train.settings import Data

_DRAFT_PROMPT_TOKENS = 16
_HOLD_EVERY = 16  # of the first pieces
_CHARACTERS_PER_TOKEN = 6  # more than in usual text, so that held_out_tokens are there

Windows = NDArray[np.int32]  # [count, tokens + 1]: the inputs, and one token more


class Corpus:
    def __init__(self, data: Data) -> None:
        self.files, self._column = documents.find(data.files), data.column
        if data.held_out:
            apart = documents.find(data.held_out)
            resolved = {path.resolve() for path in apart}
            self.files = [path for path in self.files if path.resolve() not in resolved]
            if not self.files:
                raise KpError("data.held_out takes every file of data.files; remove it, or give other files.")
            pieces = documents.read(apart, data.column)
        else:
            pieces = islice(documents.read(self.files, data.column), 0, None, _HOLD_EVERY)
        for path in self.files:  # one of the wrong kind is refused now, and not hours into the run
            next(documents.read([path], data.column), None)
        # So that one long document is not all of the held-out text.
        most = data.held_out_tokens * _CHARACTERS_PER_TOKEN if data.held_out else 2 * PIECE_CHARACTERS
        cut = (piece._replace(text=piece.text[:most]) for piece in pieces)
        self._held = take(cut, data.held_out_tokens * _CHARACTERS_PER_TOKEN)
        self._held_below = 0 if data.held_out else len(self._held) * _HOLD_EVERY
        if not self._held or next(self.pieces(), None) is None:
            raise KpError(
                "the data is too short both to train on and to hold a part out; give two documents or more, "
                f"or a text file of over {2 * PIECE_CHARACTERS:,} characters."
            )

    def held_out(self, separator: str) -> str:
        """The separator spells the tokens that stand between documents in training."""
        return "".join(piece.text + separator * piece.last for piece in self._held)

    def pieces(self) -> Iterator[Piece]:
        """One pass over what is trained on."""
        numbered = enumerate(documents.read(self.files, self._column))
        return (piece for index, piece in numbered if index % _HOLD_EVERY or index >= self._held_below)


def take(pieces: Iterator[Piece], characters: int) -> list[Piece]:
    """The first pieces, until they have this many characters."""
    taken = []
    while characters > 0 and (piece := next(pieces, None)):
        taken.append(piece)
        characters -= len(piece.text)
    return taken


def held_out_windows(lead: list[int], ids: list[int], length: int) -> Windows:
    """The whole windows that `kp eval` would score, each opening with `lead`; or else one short one."""
    if min(length - len(lead), len(ids) - 1) < 2:
        raise KpError("too few tokens are held out; raise data.held_out_tokens, or give more data.")
    windows = [[*window.inputs, window.targets[-1]] for window in cut_windows(lead, ids, length)]
    return np.array([window for window in windows if len(window) == len(windows[0])], np.int32)


def draft_prompts(lead: list[int], ids: list[int]) -> list[list[int]]:
    """The held-out text in short pieces, after each of which the draft layer is tried."""
    length = min(_DRAFT_PROMPT_TOKENS, len(ids))
    return [lead + ids[at : at + length] for at in range(0, len(ids) - length + 1, length)]


@dataclass
class Cursor:
    """A place in the stream, which is read, packed and shuffled a block at a time."""

    block: int = 0
    start: int = 0  # the block's first piece, in its pass
    taken: int = 0  # of its windows
    checksum: int = 0  # of its tokens, once any is taken


class Stream:
    """Documents follow one another, each ended by `end`. It starts over when the files run out."""

    def __init__(
        self, corpus: Corpus, tokenizer: Tokenizer, end: int, length: int, block_tokens: int, seed: int
    ) -> None:
        self.cursor = Cursor()  # a resumed run sets it before the first `take`
        self.started_over = False
        self._corpus, self._tokenizer, self._end = corpus, tokenizer, end
        self._length, self._block_tokens, self._seed = length, block_tokens, seed
        self._windows = self._shuffled()

    def take(self, windows: int) -> Windows:
        return np.stack([*islice(self._windows, windows)])

    def _shuffled(self) -> Iterator[Windows]:
        resumed = self.cursor
        for block, (start, ids) in enumerate(self._blocks(resumed.start), resumed.block):
            taken = resumed.taken if block == resumed.block else 0
            self.cursor = Cursor(block, start, taken, zlib.crc32(ids))
            if taken and self.cursor != resumed:
                raise KpError(
                    "the data has changed since the checkpoint; restore it, or give a new --output."
                )
            windows = -(-len(ids) // self._length)
            tokens = np.resize(ids, windows * self._length + 1)  # the block's start fills the last one
            for index in np.random.default_rng([self._seed, block]).permutation(windows)[taken:]:
                self.cursor.taken += 1
                yield tokens[index * self._length :][: self._length + 1]

    def _blocks(self, start: int) -> Iterator[tuple[int, array[int]]]:
        while True:
            ids = array("i")
            for stop, piece in enumerate(islice(self._corpus.pieces(), start, None), start + 1):
                ids.extend(self._tokenizer.encode(piece.text, piece.first) + [self._end] * piece.last)
                if len(ids) >= self._block_tokens:
                    yield start, ids
                    start, ids = stop, array("i")
            if ids:
                yield start, ids
            start, self.started_over = 0, True
