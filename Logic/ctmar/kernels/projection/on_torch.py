"""Projection in plain torch: any device, and differentiable."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

_SAMPLES_AT_ONCE = 1 << 25


def _centred(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device) - (count - 1) / 2


def _sample(planes: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Bilinear samples of (B, C, H, W) at 2-D arrays of positions measured from its centre."""
    batch, channels, height, width = planes.shape
    grid = torch.stack(torch.broadcast_tensors(x * (2 / width), y * (2 / height)), -1)
    samples = functional.grid_sample(planes.reshape(1, -1, height, width), grid[None], align_corners=False)
    return samples.reshape(batch, channels, *grid.shape[:2])


def project(images: Tensor, rays: Tensor, directions: Tensor) -> Tensor:
    sinograms = images.new_zeros(*images.shape[:2], *rays.shape[1:])
    offsets = _centred(rays.shape[2], images.device)
    upright = directions[:, 0].abs() >= directions[:, 1].abs()
    for chosen, planes, slopes in ((upright, images, directions), (~upright, images.mT, directions.flip(1))):
        planes = planes.contiguous()
        rows = _centred(planes.shape[2], images.device)
        wanted = (rays.any(0) & chosen[:, None]).nonzero()
        for part in wanted.split(max(1, _SAMPLES_AT_ONCE // planes[..., 0].numel())):
            view, index = part.unbind(1)
            across, along = slopes[view, :1], slopes[view, 1:]
            columns = (offsets[index, None] - rows * along) / across
            sinograms[:, :, view, index] = _sample(planes, columns, rows).sum(-1) / across[:, 0].abs()
    return sinograms * rays[:, None]


def backproject(sinograms: Tensor, height: int, width: int, directions: Tensor) -> Tensor:
    device = sinograms.device
    y, x = torch.cartesian_prod(_centred(height, device), _centred(width, device)).unbind(1)
    images = sinograms.new_zeros(*sinograms.shape[:2], height * width)
    step = max(1, _SAMPLES_AT_ONCE // images.numel())
    for views, part in zip(directions.split(step), sinograms.split(step, 2)):
        rows = _centred(len(views), device)[:, None]
        images = images + _sample(part, views[:, :1] * x + views[:, 1:] * y, rows).sum(2)
    return images.unflatten(2, (height, width))
