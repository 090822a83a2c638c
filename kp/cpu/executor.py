"""One worker's pinned threads, running one program."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from threading import Thread

import numpy as np
from numpy.typing import NDArray

from kp.checkpoint.tensors import Checkpoint
from kp.cpu.bind import Binder, Tally
from kp.cpu.layout import LINE_BYTES, Layout, stride_bytes
from kp.cpu.load import Memory
from kp.numa import memory
from kp.ops import Home, Op, Tensor
from kp.step import Chunk, Company


@dataclass(frozen=True)
class Crew:
    """The threads of a host, and where they meet."""

    cpus: Sequence[Sequence[int]]  # for each worker
    barrier: int  # addresses
    host_barrier: int
    mailbox: int
    l2_bytes: int
    spin_ns: int


def tensor_view(layout: Layout, tensor: Tensor, segment: Memory) -> NDArray[np.float32]:
    """[rows, heads, width], in place in the segment that holds it."""
    shape = layout.rows(tensor.buffer), tensor.heads, tensor.width
    offset = layout.places[tensor.buffer].offset + 4 * tensor.offset
    return np.ndarray(shape, np.float32, segment, offset, (stride_bytes(tensor.buffer), 4 * tensor.pitch, 4))


class Executor:
    """The thread that creates it is pinned too, and is the one that must run it."""

    def __init__(
        self,
        layout: Layout,
        checkpoint: Checkpoint,
        pages: int,
        segments: Sequence[Memory],
        host: Memory,
        crew: Crew,
    ) -> None:
        core, worker = layout.core, layout.program.shard.worker
        self._layout, self._pages, self._own, self._host = layout, pages, segments[worker], host
        self._segments = segments  # sums read the other workers' too, which stay mapped only while held
        self._binder = Binder(layout, checkpoint, pages, [s.ctypes.data for s in segments], host.ctypes.data)
        self._batch = core.Batch(layout.capacity.step_tokens, layout.capacity.step_outputs, max(pages, 1))
        self._steps = layout.step_ops(draft=False), layout.step_ops(draft=True)
        cpus = crew.cpus[worker]
        self._scratch = memory.private(core.team_bytes(len(cpus)))
        self._team = core.Team(
            self._scratch.ctypes.data,
            crew.barrier,
            crew.host_barrier,
            crew.mailbox,
            [len(others) for others in crew.cpus],
            worker,
            crew.l2_bytes,
            crew.spin_ns,
        )
        self._threads = [
            Thread(target=self._serve, args=(i, cpus[i]), daemon=True) for i in range(1, len(cpus))
        ]
        for thread in self._threads:
            thread.start()
        os.sched_setaffinity(0, cpus[:1])

    def run(self, chunks: Sequence[Chunk], company: Company | None = None) -> None:
        if self._layout.core.IS_CHECKED:
            for _ in self.trace(chunks, company):
                pass
            return
        ops = self._fill(chunks, company)
        self._team.run(self._binder.code, self._batch, ops.start, ops.stop)

    def trace(
        self, chunks: Sequence[Chunk], company: Company | None = None
    ) -> Iterator[tuple[Op, dict[str, NDArray[np.float32]]]]:
        """Run a step an op at a time, yielding each with views of what it wrote.

        In a checked build, an op that runs past the end of anything it uses aborts.
        """
        layout = self._layout
        for index in self._fill(chunks, company):
            op = layout.ops[index]
            ends = [self._binder.address(place) for place in layout.ends(op, self._pages)]
            for address in ends:
                layout.core.set_bounds(address, LINE_BYTES, False)
            self._team.run(self._binder.code, self._batch, index, index + 1)
            for address in ends:
                layout.core.set_bounds(address, LINE_BYTES, True)
            yield op, {name: self.view(out) for name, out in op.writes.items() if isinstance(out, Tensor)}

    def view(self, tensor: Tensor) -> NDArray[np.float32]:
        return tensor_view(self._layout, tensor, self._host if tensor.buffer.home is Home.HOST else self._own)

    def take_profile(self) -> dict[str, float]:
        """Seconds by op label since the last call."""
        seconds: dict[str, float] = {}
        for op, spent in zip(self._layout.ops, self._binder.code.take_seconds(), strict=True):
            seconds[op.label] = seconds.get(op.label, 0) + spent
        return seconds

    def visits(self) -> dict[str, Tally]:
        """By router. Only the first worker counts."""
        return self._binder.visits

    def close(self) -> None:
        self._team.dismiss()
        for thread in self._threads:
            thread.join()
        self._layout.core.set_bounds(self._scratch.ctypes.data, len(self._scratch), True)

    def _fill(self, chunks: Sequence[Chunk], company: Company | None) -> range:
        """Returns the ops that such a step runs."""
        self._batch.fill(chunks)
        if company:
            self._batch.join(company.rows, self._layout.program.shard.host, company.early)
        return self._steps[bool(chunks) and chunks[0].state is not None]

    def _serve(self, index: int, cpu: int) -> None:
        os.sched_setaffinity(0, [cpu])
        self._team.serve(index)
