"""Unnamed shared memory: bound to NUMA nodes, reserved up front, and gone with the last process."""

import ctypes
import mmap
import os
import platform
import weakref
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from kp.errors import KpError, format_bytes

HUGE_PAGE_BYTES = 2 << 20

_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_MADV_POPULATE_WRITE, _MADV_COLLAPSE = 23, 25
_MPOL_BIND = 2
_MFD_CLOEXEC = 1
_MBIND, _MOVE_PAGES = (237, 279) if platform.machine() == "x86_64" else (235, 239)

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_long
_libc.mmap.argtypes = [ctypes.c_long] * 6
_libc.munmap.argtypes = [ctypes.c_long] * 2
_libc.madvise.argtypes = [ctypes.c_long] * 3
_libc.syscall.argtypes = [ctypes.c_long] * 7


def wants_huge_pages() -> bool:
    """Only over pages of 4 KiB. Arm's 64 KiB pages miss the TLB seldom enough, and their huge pages, of
    512 MiB, would back every thread's whole scratch and put sixteen stripes of a segment on one node."""
    return mmap.PAGESIZE == 4 << 10


def create(name: str) -> int:
    """The descriptor of a new, empty segment. Children inherit it only when it is passed to them."""
    # Portable builds of Python, such as uv's, have no os.memfd_create.
    if (descriptor := int(_libc.memfd_create(f"kp-{name}".encode(), _MFD_CLOEXEC))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def resize(descriptor: int, size_bytes: int) -> None:
    os.ftruncate(descriptor, -(-max(size_bytes, 1) // HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES)


def attach(descriptor: int) -> NDArray[np.uint8]:
    """Map a whole segment at a huge page's edge. It is unmapped when its last view is dropped."""
    size = os.fstat(descriptor).st_size
    room = _libc.mmap(0, size + HUGE_PAGE_BYTES, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    start = room + -room % HUGE_PAGE_BYTES
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if room == -1 or _libc.mmap(start, size, access, flags, descriptor, 0) == -1:
        cause = os.strerror(ctypes.get_errno())
        raise KpError(f"cannot map {format_bytes(size)} of shared memory ({cause}); raise `ulimit -v`.")
    owner = _Mapping(start, size)
    weakref.finalize(owner, _unmap, os.getpid(), room, size + HUGE_PAGE_BYTES).atexit = False
    _libc.madvise(start, size, mmap.MADV_DONTFORK)  # a forked child must not keep a model's memory alive
    return np.asarray(owner)


def _unmap(owner: int, address: int, size: int) -> None:
    if os.getpid() == owner:
        _libc.munmap(address, size)


class _Mapping:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, False),
        }


def private(size_bytes: int) -> NDArray[np.uint8]:
    """Zeros for this process alone, in huge pages where they help, and backed only once touched."""
    region = np.frombuffer(mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE), np.uint8)
    advice = mmap.MADV_HUGEPAGE if wants_huge_pages() else mmap.MADV_NOHUGEPAGE  # the default may be either
    _libc.madvise(region.ctypes.data, size_bytes, advice)
    return region


def bind(memory: NDArray[np.uint8], node: int) -> bool:
    """Place pages not yet reserved on a node. False if the system forbids it."""
    mask = (ctypes.c_ulong * (node // 64 + 1))()
    mask[-1] = 1 << node % 64
    address, bits = ctypes.addressof(mask), 64 * len(mask) + 1
    return bool(_libc.syscall(_MBIND, memory.ctypes.data, len(memory), _MPOL_BIND, address, bits, 0) == 0)


def reserve(descriptor: int, memory: NDArray[np.uint8], start: int, stop: int) -> None:
    """Back and map these bytes now, so that no later touch can fail or stall. Edges are huge pages'."""
    address, size = memory.ctypes.data + start, stop - start
    try:
        # Asking for huge pages by name works even where shared memory does not get them by default
        # (Linux 6.1), given one small page of each to start from. Where it fails, small pages serve.
        for offset in range(start, stop, HUGE_PAGE_BYTES):
            os.posix_fallocate(descriptor, offset, 1)
        _libc.madvise(address, size, _MADV_COLLAPSE)
        os.posix_fallocate(descriptor, start, size)
    except OSError as error:
        raise KpError(
            f"cannot reserve {format_bytes(len(memory))} of shared memory ({error.strerror}); "
            "free some memory, or lower cache_tokens."
        ) from None
    _libc.madvise(address, size, _MADV_POPULATE_WRITE)


def page_nodes(memory: NDArray[np.uint8], samples: int = 1024) -> dict[int, int]:
    """How many of some evenly spaced pages lie on each node. Empty if the system will not say."""
    pages = memory.ctypes.data + np.linspace(0, len(memory) - 1, samples).astype(np.int64)
    nodes = np.full(samples, -1, np.int32)
    _libc.syscall(_MOVE_PAGES, 0, samples, pages.ctypes.data, 0, nodes.ctypes.data, 0)
    return dict(Counter(nodes[nodes >= 0].tolist()))
