"""Triton kernels for the narrow layers around the scan; see `mamba_layers`.

Each backward kernel reads its inputs once, and leaves a partial weight gradient for each program to be summed.
"""

# mypy: disable-error-code="no-untyped-def"

from typing import Optional

import torch
import triton
import triton.language as tl
from torch import Tensor

_GRADIENT_PROGRAMS = 2048


@triton.jit
def _tile(row, rows, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """Offsets and mask of some rows of a row-major matrix."""
    column = tl.arange(0, PADDED)[None, :]
    return row[:, None] * WIDTH + column, (row[:, None] < rows) & (column < WIDTH)


@triton.jit
def linear_forward(
    x, weight, bias, y, rows, K: tl.constexpr, N: tl.constexpr, KP: tl.constexpr, NP: tl.constexpr, M: tl.constexpr
):
    group, row, n = tl.program_id(1).to(tl.int64), tl.program_id(0) * M + tl.arange(0, M), tl.arange(0, NP)
    at, inside = _tile(row, rows, K, KP)
    values = tl.load(x + group * rows * K + at, inside, 0.0)
    at, inside = _tile(n, N, K, KP)
    matrix = tl.load(weight + group * (N * K) + at, inside, 0.0).to(values.dtype)
    result = tl.dot(values, tl.trans(matrix))
    if bias is not None:
        result += tl.load(bias + group * N + n, n < N, 0.0)[None, :]
    at, inside = _tile(row, rows, N, NP)
    tl.store(y + group * rows * N + at, result, inside)


@triton.jit
def linear_backward(
    x, weight, dy, dx, partials, rows, TILES: tl.constexpr, BIAS: tl.constexpr,
    K: tl.constexpr, N: tl.constexpr, KP: tl.constexpr, NP: tl.constexpr, M: tl.constexpr,
):  # fmt: skip
    group, n = tl.program_id(1).to(tl.int64), tl.arange(0, NP)
    x, dx, dy = x + group * rows * K, dx + group * rows * K, dy + group * rows * N
    weight_at, in_weight = _tile(n, N, K, KP)
    matrix = tl.load(weight + group * (N * K) + weight_at, in_weight, 0.0).to(x.dtype.element_ty)
    d_weight = tl.zeros((NP, KP), tl.float32)
    d_bias = tl.zeros((M, NP), tl.float32)
    for tile in range(TILES):
        start = (tl.program_id(0) * TILES + tile) * M
        out_at, in_out = _tile(start + tl.arange(0, M), rows, N, NP)
        at, inside = _tile(start + tl.arange(0, M), rows, K, KP)
        d_out, values = tl.load(dy + out_at, in_out, 0.0), tl.load(x + at, inside, 0.0)
        tl.store(dx + at, tl.dot(d_out, matrix), inside)
        d_weight = tl.dot(tl.trans(d_out), values, d_weight)
        if BIAS:
            d_bias += d_out.to(tl.float32)
    partials += (group * tl.num_programs(0) + tl.program_id(0)) * (N * K + N)
    tl.store(partials + weight_at, d_weight, in_weight)
    tl.store(partials + N * K + n, tl.sum(d_bias, 0), n < N)


@triton.jit
def _shifted(image, pixel, down, right, pixels, height, width, C: tl.constexpr, CP: tl.constexpr):
    """The channels of the pixels so far down and to the right; zero outside the image."""
    row, column = pixel // width % height + down, pixel % width + right
    inside = (pixel < pixels) & (row >= 0) & (row < height) & (column >= 0) & (column < width)
    channel = tl.arange(0, CP)[None, :]
    at = (pixel + down * width + right)[:, None] * C + channel
    return tl.load(image + at, inside[:, None] & (channel < C), 0.0).to(tl.float32)


@triton.jit
def depthwise_forward(
    x, weight, bias, y, pixels, height, width,
    KH: tl.constexpr, KW: tl.constexpr, LEFT: tl.constexpr, C: tl.constexpr, CP: tl.constexpr, M: tl.constexpr,
):  # fmt: skip
    group, pixel, channel = tl.program_id(1).to(tl.int64), tl.program_id(0) * M + tl.arange(0, M), tl.arange(0, CP)
    x, y, weight = x + group * pixels * C, y + group * pixels * C, weight + (group * C + channel) * (KH * KW)
    result = tl.zeros((M, CP), tl.float32) + tl.load(bias + group * C + channel, channel < C, 0.0)[None, :]
    for tap in tl.static_range(KH * KW):
        values = _shifted(x, pixel, tap // KW - KH // 2, tap % KW - LEFT, pixels, height, width, C, CP)
        result += values * tl.load(weight + tap, channel < C, 0.0)[None, :]
    at, inside = _tile(pixel, pixels, C, CP)
    tl.store(y + at, result, inside)


@triton.jit
def depthwise_backward(
    x, weight, dy, dx, partials, pixels, height, width,
    KH: tl.constexpr, KW: tl.constexpr, LEFT: tl.constexpr, C: tl.constexpr, CP: tl.constexpr, M: tl.constexpr,
):  # fmt: skip
    group, pixel, channel = tl.program_id(1).to(tl.int64), tl.program_id(0) * M + tl.arange(0, M), tl.arange(0, CP)
    x, dx, dy = x + group * pixels * C, dx + group * pixels * C, dy + group * pixels * C
    weight += (group * C + channel) * (KH * KW)
    partials += (group * tl.num_programs(0) + tl.program_id(0)) * (C * (KH * KW + 1))
    at, inside = _tile(pixel, pixels, C, CP)
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    result = tl.zeros((M, CP), tl.float32)
    for tap in tl.static_range(KH * KW):
        d_out = _shifted(dy, pixel, KH // 2 - tap // KW, LEFT - tap % KW, pixels, height, width, C, CP)
        result += d_out * tl.load(weight + tap, channel < C, 0.0)[None, :]
        tl.store(partials + channel * (KH * KW) + tap, tl.sum(d_out * values, 0), channel < C)
        if tap == KH // 2 * KW + LEFT:
            tl.store(partials + C * KH * KW + channel, tl.sum(d_out, 0), channel < C)
    tl.store(dx + at, result, inside)


@triton.jit
def norm_forward(x, weight, bias, y, rows, C: tl.constexpr, CP: tl.constexpr, M: tl.constexpr):
    group, channel = tl.program_id(1).to(tl.int64), tl.arange(0, CP)[None, :]
    at, inside = _tile(tl.program_id(0) * M + tl.arange(0, M), rows, C, CP)
    values = tl.load(x + group * rows * C + at, inside, 0.0).to(tl.float32)
    centred = tl.where(inside, values - tl.sum(values, 1)[:, None] / C, 0.0)
    result = centred * tl.rsqrt(tl.sum(centred * centred, 1) / C + 1e-5)[:, None]
    result *= tl.load(weight + group * C + channel, channel < C)
    tl.store(y + group * rows * C + at, result + tl.load(bias + group * C + channel, channel < C), inside)


@torch.library.custom_op("ctmar::norm", mutates_args=())
def norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    y, channels = x.new_empty(x.shape), x.shape[-1]
    rows, padded = x[0].numel() // channels, triton.next_power_of_2(channels)
    tile = max(1, 2048 // padded)
    with torch.cuda.device_of(x):
        norm_forward[triton.cdiv(rows, tile), len(x)](
            x.contiguous(), weight.contiguous(), bias.contiguous(), y, rows, channels, padded, tile
        )
    return y


def _linear_plan(x: Tensor, weight: Tensor) -> tuple[int, dict[str, int]]:
    _, outputs, inputs = weight.shape
    padded_in, padded_out = (max(16, triton.next_power_of_2(size)) for size in (inputs, outputs))
    rows = 128 if max(padded_in, padded_out) <= 32 else 64
    warps = 8 if padded_in * padded_out > 4096 else 4
    constants = {"K": inputs, "N": outputs, "KP": padded_in, "NP": padded_out, "M": rows, "num_warps": warps}
    return x[0].numel() // inputs, constants


def _split(partials: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the weight and the bias, from their sum laid end to end."""
    return partials[:, : -weight.shape[1]].reshape(weight.shape), partials[:, -weight.shape[1] :]


def _gradient_outputs(x: Tensor, weight: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty((len(weight), weight[0].numel() + weight.shape[1]))


@torch.library.custom_op("ctmar::linear", mutates_args=())
def linear(x: Tensor, weight: Tensor, bias: Optional[Tensor]) -> Tensor:  # noqa: UP045 - torch 2.4 reads no unions
    x, weight, bias = x.contiguous(), weight.contiguous(), None if bias is None else bias.contiguous()
    y = x.new_empty((*x.shape[:-1], weight.shape[1]))
    rows, constants = _linear_plan(x, weight)
    with torch.cuda.device_of(x):
        linear_forward[triton.cdiv(rows, constants["M"]), len(x)](x, weight, bias, y, rows, **constants)
    return y


@torch.library.custom_op("ctmar::linear_gradient", mutates_args=())
def _linear_gradient(x: Tensor, weight: Tensor, dy: Tensor, biased: bool) -> tuple[Tensor, Tensor]:
    x, weight, dy = x.contiguous(), weight.contiguous(), dy.contiguous()
    dx, total = _gradient_outputs(x, weight)
    rows, constants = _linear_plan(x, weight)
    tiles = max(2, triton.next_power_of_2(triton.cdiv(len(x) * rows, _GRADIENT_PROGRAMS * constants["M"])))
    programs = triton.cdiv(rows, tiles * constants["M"])
    partials = total.new_empty((len(x), programs, total.shape[1]))
    with torch.cuda.device_of(x):
        linear_backward[programs, len(x)](x, weight, dy, dx, partials, rows, tiles, biased, num_stages=2, **constants)
    return dx, torch.sum(partials, 1, out=total)


def _depthwise_plan(x: Tensor, weight: Tensor, left: int) -> tuple[tuple[int, int], tuple[int, ...], dict[str, int]]:
    groups, batch, height, width, channels = x.shape
    padded = triton.next_power_of_2(channels)
    pixels, tile = batch * height * width, 2048 // padded
    constants = {"KH": weight.shape[2], "KW": weight.shape[3], "LEFT": left, "C": channels, "CP": padded, "M": tile}
    return (triton.cdiv(pixels, tile), groups), (pixels, height, width), constants


@torch.library.custom_op("ctmar::depthwise", mutates_args=())
def depthwise(x: Tensor, weight: Tensor, bias: Tensor, left: int) -> Tensor:
    y = x.new_empty(x.shape)
    grid, sizes, constants = _depthwise_plan(x, weight, left)
    with torch.cuda.device_of(x):
        depthwise_forward[grid](x.contiguous(), weight.contiguous(), bias.contiguous(), y, *sizes, **constants)
    return y


@torch.library.custom_op("ctmar::depthwise_gradient", mutates_args=())
def _depthwise_gradient(x: Tensor, weight: Tensor, dy: Tensor, left: int) -> tuple[Tensor, Tensor]:
    x, weight, dy = x.contiguous(), weight.contiguous(), dy.contiguous()
    dx, total = _gradient_outputs(x, weight)
    grid, sizes, constants = _depthwise_plan(x, weight, left)
    partials = total.new_empty((len(x), grid[0], total.shape[1]))
    with torch.cuda.device_of(x):
        depthwise_backward[grid](x, weight, dy, dx, partials, *sizes, **constants)
    return dx, torch.sum(partials, 1, out=total)


def _save(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:2])
    ctx.biased, ctx.settings = inputs[2] is not None, inputs[3:]


def _linear_autograd(ctx, dy):
    x, weight = ctx.saved_tensors
    dx, total = _linear_gradient(x, weight, dy, ctx.biased)
    d_weight, d_bias = _split(total, weight)
    return dx, d_weight, d_bias if ctx.biased else None


def _depthwise_autograd(ctx, dy):
    x, weight = ctx.saved_tensors
    dx, total = _depthwise_gradient(x, weight, dy, *ctx.settings)
    return dx, *_split(total, weight), None


linear.register_fake(lambda x, weight, bias: x.new_empty((*x.shape[:-1], weight.shape[1])))
norm.register_fake(lambda x, *_: x.new_empty(x.shape))
depthwise.register_fake(lambda x, *_: x.new_empty(x.shape))
_linear_gradient.register_fake(_gradient_outputs)
_depthwise_gradient.register_fake(_gradient_outputs)
linear.register_autograd(_linear_autograd, setup_context=_save)
depthwise.register_autograd(_depthwise_autograd, setup_context=_save)
