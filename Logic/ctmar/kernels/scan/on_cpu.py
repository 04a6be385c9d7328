"""The selective scan in numba. One vector holds a channel's 16 states, and threads share out the sequences.

The forward pass keeps the state at the start of each chunk, from which the gradient recomputes that chunk.
"""

# mypy: disable-error-code="no-untyped-def"

import numpy as np
import torch
from torch import Tensor

from ctmar.kernels.cpu import in_parallel, kernel
from ctmar.kernels.mamba.vectors import LANES, LOG2_E, exp2, full, load, routine, spread, store, store_sum

CHUNK = 128
# Added at each step: an undriven state would otherwise sink into denormal numbers, which are slow.
_FLOOR = 1e-24


@routine
def advance(state, rates, u, delta, bc, y, start, stop, decays):
    """Take up to a chunk of steps. `u`, `delta` and `y` are (channel, step), and `bc` is (step, 32)."""
    for e in range(len(state)):
        h, rate = load(state, (e, 0)), load(rates, (e, 0)) * LOG2_E
        # Two short loops keep more steps in flight in the processor than one long one.
        for t in range(start, stop):
            store(decays, (t - start, 0), exp2(rate * spread(delta, (e, t))))
        for t in range(start, stop):
            drive = spread(delta, (e, t)) * spread(u, (e, t))
            h = load(decays, (t - start, 0)) * h + (drive * load(bc, (t, 0)) + _FLOOR)
            store_sum(y, (e, t), h * load(bc, (t, LANES)))
        store(state, (e, 0), h)


@kernel
def _forward_kernel(first, last, u, delta, rates, bc, y, starts):
    decays = np.empty((CHUNK, LANES), np.float32)
    for s in range(first, last):
        state = np.zeros(rates.shape[1:], np.float32)
        for chunk in range(starts.shape[1]):
            for e in range(len(state)):
                store(starts, (s, chunk, e, 0), load(state, (e, 0)))
            stop = min((chunk + 1) * CHUNK, u.shape[1])
            advance(state, rates[s], u[s].T, delta[s].T, bc[s], y[s].T, chunk * CHUNK, stop, decays)


@kernel
def _backward_kernel(first, last, u, delta, rates, bc, starts, dy, d_u, d_delta, d_rates, d_bc):
    length, channels = u.shape[1:]
    history = np.empty((CHUNK, 2, LANES), np.float32)
    for s in range(first, last):
        d_state = np.zeros((channels, LANES), np.float32)
        for chunk in range(starts.shape[1] - 1, -1, -1):
            start, stop = chunk * CHUNK, min((chunk + 1) * CHUNK, length)
            for e in range(channels):
                h, rate = load(starts, (s, chunk, e, 0)), load(rates, (s, e, 0))
                for t in range(start, stop):
                    step = spread(delta, (s, t, e))
                    decay = exp2(rate * LOG2_E * step)
                    store(history, (t - start, 0, 0), decay)
                    store(history, (t - start, 1, 0), decay * h)
                    h = decay * h + (step * spread(u, (s, t, e)) * load(bc, (s, t, 0)) + _FLOOR)
                    store(d_bc, (s, t, LANES), load(d_bc, (s, t, LANES)) + h * spread(dy, (s, t, e)))
                g, d_rate = load(d_state, (e, 0)), full(0.0)
                for t in range(stop - 1, start - 1, -1):
                    step, value = spread(delta, (s, t, e)), spread(u, (s, t, e))
                    g += spread(dy, (s, t, e)) * load(bc, (s, t, LANES)) + _FLOOR
                    d_exponent, d_drive = g * load(history, (t - start, 1, 0)), g * load(bc, (s, t, 0))
                    store_sum(d_u, (s, t, e), d_drive * step)
                    store_sum(d_delta, (s, t, e), d_drive * value + d_exponent * rate)
                    store(d_bc, (s, t, 0), load(d_bc, (s, t, 0)) + g * (step * value))
                    d_rate += d_exponent * step
                    g *= load(history, (t - start, 0, 0))
                store(d_state, (e, 0), g)
                store(d_rates, (s, e, 0), load(d_rates, (s, e, 0)) + d_rate)


def _run(work, *tensors: Tensor) -> None:
    in_parallel(work, len(tensors[0]), *(tensor.detach().contiguous().numpy() for tensor in tensors))


def _forward_outputs(u: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    sequences, length, channels = u.shape
    return u.new_empty(u.shape), u.new_empty((sequences, (length + CHUNK - 1) // CHUNK, channels, LANES))


def _backward_outputs(*inputs: Tensor) -> list[Tensor]:
    return [tensor.new_zeros(tensor.shape) for tensor in inputs[:4]]


def _forward(u: Tensor, delta: Tensor, rates: Tensor, bc: Tensor) -> tuple[Tensor, Tensor]:
    outputs = _forward_outputs(u)
    _run(_forward_kernel, u, delta, rates, bc, *outputs)
    return outputs


def _backward(u: Tensor, delta: Tensor, rates: Tensor, bc: Tensor, starts: Tensor, dy: Tensor) -> list[Tensor]:
    outputs = _backward_outputs(u, delta, rates, bc)
    _run(_backward_kernel, u, delta, rates, bc, starts, dy, *outputs)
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
    def forward(ctx, u, delta, rates, bc):
        y, starts = _forward_operation(u, delta, rates, bc)
        ctx.save_for_backward(u, delta, rates, bc, starts)
        return y

    @staticmethod
    def backward(ctx, dy):
        return tuple(_backward_operation(*ctx.saved_tensors, dy))


def scan(u: Tensor, delta: Tensor, rates: Tensor, bc: Tensor) -> Tensor:
    """See `selective_scan`. There must be 16 states."""
    inputs = (u, delta, rates[:, None].expand(-1, u.shape[1], -1, -1), bc)
    return _Scan.apply(*(tensor.flatten(0, 1).float() for tensor in inputs)).view(u.shape).to(u.dtype)
