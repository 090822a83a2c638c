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

STRIP, GROUP, DEPTH_UNIT, RUN = 16, 128, 64, 32
WEIGHT_NORM, ACTIVATION_NORM, NORM_ROUNDING = 207, 158, 2
MOST_MULTIPLIER = 4096
# Relative to a group's peak: 11 roundings in rotating and scaling, of terms that sum to sqrt(128) at most.
ROTATION_ERROR = 12 * U * np.sqrt(GROUP)
SCALE_ERROR = 4 * ROTATION_ERROR  # a norm of 16 such errors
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


def over_groups(reduce, x):
    """In each column, `reduce` of its group."""
    return np.hstack([np.broadcast_to(reduce(g, axis=1, keepdims=True), g.shape) for g in groups(x)])


def over_halves(reduce, x):
    """In each column, `reduce` of its half: the columns 0, 1 or the columns 2, 3 modulo 4, in a run."""
    runs = x.reshape(len(x), -1, RUN // 4, 2, 2)
    return np.broadcast_to(reduce(runs, axis=(2, 4), keepdims=True), runs.shape).reshape(x.shape)


def half_norms(x):
    return np.sqrt(over_halves(np.sum, x.astype(np.float64) ** 2))


def unpack(packed, format, outputs, width):
    """The values of a packed matrix, with its padding, and the scale of each."""
    rows, depth = outputs + -outputs % STRIP, width + -width % DEPTH_UNIT
    scales_bytes = 64 * -(-depth // (2 * GROUP)) if format == "int8" else 0
    assert (
        len(packed)
        == rows * depth * np.dtype(FLOATS.get(format, np.uint8)).itemsize + rows // STRIP * scales_bytes
    )
    scales, words = np.split(packed.reshape(rows // STRIP, -1), [scales_bytes], axis=1)

    def by_output(strips, dtype):
        columns = strips.copy().view(dtype).reshape(len(strips), -1, STRIP)
        return np.ascontiguousarray(columns.transpose(0, 2, 1)).reshape(rows, -1)

    words = by_output(words, np.uint32)
    if format != "int8":
        return words.view(FLOATS[format]).astype(np.float64), np.ones((rows, depth))
    scales = by_output(scales, bfloat16).astype(np.float64)
    return words.view(np.uint8) - 128.0, scales.repeat(GROUP, axis=1)[:, :depth]


def held(core, format, w):
    """The weights that products really use: rounded, padded and, for int8, rotated."""
    values, scales = unpack(pack(core, format, lambda rig: [rig.block(w)]), format, *w.shape)
    return (values * scales)[: len(w)]


def identity(format, width):
    """The weights that are held as an identity matrix, for a width of whole depth units."""
    matrix = np.eye(width, dtype=np.float32)
    for start in range(0, width if format == "int8" else 0, GROUP):
        block = matrix[start : start + GROUP, start : start + GROUP]
        block[:] = _rotation(len(block)).T
    return matrix


def operand(core, format, x):
    """The activations that products really use, whatever their encoding: their product with an identity.

    It has one term a sum, so nothing can saturate. It is exact for floats, and within 3 U for int8.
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
    # Integer sums are exact. So int8 rounds once a group, to convert and to scale a sum, and three times in
    # `operand`; floats round once a term and once for its product. Then come the op's factor and a spare.
    roundings = (len(groups(x)) + 5 if format == "int8" else x.shape[1] + 1) + 2
    return x @ w.T, roundings * (U * abs(x) @ abs(w).T + TINY)


def weight_steps(rotated, error):
    """Each weight's step, if it is off by this relative error before it is rounded up to bf16."""
    least = np.maximum(abs(rotated) / 127 + LEAST_SCALE, half_norms(rotated) / (WEIGHT_NORM - NORM_ROUNDING))
    fraction, exponent = np.frexp(over_groups(np.max, least) * (1 + error))
    return np.ldexp(np.ceil(fraction * 256) / 256, exponent)


def activation_steps(core, rotated):
    """The most that the scale of each activation may be."""
    if "avx2" not in core.__name__:
        return over_groups(np.max, abs(rotated)) / 127 + LEAST_SCALE
    pairs = abs(rotated[:, ::2] + rotated[:, 1::2]).repeat(2, axis=1)
    peaks = over_halves(np.max, np.maximum(abs(rotated), pairs))
    least = np.maximum(peaks / 127, half_norms(rotated) / (ACTIVATION_NORM - NORM_ROUNDING)) + LEAST_SCALE
    return least + 1.01 * over_groups(np.max, least) / MOST_MULTIPLIER  # a multiplier is rounded up


def int8_error(rotated, steps):
    """How far from these values their int8 form may be."""
    return steps / 2 + ROTATION_ERROR * over_groups(np.max, abs(rotated))


def weight_error(rotated):
    """The same for weights, whose scale is then fitted to <x, x> / <x, bytes> and rounded to bf16."""
    error = int8_error(rotated, weight_steps(rotated, SCALE_ERROR))
    drift = over_groups(np.sum, abs(rotated) * error) / (over_groups(np.sum, rotated**2) + 1e-300)
    drift = np.minimum(drift, 0.5)  # more only in groups below the least scale, which are not fitted
    return error + (abs(rotated) + error) * ((1 + U_BF16) / (1 - drift) - 1)


def _rounding_up():
    """Halves at the weights' and the activations' norm, for a scale of 1, that rounding lengthens most."""
    return np.array([[51.51] * 11 + [50.51] * 4 + [51.3], [38.51] * 8 + [39.51] * 7 + [39.2]])


def extremes(rng, width):
    """Rows that are extreme before rotation, and rows that become so after it.

    Most repeat one run, so that every run of a group has the largest multiplier.
    """
    words = np.stack(np.meshgrid(*[[-1, 0, 1]] * 4), axis=-1).reshape(-1, 4)  # constant and zero among them
    filled = [np.tile(word, 8) * (np.arange(RUN) < 4 * count) for word in words for count in (1, 2, 3, 4, 8)]
    uneven = rng.choice([-1, -0.5, 0, 0.5, 1], (40, RUN))
    longest = np.tile(_rounding_up().reshape(-1, 8, 2), 2).reshape(-1, RUN)
    runs = np.tile(np.vstack([filled, uneven, -uneven, longest, -longest]), width // RUN)
    # Halves of unlike sizes, down to the least multiplier.
    levels = rng.choice([1, 0.3, 0.01, 1.5 / MOST_MULTIPLIER, 1e-6], (16, width // RUN, 1, 2, 1))
    unlike = (levels * runs[-4:].repeat(4, axis=0).reshape(16, -1, 8, 2, 2)).reshape(16, width)
    spikes = np.eye(width)[[0, 1, width // 2, -1]]
    plain = np.vstack([spikes, -spikes, np.ones(width), -np.ones(width), np.resize(SIGNS, width)])
    sizes = np.float32([[1e-30], [1e-19], [1e15]])
    rows = np.vstack([unrotate(runs), unrotate(unlike), unrotate(plain), plain]).astype(np.float32)
    return np.vstack([rows, sizes * normal(rng, 3, width), sizes * rows[0], sizes * rows[-1]])
