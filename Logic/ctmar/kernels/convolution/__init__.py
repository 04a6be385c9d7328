"""The 3×3 convolution that keeps an image's size. In float32 on a CPU it takes a quarter of the usual products."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from ctmar.kernels.convolution import on_cpu
from ctmar.kernels.cpu import as_arrays, in_parallel, is_plain_cpu
from ctmar.kernels.vectors import LANES

_NOTHING = torch.empty(0, 0, 0, 0)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, add: Tensor | None = None, relu: bool = False
) -> Tensor:
    """The convolution of (B, C, H, W), plus `add`, through a ReLU if asked. It is fastest with channels last."""
    outputs, inputs = weight.shape[:2]
    spare = -outputs % LANES
    if not (is_plain_cpu(x) and is_plain_cpu(weight)) or _autocasts() or inputs % LANES or (spare and add is not None):
        y = functional.conv2d(x, weight, bias, padding=1)
        y = y if add is None else y.add_(add)
        return y.relu_() if relu else y
    bias = weight.new_zeros(outputs) if bias is None else bias
    if spare:
        weight, bias = functional.pad(weight, (0, 0, 0, 0, 0, 0, 0, spare)), functional.pad(bias, (0, spare))
    y = _Winograd.apply(x, weight, bias, None if add is None else add.expand(len(x), outputs, *x.shape[2:]), relu)
    return y[:, :outputs] if spare else y


def _autocasts() -> bool:
    # Before torch 2.4 the question took no device, and later the form without one warns.
    return torch.is_autocast_cpu_enabled() if torch.__version__ < "2.4" else torch.is_autocast_enabled("cpu")


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, add: Tensor | None, relu: bool) -> Tensor:
        y = _convolve(x, weight.permute(2, 3, 1, 0), bias, add, relu)
        context.save_for_backward(x, weight, y if relu else None)
        return y

    @staticmethod
    @once_differentiable
    def backward(context: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rectified = context.saved_tensors
        if rectified is not None:
            d_y = torch.ops.aten.threshold_backward(d_y, rectified, 0)
        d_y = d_y.contiguous(memory_format=torch.channels_last)
        outputs, inputs = weight.shape[:2]
        d_x = None
        if context.needs_input_grad[0]:
            d_x = _convolve(d_y, weight.permute(2, 3, 0, 1).flip(0, 1), weight.new_zeros(inputs), None, False)
        d_taps, d_bias = weight.new_empty(3, 3, inputs, outputs), weight.new_zeros(outputs)
        arrays = d_taps.numpy(), d_bias.numpy(), _channels_last(d_y), _channels_last(x)
        in_parallel(on_cpu.taps_gradient, outputs // LANES, *arrays, _tiles(x))
        return d_x, d_taps.permute(3, 2, 0, 1), d_bias, d_y if context.needs_input_grad[3] else None, None


def _convolve(x: Tensor, taps: Tensor, bias: Tensor, add: Tensor | None, relu: bool) -> Tensor:
    inputs, outputs = taps.shape[2:]
    points = x.new_empty(outputs // LANES, on_cpu.POINTS, (inputs + 1) * LANES).numpy()
    in_parallel(on_cpu.transform_taps, len(points), points, *as_arrays(taps))
    y = torch.empty(len(x), outputs, *x.shape[2:], dtype=x.dtype, memory_format=torch.channels_last)
    arrays = _channels_last(y), _channels_last(x), points, *as_arrays(bias)
    added = _channels_last(_NOTHING if add is None else add.float())
    in_parallel(on_cpu.convolve, _tiles(x), *arrays, added, 0.0 if relu else -math.inf)
    return y


def _tiles(x: Tensor) -> int:
    return len(x) * math.ceil(x.shape[2] / 4) * math.ceil(x.shape[3] / 4)


def _channels_last(x: Tensor) -> Any:
    return as_arrays(x.permute(0, 2, 3, 1))[0]
