"""One branch of the flip Mamba: a Mamba layer along a route through the image, then its norm and GELU."""

# mypy: disable-error-code="no-untyped-def"

from typing import NamedTuple

import numpy as np

from ctmar.kernels.cpu import kernel
from ctmar.kernels.mamba.on_cpu.routes import gather, scatter
from ctmar.kernels.mamba.on_cpu.tiles import (
    TILE,
    Affine,
    add_outer,
    add_sums,
    fetch,
    fill,
    normalise,
    normalise_gradient,
    put,
    tile,
)
from ctmar.kernels.matrices import add_product, multiply
from ctmar.kernels.scan.chunks import CHUNK, Steps, advance, retreat, workspace
from ctmar.kernels.vectors import (
    LANES,
    allocating,
    full,
    gelu,
    gelu_slope,
    inlined,
    load,
    routine,
    softplus,
    spread,
    store,
    times_sigmoid,
    times_silu_slope,
    total,
    transpose_square,
    zeros,
)

_TAPS = 4


class Branch(NamedTuple):
    in_proj: np.ndarray
    conv: Affine
    x_proj: np.ndarray
    dt_proj: Affine
    log_rates: np.ndarray
    skip: np.ndarray
    out_proj: np.ndarray
    norm: Affine


class Trail(NamedTuple):
    """What the gradient needs of the scan. If `y` is empty, nothing is kept."""

    y: np.ndarray
    """(inner channels, steps)"""
    states: np.ndarray
    """(chunks, inner channels, 16)"""


class _Values(NamedTuple):
    """A tile of each value in the layer, or of its gradient."""

    x: np.ndarray
    projected: np.ndarray
    """The convolution's input, and then the gate. Like `x`, it has the previous steps before each row."""
    convolved: np.ndarray
    u: np.ndarray
    selection: np.ndarray
    """`x_proj` of u: the low-rank step size and, in gradients, B and C."""
    raw_delta: np.ndarray
    steps: Steps
    gated: np.ndarray
    standard: np.ndarray
    out: np.ndarray


@allocating
def _values(weights):
    width, inner = weights.out_proj.shape
    steps = Steps(
        tile(inner), tile(inner), zeros(inner, np.intp(LANES)), zeros(np.intp(TILE), np.intp(2 * LANES)), tile(inner)
    )
    x, projected, selection = tile(width), tile(2 * inner), tile(len(weights.x_proj))
    return _Values(
        x, projected, tile(inner), tile(inner), selection, tile(inner), steps, tile(inner), tile(width + 1), tile(width)
    )


@allocating
def _prepared(weights):
    """Blank values but for the rates, and the part of `x_proj` that gives B and C, transposed."""
    values, inner = _values(weights), len(weights.skip)
    to_bc = zeros(inner, np.intp(2 * LANES))
    for e in range(inner):
        for n in range(LANES):
            values.steps.rates[e, n] = -np.exp(weights.log_rates[e, n])
        for n in range(2 * LANES):
            to_bc[e, n] = weights.x_proj[n - 2 * LANES, e]
    return values, to_bc


@routine
def _before_scan(values, weights, to_bc, length):
    conv, steps, inner = weights.conv, values.steps, len(weights.skip)
    multiply(values.projected, weights.in_proj, values.x, length, -LANES)
    for e in range(inner):
        for t in range(0, length, LANES):
            convolved = spread(conv.bias, (e,))
            for tap in range(_TAPS):
                convolved += spread(conv.weight, (e, tap)) * load(values.projected, (e, t + tap + 1 - _TAPS))
            store(values.convolved, (e, t), convolved)
        for t in range(0, length, LANES):
            convolved = load(values.convolved, (e, t))
            store(values.u, (e, t), times_sigmoid(convolved, convolved))
    multiply(values.selection, weights.x_proj[: -2 * LANES], values.u, length)
    fill(values.raw_delta, weights.dt_proj.bias, length)
    add_product(values.raw_delta, weights.dt_proj.weight, values.selection, length)
    for e in range(inner):
        for t in range(0, length, LANES):
            delta = softplus(load(values.raw_delta, (e, t)))
            store(steps.delta, (e, t), delta)
            store(steps.drive, (e, t), delta * load(values.u, (e, t)))
    # With the roles swapped, B and C come out step by step, as the scan reads them.
    multiply(steps.bc, values.u.T[:length], to_bc, 2 * LANES)


@inlined
def _with_skip(values, weights, e, t):
    return load(values.steps.y, (e, t)) + spread(weights.skip, (e,)) * load(values.u, (e, t))


@routine
def _after_scan(values, weights, length):
    """Up to the GELU."""
    inner = len(weights.skip)
    for e in range(inner):
        for t in range(0, length, LANES):
            gate = load(values.projected, (inner + e, t))
            store(values.gated, (e, t), times_sigmoid(_with_skip(values, weights, e, t) * gate, gate))
    multiply(values.standard, weights.out_proj, values.gated, length)
    normalise(values.out, values.standard, weights.norm, length)


@kernel
def run_branch(out, image, route, weights, trail):
    """One sample, (channels, pixels)."""
    values, to_bc = _prepared(weights)
    state, work = zeros(len(weights.skip), np.intp(LANES)), workspace()
    for start in range(0, image.shape[1], TILE):
        length = gather(values.x, image, route, start, np.intp(_TAPS - 1))
        _before_scan(values, weights, to_bc, length)
        advance(values.steps, length, state, trail.states[start // CHUNK if trail.y.size else 0 :], work)
        if trail.y.size:
            put(trail.y, start, values.steps.y)
        _after_scan(values, weights, length)
        for c in range(len(values.out)):
            for t in range(0, length, LANES):
                store(values.out, (c, t), gelu(load(values.out, (c, t))))
        scatter(out, route, start, values.out)


@routine
def _after_scan_gradient(d, values, weights, d_weights, length):
    inner = len(weights.skip)
    for c in range(len(d.out)):
        for t in range(0, length, LANES):
            store(d.out, (c, t), load(d.out, (c, t)) * gelu_slope(load(values.out, (c, t))))
    normalise_gradient(d.out, values.standard, weights.norm, d_weights.norm, length)
    add_outer(d_weights.out_proj, d.out, values.gated, length)
    multiply(d.gated, weights.out_proj.T, d.out, length)
    for e in range(inner):
        d_skip = full(0.0)
        for t in range(0, length, LANES):
            gate, d_gated = load(values.projected, (inner + e, t)), load(d.gated, (e, t))
            d_y = d_gated * gate * times_sigmoid(1.0, gate)
            store(d.projected, (inner + e, t), times_silu_slope(d_gated * _with_skip(values, weights, e, t), gate))
            store(d.steps.y, (e, t), d_y)
            d_skip += d_y * load(values.u, (e, t))
        d_weights.skip[e] += total(d_skip)


@routine
def _selection_gradient(d, values, weights, d_weights, length):
    """From the scan's gradients back to u."""
    for e in range(len(weights.skip)):
        for t in range(0, length, LANES):
            d_drive = load(d.steps.drive, (e, t))
            d_delta = load(d.steps.delta, (e, t)) + d_drive * load(values.u, (e, t))
            store(d.raw_delta, (e, t), times_sigmoid(d_delta, load(values.raw_delta, (e, t))))
            d_u = d_drive * load(values.steps.delta, (e, t)) + spread(weights.skip, (e,)) * load(d.steps.y, (e, t))
            store(d.u, (e, t), d_u)
    add_sums(d_weights.dt_proj.bias, d.raw_delta, length)
    add_outer(d_weights.dt_proj.weight, d.raw_delta, values.selection, length)
    multiply(d.selection, weights.dt_proj.weight.T, d.raw_delta, length)
    rank = len(d.selection) - 2 * LANES
    for t in range(0, length, LANES):
        for n in range(0, 2 * LANES, LANES):
            transpose_square(d.selection, (rank + n, t), d.steps.bc, (t, n))
    add_outer(d_weights.x_proj, d.selection, values.u, length)
    add_product(d.u, weights.x_proj.T, d.selection, length)


@routine
def _convolution_gradient(d, values, conv, d_conv, length):
    """From u back to the convolution's input."""
    for e in range(len(conv.bias)):
        # The tile that follows was handled before, and its first steps looked back on this one's last.
        store(d.convolved, (e, length), load(d.convolved, (e, 0)))
        for t in range(0, length, LANES):
            store(d.convolved, (e, t), times_silu_slope(load(d.u, (e, t)), load(values.convolved, (e, t))))
        for tap in range(_TAPS):
            d_tap = full(0.0)
            for t in range(0, length, LANES):
                d_tap += load(d.convolved, (e, t)) * load(values.projected, (e, t + tap + 1 - _TAPS))
            d_conv.weight[e, tap] += total(d_tap)
        for t in range(0, length, LANES):
            d_input = full(0.0)
            for tap in range(_TAPS):
                d_input += spread(conv.weight, (e, tap)) * load(d.convolved, (e, t + _TAPS - 1 - tap))
            store(d.projected, (e, t), d_input)
    add_sums(d_conv.bias, d.convolved, length)


@kernel
def branch_gradient(d_image, d_out, image, route, weights, d_weights, trail):
    """One sample. Each tile is computed again, but for the scan's output."""
    values, to_bc = _prepared(weights)
    d, d_state, work = _values(weights), zeros(len(weights.skip), np.intp(LANES)), workspace()
    for start in range((image.shape[1] - 1) // TILE * TILE, -1, -TILE):
        length = gather(values.x, image, route, start, np.intp(_TAPS - 1))
        _before_scan(values, weights, to_bc, length)
        fetch(values.steps.y, trail.y, start)
        _after_scan(values, weights, length)

        gather(d.out, d_out, route, start, np.intp(0))
        _after_scan_gradient(d, values, weights, d_weights, length)
        for t in range(length):
            store(d.steps.bc, (t, 0), 0.0)
            store(d.steps.bc, (t, LANES), 0.0)
        retreat(values.steps, d.steps, length, d_state, trail.states[start // CHUNK :], work)
        _selection_gradient(d, values, weights, d_weights, length)
        _convolution_gradient(d, values, weights.conv, d_weights.conv, length)
        add_outer(d_weights.in_proj, d.projected, values.x, length)
        multiply(d.x, weights.in_proj.T, d.projected, length)
        scatter(d_image, route, start, d.x)
    for e in range(len(d_state)):
        d_log_rates = load(d.steps.rates, (e, 0)) * load(values.steps.rates, (e, 0))
        store(d_weights.log_rates, (e, 0), load(d_weights.log_rates, (e, 0)) + d_log_rates)
