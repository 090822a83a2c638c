"""Rounding to MXFP8 and HiF8. Each takes fp32, and returns in fp32 exactly what its codes stand for."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

MX_BLOCK = 32
_EXPONENT = 0x7F800000  # of an fp32, above its 23 bits of mantissa


class Element(NamedTuple):
    """Its largest value is 1.75 * 2**most_exponent."""

    mantissa_bits: int
    least_exponent: int  # of a normal value
    most_exponent: int


ELEMENTS = {"e4m3": Element(3, -6, 8), "e5m2": Element(2, -14, 15)}


def mx_scales(peaks: Tensor, element: Element, round_up: bool) -> Tensor:
    """The E8M0 scales of blocks with these largest magnitudes."""
    carry = 0x1FFFFF if round_up else 0  # into the exponent, from any mantissa above 1.75
    bits = peaks.view(torch.int32) + (carry - (element.most_exponent << 23))
    return bits.clamp_min_(0).bitwise_and_(_EXPONENT).view(torch.float32).clamp_min_(2.0**-127)


def round_mx(x: Tensor, axis: int, element: Element, round_up: bool) -> Tensor:
    """Of a matrix, in blocks along `axis`. The last block may be short."""
    length = x.shape[axis]
    if short := -length % MX_BLOCK:
        x = pad(x, (0, short) if axis else (0, 0, 0, short))
    blocks = x.unflatten(axis, (x.shape[axis] // MX_BLOCK, MX_BLOCK))
    spare = blocks.abs()
    scales = mx_scales(spare.amax(axis + 1, keepdim=True), element, round_up)
    largest = 1.75 * 2.0**element.most_exponent
    y = (blocks * scales.reciprocal()).clamp_(-largest, largest)
    # Adding a number whose last place is the element's makes fp32's own rounding do the work: ties to even.
    torch.bitwise_and(y.view(torch.int32), _EXPONENT, out=spare.view(torch.int32))
    spare.clamp_min_(2.0**element.least_exponent)
    shift = 1.5 * 2.0 ** (23 - element.mantissa_bits)
    y.add_(spare, alpha=shift).sub_(spare, alpha=shift).mul_(scales)
    return y.flatten(axis, axis + 1).narrow(axis, 0, length)


def round_hif8(x: Tensor) -> Tensor:
    """Ties go away from zero, and finite values saturate at 32,768."""
    tops = (x.reshape(-1).view(torch.int32) >> 19).bitwise_and_(0x1FFF)
    return _hif8_table(x.device).index_select(0, tops).view(x.shape)


@cache
def _hif8_table(device: torch.device) -> Tensor:
    """By the top 13 bits of an fp32. A tie has at most four bits of mantissa, so the rest never matter."""
    magnitudes = [0.0, *(2.0**exponent for exponent in range(-22, -15))]
    for exponent in range(-15, 16):
        steps = 8 if abs(exponent) < 4 else 4 if abs(exponent) < 8 else 2
        magnitudes += [2.0**exponent * (1 + step / steps) for step in range(steps)]
    values = torch.tensor(magnitudes[:-1])  # the last code is infinity's
    inputs = (torch.arange(1 << 12, dtype=torch.int32) << 19).view(torch.float32)
    nearest = values[torch.bucketize(inputs, (values[:-1] + values[1:]) / 2, right=True)]
    half = nearest.where(inputs.isfinite(), inputs)
    return torch.cat([half, -half]).to(device)
