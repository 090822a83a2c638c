"""One GPU, running one program."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from kp.cpu.load import DTYPES
from kp.cuda import batch
from kp.cuda.driver import Allocation, BlasStream, compiled, pinned
from kp.cuda.launches import Launches
from kp.cuda.layout import WORKSPACE_BYTES, Layout, padded
from kp.ops import Op, Tensor
from kp.request import MAX_LOGPROBS
from kp.step import Chunk, Results


class Executor:
    """Owns the layout's memory, into which the weights are then loaded. Use it within `on_gpu`."""

    def __init__(self, layout: Layout, pages: int) -> None:
        self._layout = layout
        self.memory = Allocation(layout.place_caches(pages)[2])
        base, outputs = self.memory.address, layout.capacity.step_outputs
        self._stream = BlasStream(base + layout.places["workspace"], WORKSPACE_BYTES)
        self._step = pinned((layout.step_bytes,), np.uint8)
        self._logits = pinned((outputs, padded(layout.vocab_size)), np.float32)
        self._results: Results = {
            "logits": self._logits[:, : layout.vocab_size],
            "tokens": pinned((outputs, 1 + MAX_LOGPROBS), np.int32),
            "logprobs": pinned((outputs, 1 + MAX_LOGPROBS), np.float32),
        }
        self._launches = Launches(layout, base, pages, self._stream, self._results)
        self._graphs: dict[
            batch.Shape, Callable[[], None]
        ] = {}  # of decoding: at most one for each count of rows
        for source in self._launches.sources.values():
            compiled(source)
        for frequencies in layout.frequencies:
            values = np.array(frequencies)
            self._stream.copy(base + layout.places[frequencies], values.ctypes.data, values.nbytes)
            self._stream.finish()

    def run(self, chunks: Sequence[Chunk]) -> Results:
        """The next step overwrites them. Logits come back only if a chunk has outputs and no sampling."""
        shape = self._send(chunks)
        if shape.tiles:
            self._queue(shape)
        else:
            if shape not in self._graphs:
                self._graphs[shape] = self._stream.record(partial(self._queue, shape))
            self._graphs[shape]()
        if any(chunk.outputs and not chunk.sampling for chunk in chunks):
            logits = self._launches.address(self._layout.program.results["logits"])
            self._stream.copy(self._logits.ctypes.data, logits, self._logits[: shape.outputs].nbytes)
        self._stream.finish()
        return self._results

    def trace(self, chunks: Sequence[Chunk]) -> Iterator[tuple[Op, NDArray[np.float32] | None]]:
        """Run a step an op at a time, yielding each with its `out`, if it has one, as [rows, width].

        The rows of chunks that want every output come first.
        """
        shape = self._send(chunks)
        for op in self._layout.program.ops:
            self._launches.queue(op, shape)
            yield op, self._read(op.out, shape[op.rows]) if "out" in op.writes else None
        self._stream.finish()

    def close(self) -> None:
        self._graphs.clear()
        self.memory.free()

    def _send(self, chunks: Sequence[Chunk]) -> batch.Shape:
        shape, data = batch.pack(chunks)
        self._step.data[: len(data)] = data
        self._stream.copy(
            self.memory.address + self._layout.places["step"], self._step.ctypes.data, len(data)
        )
        return shape

    def _queue(self, shape: batch.Shape) -> None:
        for op in self._layout.program.ops:
            self._launches.queue(op, shape)

    def _read(self, tensor: Tensor, rows: int) -> NDArray[np.float32]:
        values = np.empty((rows, padded(tensor.buffer.width)), DTYPES[self._layout.format_of(tensor.buffer)])
        self._stream.copy(values.ctypes.data, self._launches.address(tensor), values.nbytes)
        self._stream.finish()
        return values[:, : tensor.buffer.width].astype(np.float32)
