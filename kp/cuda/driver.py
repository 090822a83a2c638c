"""The GPU itself: its memory, streams, kernels and cuBLAS. It is the first in CUDA_VISIBLE_DEVICES."""

import ctypes
import struct
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import cupy
import numpy as np
from cuda.bindings import driver
from cuda.pathfinder import DynamicLibNotFoundError
from cupy.cuda import runtime
from numpy.typing import NDArray
from nvmath import CudaDataType
from nvmath.bindings import cublas

from kp.cuda.source import Source
from kp.errors import KpError, WorkerError
from kp.ops import Format

_OLDEST = 8  # Ampere, the first with bf16 and tf32 in its matrix units
_OVERLAPPING = 9  # Hopper, whose kernels may start before the last has ended
_TYPES = {"fp32": CudaDataType.CUDA_R_32F, "fp16": CudaDataType.CUDA_R_16F, "bf16": CudaDataType.CUDA_R_16BF}
_ANY_ALGORITHM = -1
_FAILURES = runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError, cublas.cuBLASError

Argument = int | float | bytes  # an address or a count; a C float; a struct


class Card(NamedTuple):
    name: str
    generation: int
    free_bytes: int


class Strided(NamedTuple):
    address: int
    stride: int  # in values
    format: Format


def find_card() -> Card:
    try:
        runtime.setDevice(0)
        facts = runtime.getDeviceProperties(0)
        card = Card(facts["name"].decode(), facts["major"], runtime.memGetInfo()[0])
    except _FAILURES as error:
        raise KpError(
            f"device is 'cuda', but no NVIDIA GPU can be used ({error}); check `nvidia-smi`, which must show "
            "CUDA 13 or newer, and CUDA_VISIBLE_DEVICES, or use device 'cpu'."
        ) from None
    if card.generation < _OLDEST:
        raise KpError(f"the {card.name} is older than Ampere, which kp's kernels need; use device 'cpu'.")
    return card


@contextmanager
def on_gpu() -> Iterator[None]:
    """Around work on any thread."""
    try:
        runtime.setDevice(0)
        yield
    except _FAILURES as error:
        raise WorkerError(
            f"the GPU failed ({error}); check `nvidia-smi`, and start the program again."
        ) from None
    except DynamicLibNotFoundError:
        raise KpError("CUDA's libraries are missing; run `pip install '.[cuda]'` in kp's folder.") from None


class Allocation:
    """Zeroed memory of the GPU's, outside any pool: it goes back when it is freed or dropped."""

    def __init__(self, size_bytes: int) -> None:
        self.address: int = runtime.malloc(size_bytes)
        self.free = weakref.finalize(self, runtime.free, self.address)
        self.free.atexit = False
        runtime.memset(self.address, 0, size_bytes)
        runtime.streamSynchronize(0)


def pinned(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """Memory of the host's that kernels can read and write, at the same address."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size, runtime.hostAllocMapped), 0)
    return np.frombuffer(memory, dtype, int(np.prod(shape))).reshape(shape)


@cache
def compiled(source: Source) -> Any:
    """CuPy keeps the result on disk."""
    module = cupy.RawModule(code=source.text, options=("--std=c++17",))
    module.compile()
    return module


@cache
def _function(source: Source, name: str) -> Any:
    return driver.CUfunction(compiled(source).get_function(name).kernel.ptr)


class Stream:
    """A queue of work, for one thread at a time."""

    def __init__(self) -> None:
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._config = driver.CUlaunchConfig()  # CuPy's own launches cannot ask for the overlap
        self._config.hStream = self._stream.ptr
        self._config.gridDimZ = self._config.blockDimY = self._config.blockDimZ = 1
        if int(cupy.cuda.Device(0).compute_capability) // 10 >= _OVERLAPPING:
            overlap = driver.CUlaunchAttribute()
            overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            self._config.attrs, self._config.numAttrs = [overlap], 1

    def launch(
        self, source: Source, name: str, grid: tuple[int, int], threads: int, *arguments: Argument
    ) -> None:
        """An integer serves for a parameter of 4 bytes or of 8, both ends being little-endian."""
        values = [
            value
            if isinstance(value, bytes)
            else struct.pack("f" if isinstance(value, float) else "q", value)
            for value in arguments
        ]
        pointers = (ctypes.c_char_p * len(values))(*values)
        config = self._config
        config.gridDimX, config.gridDimY, config.blockDimX = *grid, threads
        [status] = driver.cuLaunchKernelEx(config, _function(source, name), ctypes.addressof(pointers), 0)
        if status:
            raise cupy.cuda.driver.CUDADriverError(int(status))

    def copy(self, to: int, source: int, size_bytes: int) -> None:
        runtime.memcpyAsync(to, source, size_bytes, runtime.memcpyDefault, self._stream.ptr)

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """What `work` queues is not run, but made a graph. The result queues that."""
        self._stream.begin_capture()
        try:
            work()
        finally:
            graph = self._stream.end_capture()
        return lambda: graph.launch(self._stream)

    def finish(self) -> None:
        self._stream.synchronize()

    def seconds(self, work: Callable[[], None]) -> float:
        """What `work` queues, by the GPU's own clock."""
        start = self._stream.record()
        work()
        (end := self._stream.record()).synchronize()
        return float(cupy.cuda.get_elapsed_time(start, end)) / 1e3


class BlasStream(Stream):
    def __init__(self, workspace: int, workspace_bytes: int) -> None:
        super().__init__()
        self._handle = cublas.create()
        weakref.finalize(self, cublas.destroy, self._handle).atexit = False
        cublas.set_stream(self._handle, self._stream.ptr)
        cublas.set_workspace(self._handle, workspace, workspace_bytes)

    def multiply(
        self, x: Strided, weights: Strided, out: Strided, rows: int, outputs: int, factor: float, add: bool
    ) -> None:
        """out[rows, outputs] = factor * x times the weights transposed, summed in fp32, or `add` that."""
        a, b, c = ((one.address, _TYPES[one.format], one.stride) for one in (weights, x, out))
        alpha, beta = ctypes.c_float(factor), ctypes.c_float(add)
        forms = self._handle, cublas.Operation.T, cublas.Operation.N, outputs, rows, weights.stride
        terms = ctypes.addressof(alpha), *a, *b, ctypes.addressof(beta), *c
        cublas.gemm_ex(*forms, *terms, cublas.ComputeType.COMPUTE_32F, _ANY_ALGORITHM)
