"""The small segment in which a front end and its workers talk: barriers, and two rings a worker."""

import pickle
from collections.abc import Callable
from typing import Any

from kp.numa import memory

_RING_BYTES = 64 << 10  # holds a usual step whole; longer messages stream


class Channel:
    """Python values, between processes that trust each other: only they hold the segment."""

    def __init__(self, outgoing: Any, incoming: Any) -> None:
        self.send_bytes: Callable[[bytes], None] = outgoing.send
        self._incoming = incoming

    def send(self, value: Any) -> None:
        self.send_bytes(pickle.dumps(value))

    def receive(self) -> Any:
        return pickle.loads(self._incoming.receive())


class Control:
    """The host's barrier and mailbox, then for each worker its barrier, command ring and result ring."""

    def __init__(self, core: Any, descriptor: int, workers: int, create: bool = False) -> None:
        self._core = core
        self._ring_bytes = core.RING_HEADER_BYTES + _RING_BYTES
        self._worker_bytes = core.BARRIER_BYTES + 2 * self._ring_bytes
        self._host_bytes = core.BARRIER_BYTES + core.MAILBOX_BYTES
        if create:
            memory.resize(descriptor, self._host_bytes + workers * self._worker_bytes)
        self._memory = memory.attach(descriptor)
        if create:
            memory.reserve(descriptor, self._memory, 0, len(self._memory))
        self.host_barrier: int = self._memory.ctypes.data
        self.mailbox: int = self.host_barrier + core.BARRIER_BYTES

    def barrier(self, worker: int) -> int:
        return int(self.host_barrier + self._host_bytes + worker * self._worker_bytes)

    def channel(self, worker: int, front_end: bool, spin_ns: int, check: Callable[[], None]) -> Channel:
        """One end of a worker's rings, valid while this object lives."""
        first = self.barrier(worker) + self._core.BARRIER_BYTES
        commands, results = (
            self._core.Ring(address, _RING_BYTES, spin_ns, check)
            for address in (first, first + self._ring_bytes)
        )
        return Channel(commands, results) if front_end else Channel(results, commands)
