"""Moves a host's buffers over MPI, whenever its workers post them."""

import os
import time
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from kp.cpu.layout import Layout, stride_bytes
from kp.cpu.load import Memory
from kp.ops import Op, Rows
from kp.step import Company

_QUIET_NS = 10_000  # a poll that takes less has moved nothing
_QUIET_POLLS = 3  # in a row, after which the core goes back to the workers
_DOZE_NS = 50_000, 1_000_000  # the shortest and the longest time between polls
_CHECK_NS = 250_000_000


class Exchange(NamedTuple):
    """The buffers of a post op, as [rows, bytes]."""

    rows: Rows
    inbox: Memory
    outbox: Memory
    counts: NDArray[np.int32] | None  # None for replies, which retrace the way of the messages before them


class Courier:
    def __init__(self, check: Callable[[], None]) -> None:
        """`check` is called a few times a second during a wait, and ends the wait by raising."""
        self._world, self._check = MPI.COMM_WORLD, check
        self.rank, self.size = self._world.Get_rank(), self._world.Get_size()
        # In an order of its own, so that not all hosts send to one first.
        self._others = [(self.rank + step) % self.size for step in range(1, self.size)]
        self.awaited: tuple[int, ...] = ()  # only once a wait has grown long
        self.transfers = 0
        self._exchanges: list[Exchange] = []
        self._hatch: Any = None
        self._spin_ns = 0

    def attach(self, layout: Layout, segment: Memory, hatch: Any, spin_ns: int) -> None:
        """Serve this program. Polls are `spin_ns` long where a core is free for them."""

        def rows(op: Op, name: str) -> Memory:
            buffer = op.tensor(name).buffer
            start = layout.places[buffer].offset
            return segment[start : start + layout.buffer_bytes(buffer)].reshape(-1, stride_bytes(buffer))

        for op in layout.ops:
            if op.kind == "post":
                counts = rows(op, "counts").view(np.int32)[0, : self.size] if "counts" in op.reads else None
                self._exchanges.append(Exchange(op.rows, rows(op, "inbox"), rows(op, "outbox"), counts))
        self._hatch, self._spin_ns = hatch, spin_ns

    def swap(self, message: bytes) -> list[bytes]:
        """Every host's message, all of one size."""
        boxes = np.tile(np.frombuffer(message, np.uint8), (self.size, 1))
        self._transfer(dict.fromkeys(self._others, boxes[self.rank]), {h: boxes[h] for h in self._others})
        return [box.tobytes() for box in boxes]

    def serve(self, company: Company) -> None:
        """All the exchanges of a step."""
        rank, others = self.rank, self._others
        plans = []
        for counts in zip(*company.rows, strict=True):
            # The inbox has this host's rows, and then room for all of each other host's.
            firsts = dict(
                zip(others, accumulate((counts[h] for h in others), initial=counts[rank]), strict=False)
            )
            plans.append((counts, firsts, sum(counts)))
        sent, received = [0] * self.size, dict.fromkeys(others, 0)
        for kind, inbox, outbox, posted in self._exchanges:
            counts, firsts, total = plans[kind]
            if not total:
                continue
            self._hatch.await_post()
            if posted is not None:
                sent = posted.tolist() if counts[rank] else [0] * self.size
                starts = [0, *accumulate(sent)]
                inbox[counts[rank] : total, :4] = 255  # holes, until a message fills them
                sends = {h: outbox[starts[h] : starts[h + 1]] for h in others if counts[rank]}
                sizes = self._transfer(
                    sends, {h: inbox[f : f + counts[h]] for h, f in firsts.items() if counts[h]}
                )
                received = {host: size // inbox.shape[1] for host, size in sizes.items()}
            else:
                sends = {h: outbox[firsts[h] : firsts[h] + count] for h, count in received.items() if count}
                self._transfer(sends, {h: inbox[starts[h] : starts[h + 1]] for h in others if sent[h]})
            self._hatch.finish()

    def close(self) -> None:
        """Waits for every rank."""
        MPI.Finalize()

    def _transfer(self, sends: Mapping[int, Memory], receives: Mapping[int, Memory]) -> dict[int, int]:
        """Returns how many bytes came from each host. Messages between two hosts keep their order."""
        requests = [self._world.Irecv(box, host) for host, box in receives.items()]
        requests += [self._world.Isend(box, host) for host, box in sends.items()]
        statuses: list[MPI.Status] = []
        start = checked = now = time.perf_counter_ns()
        quiet = 0
        while not MPI.Request.Testall(requests, statuses):  # MPI moves bytes only while it is polled
            quiet = quiet + 1 if time.perf_counter_ns() - now < _QUIET_NS else 0
            if quiet >= _QUIET_POLLS and now - start >= self._spin_ns:
                self._rest(now - start)
                quiet = 0
            if now - checked > _CHECK_NS:
                pairs = zip((*receives, *sends), requests, strict=True)
                self.awaited = tuple(sorted({host for host, request in pairs if not request.Get_status()}))
                self._check()
                checked = now
            now = time.perf_counter_ns()
        self.awaited, self.transfers = (), self.transfers + 1
        return {host: status.Get_count() for host, status in zip(receives, statuses, strict=False)}

    def _rest(self, waited_ns: int) -> None:
        """Longer as the wait grows, so that polling takes little of a core that computes."""
        nanoseconds = min(max(waited_ns // 8, _DOZE_NS[0]), _DOZE_NS[1])
        if self._hatch is None or self._hatch.doze(nanoseconds):  # nothing computes
            if waited_ns < _DOZE_NS[1]:
                os.sched_yield()
            else:
                time.sleep(_DOZE_NS[0] / 1e9)
