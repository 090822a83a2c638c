"""What the GPU can do at best: the bandwidth of a copy, and the rate of cuBLAS on large square matrices."""

from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np

from kp.cpu.load import DTYPES
from kp.cuda.driver import Allocation, BlasStream, Strided
from kp.cuda.layout import WORKSPACE_BYTES
from kp.engine.cost import Limits
from kp.ops import Format

_SIDE = 8192
_MATRIX_BYTES = 4 * _SIDE**2
PROBE_BYTES = 4 * _MATRIX_BYTES + WORKSPACE_BYTES
_TURNS = 5


def measure_limits() -> Limits:
    """It allocates PROBE_BYTES for the while. int8 is stored only, and multiplied as bf16."""
    memory = Allocation(PROBE_BYTES)
    x, weights, out, _, workspace = range(memory.address, memory.address + PROBE_BYTES, _MATRIX_BYTES)
    stream = BlasStream(workspace, WORKSPACE_BYTES)

    def seconds(work: Callable[[], None], repeats: int) -> float:
        def repeated() -> None:
            for _ in range(repeats):
                work()

        return median(stream.seconds(repeated) for _ in range(_TURNS)) / repeats

    def matrix_rate(format: Format) -> float:
        # Zeros would draw less power, and so run at a higher clock than real values do.
        noise = np.random.default_rng(0).standard_normal(_SIDE**2 // 64, np.float32).astype(DTYPES[format])
        for start in (x, weights):
            for part in range(64):
                stream.copy(start + part * noise.nbytes, noise.ctypes.data, noise.nbytes)
        a, b, c = (Strided(address, _SIDE, format) for address in (x, weights, out))
        product = partial(stream.multiply, a, b, c, _SIDE, _SIDE, 1.0, False)
        return 2 * _SIDE**3 / seconds(product, 1 if format == "fp32" else 4)

    fp16, bf16, fp32 = matrix_rate("fp16"), matrix_rate("bf16"), matrix_rate("fp32")
    moved = (
        4 * _MATRIX_BYTES / seconds(partial(stream.copy, out, x, 2 * _MATRIX_BYTES), 16)
    )  # read and written
    return Limits(moved, bf16, bf16, fp32, fp16)
