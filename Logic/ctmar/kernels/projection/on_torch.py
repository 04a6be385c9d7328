"""Projection in plain torch: any device, and differentiable. Each part of the work is three or four operations."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

NUMBERS_AT_ONCE = 1 << 26
"""How many samples and coordinates a part holds, which bounds memory when there is no gradient."""


def _sampled(planes: Tensor, grid: Tensor) -> Tensor:
    """The sums down the columns of bilinear samples of (B, C, H, W), on a grid whose edges are at ±1."""
    samples = functional.grid_sample(planes.flatten(0, 1)[None], grid[None], align_corners=False)
    return samples.sum(2).view(*planes.shape[:2], -1)


def _part_size(planes: Tensor, points_each: int) -> int:
    return max(1, NUMBERS_AT_ONCE // ((len(planes) * planes.shape[1] + 2) * points_each))


def project(images: Tensor, rays: Tensor, directions: Tensor) -> Tensor:
    """One round trip to the host, for the number of rays that any sample needs."""
    images, (height, width) = images.contiguous(), images.shape[2:]
    view, index = rays.any(0).nonzero().unbind(1)
    cos, sin = directions[view].unbind(1)
    upright = cos.abs() >= sin.abs()

    # A ray steps through whole rows if it is upright, and otherwise through whole columns.
    across, along = torch.where(upright, cos, sin), torch.where(upright, sin, cos)
    first = torch.where(upright, (1 - height) / 2, (1 - width) / 2)
    crossing, slope = (index - (rays.shape[2] - 1) / 2 - first * along) / across, -along / across

    def on_grid(stepped: Tensor | float, crossed: Tensor) -> Tensor:
        x, y = torch.where(upright, crossed, stepped), torch.where(upright, stepped, crossed)
        return torch.stack([x * (2 / width), y * (2 / height)], 1)

    steps = torch.arange(max(height, width), device=images.device, dtype=images.dtype)[:, None, None]
    size = _part_size(images, len(steps))
    parts = zip(on_grid(first, crossing).split(size), on_grid(1.0, slope).split(size))
    sums = torch.cat([_sampled(images, torch.addcmul(start, stride, steps)) for start, stride in parts], 2)
    sinograms = images.new_zeros(*images.shape[:2], *rays.shape[1:])
    sinograms[:, :, view, index] = sums / across.abs()
    return sinograms.mul_(rays[:, None])


def backproject(sinograms: Tensor, height: int, width: int, directions: Tensor) -> Tensor:
    views, bins = sinograms.shape[2:]
    sinograms, device = sinograms.contiguous(), sinograms.device

    def centred(count: int, span: int) -> Tensor:
        return (torch.arange(count, device=device) - (count - 1) / 2) * (2 / span)

    # The grid is a sum: of (views, 1, columns, 2) and (views, rows, 1, 2). Its second coordinate picks the view.
    cos, sin = directions[:, None].unbind(2)
    of_columns = functional.pad((cos * centred(width, bins))[..., None], (0, 1))[:, None]
    of_rows = torch.stack(torch.broadcast_tensors(sin * centred(height, bins), centred(views, views)[:, None]), 2)
    parts = of_rows[:, :, None].split(_part_size(sinograms, views * width), 1)
    sums = [_sampled(sinograms, (rows + of_columns).flatten(1, 2)) for rows in parts]
    return torch.cat(sums, 2).unflatten(2, (height, width))
