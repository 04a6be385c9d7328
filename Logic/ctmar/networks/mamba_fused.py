"""MARMamba on the fused CPU kernels: each block is one operation of torch, with its gradient written out."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ctmar.kernels.cpu import in_parallel
from ctmar.kernels.mamba.on_cpu.branch import Branch, Route, Trail, branch_gradient, run_branch
from ctmar.kernels.mamba.on_cpu.pointwise import (
    Closing,
    Opening,
    close_half,
    close_half_gradient,
    open_half,
    open_half_gradient,
)
from ctmar.kernels.mamba.on_cpu.pooling import pool, pool_gradient
from ctmar.kernels.mamba.on_cpu.tiles import TILE, Affine
from ctmar.kernels.scan.chunks import CHUNK
from ctmar.networks.mamba_block import STATES
from ctmar.networks.trunk import Shuffle, Stage, Trunk, Unshuffle


class Weights(NamedTuple):
    """A block's parameters as the kernels take them, or their gradients."""

    open_mixer: Opening
    branches: list[Branch]
    close_mixer: Closing
    open_mlp: Opening
    context: Affine
    close_mlp: Closing


class Images(NamedTuple):
    """The values in a block, in order."""

    x: np.ndarray
    thirds: np.ndarray
    branches: np.ndarray
    mixed: np.ndarray
    features: np.ndarray
    active: np.ndarray


def run_fused(network: Trunk, x: Tensor) -> Tensor:
    """`network.layers(x)` for a MARMamba with both pools, in float32."""
    with torch.autocast("cpu", enabled=False):
        return network.wire(x.contiguous(), _run, lambda upsampled, skipped: torch.cat((upsampled, skipped), 1))


def _run(module: Any, x: Tensor) -> Tensor:
    if isinstance(module, Stage):
        x = x.contiguous()
        for block in module.blocks:
            x = _Block.apply(block, x, *block.parameters()) if torch.is_grad_enabled() else _overwrite(block, x)
        return x
    for layer in [module] if isinstance(module, nn.Conv2d) else module:
        if isinstance(layer, nn.Conv2d):
            x = F.conv2d(x, layer.weight.contiguous(), layer.bias, padding=layer.padding)
        else:
            x = {Shuffle: F.pixel_shuffle, Unshuffle: F.pixel_unshuffle}[type(layer)](x, 2)
    return x


def _overwrite(block: Any, x: Tensor) -> Tensor:
    """Run a block in place, with two spare images."""
    image, first, second = _flat(x), _flat(torch.empty_like(x)), _flat(torch.empty_like(x))
    used = len(block.attn.names) * block.attn.third
    branches = second.reshape(-1)[: image[:, :used].size].reshape(image[:, :used].shape)
    _forward(block, image, Images(image, first, branches, image, first, second), x.shape[3], keep=False)
    return x


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, block: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        image, out = _flat(x), torch.empty_like(x)
        branches = np.empty_like(image[:, : len(block.attn.names) * block.attn.third], order="C")
        thirds, mixed, features, active = (np.empty_like(image) for _ in range(4))
        images = Images(image, thirds, branches, mixed, features, active)
        trail = _forward(block, _flat(out), images, x.shape[3], keep=True)
        context.block = block
        context.save_for_backward(x, *map(torch.from_numpy, (*images[1:], *trail)), *parameters)
        return out

    @staticmethod
    @once_differentiable
    def backward(context: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = context.saved_tensors
        images = Images(_flat(x), *(tensor.numpy() for tensor in saved[:5]))
        trail = Trail(*(tensor.numpy() for tensor in saved[5:7]))
        d_x, d_image = torch.empty_like(x), _flat(d_out.contiguous())
        shares: dict[int, list[np.ndarray]] = {}

        def work(first: int, last: int) -> None:
            gradients = {
                id(parameter): np.zeros(parameter.shape, np.float32) for parameter in context.block.parameters()
            }
            d_weights = _weights(context.block, lambda parameter: gradients[id(parameter)])
            own_images = Images._make(image[first:last] for image in images)
            own_trail = Trail._make(part[first:last] for part in trail)
            _backward(
                context.block, _flat(d_x)[first:last], d_image[first:last], own_images, own_trail, x.shape[3], d_weights
            )
            shares[first] = list(gradients.values())

        in_parallel(work, len(x))
        totals = (functools.reduce(np.add, parts) for parts in zip(*(shares[first] for first in sorted(shares))))
        return None, d_x, *map(torch.from_numpy, totals)


def _forward(block: Any, out: np.ndarray, images: Images, width: int, keep: bool) -> Trail:
    weights, routes = _weights(block, _array), _routes(block.attn, images.x.shape[2], width)
    batch, channels, pixels = images.x.shape
    tiles, third = batch * -(-pixels // TILE), block.attn.third
    chunks = -(-pixels // CHUNK) if keep else TILE // CHUNK
    trail = Trail(
        np.empty((batch, len(routes), 2 * third, pixels if keep else 0), np.float32),
        np.empty((batch, len(routes), chunks, 2 * third, STATES), np.float32),
    )

    def branches(first: int, last: int) -> None:
        for sample, branch in (divmod(job, len(routes)) for job in range(first, last)):
            target, source = (
                images.branches[sample, branch * third :],
                images.thirds[sample, block.attn.thirds[branch] * third :],
            )
            own_trail = Trail(trail.y[sample, branch], trail.states[sample, branch])
            run_branch(target, source, routes[branch], weights.branches[branch], own_trail)

    in_parallel(open_half, tiles, images.thirds, images.x, weights.open_mixer)
    in_parallel(branches, batch * len(routes))
    in_parallel(close_half, tiles, images.mixed, images.x, images.branches, weights.close_mixer)
    in_parallel(open_half, tiles, images.features, images.mixed, weights.open_mlp)
    in_parallel(pool, batch * channels, images.active, images.features, width, weights.context)
    in_parallel(close_half, tiles, out, images.mixed, images.active, weights.close_mlp)
    return trail


def _backward(
    block: Any, d_x: np.ndarray, d_out: np.ndarray, images: Images, trail: Trail, width: int, d_weights: Weights
) -> None:
    weights, routes, third = _weights(block, _array), _routes(block.attn, images.x.shape[2], width), block.attn.third
    d_mixed, d_branches = np.empty_like(d_x), np.empty_like(images.branches)
    close_half_gradient(d_mixed, d_out, images.active, weights.close_mlp, d_weights.close_mlp)
    pool_gradient(d_mixed, images.features, width, weights.context, d_weights.context)
    open_half_gradient(d_mixed, images.mixed, d_out, weights.open_mlp, d_weights.open_mlp)
    close_half_gradient(d_branches, d_mixed, images.branches, weights.close_mixer, d_weights.close_mixer)
    if d_branches.shape != d_x.shape:
        d_x.fill(0)
    for branch, route in enumerate(routes):
        first = block.attn.thirds[branch] * third
        for sample in range(len(d_x)):
            own_trail = Trail(trail.y[sample, branch], trail.states[sample, branch])
            own_weights = weights.branches[branch], d_weights.branches[branch]
            arrays = d_x[sample, first:], d_branches[sample, branch * third :], images.thirds[sample, first:]
            branch_gradient(*arrays, route, *own_weights, own_trail)
    open_half_gradient(d_x, images.x, d_mixed, weights.open_mixer, d_weights.open_mixer)


def _weights(block: Any, array: Callable[[Tensor], np.ndarray]) -> Weights:
    """Views of `array(parameter)` for every parameter. They are made on each call, so are never out of date."""

    def matrix(layer: Any) -> np.ndarray:
        weight = array(layer.weight)
        return weight.reshape(len(weight), -1)

    def affine(layer: Any) -> Affine:
        weight = matrix(layer)
        return Affine(weight, np.zeros(len(weight), np.float32) if layer.bias is None else array(layer.bias))

    def norm(layer: Any) -> Affine:
        return Affine(array(layer.weight), array(layer.bias))

    def branch(mamba: Any, after: Any) -> Branch:
        before = matrix(mamba.in_proj), affine(mamba.conv1d), matrix(mamba.x_proj), affine(mamba.dt_proj)
        return Branch(*before, array(mamba.A_log), array(mamba.D), matrix(mamba.out_proj), norm(after))

    mixer, mlp = block.attn, block.mlp
    return Weights(
        Opening(norm(block.norm1["body"]), affine(mixer.proj_1)),
        [branch(*getattr(mixer, name)) for name in mixer.names],
        Closing(affine(mixer.proj_2), array(block.layer_scale_1)),
        Opening(norm(block.norm2["body"]), affine(mlp.fc1)),
        affine(mlp.dwconv["conv0"]),
        Closing(affine(mlp.fc2), array(block.layer_scale_2)),
    )


def _routes(mixer: Any, pixels: int, width: int) -> list[Route]:
    return [_route(mixer.third, pixels // width, width, axes) for axes in mixer.flips]


@functools.lru_cache(maxsize=12)
def _route(channels: int, height: int, width: int, flips: tuple[int, ...]) -> Route:
    """`flips` are axes of (batch, height, width, channels)."""
    pixels = np.arange(height * width, dtype=np.uint32).reshape(1, height, width, 1)
    return Route(np.arange(channels)[:: -1 if 3 in flips else 1].copy(), np.flip(pixels, flips).flatten())


def _flat(image: Tensor) -> np.ndarray:
    return image.detach().numpy().reshape(*image.shape[:2], -1)


def _array(parameter: Tensor) -> np.ndarray:
    return np.ascontiguousarray(parameter.detach().numpy())
