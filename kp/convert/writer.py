"""Streams tensors into safetensors files. The library's writer needs a whole file's tensors in memory."""

import json
import math
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kp.checkpoint.formats import DTYPES
from kp.checkpoint.tensors import Checkpoint

PARTIAL = ".partial"  # ends a file's name until it is whole and on the disk
FILE_BYTES = 4 << 30  # what an interruption may lose
_COPY_BYTES = 4 << 20
_FLUSH_JOBS = 32
_LINE_BYTES = 64

Write = Callable[[str, int, NDArray[Any]], None]  # an entry's name, an offset in its bytes, and values
Job = Callable[[Write], None]


class Entry(NamedTuple):
    name: str
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


class Item(NamedTuple):
    """Entries that share a file, and the small jobs that fill them, listed on demand."""

    entries: Sequence[Entry]
    jobs: Callable[[], Iterable[Job]]


class Output(NamedTuple):
    stem: str  # of the files' names
    items: Sequence[Item]
    documents: Callable[[dict[str, str]], dict[str, bytes]]  # the small files, given each entry's file


class File:
    """What one file will hold, and where."""

    def __init__(self, name: str, items: Sequence[Item]) -> None:
        self.name, self.items = name, items
        # The format allows no gaps, so entries stay aligned only if the rounder sizes come first.
        entries = (entry for item in items for entry in item.entries)
        self.entries = sorted(entries, key=lambda entry: -math.gcd(entry.size_bytes, _LINE_BYTES))
        self.size_bytes = len(self.header()[0]) + sum(entry.size_bytes for entry in self.entries)

    def header(self) -> tuple[bytes, dict[str, int]]:
        """The bytes before the data, and where each entry starts after them."""
        fields: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        starts, end = {}, 0
        for entry in self.entries:
            starts[entry.name], end = end, end + entry.size_bytes
            span = [starts[entry.name], end]
            fields[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": span}
        text = json.dumps(fields, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % _LINE_BYTES)
        return len(text).to_bytes(8, "little") + text, starts


def document(values: dict[str, Any]) -> bytes:
    return json.dumps(values, indent=2).encode() + b"\n"


def verbatim(checkpoint: Checkpoint, name: str) -> Item:
    """One of the source's entries, unchanged."""
    file, stored = checkpoint.files[name], checkpoint.entries[name]
    dtype, rows, columns, _ = file.extent(name)
    step = _COPY_BYTES // dtype.itemsize

    def copy(start: int, write: Write) -> None:
        write(name, start * dtype.itemsize, file.read(name, start, min(start + step, rows * columns)))

    entry = Entry(name, stored["dtype"], tuple(stored["shape"]))
    return Item([entry], lambda: (partial(copy, start) for start in range(0, rows * columns, step)))


def lay_out(output: Output) -> list[File]:
    groups: list[list[Item]] = [[]]
    filled = 0
    for item in output.items:
        size_bytes = sum(entry.size_bytes for entry in item.entries)
        if groups[-1] and filled + size_bytes > FILE_BYTES:
            groups.append([])
            filled = 0
        groups[-1].append(item)
        filled += size_bytes
    names = (f"{output.stem}-{n + 1:05}-of-{len(groups):05}.safetensors" for n in range(len(groups)))
    return list(map(File, names, groups, strict=True))


def write_files(folder: Path, files: Sequence[File], threads: int, progress: Callable[[int], None]) -> None:
    """One at a time, on all the threads. `progress` gets the bytes so far."""
    lock, done_bytes = Lock(), 0

    def count(size_bytes: int) -> None:
        nonlocal done_bytes
        with lock:
            done_bytes += size_bytes
            progress(done_bytes)

    for file in files:
        _fill(folder / (file.name + PARTIAL), file, threads, count)
        publish(folder / file.name)


def publish(path: Path) -> None:
    """Give a partial file its name, once no power cut can take its contents away."""
    written = path.with_name(path.name + PARTIAL)
    flush(written)
    written.replace(path)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _fill(path: Path, file: File, threads: int, count: Callable[[int], None]) -> None:
    header, starts = file.header()

    def put(data: memoryview, offset: int) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(out.fileno(), data[done:], offset + done)
        count(done)

    def write(name: str, offset: int, values: NDArray[Any]) -> None:
        put(values.reshape(-1).view(np.uint8).data, len(header) + starts[name] + offset)

    jobs = (job for item in file.items for job in item.jobs())
    with path.open("wb", buffering=0) as out:
        put(memoryview(header), 0)
        pool = ThreadPoolExecutor(threads)
        try:
            for index, _ in enumerate(pool.map(lambda job: job(write), jobs), 1):
                if index % _FLUSH_JOBS == 0:  # so that the disk works while the threads do
                    os.fsync(out.fileno())
        finally:
            pool.shutdown(cancel_futures=True)
