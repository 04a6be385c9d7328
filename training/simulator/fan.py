"""A full turn of a fan beam with a flat detector. Lengths are in pixels of the slice."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ctmar.kernels.cpu import kernel
from ctmar.kernels.projection import bin_count, project, ramp_filter


@dataclass(frozen=True)
class Fan:
    size: int
    views: int
    source: float
    pitch: float
    """Of the detector, moved to the centre of rotation."""
    start: float = 0.0
    shift: float = 0.0
    """Of the detector, in bins. At a quarter, opposite rays interleave."""
    reach: float = 0.0
    """How far from the centre the detector must see, if that is past the slice's corners."""

    @cached_property
    def positions(self) -> Tensor:
        corner = max(self.size / math.sqrt(2), self.reach)
        half = math.ceil(corner * self.source / math.sqrt(self.source**2 - corner**2) / self.pitch) + 3
        return (torch.arange(-half, half + 1) + self.shift) * self.pitch

    @cached_property
    def turns(self) -> Tensor:
        return self.start + torch.arange(self.views) * (2 * math.pi / self.views)

    def rays(self, view: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        """The angle and offset of the same rays in parallel-beam terms."""
        spread = torch.atan(position / self.source)
        return self.turns[view] - spread, self.source * spread.sin()

    def shadow(self, y: float, x: float, radius: float) -> Tensor:
        """(views, bins): the rays that may cross a disc."""
        cos, sin = self.turns.cos()[:, None], self.turns.sin()[:, None]
        gain = self.source / (self.source + y * cos - x * sin).clamp_min(1)
        middle = (x * cos + y * sin) * gain
        return (self.positions - middle).abs() < (radius + self.pitch) * gain * torch.sqrt(
            1.1 + (middle / self.source) ** 2
        )

    def reconstruct(self, sinogram: Tensor, box: tuple[slice, slice]) -> np.ndarray:
        """Filtered back-projection of (views, bins) inside a box of the slice."""
        weighted = sinogram * (self.source / torch.sqrt(self.source**2 + self.positions**2))
        filtered = ramp_filter(weighted).contiguous().numpy() / np.float32(self.pitch * self.views)
        line = np.arange(self.size, dtype=np.float32) - np.float32((self.size - 1) / 2)
        image = np.zeros((self.size, self.size), np.float32)
        first = float(self.positions[0]) / self.pitch
        image[box] = _backproject(
            filtered, self.turns.numpy(), line[box[0]], line[box[1]], self.source, self.pitch, first
        )
        return image


@kernel
def _backproject(
    sinogram: np.ndarray, turns: np.ndarray, ys: np.ndarray, xs: np.ndarray, source: float, pitch: float, first: float
) -> np.ndarray:
    image = np.zeros((len(ys), len(xs)), np.float32)
    bins, lefts, rights = np.empty(len(xs), np.uint32), np.empty(len(xs), np.float32), np.empty(len(xs), np.float32)
    distance, per_bin, origin = np.float32(source), np.float32(1 / pitch), np.float32(first)
    for view in range(len(turns)):
        cos, sin, line = np.cos(turns[view]), np.sin(turns[view]), sinogram[view]
        for row in range(len(ys)):
            # The arithmetic has a loop of its own, which vectorises; the look-ups do not.
            for column in range(len(xs)):
                gain = distance / (distance + ys[row] * cos - xs[column] * sin)
                position = (xs[column] * cos + ys[row] * sin) * gain * per_bin - origin
                whole = np.int32(position)
                bins[column] = whole
                rights[column] = (position - np.float32(whole)) * gain * gain
                lefts[column] = gain * gain - rights[column]
            for column in range(len(xs)):
                at = bins[column]
                image[row, column] += lefts[column] * line[at] + rights[column] * line[at + np.uint32(1)]
    return image


class Paths:
    """Line integrals through square images along any ray, interpolated from a parallel-beam sinogram."""

    def __init__(self, images: Tensor, pixel: float, views: int, centre: tuple[float, float] = (0.0, 0.0)) -> None:
        bins = bin_count(*images.shape[1:])
        half = project(images[None], torch.ones(1, views, bins, dtype=torch.bool)) * pixel
        self.table = torch.cat([half, half.flip(3), half[:, :, :1]], 2)
        self.reach, self.centre = (bins - 1) / 2 * pixel, centre

    def along(self, angle: Tensor, offset: Tensor) -> Tensor:
        """(images, *rays) for 2-D arrays of rays."""
        offset = offset - self.centre[1] * angle.cos() - self.centre[0] * angle.sin()
        grid = torch.stack([offset / self.reach, angle.remainder(2 * math.pi) / math.pi - 1], -1)
        return functional.grid_sample(self.table, grid[None], align_corners=True)[0]
