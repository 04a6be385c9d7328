"""MARMamba on the fused CPU kernels. Each block is one operation of torch."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ctmar.kernels.cpu import as_arrays, in_parallel
from ctmar.kernels.mamba.on_cpu import block as fused
from ctmar.kernels.mamba.on_cpu import convolution
from ctmar.kernels.mamba.on_cpu.branch import Branch
from ctmar.kernels.mamba.on_cpu.pointwise import Closing, Opening
from ctmar.kernels.mamba.on_cpu.routes import route
from ctmar.kernels.mamba.on_cpu.tiles import Affine
from ctmar.networks.trunk import Shuffle, Stage, Trunk


def run_fused(network: Trunk, x: Tensor) -> Tensor:
    """`network.layers(x)` for a MARMamba with both pools, in float32."""
    with torch.autocast("cpu", enabled=False):
        if torch.is_grad_enabled():
            return network.wire(x.contiguous(), _run, _join)
        return torch.cat([network.wire(sample.contiguous(), _run, _join) for sample in x.split(1)])


def _join(upsampled: Tensor, skipped: Tensor) -> Tensor:
    return torch.cat((upsampled, skipped), 1)


def _run(module: Any, x: Tensor) -> Tensor:
    if isinstance(module, Stage):
        return _stage(module, x.contiguous())
    layer, *resampling = [module] if isinstance(module, nn.Conv2d) else module
    x = _convolve(layer, x)
    if not resampling:
        return x
    return _Shuffle.apply(x, isinstance(resampling[0], Shuffle))


def _stage(stage: Any, x: Tensor) -> Tensor:
    """Without gradients, `x` is overwritten."""
    if torch.is_grad_enabled():
        for block in stage.blocks:
            names, parameters = zip(*block.named_parameters())
            x = _Block.apply(block.attn, names, x, *parameters)
        return x
    spares = [_flat(torch.empty_like(x)) for _ in range(2)]
    for block in stage.blocks:
        names, parameters = zip(*block.named_parameters())
        fused.run_in_place(
            _flat(x), spares, _layout(block.attn, x), _weights(block.attn, names, as_arrays(*parameters))
        )
    return x


def _convolve(layer: Any, x: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        return F.conv2d(x, layer.weight.contiguous(), layer.bias, padding=layer.padding)
    out, image = x.new_empty(1, layer.out_channels, *x.shape[2:]), _flat(x)[0]
    weights = Affine(*as_arrays(layer.weight.permute(3, 0, 2, 1).flatten(2).flatten(0, 1), layer.bias))
    in_parallel(convolution.convolve, -(-image.shape[1] // convolution.STEP), _flat(out)[0], image, x.shape[3], weights)
    return out


class _Shuffle(torch.autograd.Function):
    """A pixel shuffle or its inverse, as four strided copies, which take a third of the time of torch's own."""

    @staticmethod
    def forward(context: Any, x: Tensor, up: bool) -> Tensor:
        context.up = up
        batch, channels, height, width = x.shape
        shape = (channels // 4, 2 * height, 2 * width) if up else (4 * channels, height // 2, width // 2)
        out = x.new_empty(batch, *shape)
        for cell in range(4):
            coarse, fine = np.s_[:, cell::4], np.s_[:, :, cell // 2 :: 2, cell % 2 :: 2]
            out[fine if up else coarse] = x[coarse if up else fine]
        return out

    @staticmethod
    def backward(context: Any, d_out: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _Shuffle.apply(d_out, not context.up), None


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, mixer: Any, names: tuple[str, ...], x: Tensor, *parameters: Tensor) -> Tensor:
        out, context.layout = torch.empty_like(x), _layout(mixer, x)
        context.arrange = functools.partial(_weights, mixer, names)
        context.weights = context.arrange(as_arrays(*parameters))
        kept = fused.run(_flat(out), _flat(x), context.layout, context.weights)
        # As saved tensors they are freed after the backward pass, and torch notices if a parameter was changed.
        context.save_for_backward(x, *map(torch.from_numpy, kept[1:]), *parameters)
        return out

    @staticmethod
    @once_differentiable
    def backward(context: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = context.saved_tensors
        count = len(fused.Values._fields) - 1
        values, parameters = [_flat(x), *as_arrays(*saved[:count])], saved[count:]
        d_x, d_image = torch.empty_like(x), _flat(d_out.contiguous())
        shares: dict[int, list[np.ndarray]] = {}

        def work(first: int, last: int) -> None:
            shares[first] = [np.zeros(parameter.shape, np.float32) for parameter in parameters]
            own = fused.Values._make(value[first:last] for value in values)
            d_weights = context.arrange(shares[first])
            fused.gradient(_flat(d_x)[first:last], d_image[first:last], own, context.layout, context.weights, d_weights)

        in_parallel(work, len(x))
        totals = (functools.reduce(np.add, parts) for parts in zip(*(shares[first] for first in sorted(shares))))
        return None, None, d_x, *map(torch.from_numpy, totals)


def _weights(mixer: Any, names: tuple[str, ...], arrays: list[np.ndarray]) -> fused.Weights:
    """Views of the arrays, which are a block's parameters or their gradients."""
    named = dict(zip(names, arrays))

    def weight(layer: str) -> np.ndarray:
        array = named[f"{layer}.weight"]
        return array.reshape(len(array), -1) if array.ndim > 2 else array

    def affine(layer: str) -> Affine:
        matrix, bias = weight(layer), named.get(f"{layer}.bias")
        return Affine(matrix, np.zeros(len(matrix), np.float32) if bias is None else bias)

    def branch(name: str) -> Branch:
        return Branch(
            in_proj=weight(f"{name}.0.in_proj"),
            conv=affine(f"{name}.0.conv1d"),
            x_proj=weight(f"{name}.0.x_proj"),
            dt_proj=affine(f"{name}.0.dt_proj"),
            log_rates=named[f"{name}.0.A_log"],
            skip=named[f"{name}.0.D"],
            out_proj=weight(f"{name}.0.out_proj"),
            norm=affine(f"{name}.1"),
        )

    return fused.Weights(
        open_mixer=Opening(affine("norm1.body"), affine("attn.proj_1")),
        branches=[branch(f"attn.{name}") for name in mixer.names],
        close_mixer=Closing(affine("attn.proj_2"), named["layer_scale_1"]),
        open_mlp=Opening(affine("norm2.body"), affine("mlp.fc1")),
        context=affine("mlp.dwconv.conv0"),
        close_mlp=Closing(affine("mlp.fc2"), named["layer_scale_2"]),
    )


def _layout(mixer: Any, x: Tensor) -> fused.Layout:
    routes = [route(mixer.third, *x.shape[2:], axes) for axes in mixer.flips]
    return fused.Layout(x.shape[3], mixer.third, [third * mixer.third for third in mixer.thirds], routes)


def _flat(image: Tensor) -> np.ndarray:
    return image.detach().numpy().reshape(*image.shape[:2], -1)
