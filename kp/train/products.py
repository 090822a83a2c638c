"""Linear layers whose three products take rounded operands and sum in fp32, over fp32 master weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kp.train.codecs import ELEMENTS, round_hif8, round_mx
from kp.train.settings import Precision

INPUT, WEIGHT, GRADIENT = range(3)  # an operand's role
_HIF8_PEAKS = 15.0, 15.0, 224.0  # where each role's largest magnitude goes; HiF8 is finest around 1
_KEPT_IN_BF16 = ("lm_head", "eh_proj", "weights_proj")  # as in DeepSeek's FP8 checkpoints


class Operand(NamedTuple):
    values: Tensor
    scale: Tensor | None = None  # of the whole tensor; it multiplies the product


class Linear(nn.Module):
    peaks: Tensor  # for delayed scaling, by role: [0] sets the scales, and [1] is the largest seen since

    def __init__(self, weight: nn.Parameter, precision: Precision) -> None:
        super().__init__()
        self.weight, self.precision = weight, precision
        self.delayed = precision.format == "hif8" and precision.scaling == "delayed"
        self.by_axis = precision.format == "mxfp8"  # or else one rounding serves a tensor's two products

    def forward(self, x: Tensor) -> Tensor:
        return _Product.apply(x.flatten(0, -2), self.weight, self).unflatten(0, x.shape[:-1])

    def round(self, x: Tensor, role: int, axis: int) -> Operand:
        """`axis` is the one that the product sums over."""
        precision = self.precision
        if precision.format == "fp32" or not x.numel():
            return Operand(x)
        if precision.format == "bf16":
            return Operand(x.bfloat16().float())
        if precision.format == "mxfp8":
            element = ELEMENTS[precision.gradient_element if role == GRADIENT else "e4m3"]
            return Operand(round_mx(x, axis, element, precision.scale_rule == "round-up"))
        peak = torch.maximum(x.amax(), -x.amin())
        if self.delayed:
            held, seen = self.peaks[:, role]
            if self.training:
                seen.clamp_min_(peak)
            peak = held.where(held > 0, peak)  # with no history yet, its own
        scale = (peak / _HIF8_PEAKS[role]).clamp_min_(2.0**-126)
        return Operand(round_hif8(x / scale), scale)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, layer: Linear) -> Tensor:
        rounded = layer.round(x, INPUT, 1)
        context.layer = layer
        # A rounded weight would stay whole on every rank until the backward pass, so it is made again there.
        context.save_for_backward(weight, *(Operand(x) if layer.by_axis else rounded))
        return _multiply(rounded, _transposed(layer.round(weight, WEIGHT, 1)))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:
        layer, (weight, *saved) = context.layer, context.saved_tensors
        x, rounded = Operand(*saved), layer.round(gradient, GRADIENT, 1)
        to_input = _multiply(rounded, layer.round(weight, WEIGHT, 0)) if context.needs_input_grad[0] else None
        if layer.by_axis:
            x, rounded = layer.round(x.values, INPUT, 0), layer.round(gradient, GRADIENT, 0)
        return to_input, _multiply(_transposed(rounded), x), None


def _transposed(operand: Operand) -> Operand:
    return Operand(operand.values.T, operand.scale)


def _multiply(left: Operand, right: Operand) -> Tensor:
    product = left.values @ right.values
    return product if left.scale is None or right.scale is None else product.mul_(left.scale * right.scale)


def replace_linears(model: nn.Module, precision: Precision) -> None:
    wide = precision if precision.format == "fp32" else Precision("bf16")
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, Linear(child.weight, wide if name in _KEPT_IN_BF16 else precision))


def share_peaks(model: nn.Module, device: torch.device) -> Tensor:
    """Give the layers with delayed scaling their history, as rows of one tensor: [layers, 2, roles]."""
    layers = [module for module in model.modules() if isinstance(module, Linear) and module.delayed]
    peaks = torch.zeros(len(layers), 2, 3, device=device)
    for layer, row in zip(layers, peaks, strict=True):
        layer.peaks = row
    return peaks


def refresh_peaks(peaks: Tensor) -> None:
    """An expert that has had no token since the last refresh keeps its scales."""
    held, seen = peaks.unbind(1)
    held.copy_(seen.where(seen > 0, held))
    seen.zero_()
