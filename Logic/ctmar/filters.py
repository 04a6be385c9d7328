"""Small image filters. Tensors are (B, C, H, W)."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional


def smooth(images: Tensor, sigma: float) -> Tensor:
    """Gaussian blur, cut at two deviations, with edges repeated."""
    radius = math.ceil(2 * sigma)
    taps = [math.exp(-0.5 * (lag / sigma) ** 2) for lag in range(-radius, radius + 1)]
    images = functional.pad(images, (radius,) * 4, mode="replicate")
    # Shifted sums: a one-channel convolution is several times slower, and on CUDA less precise.
    for axis in (2, 3):
        size = images.shape[axis] - 2 * radius
        total = images.narrow(axis, 0, size) * (taps[0] / sum(taps))
        for lag, tap in enumerate(taps[1:], 1):
            total.add_(images.narrow(axis, lag, size), alpha=tap / sum(taps))
        images = total
    return images


def grow(mask: Tensor, pixels: int = 1) -> Tensor:
    """Dilate a boolean mask by a square."""
    for axis in (-2, -1):
        for _ in range(pixels):
            grown, size = mask.clone(), mask.shape[axis] - 1
            grown.narrow(axis, 1, size).logical_or_(mask.narrow(axis, 0, size))
            grown.narrow(axis, 0, size).logical_or_(mask.narrow(axis, 1, size))
            mask = grown
    return mask


def pad_to_multiple(images: Tensor, multiple: int) -> Tensor:
    """Repeat the bottom and right edges."""
    height, width = images.shape[-2:]
    if height % multiple == width % multiple == 0:
        return images
    return functional.pad(images, (0, -width % multiple, 0, -height % multiple), mode="replicate")


def shrink(images: Tensor, step: int) -> Tensor:
    """The means of squares of `step` pixels."""
    return images if step == 1 else functional.avg_pool2d(pad_to_multiple(images, step), step)


def shrink_mask(mask: Tensor, step: int) -> Tensor:
    return mask if step == 1 else shrink(mask.float(), step) > 0


def enlarge(images: Tensor, step: int, like: Tensor, mode: str = "bilinear") -> Tensor:
    """Undo `shrink`, to the size of `like`."""
    if step == 1:
        return images
    return functional.interpolate(images, scale_factor=step, mode=mode)[..., : like.shape[2], : like.shape[3]]


def artifact_size(difference: Tensor, metal: Tensor) -> Tensor:
    """The local size of a difference in HU: its smoothed magnitude, with the metal left out."""
    tissue = 1 - metal.to(difference.dtype)
    total, share = smooth(torch.cat([difference.abs() * tissue, tissue], 1), 2.0).split(1, 1)
    return total / share.clamp_min(1e-3)
