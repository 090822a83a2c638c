"""Rewrites a program's ops into the kernels' terms: encoded operands, and where workers must meet."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kp.ops import Buffer, Cache, Format, Home, Op, Tensor
from kp.program import Program


def kernel_format(core: Any, format: Format) -> Any:
    return core.Format[format.upper()]


def encode_operands(core: Any, program: Program) -> list[Op]:
    """Give each product its input in the form that its weights need.

    Norms and gated products encode as they write; other inputs get an `encode` op.
    """
    ops: list[Op] = []
    unwritten: dict[Buffer, Op] = {}  # their results exist only as encodings
    encodings: dict[tuple[Tensor, Any], Tensor] = {}
    resized: dict[Buffer, Buffer] = {}

    def encoding_for(format: Format) -> Any:
        return core.encoding_for(kernel_format(core, format))

    def encoded(x: Tensor, user: Op, format: Format) -> Tensor:
        form = encoding_for(format)
        if (x, form) not in encodings:
            words = core.encoded_bytes(form, x.width) // 4
            home = x.buffer.home if x.buffer in unwritten else Home.LOCAL
            buffer = replace(x.buffer, width=x.heads * words, home=home)
            encodings[x, form] = Tensor(buffer, words, heads=x.heads, pitch=words)
            if (writer := unwritten.get(x.buffer)) is None:
                writer = Op("encode", "encode", user.rows, {}, {"x": x}, user.only, stage=user.stage)
                ops.append(writer)
            elif len(writer.writes) == 2:  # all that one op writes
                place = next(index for index, op in enumerate(ops) if op is writer)
                ops.insert(place, writer := replace(writer, writes={}, reads=dict(writer.reads)))
            name = "second" if writer.writes else "out"
            writer.writes[name] = encodings[x, form]
            writer.reads[f"{name}_format"] = form
        return encodings[x, form]

    def moved(arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments | {
            name: replace(value, buffer=resized[value.buffer])
            for name, value in arguments.items()
            if isinstance(value, Tensor) and value.buffer in resized
        }

    for original in program.ops:
        op = replace(original, reads=dict(original.reads))
        if op.kind == "dispatch":  # rows travel encoded, after their choices
            x, format, header = op.reads["x"], op.reads["format"], op.reads["choices"].width
            sent = op.reads["x"] = encoded(x, op, format)
            for box in (original.tensor(name).buffer for name in ("outbox", "inbox")):
                resized[box] = replace(box, width=header + sent.width)
            encodings[Tensor(resized[box], x.width, header), encoding_for(format)] = replace(
                sent, buffer=resized[box], offset=header
            )
        op.reads, op.writes = moved(op.reads), moved(op.writes)
        if op.kind == "matmul":
            op.reads["x"] = encoded(op.reads["x"], op, op.reads["weight"].format)
        if op.kind == "norm" or op.reads.get("finish") == "gated":
            unwritten[op.out.buffer] = op
            op.kind, op.writes = "encode" if op.kind == "norm" else op.kind, {}
        ops.append(op)
    return ops


def touched(arguments: dict[str, Any]) -> Iterator[Buffer | Cache]:
    for value in arguments.values():
        if isinstance(value, Tensor | Cache):
            yield value.buffer if isinstance(value, Tensor) else value


def meetings(ops: list[Op]) -> list[bool]:
    """For each op, whether all workers meet after it: as late as sharing data allows."""
    meets = [False] * len(ops)
    written: set[Buffer | Cache] = set()  # since the last meeting
    read: set[Buffer | Cache] = set()
    for index, op in enumerate(ops):
        reads = {item for item in touched(op.reads) if item.home is not Home.LOCAL}
        writes = {item for item in touched(op.writes) if item.home is not Home.LOCAL}
        # A worker's own writes keep to its own columns; a host-wide op's may fall anywhere.
        if reads & written or writes & read or (op.host_wide and writes & written):
            meets[index - 1] = True
        if index and meets[index - 1]:
            written, read = set(), set()
        written |= writes
        read |= reads
        # These draw tasks from the host's counter, which a meeting resets.
        meets[index] = op.host_wide and op.kind in ("attend", "sample")
    meets[-1] = True
    return meets
