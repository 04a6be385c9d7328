"""The selective scan in numba, as an operation of torch. Threads share out the sequences."""

# mypy: disable-error-code="no-untyped-def"

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ctmar.kernels.cpu import as_arrays, in_parallel, kernel
from ctmar.kernels.scan.chunks import CHUNK, Steps, advance, retreat, workspace
from ctmar.kernels.vectors import LANES


@kernel
def _forward_kernel(first, last, drive, delta, rates, bc, y, states):
    work = workspace()
    for s in range(first, last):
        state = np.zeros(rates.shape[1:], np.float32)
        advance(Steps(drive[s], delta[s], rates[s], bc[s], y[s]), y.shape[2], state, states[s], work)


@kernel
def _backward_kernel(first, last, drive, delta, rates, bc, states, d_y, d_drive, d_delta, d_rates, d_bc):
    work = workspace()
    for s in range(first, last):
        d_state = np.zeros(rates.shape[1:], np.float32)
        steps = Steps(drive[s], delta[s], rates[s], bc[s], d_y[s])
        gradients = Steps(d_drive[s], d_delta[s], d_rates[s], d_bc[s], d_y[s])
        retreat(steps, gradients, d_y.shape[2], d_state, states[s], work)


def _run(work, *tensors: Tensor) -> None:
    in_parallel(work, len(tensors[0]), *as_arrays(*tensors))


def _forward_outputs(drive: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    sequences, channels, length = drive.shape
    return drive.new_empty(drive.shape), drive.new_empty((sequences, (length + CHUNK - 1) // CHUNK, channels, LANES))


def _backward_outputs(*inputs: Tensor) -> list[Tensor]:
    return [tensor.new_zeros(tensor.shape) for tensor in inputs[:4]]


def _forward(drive: Tensor, delta: Tensor, rates: Tensor, bc: Tensor) -> tuple[Tensor, Tensor]:
    outputs = _forward_outputs(drive)
    _run(_forward_kernel, drive, delta, rates, bc, *outputs)
    return outputs


def _backward(drive: Tensor, delta: Tensor, rates: Tensor, bc: Tensor, starts: Tensor, dy: Tensor) -> list[Tensor]:
    outputs = _backward_outputs(drive, delta, rates, bc)
    _run(_backward_kernel, drive, delta, rates, bc, starts, dy, *outputs)
    return outputs


def _opaque(name: str, function, outputs):
    """Hide a kernel from torch.compile, in the versions of torch that can."""
    if not hasattr(torch.library, "custom_op"):
        return function
    operation = torch.library.custom_op(name, function, mutates_args=())
    operation.register_fake(outputs)
    return operation


_forward_operation = _opaque("ctmar::cpu_scan", _forward, _forward_outputs)
_backward_operation = _opaque("ctmar::cpu_scan_gradient", _backward, _backward_outputs)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx, drive, delta, rates, bc):
        y, starts = _forward_operation(drive, delta, rates, bc)
        ctx.save_for_backward(drive, delta, rates, bc, starts)
        return y

    @staticmethod
    def backward(ctx, dy):
        return tuple(_backward_operation(*ctx.saved_tensors, dy))


def scan(u: Tensor, delta: Tensor, rates: Tensor, bc: Tensor) -> Tensor:
    """See `selective_scan`. There must be 16 states."""
    length = u.shape[2]
    steps, values, bc = (F.pad(x.flatten(0, 1).float(), (0, 0, 0, -length % LANES)) for x in (delta, u, bc))
    y = _Scan.apply((steps * values).mT, steps.mT, rates.float().repeat_interleave(u.shape[1], 0), bc)
    return y.mT[:, :length].unflatten(0, u.shape[:2]).to(u.dtype)
