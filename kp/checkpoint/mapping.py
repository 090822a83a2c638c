"""One safetensors file, read in place. The safetensors library would copy every slice that it returns."""

import json
import math
import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from kp.checkpoint.files import refuse_lfs_pointer
from kp.checkpoint.formats import DTYPES
from kp.errors import KpError

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
# A page fault also maps cached neighbours, as far as the edges of one page table.
_FAULT_REACH_BYTES = 2 << 20


class TensorFile:
    """Found whole at the start, and mapped only while a view of it lives.

    Mappings that stayed would keep a descriptor each, and 2 MB of page tables for each GB ever read.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._mapping: Callable[[], mmap.mmap | None] = lambda: None
        with self._open() as file:
            size = os.fstat(file.fileno()).st_size
            refuse_lfs_pointer(path, head := file.read(32))
            self._data_start = 8 + int.from_bytes(head[:8], "little")
            if self._data_start > min(size, _MAX_HEADER_BYTES):
                raise self.damaged("its header is cut short, or it is not safetensors")
            file.seek(8)
            self._size_bytes = self._data_start + self._read_header(file.read(self._data_start - 8))
            self._check_size(file)

    def damaged(self, how: str) -> KpError:
        return KpError(f"{self.path} is damaged: {how}; download it again.")

    def extent(self, name: str) -> tuple[np.dtype[Any], int, int, int]:
        """An entry's dtype, rows, columns and offset in the file."""
        entry = self.entries[name]
        dtype, shape, (begin, end) = DTYPES[entry["dtype"]], entry["shape"], entry["data_offsets"]
        if math.prod(shape) * dtype.itemsize != end - begin:
            raise self.damaged(f"the bytes of {name} do not match its shape")
        return dtype, math.prod(shape[:-1]), math.prod(shape[-1:]), self._data_start + begin

    @contextmanager
    def rows(self, name: str, start: int, stop: int) -> Iterator[NDArray[Any]]:
        """Rows [start, stop) of an entry seen as [prod(shape[:-1]), shape[-1]].

        They are a read-only view of the file, aligned only as the file aligns them. They stay valid after
        the block, but no longer count as resident.
        """
        dtype, rows, columns, offset = self.extent(name)
        if not 0 <= start <= stop <= rows:
            raise IndexError(f"rows {start}:{stop} of {name}, which has {rows}")
        mapping = self._mapped()
        offset += start * columns * dtype.itemsize
        values = np.frombuffer(mapping, dtype, (stop - start) * columns, offset)
        try:
            yield values.reshape(stop - start, columns)
        finally:
            if values.nbytes:  # the range stays in the page cache, and readable by any thread
                first, end = offset - offset % _FAULT_REACH_BYTES, offset + values.nbytes
                mapping.madvise(mmap.MADV_DONTNEED, first, end + -end % _FAULT_REACH_BYTES - first)

    def read(self, name: str, start: int, stop: int) -> NDArray[Any]:
        """A copy of elements [start, stop) of a flattened entry. For few, it is cheaper than a mapping."""
        dtype, _, _, offset = self.extent(name)
        values = np.empty(stop - start, dtype)
        with self._open(buffering=0) as file:
            if (
                os.preadv(file.fileno(), [values.view(np.uint8).data], offset + start * dtype.itemsize)
                < values.nbytes
            ):
                raise self.damaged("it was cut short while being read")
        return values

    def _mapped(self) -> mmap.mmap:
        """Threads that race here only make a mapping each."""
        if (mapping := self._mapping()) is None:
            with self._open(buffering=0) as file:
                self._check_size(file)
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._mapping = weakref.ref(mapping)
        return mapping

    @contextmanager
    def _open(self, buffering: int = -1) -> Iterator[BinaryIO]:
        try:
            with open(self.path, "rb", buffering) as file:
                yield file
        except FileNotFoundError:
            raise KpError(f"{self.path} is missing; download the rest of the model.") from None
        except OSError as error:
            raise KpError(
                f"cannot map {self.path} ({error.strerror}); check its permissions and ulimit."
            ) from None

    def _check_size(self, file: BinaryIO) -> None:
        if (size := os.fstat(file.fileno()).st_size) < self._size_bytes:
            raise self.damaged(f"it is truncated, with {size:,} of {self._size_bytes:,} bytes")

    def _read_header(self, header: bytes) -> int:
        """Fill self.entries, and return how many bytes of data they call for."""
        try:
            self.entries: dict[str, dict[str, Any]] = json.loads(header)
            self.entries.pop("__metadata__", None)
            data_bytes = 0
            for entry in self.entries.values():
                begin, end = entry["data_offsets"]
                counts = all(type(n) is int and n >= 0 for n in (begin, end, *entry["shape"]))
                if (type(entry["dtype"]), type(entry["shape"])) != (str, list) or not counts or begin > end:
                    raise ValueError(entry)
                data_bytes = max(data_bytes, end)
        except ValueError, TypeError, KeyError, AttributeError:
            raise self.damaged("its header is malformed") from None
        return data_bytes
