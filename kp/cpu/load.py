"""Packs a checkpoint's tensors into a worker's memory, as small jobs that any thread may run."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from kp.checkpoint.tensors import Checkpoint
from kp.cpu.layout import Layout, weights_of
from kp.cpu.passes import kernel_format
from kp.program import Block, Format, Program, Table

DTYPES: dict[Format, np.dtype[Any]] = {
    "int8": np.dtype(np.int8),
    "bf16": np.dtype(bfloat16),
    "fp16": np.dtype(np.float16),
    "fp32": np.dtype(np.float32),
}
FORMATS = {dtype: format for format, dtype in DTYPES.items()}
_JOB_VALUES = 4 << 20  # bounds how much of the files each thread holds in memory
_BALANCE_ROWS = 256

Job = Callable[[], None]
Memory = NDArray[np.uint8]


def check_tensors(checkpoint: Checkpoint, program: Program) -> None:
    """Refuse a checkpoint that lacks anything that the program reads."""
    for op in program.ops:
        blocks = [value for value in op.reads.values() if isinstance(value, Block)]
        blocks += [op.reads["table"].block] if op.kind == "embed" else []
        for weight in weights_of(op):
            blocks += [block for index in range(len(weight.sizes)) for block in weight.blocks(index)]
        for tensor, shape in dict.fromkeys((block.tensor, block.shape) for block in blocks):
            checkpoint.check(tensor, shape)


def read_floats(checkpoint: Checkpoint, block: Block) -> NDArray[np.float32]:
    with checkpoint.rows(block.tensor, block.rows[0], block.rows[-1] + 1) as (values, scales):
        floats = _cut(values, block).astype(np.float32)
        if scales is not None:
            floats *= scales[:: block.rows.step, None]
    return np.ascontiguousarray(floats.T if block.transposed else floats)


def column_scales(checkpoint: Checkpoint, block: Block) -> NDArray[np.float32]:
    """What Program.balance multiplies columns by, from a sample of the block's rows.

    The error is least with the power -1/2 of a column's size if inputs are unrelated to it, and -1 if
    they are its inverse. The bounds keep a dead column from coarsening the other matrices.
    """
    sample = read_floats(checkpoint, block.take_rows(0, _BALANCE_ROWS)).astype(np.float64)
    sizes = np.sqrt(np.nan_to_num(sample**2, posinf=0).mean(axis=0)) + 1e-30
    scales: NDArray[np.float32] = np.clip((sizes / np.median(sizes)) ** -0.75, 0.5, 4).astype(np.float32)
    return scales


def jobs(checkpoint: Checkpoint, layout: Layout, own: Memory, host: Memory) -> Iterator[Job]:
    """This worker's weights, and its share of the host's tables."""
    for table in layout.tables:
        mine = layout.program.shard.share(len(table.block.rows), unit=1)
        for piece in _pieces(table.block.take_rows(mine.start, mine.stop)):
            yield partial(_copy_table, checkpoint, layout, table, piece, host)
    for weight in layout.weights:
        address = own.ctypes.data + layout.places[weight].offset
        columns = column_scales(checkpoint, weight.balance) if weight.balance else None
        pack = partial(_pack, layout.core, checkpoint, weight.format, columns)
        for index, size in enumerate(weight.sizes):
            first = 0
            for block in weight.blocks(index) if all(size) else ():
                for piece in _pieces(block):
                    yield partial(pack, piece, address, first)
                    first += piece.size[0]
            address += layout.matrix_bytes(weight.format, size)


def _cut(values: NDArray[Any], block: Block) -> NDArray[Any]:
    return values[:: block.rows.step, block.columns.start : block.columns.stop]


def _pieces(block: Block) -> Iterator[Block]:
    # Whole strips, so that threads seldom write to the same cache lines.
    step = len(block.rows) if block.transposed else max(_JOB_VALUES // block.shape[-1] // 16, 1) * 16
    return (block.take_rows(start, start + step) for start in range(0, len(block.rows), step))


def _copy_table(checkpoint: Checkpoint, layout: Layout, table: Table, piece: Block, host: Memory) -> None:
    stride = layout.table_stride_bytes(table)
    start = layout.places[table].offset + piece.rows.start * stride
    out = host[start : start + len(piece.rows) * stride].view(DTYPES[layout.capacity.table])
    with checkpoint.rows(piece.tensor, piece.rows.start, piece.rows.stop) as (values, scales):
        out[:] = (values if scales is None else values * scales[:, None]).ravel()


def _pack(
    core: Any,
    checkpoint: Checkpoint,
    format: Format,
    columns: NDArray[np.float32] | None,
    piece: Block,
    address: int,
    first: int,
) -> None:
    with checkpoint.rows(piece.tensor, piece.rows[0], piece.rows[-1] + 1) as (values, scales):
        values = _cut(values, piece)
        if piece.transposed or (format == "fp16" and values.dtype != np.float16):
            values, scales = read_floats(checkpoint, piece), None
        if format == "fp16":
            with np.errstate(over="ignore"):  # an infinite weight fails the first request, with the remedy
                values = values.astype(np.float16, copy=False)
        if scales is not None:
            scales = np.ascontiguousarray(scales[:: piece.rows.step])
        core.pack_rows(
            kernel_format(core, format),
            address,
            first,
            kernel_format(core, FORMATS[values.dtype]),
            values.ctypes.data,
            values.strides[0],
            *values.shape,
            *(0 if vector is None else vector.ctypes.data for vector in (scales, columns)),
        )
