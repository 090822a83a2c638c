"""Results go to stdout and everything else to stderr, both as plain text."""

import json
import sys
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from itertools import groupby
from typing import TYPE_CHECKING, Any

from kp.request import Completion, Piece

if TYPE_CHECKING:
    from kp.engine.cost import Limits

# C0 and C1 controls, but for tab and newline: with them, text could drive the terminal.
_DROP_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\t"), ord("\n")})


def write(text: str, end: str = "\n") -> None:
    """Print a result. A file or a pipe gets it unchanged."""
    print(text.translate(_DROP_CONTROLS) if sys.stdout.isatty() else text, end=end, flush=True)


def write_json(result: Any) -> None:
    write(json.dumps(result, allow_nan=False))


def write_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The first column is set to the left and the others to the right."""
    lines = [header, *([str(cell) for cell in row] for row in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    for name, *cells in lines:
        write("  ".join([name.ljust(first), *map(str.rjust, cells, widths, strict=True)]).rstrip())


def format_cpus(cpus: Iterable[int]) -> str:
    """As the kernel lists them: 0-3,8."""
    groups = groupby(enumerate(sorted(set(cpus))), lambda pair: pair[1] - pair[0])
    runs = ([cpu for _, cpu in group] for _, group in groups)
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def format_limits(limits: Limits) -> str:
    return (
        f"{limits.bytes_per_second / 1e9:,.1f} GB/s from memory; {limits.int8_ops / 1e9:,.0f} Gop/s in int8, "
        f"{limits.bf16_ops / 1e9:,.0f} in bf16, {limits.float_ops / 1e9:,.0f} in fp32"
    )


def note(text: str) -> None:
    """Print one line that is no part of the result."""
    print(" ".join(text.splitlines()).translate(_DROP_CONTROLS), file=sys.stderr, flush=True)


def write_answer(pieces: Generator[Piece], said: list[str]) -> Completion:
    """Print an answer as it comes, and its reasoning on stderr.

    If that is interrupted, the request ends and `said` holds what came of the answer.
    """
    thinking = False  # a line of reasoning is unfinished
    try:
        with closing(pieces):
            for piece in pieces:
                thinking |= bool(piece.reasoning)
                ending = "\n\n" if thinking and (piece.text or piece.completion) else ""
                print(piece.reasoning.translate(_DROP_CONTROLS), end=ending, file=sys.stderr, flush=True)
                thinking &= not ending
                if piece.text or piece.completion:
                    said.append(piece.text)
                    write(piece.text, end="")
    finally:
        if thinking:
            note("")
        if said:
            write("")
    assert piece.completion is not None
    return piece.completion


def note_ending(completion: Completion, max_context: int, when_full: str) -> None:
    """Give an answer's timings, and why it was cut if it was. `when_full` is a full context's remedy."""
    usage = completion.usage
    decoded = usage.completion_tokens - 1  # the first token comes with the prompt
    speed = f" at {decoded / usage.decode_seconds:.1f} tokens/s" if decoded and usage.decode_seconds else ""
    note(
        f"[prompt {usage.prompt_tokens:,} tokens, {usage.cached_tokens:,} cached | "
        f"first token {usage.first_token_seconds:.2f} s | answer {usage.completion_tokens:,} tokens{speed}]"
    )
    if completion.finish_reason != "length":
        return
    if usage.total_tokens >= max_context:
        note(f"kp: the answer was cut, since the context of {max_context:,} tokens is full; {when_full}.")
    else:
        note(f"kp: the answer was cut at {usage.completion_tokens:,} tokens; raise --max-tokens for more.")
