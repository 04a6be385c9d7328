"""MARMamba's forward pass on the fused CPU kernels: no gradient, one image at a time.

Weights are packed afresh on each call, which is quick, and can never be out of date.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ctmar.kernels.cpu import in_parallel
from ctmar.kernels.mamba import on_cpu
from ctmar.kernels.mamba.vectors import LANES
from ctmar.kernels.scan.on_cpu import CHUNK
from ctmar.networks.mamba_block import STATES
from ctmar.networks.trunk import Shuffle, Stage, Trunk, Unshuffle


class Image(NamedTuple):
    """An image in the layout of the CPU kernels."""

    rows: np.ndarray
    width: int

    @classmethod
    def blank(cls, height: int, channels: int, width: int) -> Image:
        return cls(_zeros(height + 2, channels, -(-width // LANES) * LANES + LANES), width)

    @property
    def pixels(self) -> np.ndarray:
        """A view as (height, channels, width)."""
        return self.rows[1:-1, :, : self.width]

    def scratch(self, rows: int) -> np.ndarray:
        return _zeros(rows, self.rows.shape[2])


def infer(network: Trunk, x: Tensor) -> Tensor:
    """`network.layers(x)` for a MARMamba with both pools."""
    results = []
    for sample in x.detach().numpy():
        channels, height, width = sample.shape
        image = Image.blank(height, channels, width)
        image.pixels[:] = sample.transpose(1, 0, 2)
        results.append(network.wire(image, _run, _join).pixels[:, : network.head.out_channels].transpose(1, 0, 2))
    return torch.from_numpy(np.ascontiguousarray(results))


def _run(module: Any, image: Image) -> Image:
    height, channels, width = image.pixels.shape
    if isinstance(module, Stage):
        spare = Image.blank(height, channels, width).rows
        for block in module.blocks:
            _block(block, image, spare)
        return image
    convolution, *resampling = [module] if isinstance(module, nn.Conv2d) else module
    image = _convolve(convolution, image)
    pixels, channels = image.pixels[:, : convolution.out_channels], convolution.out_channels
    if resampling and isinstance(resampling[0], Unshuffle):
        image = Image.blank(height // 2, 4 * channels, width // 2)
        for cell in range(4):
            image.pixels[:, cell::4] = pixels[cell // 2 :: 2, :, cell % 2 :: 2]
    elif resampling and isinstance(resampling[0], Shuffle):
        image = Image.blank(2 * height, channels // 4, 2 * width)
        for cell in range(4):
            image.pixels[cell // 2 :: 2, :, cell % 2 :: 2] = pixels[:, cell::4]
    return image


def _join(upsampled: Image, skipped: Image) -> Image:
    height, channels, width = skipped.pixels.shape
    joined = Image.blank(height, 2 * channels, width)
    np.concatenate((upsampled.rows, skipped.rows), 1, joined.rows)
    return joined


def _convolve(convolution: Any, image: Image) -> Image:
    weight, height = _array(convolution.weight), len(image.pixels)
    layer = _layer(weight.transpose(0, 3, 2, 1), _array(convolution.bias))
    out = Image.blank(height, layer.shape[1], image.width)
    image.rows[:, :, image.width :] = 0
    in_parallel(on_cpu.convolve, height, out.rows, image.rows, layer, image.width, weight.shape[2])
    return out


def _block(block: Any, image: Image, spare: np.ndarray) -> None:
    """Run a block in place."""
    mixer, mlp = block.attn, block.mlp
    height, channels, width = image.pixels.shape

    def by_rows(work: Callable[..., None], count: int, scratch: int, *weights: np.ndarray) -> None:
        in_parallel(lambda *share: work(*share, spare, image.rows, *weights, width, image.scratch(scratch)), count)

    def branches(start: int, stop: int) -> None:
        for branch in range(start, stop):
            _branch(getattr(mixer, mixer.names[branch]), mixer.flips[branch], firsts[branch], Image(spare, width))

    firsts = np.array(mixer.thirds, np.intp) * mixer.third
    by_rows(on_cpu.open_block, height, channels, _pointwise(mixer.proj_1, norm=block.norm1["body"]))
    in_parallel(branches, len(firsts))
    proj_2, fc1 = _pointwise(mixer.proj_2, scale=block.layer_scale_1), _pointwise(mlp.fc1, norm=block.norm2["body"])
    by_rows(on_cpu.join_branches, height, channels, firsts, proj_2, fc1)
    fc2 = _pointwise(mlp.fc2, scale=block.layer_scale_2)
    by_rows(on_cpu.close_block, (height + 1) // 2, 2 * channels + 3, _taps(mlp.dwconv["conv0"]), fc2)


def _branch(branch: Any, flips: tuple[int, ...], first: int, thirds: Image) -> None:
    mamba, norm = branch
    order = slice(None, None, -1 if 3 in flips else 1)
    x_proj = _array(mamba.x_proj.weight)
    layers = (
        _layer(_array(mamba.in_proj.weight)[:, order]),
        _layer(x_proj[: -2 * STATES]),
        _layer(_array(mamba.dt_proj.weight), _array(mamba.dt_proj.bias)),
        _layer(x_proj[-2 * STATES :]),
        _layer(_array(mamba.out_proj.weight)[order]),
    )
    rates = -np.exp(_array(mamba.A_log))
    affine = np.stack((_array(norm.weight)[order], _array(norm.bias)[order]))
    weights = (layers, _taps(mamba.conv1d), rates, _array(mamba.D), affine)
    bc, state, decays = _zeros(thirds.rows.shape[2], 2 * STATES), _zeros(*rates.shape), _zeros(CHUNK, STATES)
    scratch = (thirds.scratch(5 * len(rates) + 2), bc, state, decays)
    on_cpu.mamba(thirds.rows, first, 1 in flips, 2 in flips, thirds.width, *weights, *scratch)


def _pointwise(convolution: Any, norm: Any = None, scale: Tensor | None = None) -> np.ndarray:
    """A 1×1 convolution, with the weight and bias of the norm before it and the scale after it folded in."""
    layer = _layer(_array(convolution.weight), 0 if convolution.bias is None else _array(convolution.bias))
    if norm is not None:
        layer[-1] += (_array(norm.bias)[:, None] * layer[:-1]).sum(0)
        layer[:-1] *= _array(norm.weight)[:, None]
    return layer if scale is None else layer * _array(scale)


def _layer(weight: np.ndarray, bias: np.ndarray | float = 0) -> np.ndarray:
    outputs = len(weight)
    layer = np.zeros((weight[0].size + 1, outputs + -outputs % 4), np.float32)
    layer[:-1, :outputs], layer[-1, :outputs] = weight.reshape(outputs, -1).T, bias
    return layer


def _taps(convolution: Any) -> np.ndarray:
    """A depthwise convolution, as each channel's taps and then its bias."""
    bias = _array(convolution.bias)
    return np.ascontiguousarray(np.column_stack((_array(convolution.weight).reshape(len(bias), -1), bias)))


def _array(parameter: Tensor) -> np.ndarray:
    return np.ascontiguousarray(parameter.detach().numpy())


def _zeros(*shape: int) -> np.ndarray:
    """Zeros that start on a cache line, with a few more before them for the first pixel's left neighbour."""
    flat = np.zeros(int(np.prod(shape)) + LANES, np.float32)
    start = LANES - flat.ctypes.data // 4 % LANES
    return flat[start : start + len(flat) - LANES].reshape(shape)
