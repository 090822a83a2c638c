"""`kp convert`: pack a model ahead of time, or rewrite its number format."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Annotated, Literal

from typer import Argument, Option
lazy from rich.console import Console
lazy from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from kp.cli.options import JsonFlag
from kp.cli.output import note, write, write_json
from kp.errors import format_bytes
from kp.ops import Precision
lazy from kp.convert import convert as run

_LINE_SECONDS = 10  # between lines of progress in a log


def convert(
    source: Annotated[str, Argument(metavar="SRC", help="A Hugging Face name or folder.")],
    destination: Annotated[
        str, Argument(metavar="DST", help="A new or empty folder, or an interrupted conversion.")
    ],
    to: Annotated[
        Literal["packed", "bf16", "channel-int8"],
        Option(help="kp's packed store, or a Hugging Face folder that other tools read."),
    ] = "packed",
    weights: Annotated[
        Precision | None, Option(help="A packed store's format.", show_default="int8, but 4 bits stay")
    ] = None,
    threads: Annotated[int | None, Option(help="Threads.", show_default="one a core")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Pack a model so that it loads sooner, or rewrite it in bf16 or channel int8. Run it again to resume."""
    started = time.monotonic()
    with _bar() if sys.stderr.isatty() else _lines() as progress:
        report = run(source, destination, to, weights, threads, progress)
    seconds = time.monotonic() - started
    if as_json:
        write_json({"folder": destination, **asdict(report), "seconds": seconds})
        return
    kept = f", of which an earlier run wrote {format_bytes(report.kept_bytes)}" if report.kept_bytes else ""
    write(f"{destination}: {format_bytes(report.total_bytes)} in {seconds:,.1f} s{kept}")


@contextmanager
def _bar() -> Iterator[Callable[[int, int], None]]:
    """It appears with the first bytes, so that a download's own bars have the terminal until then."""
    columns = *Progress.get_default_columns(), DownloadColumn(binary_units=True), TransferSpeedColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True)

    def progress(done_bytes: int, total_bytes: int) -> None:
        if not bar.tasks:
            bar.add_task("Converting", total=total_bytes, completed=done_bytes)
            bar.start()
        bar.update(bar.task_ids[0], completed=done_bytes)

    try:
        yield progress
    finally:
        bar.stop()


@contextmanager
def _lines() -> Iterator[Callable[[int, int], None]]:
    due = 0.0

    def progress(done_bytes: int, total_bytes: int) -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + _LINE_SECONDS
            note(f"converting: {done_bytes / total_bytes:.0%} of {format_bytes(total_bytes)}")

    yield progress
