"""Mixing GraphMoE's experts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ctmar.kernels.cpu import as_arrays, in_parallel, is_plain_cpu
from ctmar.kernels.experts import on_cpu
from ctmar.kernels.vectors import LANES


def mix(outputs: Tensor, shares: Tensor) -> Tensor:
    """The sum over experts of ReLU(outputs) (pixels, experts, channels) times shares (pixels, experts)."""
    if is_plain_cpu(outputs) and outputs.shape[2] % LANES == 0:
        return _Mix.apply(outputs, shares.float())
    pairs = zip(outputs.relu().unbind(1), shares.to(outputs.dtype)[..., None].unbind(1))
    mixed = torch.mul(*next(pairs))
    for output, share in pairs:
        mixed = torch.addcmul(mixed, output, share)
    return mixed


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, outputs: Tensor, shares: Tensor) -> Tensor:
        context.save_for_backward(outputs, shares)
        mixed = outputs.new_empty(len(outputs), outputs.shape[2])
        in_parallel(on_cpu.mix, len(mixed), *as_arrays(mixed, outputs, shares))
        return mixed

    @staticmethod
    @once_differentiable
    def backward(context: Any, d_mixed: Tensor) -> tuple[Tensor, ...]:
        gradients = tuple(tensor.new_empty(tensor.shape) for tensor in context.saved_tensors)
        in_parallel(on_cpu.mix_gradient, len(d_mixed), *as_arrays(*gradients, d_mixed, *context.saved_tensors))
        return gradients
