"""Number formats and products in float64, written from the kernels' documentation.

Error bounds are first order in U. Counts of roundings include one to spare for the higher orders.
"""

from functools import cache

import numpy as np
from kernel_rig import multiply, pack
from ml_dtypes import bfloat16

U = 2.0**-24  # the relative error of one fp32 rounding
U_BF16 = 2.0**-8
TINY = 2.0**-126  # the absolute error of one underflow
FLOATS = {"bf16": bfloat16, "fp16": np.float16, "fp32": np.float32}

STRIP, GROUP, DEPTH_UNIT = 16, 128, 64
WEIGHT_NORM, ACTIVATION_NORM = 208, 157
LEAST_SCALE = 1e-20
SIGNS = np.array([1 - 2 * (0x13198A2E03707344_243F6A8885A308D3 >> bit & 1) for bit in range(GROUP)])


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def assert_within(actual, expected, bound):
    """Fails on NaN too."""
    assert actual.shape == expected.shape
    error, bound = np.broadcast_arrays(abs(actual.astype(np.float64) - expected), bound)
    if len(wrong := np.argwhere(~(error <= bound))):
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{len(wrong)} of {error.size} are wrong; at {at}, "
            f"{actual[at]} is not within {bound[at]:.3g} of {expected[at]}"
        )


def exp_error(x):
    """The relative error that v_exp promises, with the rounding of its argument."""
    return 3e-7 + (1e-7 + U) * abs(x)


def padded(x):
    return np.pad(x, [(0, 0), (0, -x.shape[1] % DEPTH_UNIT)])


@cache
def _rotation(size):
    hadamard = np.ones((1, 1))
    while len(hadamard) < size:
        hadamard = np.kron([[1, 1], [1, -1]], hadamard)
    return SIGNS[:size, None] * hadamard / np.sqrt(size)


def groups(x):
    return np.split(x, range(GROUP, x.shape[1], GROUP), axis=1)


def rotate(x):
    return np.hstack([group @ _rotation(group.shape[1]) for group in groups(padded(x))])


def unrotate(x):
    return np.hstack([group @ _rotation(group.shape[1]).T for group in groups(x)]).astype(np.float32)


def octet_norms(x):
    """[rows, runs, 2]: of the columns 0, 1 and the columns 2, 3 modulo 4, in each run of 16."""
    return np.sqrt((x.astype(np.float64).reshape(len(x), -1, 4, 2, 2) ** 2).sum(axis=(2, 4)))


def unpack(packed, format, outputs, width):
    """(values, scales) of a packed matrix, with its padding."""
    rows, depth = outputs + -outputs % STRIP, width + -width % DEPTH_UNIT
    size = rows * depth * np.dtype(FLOATS.get(format, np.uint8)).itemsize
    words = packed[:size].view(np.uint32).reshape(rows // STRIP, -1, STRIP)
    words = np.ascontiguousarray(words.transpose(0, 2, 1)).reshape(rows, -1)
    if format != "int8":
        assert len(packed) == size
        return words.view(FLOATS[format]).astype(np.float64), np.ones(rows)
    assert len(packed) == size + 4 * rows
    return words.view(np.uint8) - 128.0, packed[size:].view(np.float32).astype(np.float64)


def held(core, format, w):
    """The weights that products really use: rounded, padded and, for int8, rotated."""
    values, scales = unpack(pack(core, format, lambda rig: [rig.block(w)]), format, *w.shape)
    return (values * scales[:, None])[: len(w)]


def identity(format, width):
    """The weights that are held as an identity matrix, for a width of whole depth units."""
    return unrotate(np.eye(width)) if format == "int8" else np.eye(width, dtype=np.float32)


def operand(core, format, x):
    """The activations that products really use, whatever their encoding: their product with an identity.

    It has one term a sum, so nothing can saturate. It is exact for floats, and within 2 U for int8.
    """
    x = padded(x)
    return multiply(core, format, x, identity(format, x.shape[1])) / _diagonal(core, format, x.shape[1])


@cache
def _diagonal(core, format, width):
    matrix = held(core, format, identity(format, width))
    assert np.count_nonzero(matrix) == width
    return matrix.diagonal().copy()


@cache
def rounds_to_bf16(core):
    """Whether activations that meet bf16 are rounded to it."""
    return operand(core, "bf16", np.float32([[1 + 2.0**-12]]))[0, 0] == 1


def product(core, format, x, w):
    """x times w transposed from the decoded operands, and how far fp32 arithmetic may be from that."""
    x, w = operand(core, format, x), held(core, format, w)
    # Integer sums are exact. So int8 rounds once a group, twice in `operand`, and once for each scale;
    # floats round once a term and once for its product. Then come the op's factor and the one to spare.
    roundings = (len(groups(x)) + 4 if format == "int8" else x.shape[1] + 1) + 2
    return x @ w.T, roundings * (U * abs(x) @ abs(w).T + TINY)


def int8_error(rotated, norm):
    """How far from these values, which share a scale in each row, their int8 form may be.

    A step is at most peak / 127, twice that where pairs are limited, or an octet's norm over the limit
    less 1.5. The last is the largest: up to sqrt(8) peaks. The error is half a step, and the rotation's
    and the scaling's 11 roundings of terms that sum to at most sqrt(128) peaks.
    """
    peak = abs(rotated).max(axis=1, keepdims=True)
    step = peak * np.sqrt(8) / (norm - 1.5) + LEAST_SCALE
    return np.broadcast_to(step / 2 + 12 * U * np.sqrt(GROUP) * peak, rotated.shape)


def activation_error(rotated):
    return np.hstack([int8_error(group, ACTIVATION_NORM) for group in groups(rotated)])


def extremes(rng, width):
    """Rows that are extreme before rotation, and rows that become so after it."""
    words = np.stack(np.meshgrid(*[[-1, 0, 1]] * 4), axis=-1).reshape(-1, 4)  # constant and zero among them
    filled = [np.tile(word, 4) * (np.arange(16) < 4 * count) for word in words for count in (1, 2, 3, 4)]
    uneven = rng.choice([-1, -0.5, 0, 0.5, 1], (40, 16))
    runs = np.vstack([filled, uneven, -uneven])
    spikes = np.eye(width)[[0, 1, width // 2, -1]]
    plain = np.vstack([spikes, -spikes, np.ones(width), -np.ones(width), np.resize(SIGNS, width)])
    sizes = np.float32([[1e-30], [1e-19], [1e15]])
    rows = np.vstack([unrotate(np.tile(runs, width // 16)), unrotate(plain), plain]).astype(np.float32)
    return np.vstack([rows, sizes * normal(rng, 3, width), sizes * rows[0], sizes * rows[-1]])
