"""The selective scan in Triton, parallel along the sequence.

The sequence is cut into chunks. One pass finds what each chunk adds to the state, a short scan over those sums gives
the state at each chunk's start, and a second pass gives the output.

The gradient needs no history of states. With h the state, g its gradient, a the decay, b the input term and
c = dy·C, the gradient q of log a obeys q[t] = q[t+1] + c[t]·a[t]·h[t-1] - b[t]·a[t+1]·g[t+1]. One sweep forwards
collects the terms in h, and one sweep backwards those in g.

Tiles are (channel, chunk, state), so that a thread holds several channels and states and sums mostly in registers.
"""

# mypy: disable-error-code="no-untyped-def"

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


@dataclass
class Launch:
    """How the work is cut up; `python -m Testing.benchmarks.scan --sweep` tries others."""

    chunk: int = 32  # steps that one thread takes
    rows: int = 32  # (channel, chunk) pairs for each warp
    warps: int = 1  # the least number; more where the channels need them


LAUNCH = Launch()


@triton.jit
def _place(rates, length, batch, E: tl.constexpr, N: tl.constexpr, T: tl.constexpr, K: tl.constexpr):
    """This program's sequence, K chunks, base-2 rates, and its offsets into arrays with one state for each chunk."""
    sequence = tl.program_id(1).to(tl.int64)
    chunks = tl.cdiv(length, T)
    chunk = tl.program_id(0) * K + tl.arange(0, K)
    cell = tl.arange(0, E)[:, None, None] * N + tl.arange(0, N)[None, None, :]
    rate = tl.load(rates + (sequence // batch) * (E * N) + cell + 0 * chunk[None, :, None]) * LOG2_E
    total_at = (sequence * chunks + chunk[None, :]) * E + tl.arange(0, E)[:, None]
    state_at = (sequence * chunks + chunk[None, :, None]) * (E * N) + cell
    return sequence * length, chunk, chunk < chunks, rate, total_at, state_at


@triton.jit
def _channels(values, t, length, E: tl.constexpr):
    """(channel, chunk) values at steps t; zero outside the sequence, where the state then stands still."""
    inside = (t >= 0) & (t < length)
    return tl.load(values + t[None, :] * E + tl.arange(0, E)[:, None], inside[None, :], 0.0)


@triton.jit
def _states(values, t, length, N: tl.constexpr):
    """(chunk, state) values of B or C at steps t."""
    inside = (t >= 0) & (t < length)
    return tl.load(values + t[:, None] * (2 * N) + tl.arange(0, N)[None, :], inside[:, None], 0.0)


@triton.jit(do_not_specialize=["batch"])
def sweep(
    u, delta, rates, bc, states, totals, y, length, batch,
    E: tl.constexpr, N: tl.constexpr, T: tl.constexpr, K: tl.constexpr, OUTPUT: tl.constexpr,
):  # fmt: skip
    """With OUTPUT, run each chunk from its start state. Without, run it from zero and store its end state."""
    first, chunk, real, rate, total_at, state_at = _place(rates, length, batch, E, N, T, K)
    u, delta, y, bc = u + first * E, delta + first * E, y + first * E, bc + first * (2 * N)
    h = tl.load(states + state_at, real[None, :, None], 0.0) if OUTPUT else tl.zeros((E, K, N), tl.float32)
    total = tl.zeros((E, K), tl.float32)
    t = chunk * T
    next_u, next_step = _channels(u, t, length, E), _channels(delta, t, length, E)
    next_b, next_c = _states(bc, t, length, N), _states(bc + N, t, length, N)
    for i in range(T):
        t = chunk * T + i
        step, b, c = next_step.to(tl.float32), next_b.to(tl.float32), next_c.to(tl.float32)
        drive = step * next_u.to(tl.float32)
        # Loading a step ahead hides the memory's latency.
        next_u, next_step = _channels(u, t + 1, length, E), _channels(delta, t + 1, length, E)
        next_b, next_c = _states(bc, t + 1, length, N), _states(bc + N, t + 1, length, N)
        h = tl.exp2(rate * step[:, :, None]) * h + drive[:, :, None] * b[None, :, :]
        if OUTPUT:
            at = t[None, :] * E + tl.arange(0, E)[:, None]
            tl.store(y + at, tl.sum(h * c[None, :, :], 2), (t < length)[None, :])
        else:
            total += step
    if not OUTPUT:
        tl.store(states + state_at, h, real[None, :, None])
        tl.store(totals + total_at, total, real[None, :])


@triton.jit
def _compose(decay_1, sum_1, decay_2, sum_2):
    return decay_1 * decay_2, sum_1 * decay_2 + sum_2


@triton.jit(do_not_specialize=["chunks", "batch", "channels", "backwards"])
def carry(sums, totals, rates, entering, chunks, batch, channels, backwards, N: tl.constexpr, BLOCK: tl.constexpr):
    """From what each chunk adds, the state that enters each chunk, for one channel of one sequence."""
    channel, sequence = tl.program_id(0), tl.program_id(1).to(tl.int64)
    n, i = tl.arange(0, N)[None, :], tl.arange(0, BLOCK)[:, None]
    rate = tl.load(rates + ((sequence // batch) * channels + channel) * N + n) * LOG2_E
    state = tl.zeros((1, N), tl.float32)
    direction = 1 - 2 * backwards
    start = 0
    while start < chunks:
        rank = start + i
        row = (sequence * chunks + backwards * (chunks - 1) + direction * rank) * channels + channel
        before = row - direction * channels
        follows = (rank > 0) & (rank < chunks)
        decay = tl.exp2(rate * tl.load(totals + before, follows, 0.0))
        decay, added = tl.associative_scan((decay, tl.load(sums + before * N + n, follows, 0.0)), 0, _compose)
        scanned = decay * state + added
        tl.store(entering + row * N + n, scanned, rank < chunks)
        state = tl.sum(tl.where(i == BLOCK - 1, scanned, 0.0), 0)[None, :]
        start += BLOCK


@triton.jit
def _store_rate_gradient(d_rates, d_rate, E: tl.constexpr, N: tl.constexpr):
    program = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    tl.store(d_rates + (program * E + tl.arange(0, E)[:, None]) * N + tl.arange(0, N)[None, :], tl.sum(d_rate, 1))


@triton.jit(do_not_specialize=["batch"])
def gradient_forwards(
    u, delta, rates, bc, starts, dy, sums, partial, d_bc, d_rates, length, batch,
    E: tl.constexpr, N: tl.constexpr, T: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """The terms in the state: dC, parts of dΔ and dA, and what each chunk adds to the state's gradient."""
    first, chunk, real, rate, _, state_at = _place(rates, length, batch, E, N, T, K)
    u, delta, dy, partial = u + first * E, delta + first * E, dy + first * E, partial + first * E
    bc, d_bc = bc + first * (2 * N), d_bc + first * (2 * N)
    h = tl.load(starts + state_at, real[None, :, None], 0.0)
    kept = tl.full((E, K, N), 1.0, tl.float32)
    added = tl.zeros((E, K, N), tl.float32)
    d_rate = tl.zeros((E, K, N), tl.float32)
    elapsed = tl.zeros((E, K), tl.float32)
    t = chunk * T
    next_u, next_step, next_dy = _channels(u, t, length, E), _channels(delta, t, length, E), _channels(dy, t, length, E)
    next_b, next_c = _states(bc, t, length, N), _states(bc + N, t, length, N)
    for i in range(T):
        t = chunk * T + i
        step, b, c = next_step.to(tl.float32), next_b.to(tl.float32), next_c.to(tl.float32)
        drive, d_out = step * next_u.to(tl.float32), next_dy.to(tl.float32)[:, :, None]
        next_u, next_step = _channels(u, t + 1, length, E), _channels(delta, t + 1, length, E)
        next_dy = _channels(dy, t + 1, length, E)
        next_b, next_c = _states(bc, t + 1, length, N), _states(bc + N, t + 1, length, N)
        decay = tl.exp2(rate * step[:, :, None])
        pull = d_out * c[None, :, :]
        h *= decay
        term = pull * h
        h += drive[:, :, None] * b[None, :, :]
        kept *= decay
        added += kept * pull
        elapsed += step
        d_rate += term * elapsed[:, :, None]
        inside = t < length
        tl.store(partial + t[None, :] * E + tl.arange(0, E)[:, None], tl.sum(term * rate, 2), inside[None, :])
        tl.store(d_bc + t[:, None] * (2 * N) + N + tl.arange(0, N)[None, :], tl.sum(h * d_out, 0), inside[:, None])
    tl.store(sums + state_at, added, real[None, :, None])
    _store_rate_gradient(d_rates, d_rate, E, N)


@triton.jit(do_not_specialize=["batch"])
def gradient_backwards(
    u, delta, rates, bc, starts, totals, dy, entering, partial, d_u, d_delta, d_bc, d_rates, length, batch,
    E: tl.constexpr, N: tl.constexpr, T: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """The terms in the state's gradient: du, dB, and the rest of dΔ and dA."""
    first, chunk, real, rate, total_at, state_at = _place(rates, length, batch, E, N, T, K)
    u, delta, dy, partial = u + first * E, delta + first * E, dy + first * E, partial + first * E
    d_u, d_delta, bc, d_bc = d_u + first * E, d_delta + first * E, bc + first * (2 * N), d_bc + first * (2 * N)
    g = tl.load(entering + state_at, real[None, :, None], 0.0)
    edge = g * tl.load(starts + state_at + E * N, ((chunk + 1) * T < length)[None, :, None], 0.0)
    elapsed = tl.load(totals + total_at, real[None, :], 0.0)
    d_rate = edge * elapsed[:, :, None]
    d_decay = tl.sum(edge * rate, 2)
    t = chunk * T + T - 1
    next_u, next_step, next_dy = _channels(u, t, length, E), _channels(delta, t, length, E), _channels(dy, t, length, E)
    next_b, next_c = _states(bc, t, length, N), _states(bc + N, t, length, N)
    next_partial = _channels(partial, t, length, E)
    for i in range(T):
        t = chunk * T + (T - 1 - i)
        step, b, c = next_step.to(tl.float32), next_b.to(tl.float32)[None, :, :], next_c.to(tl.float32)
        value, d_out = next_u.to(tl.float32), next_dy.to(tl.float32)
        d_decay += next_partial
        next_u, next_step = _channels(u, t - 1, length, E), _channels(delta, t - 1, length, E)
        next_dy, next_partial = _channels(dy, t - 1, length, E), _channels(partial, t - 1, length, E)
        next_b, next_c = _states(bc, t - 1, length, N), _states(bc + N, t - 1, length, N)
        drive = step * value
        term = g * b
        d_decay -= drive * tl.sum(term * rate, 2)
        d_rate -= term * (drive * elapsed)[:, :, None]
        elapsed -= step
        g += d_out[:, :, None] * c[None, :, :]
        d_drive = tl.sum(g * b, 2)
        inside = t < length
        at = t[None, :] * E + tl.arange(0, E)[:, None]
        tl.store(d_u + at, d_drive * step, inside[None, :])
        tl.store(d_delta + at, d_drive * value + d_decay * LN_2, inside[None, :])
        d_b = tl.sum(g * drive[:, :, None], 0)
        tl.store(d_bc + t[:, None] * (2 * N) + tl.arange(0, N)[None, :], d_b, inside[:, None])
        g *= tl.exp2(rate * step[:, :, None])
    _store_rate_gradient(d_rates, d_rate, E, N)


def _plan(u: Tensor, rates: Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    groups, batch, length, channels = u.shape
    warps = max(LAUNCH.warps, channels // LAUNCH.rows)
    together = warps * LAUNCH.rows // channels
    grid = (triton.cdiv(length, LAUNCH.chunk * together), groups * batch)
    return grid, {"E": channels, "N": rates.shape[-1], "T": LAUNCH.chunk, "K": together, "num_warps": warps}


def _carry(sums: Tensor, totals: Tensor, rates: Tensor, backwards: bool) -> Tensor:
    groups, batch, chunks, channels, states = sums.shape
    entering, block = torch.empty_like(sums), 128 if chunks > 8 else 8
    carry[channels, groups * batch](
        sums, totals, rates, entering, chunks, batch, channels, int(backwards), N=states, BLOCK=block
    )
    return entering


def _forward_outputs(u: Tensor, delta: Tensor, rates: Tensor, bc: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    groups, batch, length, channels = u.shape
    shape = (groups, batch, (length + LAUNCH.chunk - 1) // LAUNCH.chunk, channels)
    return u.new_empty(u.shape), rates.new_empty((*shape, rates.shape[-1])), rates.new_empty(shape)


@torch.library.custom_op("ctmar::scan", mutates_args=())
def _forward(u: Tensor, delta: Tensor, rates: Tensor, bc: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    u, delta, rates, bc = (tensor.contiguous() for tensor in (u, delta, rates, bc))
    y, sums, totals = _forward_outputs(u, delta, rates, bc)
    grid, constants = _plan(u, rates)
    with torch.cuda.device_of(u):
        sweep[grid](u, delta, rates, bc, sums, totals, y, u.shape[2], u.shape[1], OUTPUT=False, **constants)
        starts = _carry(sums, totals, rates, backwards=False)
        sweep[grid](u, delta, rates, bc, starts, totals, y, u.shape[2], u.shape[1], OUTPUT=True, **constants)
    return y, starts, totals


@torch.library.custom_op("ctmar::scan_gradient", mutates_args=())
def _backward(
    u: Tensor, delta: Tensor, rates: Tensor, bc: Tensor, starts: Tensor, totals: Tensor, dy: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    u, delta, rates, bc, dy = (tensor.contiguous() for tensor in (u, delta, rates, bc, dy))
    groups, batch, length, _ = u.shape
    grid, constants = _plan(u, rates)
    d_u, d_delta, d_bc, sums = (torch.empty_like(tensor) for tensor in (u, delta, bc, starts))
    partial = rates.new_empty(u.shape)
    d_rates = rates.new_empty((2, groups, batch * grid[0], *rates.shape[1:]))
    inputs = (u, delta, rates, bc, starts)
    with torch.cuda.device_of(u):
        gradient_forwards[grid](*inputs, dy, sums, partial, d_bc, d_rates[0], length, batch, **constants)
        entering = _carry(sums, totals, rates, backwards=True)
        gradient_backwards[grid](
            *inputs, totals, dy, entering, partial, d_u, d_delta, d_bc, d_rates[1], length, batch, **constants
        )
    return d_u, d_delta, d_rates.sum(2).sum(0), d_bc


def _save(ctx, inputs, output):
    ctx.save_for_backward(*inputs, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


_forward.register_fake(_forward_outputs)
_backward.register_fake(lambda *tensors: tuple(tensor.new_empty(tensor.shape) for tensor in tensors[:4]))
_forward.register_autograd(lambda ctx, dy, *_: _backward(*ctx.saved_tensors, dy), setup_context=_save)


def scan(u: Tensor, delta: Tensor, rates: Tensor, bc: Tensor) -> Tensor:
    """See `selective_scan`. The numbers of channels and states must be powers of two."""
    return _forward(u, delta, rates, bc)[0]
