"""A folder of safetensors files, read in place.

The files are mapped here because the safetensors library copies every slice that it returns.
"""

import json
import math
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kp.checkpoint import formats
from kp.checkpoint.files import missing_weights, refuse_lfs_pointer, weight_files
from kp.errors import KpError

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
# A page fault also maps cached neighbours, as far as the edges of one page table.
_FAULT_REACH_BYTES = 2 << 20


class _Shard:
    """One file, found whole and then mapped."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                refuse_lfs_pointer(path, head := file.read(32))
                self.data_start = 8 + int.from_bytes(head[:8], "little")
                if self.data_start > min(size, _MAX_HEADER_BYTES):
                    raise self.damaged("its header is cut short, or it is not safetensors")
                file.seek(8)
                whole = self.data_start + self._read_header(file.read(self.data_start - 8))
                if size < whole:
                    raise self.damaged(f"it is truncated, with {size:,} of {whole:,} bytes")
                self.map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except FileNotFoundError:
            raise KpError(f"{path} is missing; download the rest of the model.") from None
        except OSError as error:
            raise KpError(
                f"cannot map {path} ({error.strerror}); check its permissions and ulimit."
            ) from None

    def _read_header(self, header: bytes) -> int:
        """Fill self.entries, and return how many bytes of data they call for."""
        try:
            self.entries: dict[str, dict[str, Any]] = json.loads(header)
            self.entries.pop("__metadata__", None)
            data_bytes = 0
            for entry in self.entries.values():
                begin, end = entry["data_offsets"]
                kinds = (type(entry["dtype"]), type(entry["shape"]), type(begin), type(end))
                if kinds != (str, list, int, int) or not 0 <= begin <= end:
                    raise ValueError(entry)
                data_bytes = max(data_bytes, end)
        except (ValueError, TypeError, KeyError, AttributeError):
            raise self.damaged("its header is malformed") from None
        return data_bytes

    def damaged(self, how: str) -> KpError:
        return KpError(f"{self.path} is damaged: {how}; download it again.")

    def extent(self, name: str) -> tuple[np.dtype[Any], int, int, int]:
        """A tensor's dtype, rows, columns and offset in the file."""
        entry = self.entries[name]
        dtype, shape, (begin, end) = formats.DTYPES[entry["dtype"]], entry["shape"], entry["data_offsets"]
        if (
            not all(type(n) is int and n >= 0 for n in shape)
            or math.prod(shape) * dtype.itemsize != end - begin
        ):
            raise self.damaged(f"the bytes of {name} do not match its shape")
        return dtype, math.prod(shape[:-1]), math.prod(shape[-1:]), self.data_start + begin

    def release(self, offset: int, length: int) -> None:
        """Take a range out of the resident set. It stays in the page cache, and readable by any thread."""
        if length:
            first = offset - offset % _FAULT_REACH_BYTES
            last = offset + length + -(offset + length) % _FAULT_REACH_BYTES
            self.map.madvise(mmap.MADV_DONTNEED, first, last - first)  # clipped to the file


class Checkpoint:
    """The tensors of a model by name. Immutable once built, so threads may share it."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        try:
            listing = os.listdir(folder)
        except OSError as error:
            raise KpError(f"cannot open {folder} ({error.strerror}); give a model's folder.") from None
        files, homes = weight_files(self.folder, listing)
        if not files:
            raise missing_weights(folder, listing)
        self._shards: dict[str, _Shard] = {}  # by tensor name
        for file in files:
            shard = _Shard(self.folder / file)
            for name in shard.entries:
                if name in self._shards and not homes:
                    raise KpError(
                        f"{name} is in both {self._shards[name].path} and {file}; "
                        "keep one model's files in the folder."
                    )
                if name not in self._shards or homes.get(name) == file:  # the index settles duplicates
                    self._shards[name] = shard
        self._entries = {name: shard.entries[name] for name, shard in self._shards.items()}

    def __contains__(self, name: str) -> bool:
        """True also for a weight in a packed format, so that an optional one is refused and not skipped."""
        return name in self._entries or formats.packed_format(name, self._entries) is not None

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        """Refuse a tensor that is missing, in an unreadable format, or not of this shape."""
        shard, scale = self._find(name)
        shard.extent(name)
        if scale:
            self._shards[scale].extent(scale)
        if (stored := self._entries[name]["shape"]) != list(shape):
            raise KpError(
                f"{name} has shape {stored} in {shard.path}, but config.json implies {list(shape)}; "
                "use the config that came with these weights."
            )

    def dtype(self, name: str) -> np.dtype[Any]:
        shard, _ = self._find(name)
        return formats.DTYPES[shard.entries[name]["dtype"]]

    @contextmanager
    def rows(
        self, name: str, start: int, stop: int
    ) -> Iterator[tuple[NDArray[Any], NDArray[np.float32] | None]]:
        """Rows [start, stop) of a tensor seen as [prod(shape[:-1]), shape[-1]], and their scales if int8.

        The values are a read-only view of the file, aligned only as the file aligns them. They stay valid
        after the block, but no longer count as resident. The scales are a copy.
        """
        shard, scale = self._find(name)
        dtype, rows, columns, offset = shard.extent(name)
        if not 0 <= start <= stop <= rows:
            raise IndexError(f"rows {start}:{stop} of {name}, which has {rows}")
        offset += start * columns * dtype.itemsize
        values = np.frombuffer(shard.map, dtype, (stop - start) * columns, offset)
        try:
            yield values.reshape(stop - start, columns), self._scales(scale, start, stop) if scale else None
        finally:
            shard.release(offset, values.nbytes)

    def _scales(self, name: str, start: int, stop: int) -> NDArray[np.float32]:
        shard = self._shards[name]
        dtype, _, _, offset = shard.extent(name)
        offset += start * dtype.itemsize
        scales = np.frombuffer(shard.map, dtype, stop - start, offset).astype(np.float32)
        shard.release(offset, (stop - start) * dtype.itemsize)
        return scales

    def _find(self, name: str) -> tuple[_Shard, str | None]:
        """The file of a readable tensor, and the name of its scales."""
        if name in self._shards:
            return self._shards[name], formats.scale_name(name, self._entries)
        if packed := formats.packed_format(name, self._entries):
            raise formats.unsupported(name, packed)
        raise KpError(
            f"{self.folder} has no tensor {name}, which config.json implies; "
            "download the model again, with the config that came with it."
        )
