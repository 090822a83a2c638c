"""What a packed store holds: all that a model's program reads, and nothing else."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from kp import isa
from kp.checkpoint import store
from kp.checkpoint.files import MANIFEST
from kp.checkpoint.store import Matrix
from kp.checkpoint.tensors import Checkpoint
from kp.convert.export import decoded
from kp.convert.writer import Entry, Item, Job, Output, Write, document, verbatim
from kp.cpu import load
from kp.cpu.passes import kernel_format
from kp.ops import Block
from kp.program import Program


def output(checkpoint: Checkpoint, program: Program) -> Output:
    """`program` is the whole model, as a lone worker would run it."""
    weights = program.format
    plain = dict.fromkeys(block.tensor for block in load.plain_blocks(program))
    matrices = dict.fromkeys(matrix.widened() for matrix in load.matrices(program))
    balances = dict.fromkeys(matrix.balance for matrix in matrices if matrix.balance)
    tables = {op.reads["table"].block.tensor for op in program.ops if op.kind == "embed"}
    rounded = tables if weights == "int4" else set()  # as a load would round them
    items = [
        verbatim(checkpoint, part)
        for name in plain
        if name not in rounded
        for part in checkpoint.detector.parts(name)
    ]
    items += [decoded(checkpoint, name, "I8") for name in rounded]
    items += [_balance(checkpoint, block) for block in balances]
    items += [_matrix(checkpoint, matrix) for matrix in matrices]
    manifest = {"version": store.VERSION, "weights": weights}
    return Output("packed", items, lambda homes: {MANIFEST: document(manifest | {"weight_map": homes})})


def _balance(checkpoint: Checkpoint, block: Block) -> Item:
    entry = Entry(store.balance_entry(block), "F32", (len(block.columns),))
    return Item([entry], lambda: [lambda write: write(entry.name, 0, load.column_scales(checkpoint, block))])


def _matrix(checkpoint: Checkpoint, matrix: Matrix) -> Item:
    core, (outputs, width) = isa.core(), matrix.block.size
    packed_bytes = partial(core.packed_bytes, kernel_format(core, matrix.format))

    def pack(piece: Block, first: int, write: Write) -> None:
        strips = np.zeros(packed_bytes(*piece.size), np.uint8)
        load.pack(core, checkpoint, matrix._replace(block=piece), strips.ctypes.data, 0)
        write(entry.name, packed_bytes(first, width), strips)

    def jobs() -> Iterator[Job]:
        first = 0
        for piece in load.pieces(matrix.block):
            yield partial(pack, piece, first)
            first += piece.size[0]

    entry = Entry(matrix.entry, "U8", (-(-outputs // core.STRIP_OUTPUTS), packed_bytes(1, width)))
    return Item([entry], jobs)
