"""Packs a checkpoint's tensors into a worker's memory, as small jobs that any thread may run."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from kp import isa
from kp.checkpoint.store import Found, Matrix, Store, balance_entry
from kp.checkpoint.tensors import Checkpoint, Rectangle
from kp.cpu.layout import Layout, weights_of
from kp.cpu.passes import kernel_format
from kp.ops import Block, Format, Table
from kp.program import Program

DTYPES: dict[Format, np.dtype[Any]] = {
    "bf16": np.dtype(bfloat16),
    "fp16": np.dtype(np.float16),
    "fp32": np.dtype(np.float32),
}
FORMATS = {dtype: format for format, dtype in DTYPES.items()}
_JOB_VALUES = 4 << 20  # bounds how much of the files each thread holds in memory
_BALANCE_ROWS = 256
_SLOW_SECONDS = 30

Job = Callable[[], None]
Memory = NDArray[np.uint8]

_column_scales: WeakKeyDictionary[Checkpoint, dict[Block, NDArray[np.float32]]] = WeakKeyDictionary()


def matrices(program: Program) -> Iterator[Matrix]:
    """Every block that a program multiplies by."""
    for weight in dict.fromkeys(weight for op in program.ops for weight in weights_of(op)):
        for index, size in enumerate(weight.sizes):
            for block in weight.blocks(index) if all(size) else ():
                if all(block.size):
                    yield Matrix(block, weight.format, weight.balance)


def plain_blocks(program: Program) -> Iterator[Block]:
    """Every block that a program reads unpacked: gains, biases and tables."""
    for op in program.ops:
        for name, value in op.reads.items():
            if isinstance(value, Block | Table) and name != "balance":
                yield value.block if isinstance(value, Table) else value


def keeps_4_bits(checkpoint: Checkpoint, program: Program) -> bool:
    """Whether the tensors that the config says are 4-bit really are, in groups that the kernels take."""
    if checkpoint.store:
        return checkpoint.store.weights == program.format
    names = {matrix.block.tensor for matrix in matrices(program) if matrix.format == "trained4"}
    encodings = (checkpoint.encoding(name) for name in names if name in checkpoint)  # a draft's may be absent
    return all(e.format == "int4" and (e.block[1] % 32 == 0 or e.block[1] >= e.shape[-1]) for e in encodings)


def check_tensors(checkpoint: Checkpoint, program: Program) -> None:
    """Refuse a checkpoint that lacks anything that the program reads."""
    for block in plain_blocks(program):
        checkpoint.check(block.tensor, block.shape)
    for matrix in matrices(program):
        if checkpoint.store:
            _find(isa.core(), checkpoint.store, matrix)
        else:
            checkpoint.check(matrix.block.tensor, matrix.block.shape)
        if (by := matrix.balance) and checkpoint.store:
            checkpoint.check(balance_entry(by), (len(by.columns),))
        elif by:
            checkpoint.check(by.tensor, by.shape)


def read_floats(checkpoint: Checkpoint, block: Block) -> NDArray[np.float32]:
    with checkpoint.read(block.tensor, block.rows, block.columns) as rectangle:
        floats = rectangle.floats()
    return np.ascontiguousarray(floats.T) if block.transposed else floats


def column_scales(checkpoint: Checkpoint, block: Block) -> NDArray[np.float32]:
    """What Program.balance multiplies columns by, and divides the gain by. Found once for a checkpoint."""
    known = _column_scales.setdefault(checkpoint, {})
    if block not in known:
        if checkpoint.store:
            with checkpoint.read(balance_entry(block), range(1)) as rectangle:
                scales = rectangle.floats()[0]
        else:
            scales = _balancing(read_floats(checkpoint, block.take_rows(0, _BALANCE_ROWS)))
        known.setdefault(block, scales)  # never replaced: another thread may be packing with it
    return known[block]


def jobs(checkpoint: Checkpoint, layout: Layout, own: Memory, host: Memory) -> Iterator[Job]:
    """This worker's weights, and its share of the host's tables."""
    for table in layout.tables:
        mine = layout.program.shard.share(len(table.block.rows), unit=1)
        for piece in pieces(table.block.take_rows(mine.start, mine.stop)):
            yield partial(_copy_table, checkpoint, layout, table, piece, host)
    for weight in layout.weights:
        address = own.ctypes.data + layout.places[weight].offset
        for index, size in enumerate(weight.sizes):
            first = 0
            for block in weight.blocks(index) if all(size) else ():
                for piece in pieces(block):
                    matrix = Matrix(piece, weight.format, weight.balance)
                    yield partial(pack, layout.core, checkpoint, matrix, address, first)
                    first += piece.size[0]
            address += layout.matrix_bytes(weight.format, size)


def pieces(block: Block) -> Iterator[Block]:
    """A job's worth of outputs at a time: whole strips, so that threads seldom share a cache line."""
    step = len(block.rows) if block.transposed else max(_JOB_VALUES // block.shape[-1] // 16, 1) * 16
    return (block.take_rows(start, start + step) for start in range(0, len(block.rows), step))


def pack(core: Any, checkpoint: Checkpoint, matrix: Matrix, address: int, first: int) -> None:
    """Make a block the outputs first, first + 1, ... of the zeroed matrix at this address."""
    piece, format = matrix.block, kernel_format(core, matrix.format)
    if checkpoint.store:
        file, entry, width, outputs, columns = _find(core, checkpoint.store, matrix)
        start, lane = divmod(outputs[0], core.STRIP_OUTPUTS)
        outputs = range(lane, lane + outputs.stop - outputs.start, outputs.step)
        with file.rows(entry, start, start + outputs[-1] // core.STRIP_OUTPUTS + 1) as strips:
            core.copy_rows(format, address, first, strips.ctypes.data, width, outputs, columns)
        return
    balance = column_scales(checkpoint, matrix.balance).ctypes.data if matrix.balance else 0
    with checkpoint.read(piece.tensor, piece.rows, piece.columns) as rectangle:
        if piece.transposed:
            rectangle = _rectangle(np.ascontiguousarray(rectangle.floats().T))
        if matrix.format == "fp16" and rectangle.format != "fp16":
            with np.errstate(over="ignore"):  # an infinite weight fails the first request, with the remedy
                rectangle = _rectangle(rectangle.floats().astype(np.float16))
        core.pack_rows(format, address, first, rectangle.source(core), balance)


@contextmanager
def advise_converting(checkpoint: Checkpoint) -> Iterator[None]:
    """Around a load. If it is slow and has to pack, say how to pack only once."""
    started = time.monotonic()
    yield
    if not checkpoint.store and (seconds := time.monotonic() - started) > _SLOW_SECONDS:
        logging.getLogger("kp").warning(
            "kp: reading and packing the weights took %.0f s; `kp convert MODEL FOLDER` packs them once, "
            "and that folder then loads as fast as it can be copied.",
            seconds,
        )


def _balancing(sample: NDArray[np.float32]) -> NDArray[np.float32]:
    """The error is least with the power -1/2 of a column's size if inputs are unrelated to it, and -1 if
    they are its inverse. The bounds keep a dead column from coarsening the other matrices."""
    sizes = np.sqrt(np.nan_to_num(sample.astype(np.float64) ** 2, posinf=0).mean(axis=0)) + 1e-30
    scales: NDArray[np.float32] = np.clip((sizes / np.median(sizes)) ** -0.75, 0.5, 4).astype(np.float32)
    return scales


def _rectangle(values: NDArray[Any]) -> Rectangle:
    return Rectangle("fp16" if values.dtype == np.float16 else "fp32", values, range(values.shape[1]))


def _find(core: Any, store: Store, matrix: Matrix) -> Found:
    """Checked against the kernels' layout, since they take the entry on trust."""
    found = store.find(matrix)
    _, strips, strip_bytes, _ = found.file.extent(found.entry)
    needed = core.packed_bytes(kernel_format(core, matrix.format), 1, found.width)
    if strip_bytes != needed or strips * core.STRIP_OUTPUTS <= found.outputs[-1]:
        raise found.file.damaged(f"{found.entry} has the wrong size")
    return found


def _copy_table(checkpoint: Checkpoint, layout: Layout, table: Table, piece: Block, host: Memory) -> None:
    stride = layout.table_stride_bytes(table)
    start = layout.places[table].offset + piece.rows.start * stride
    out = host[start : start + len(piece.rows) * stride].reshape(-1, stride)
    with checkpoint.read(piece.tensor, piece.rows) as rectangle:
        if layout.capacity.table == "int8":
            out[:, :-4], out[:, -4:] = (part.view(np.uint8) for part in rectangle.channel_int8())
        else:
            out.view(DTYPES[layout.capacity.table])[:] = (
                rectangle.codes if rectangle.scales is None else rectangle.floats()
            )
