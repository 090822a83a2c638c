"""A model's tensors by name, whatever files and number formats hold them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kp import isa
from kp.checkpoint.files import missing_weights, read_json, refuse_unfinished, weight_files
from kp.checkpoint.formats import DTYPES, FLOATS, Detector, Encoding, Stored
from kp.checkpoint.mapping import TensorFile
from kp.checkpoint.store import Store, read_manifest
from kp.errors import KpError


class Rectangle(NamedTuple):
    """Some rows and columns of a tensor, as they are stored."""

    format: Stored
    # Whole rows. In int4 they are int32, with column 8j + k, plus 8, in bits 4k to 4k + 3 of word j.
    codes: NDArray[Any]
    columns: range
    scales: NDArray[np.float32] | None = None  # [rows, the groups that the columns touch]
    group: int = 1  # columns under one scale, counted from column 0

    def source(self, core: Any) -> dict[str, Any]:
        """A Source struct (kernels/decode.pxi), which points into this rectangle."""
        return {
            "format": core.Stored[f"STORED_{self.format.upper()}"],
            "address": self.codes.ctypes.data,
            "stride_bytes": self.codes.strides[0],
            "rows": len(self.codes),
            "column": self.columns.start,
            "width": len(self.columns),
            "scales": 0 if self.scales is None else self.scales.ctypes.data,
            "group": self.group,
        }

    def floats(self) -> NDArray[np.float32]:
        core, out = isa.core(), np.empty((len(self.codes), len(self.columns)), np.float32)
        core.decode_rows(self.source(core), core.Format.FP32, out.ctypes.data)
        return out

    def channel_int8(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Codes, and [rows, 1] scales. What is stored so already is not rounded again."""
        if self.format == "int8" and self.scales is not None and self.scales.shape[1] == 1:
            return self.codes[:, self.columns.start : self.columns.stop], self.scales
        core, rows = isa.core(), len(self.codes)
        codes, scales = np.empty((rows, len(self.columns)), np.int8), np.empty((rows, 1), np.float32)
        core.decode_rows(self.source(core), core.Format.INT8, codes.ctypes.data, scales.ctypes.data)
        return codes, scales

    def bf16(self) -> NDArray[Any]:
        core, out = isa.core(), np.empty((len(self.codes), len(self.columns)), DTYPES["BF16"])
        core.decode_rows(self.source(core), core.Format.BF16, out.ctypes.data)
        return out


class Checkpoint:
    """Threads may share it. An entry is what a file holds; a tensor is one or more entries."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        try:
            listing = os.listdir(folder)
        except OSError as error:
            raise KpError(f"cannot open {folder} ({error.strerror}); give a model's folder.") from None
        refuse_unfinished(self.folder)
        manifest = read_manifest(self.folder)
        names, homes = weight_files(self.folder, listing)
        if not names:
            raise missing_weights(folder, listing)
        self.paths = [self.folder / name for name in names]
        self.files: dict[str, TensorFile] = {}  # by entry
        for name, file in zip(names, map(TensorFile, self.paths), strict=True):
            for entry in file.entries:
                if entry in self.files and not homes:
                    raise KpError(
                        f"{entry} is in both {self.files[entry].path} and {name}; "
                        "keep one model's files in the folder."
                    )
                if entry not in self.files or homes.get(entry) == name:  # the index settles duplicates
                    self.files[entry] = file
        self.entries = {entry: file.entries[entry] for entry, file in self.files.items()}
        self.store = Store(self.folder, self.files, manifest["weights"]) if manifest else None
        config = read_json(self.folder / "config.json", optional=True)
        self.detector = Detector(self.entries, config, self._integers)
        self._encodings: dict[str, Encoding] = {}

    def __contains__(self, name: str) -> bool:
        return self.detector.holds(name) or (self.store is not None and name in self.store.tensors)

    def encoding(self, name: str) -> Encoding:
        """How a tensor is stored. Refuses one that is missing, damaged or in an unreadable format."""
        if name not in self._encodings:
            if not self.detector.holds(name):
                raise KpError(
                    f"{self.folder} has no tensor {name}, which config.json implies; "
                    "download the model again, with the config that came with it."
                )
            encoding = self.detector.encoding(name)
            for entry in filter(None, (encoding.codes, encoding.scales)):
                self.files[entry].extent(entry)
            self._encodings[name] = encoding
        return self._encodings[name]

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        """Refuse a tensor that cannot be read, or is not of this shape."""
        if (encoding := self.encoding(name)).shape != shape:
            raise KpError(
                f"{name} has shape {list(encoding.shape)} in {self.files[encoding.codes].path}, but "
                f"config.json implies {list(shape)}; use the config that came with these weights."
            )

    def dtype(self, name: str) -> np.dtype[Any]:
        """The narrowest float type that is sure to hold a tensor's values."""
        stored = self.entries[self.encoding(name).codes]["dtype"]
        return DTYPES[stored if stored in FLOATS else "F32"]

    @contextmanager
    def read(self, name: str, rows: range, columns: range | None = None) -> Iterator[Rectangle]:
        """Part of a tensor seen as [prod(shape[:-1]), shape[-1]]. See TensorFile.rows for its codes' life."""
        encoding = self.encoding(name)
        columns = range(encoding.shape[-1]) if columns is None else columns
        if not 0 <= columns.start <= columns.stop <= encoding.shape[-1] or columns.step != 1:
            raise IndexError(f"columns {columns} of {name}, which has {encoding.shape[-1]}")
        stop = rows[-1] + 1 if rows else rows.start
        with self.files[encoding.codes].rows(encoding.codes, rows.start, stop) as codes:
            scales = self._scales(encoding, rows, columns)
            yield Rectangle(encoding.format, codes[:: rows.step], columns, scales, encoding.block[1])

    def _scales(self, encoding: Encoding, rows: range, columns: range) -> NDArray[np.float32] | None:
        if encoding.scales is None or not rows:
            return None
        (height, group), (outputs, width) = encoding.block, (1, *encoding.shape)[-2:]
        # Each matrix of a stack starts a new block.
        matrices, within = np.divmod(np.arange(rows.start, rows.stop, rows.step), outputs)
        blocks = matrices * -(-outputs // height) + within // height
        first, stop, groups = int(blocks[0]), int(blocks[-1]) + 1, -(-width // group)
        held = self.files[encoding.scales].read(encoding.scales, first * groups, stop * groups)
        wanted = held.reshape(-1, groups)[:, columns.start // group : -(-columns.stop // group)]
        scales: NDArray[np.float32] = wanted.astype(np.float32).take(blocks - first, axis=0)
        return scales

    def _integers(self, entry: str) -> list[int]:
        values: list[int] = self.files[entry].read(entry, 0, self.entries[entry]["shape"][0]).tolist()
        return values
