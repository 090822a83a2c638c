"""From mapped files, through a pinned buffer and a stream for each thread, into the GPU's memory."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from kp.checkpoint.tensors import Checkpoint
from kp.cpu.load import FORMATS
from kp.cuda.driver import Stream, compiled, on_gpu, pinned
from kp.cuda.launches import CONVERT_THREADS, CONVERT_VALUES
from kp.cuda.layout import Layout, Matrix
from kp.cuda.source import converting
from kp.ops import Block

_PIECE_BYTES = 8 << 20
_MOST_THREADS = 16  # by then they fill the bus


class _Piece(NamedTuple):
    block: Block
    matrix: Matrix
    row: int  # of the matrix, where it starts


def load(
    checkpoint: Checkpoint, layout: Layout, base: int, threads: int, watch: Callable[[range], Iterable[int]]
) -> None:
    """`watch` passes on the ticks of the load."""
    pieces, mine = [*_pieces(checkpoint, layout)], threading.local()
    most_bytes = max(
        len(p.block.rows) * p.matrix.width * checkpoint.dtype(p.block.tensor).itemsize for p in pieces
    )
    for stored, held in {(FORMATS[checkpoint.dtype(p.block.tensor)], p.matrix.format) for p in pieces}:
        compiled(converting(stored, held))

    def place(piece: _Piece) -> None:
        block, matrix, row = piece
        with on_gpu():
            if not vars(mine):
                mine.stream, mine.buffer = Stream(), pinned((most_bytes,), np.uint8)
            dtype, width = checkpoint.dtype(block.tensor), len(block.columns)
            staged = np.ndarray((len(block.rows), matrix.width), dtype, mine.buffer)
            with checkpoint.read(block.tensor, block.rows, block.columns) as rectangle:
                columns = slice(block.columns.start, block.columns.stop)
                staged[:, :width] = (
                    rectangle.codes[:, columns] if rectangle.scales is None else rectangle.floats()
                )
            staged[:, width:] = 0
            at = base + layout.places[matrix]
            terms = staged.ctypes.data, at + matrix.values_at(row), at + matrix.scales_at(row), staged.size
            grid = -(-staged.size // CONVERT_VALUES), 1
            mine.stream.launch(
                converting(FORMATS[dtype], matrix.format), "convert", grid, CONVERT_THREADS, *terms
            )
            mine.stream.finish()

    pool = ThreadPoolExecutor(min(threads + 1, _MOST_THREADS))  # one more, for the time that they wait
    try:
        results = pool.map(place, pieces)
        for _ in watch(range(len(pieces))):
            next(results)
    finally:
        pool.shutdown(cancel_futures=True)


def _pieces(checkpoint: Checkpoint, layout: Layout) -> Iterator[_Piece]:
    for matrix in dict.fromkeys(layout.matrices.values()):
        for index, blocks in enumerate(matrix.parts):
            row = index * matrix.outputs
            for block in blocks:
                step = max(_PIECE_BYTES // (matrix.width * checkpoint.dtype(block.tensor).itemsize), 1)
                for start in range(0, len(block.rows), step):
                    yield _Piece(block.take_rows(start, start + step), matrix, row + start)
                row += len(block.rows)
