"""The trainer's codecs against three libraries, and its products against NumPy in float64."""

import ml_dtypes
import numpy as np
import pytest
import torch
from en_dtypes import hifloat8
from numpy.testing import assert_allclose, assert_array_equal
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

from kp.train.codecs import ELEMENTS, mx_scales, round_hif8, round_mx
from kp.train.products import Linear, refresh_peaks, share_peaks
from kp.train.settings import Precision

NUMPY = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
TORCH = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
RULES = pytest.mark.parametrize("round_up", [False, True])


def probes(dtype):
    """Every finite code, every tie between two, and the fp32 on either side of each."""
    values = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
    values = np.unique(values[np.isfinite(values)])
    exact = np.concatenate([values, (values[1:] + values[:-1]) / 2])
    return np.concatenate([exact, np.nextafter(exact, np.inf), np.nextafter(exact, -np.inf)])


def mx_reference(x, axis, element="e4m3", round_up=True):
    """From the formulas in float64, with ml_dtypes for the elements and the scales."""
    x, largest = np.float64(x).swapaxes(axis, 1), float(ml_dtypes.finfo(NUMPY[element]).max)
    peaks = np.maximum.reduceat(abs(x), range(0, x.shape[1], 32), axis=1).clip(1e-300)
    exponents = np.ceil(np.log2(peaks / largest)) if round_up else np.log2(peaks) // 1 - np.log2(largest) // 1
    scales = np.exp2(exponents.clip(-127, 127)).astype(ml_dtypes.float8_e8m0fnu).astype(np.float64)
    scales = scales.repeat(32, 1)[:, : x.shape[1]]
    codes = np.float32(x / scales).clip(-largest, largest).astype(NUMPY[element])
    return (codes.astype(np.float64) * scales).swapaxes(axis, 1)


def hif8_reference(x, top, peak=None):
    scale = np.float32(abs(x).max() if peak is None else peak) / np.float32(top)
    return (x / scale).clip(-32768, 32768).astype(hifloat8).astype(np.float64) * scale


@RULES
@pytest.mark.parametrize("element", ELEMENTS)
def test_mxfp8_rounds_every_code_and_tie_under_every_scale(element, round_up):
    values, largest = probes(NUMPY[element]), np.float32(ml_dtypes.finfo(NUMPY[element]).max)
    rows = np.resize(values[abs(values) <= largest], (50, 31))
    blocks = np.column_stack([rows, np.full(len(rows), largest)])  # which makes each block's scale 1
    exponents = np.arange(-127, 128 - ELEMENTS[element].most_exponent)
    x = torch.from_numpy(np.ldexp(blocks, exponents[:, None, None]).reshape(-1, 32))

    ours = round_mx(x, 1, ELEMENTS[element], round_up)

    assert_array_equal(ours, mx_reference(x.numpy(), 1, element, round_up))
    assert_array_equal(round_mx(x.T.contiguous(), 0, ELEMENTS[element], round_up).T, ours)
    scales, codes = to_mx(x, TORCH[element], 32, ScaleCalculationMode["RCEIL" if round_up else "FLOOR"])
    assert_array_equal(scales.view(torch.uint8)[::50, 0], exponents + 127)
    # torchao does not divide by the smallest scale, 2**-127, since it is subnormal in fp32.
    assert_array_equal(ours[50:], (codes.float() * scales.float())[50:])


@RULES
@pytest.mark.parametrize("element", ELEMENTS)
def test_mxfp8_scales_of_every_bf16_peak_are_torchaos(element, round_up):
    peaks = (torch.arange(0x7F80, dtype=torch.int32) << 16).view(torch.float32)[:, None]
    x = peaks * torch.linspace(-1, 0.99, 32)
    scales, _ = to_mx(x, TORCH[element], 32, ScaleCalculationMode["RCEIL" if round_up else "FLOOR"])
    assert_array_equal(mx_scales(peaks, ELEMENTS[element], round_up), scales.float())
    below_overflow = x[:0x7F00]
    expected = mx_reference(below_overflow.numpy(), 1, element, round_up)
    assert_array_equal(round_mx(below_overflow, 1, ELEMENTS[element], round_up), expected)


def test_the_floor_rule_clips_and_the_other_never_does():
    x = torch.tensor([[448.0], [np.nextafter(np.float32(448), 500)], [500.0]])
    assert round_mx(x, 1, ELEMENTS["e4m3"], False).flatten().tolist() == [448, 448, 448]
    assert round_mx(x, 1, ELEMENTS["e4m3"], True).flatten().tolist() == [448, 448, 512]
    assert mx_scales(x, ELEMENTS["e4m3"], True).flatten().tolist() == [1, 2, 2]


def test_hif8_rounds_every_code_and_tie():
    bits = np.random.default_rng(0).integers(2**32, size=200_000, dtype=np.uint32).view(np.float32)
    x = np.concatenate([probes(hifloat8), bits[abs(bits) < 40960]])
    ours = round_hif8(torch.from_numpy(x))
    assert_array_equal(ours, x.astype(hifloat8).astype(np.float32))
    assert len(np.unique(ours)) == 253  # the other codes are NaN and the infinities


def test_finite_values_saturate_and_others_are_not_hidden():
    x = torch.tensor([40960, -3e38, torch.inf, -torch.inf, torch.nan])
    assert_array_equal(round_hif8(x), [32768, -32768, np.inf, -np.inf, np.nan])
    assert not round_mx(x[2:, None], 1, ELEMENTS["e4m3"], False).isfinite().any()


def run_linear(layer, x, gradient):
    x, layer.weight.grad = torch.tensor(x, requires_grad=True), None
    (y := layer(x)).backward(torch.tensor(gradient))
    return y.detach(), x.grad, layer.weight.grad


def assert_products(actual, x, weight, gradient, rounded):
    """`rounded` takes an operand, the axis that is summed over, and whether it is a gradient."""
    pairs = [
        (rounded(x, 1, False), rounded(weight, 1, False).T),
        (rounded(gradient, 1, True), rounded(weight, 0, False)),
        (rounded(gradient, 0, True).T, rounded(x, 0, False)),
    ]
    for product, (left, right) in zip(actual, pairs, strict=True):
        # A few fp32 roundings. One operand in the wrong format or axis is a thousand times that.
        assert (abs(product.numpy() - left @ right) <= 1e-6 * (abs(left) @ abs(right))).all()


def operands(seed=0):
    """No side is a whole number of blocks, and the magnitudes vary enough for scales to matter."""
    draw = np.random.default_rng(seed).standard_normal
    return [np.float32(draw(shape) * np.exp(3 * draw(shape))) for shape in ((45, 70), (33, 70), (45, 33))]


@pytest.mark.parametrize(
    ("precision", "rounded"),
    [
        (Precision("bf16"), lambda x, *_: x.astype(ml_dtypes.bfloat16).astype(np.float64)),
        (Precision("mxfp8"), lambda x, axis, _: mx_reference(x, axis)),
        (
            Precision("mxfp8", "floor", "e5m2"),
            lambda x, axis, gradient: mx_reference(x, axis, "e5m2" if gradient else "e4m3", False),
        ),
        (
            Precision("hif8", scaling="current"),
            lambda x, _, gradient: hif8_reference(x, 224 if gradient else 15),
        ),
    ],
)
def test_all_three_products_take_rounded_operands(precision, rounded):
    x, weight, gradient = operands()
    layer = Linear(torch.nn.Parameter(torch.tensor(weight)), precision)
    assert_products(run_linear(layer, x, gradient), x, weight, gradient, rounded)
    assert_array_equal(layer.weight.detach(), weight)
    assert not run_linear(layer, x[:0], gradient[:0])[2].any()  # an expert without tokens


def test_delayed_scales_come_from_before_the_last_refresh():
    (x, weight, gradient), (later_x, _, later_gradient) = operands(), operands(1)
    layer = Linear(torch.nn.Parameter(torch.tensor(weight)), Precision("hif8"))
    peaks = share_peaks(layer, torch.device("cpu"))
    run_linear(layer, x, gradient)
    run_linear(layer, x / 3, gradient / 3)
    refresh_peaks(peaks)
    refresh_peaks(peaks)  # with nothing seen, the scales stay
    earlier = {operand.shape: abs(operand).max() for operand in (x, weight, gradient)}
    later_x *= 1e4  # so some of it saturates

    def rounded(operand, _, is_gradient):
        return hif8_reference(operand, 224 if is_gradient else 15, earlier[operand.shape])

    assert_products(run_linear(layer, later_x, later_gradient), later_x, weight, later_gradient, rounded)
    layer.eval()(torch.tensor(later_x * 9))  # held-out text leaves no trace
    refresh_peaks(peaks)
    assert_allclose(peaks[0, 0], [abs(operand).max() for operand in (later_x, weight, later_gradient)])
