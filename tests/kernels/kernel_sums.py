"""An int8 product of seeded bytes, set up so that its integer sums can be read back."""

import numpy as np
from kernel_reference import GROUP, SIGNS, STRIP
from kernel_rig import Rig, chunk, write
from ml_dtypes import bfloat16

ROWS = [*range(1, 8), 16, 33, 70]  # every register tile, and whole and ragged tiles of the matrix units
OUTPUTS, WIDTH = 5 * STRIP, 3 * GROUP


def _rotating_to(values):
    """Activations that the rotation turns into values / sqrt(GROUP), with no rounding before that factor."""
    bits = np.arange(GROUP)
    hadamard = (-1) ** np.bitwise_count(bits[:, None] & bits).astype(int)
    return np.float32(values.reshape(-1, GROUP) @ hadamard * SIGNS / GROUP).reshape(values.shape)


def _packed_with_unit_scales(values):
    words = (values + 128).astype(np.uint8).reshape(-1, STRIP, WIDTH // 4, 4).transpose(0, 2, 1, 3)
    scales = np.ones((len(words), -(-WIDTH // (2 * GROUP)) * 2 * STRIP), bfloat16)
    return np.hstack([scales.view(np.uint8), words.reshape(len(words), -1)]).ravel()


def integer_sums(core, bounded):
    """The kernels' sums and NumPy's, for each count of ROWS in turn. `bounded` keeps within AVX2's norms."""
    rng, (x_most, w_most) = np.random.default_rng(0), (23, 51) if bounded else (127, 127)
    x = rng.integers(-x_most, x_most + 1, (max(ROWS), WIDTH))
    w = rng.integers(-w_most, w_most + 1, (OUTPUTS, WIDTH))
    x[:, ::32], x[:, 1::32], x[:, 2::32], x[:, 3::32] = 127, 0, -127, 0  # so every half has the same scale
    step = np.float64(GROUP) ** -0.5 * (4097 / 4096 if "avx2" in core.__name__ else 1)  # it rounds scales up
    rig = Rig(core, "int8")
    source, activations, sums = rig.new(WIDTH), _rotating_to(x), []
    out = rig.keep(rig.program.linear("product", source, [rig.block(np.zeros(w.shape, np.float32))]))
    with rig.start(len(x)) as executor:
        rig.packed(rig.layout.weights[0])[:] = _packed_with_unit_scales(w)
        for rows in ROWS:
            write(executor, source, activations[-rows:])
            executor.run([chunk(core, rows)])
            # Sums stay below 2^19, so a dozen fp32 roundings leave them nearest to the same integer.
            sums.append(np.round(executor.view(out)[:rows, 0] / step))
    exact = x @ w.T
    return np.vstack(sums), np.vstack([exact[-rows:] for rows in ROWS])
