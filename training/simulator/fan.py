"""A full turn of a fan beam with a flat detector. Lengths are in pixels of the slice."""

# mypy: disable-error-code="call-arg,var-annotated"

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
from ctmar.kernels.vectors import LANES, load, lower_halves, spread, store

SYMMETRIES = 8  # A square's four turns and their mirror images.
_BAND = 8  # Image rows that stay in cache while every view is added to them.


@dataclass(frozen=True)
class Fan:
    size: int
    views: int
    """A multiple of `SYMMETRIES`."""
    source: float
    pitch: float
    """Of the detector, moved to the centre of rotation."""
    shift: float = 0.0
    """Of the detector, in bins: none or a quarter. At a quarter, opposite rays interleave."""
    reach: float = 0.0
    """How far from the centre the detector must see, if that is past the slice's corners."""

    @cached_property
    def positions(self) -> Tensor:
        corner = max(self.size / math.sqrt(2), self.reach)
        half = math.ceil(corner * self.source / math.sqrt(self.source**2 - corner**2) / self.pitch) + 3
        return (torch.arange(-half, half + 1) + self.shift) * self.pitch

    @cached_property
    def turns(self) -> Tensor:
        return (torch.arange(self.views) + 0.5) * (2 * math.pi / self.views)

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

    def reconstruct(self, sinogram: Tensor) -> np.ndarray:
        """Filtered back-projection of (views, bins).

        Turned or mirrored pixels fall on the same place in turned or mirrored views, so an eighth of the views serves.
        """
        weighted = sinogram * (self.source / torch.sqrt(self.source**2 + self.positions**2))
        filtered = ramp_filter(weighted) / (self.pitch * self.views)
        # At half the pitch, even a shifted detector is its own mirror image.
        bins = 2 * len(self.positions) - 1
        fine = functional.interpolate(filtered[None], bins, mode="linear", align_corners=True)[0]
        fine = fine[:, : bins - round(4 * self.shift)]
        sides = torch.stack([fine, fine.flip(0, 1)]).unflatten(1, (4, -1))[:, :, : self.views // SYMMETRIES]
        table = sides.flatten(0, 1).permute(1, 2, 0).contiguous().numpy()
        sums = np.zeros((self.size, self.size, LANES), np.float32)
        _backproject(sums, table, self.turns.numpy(), self.source, self.pitch / 2)
        parts = (sums[..., :SYMMETRIES] + sums[..., SYMMETRIES:]).transpose(2, 0, 1)
        own, mirrored = (sum(np.rot90(part, -turn) for turn, part in enumerate(side)) for side in np.split(parts, 2))
        return own + np.fliplr(mirrored)


@kernel
def _backproject(sums: np.ndarray, table: np.ndarray, turns: np.ndarray, source: float, pitch: float) -> None:
    """The table is (views, bins, symmetries), so one vector holds the bins to the left and right of a pixel."""
    size = len(sums)
    line = np.arange(size).astype(np.float32) - np.float32((size - 1) / 2)
    bins, lefts, rights = np.empty(size, np.uint32), np.empty(size, np.float32), np.empty(size, np.float32)
    distance, per_bin, middle = np.float32(source), np.float32(1 / pitch), np.float32((table.shape[1] - 1) / 2)
    for top in range(0, size, _BAND):
        for view in range(len(table)):
            cos, sin = np.cos(turns[view]), np.sin(turns[view])
            for row in range(top, min(top + _BAND, size)):
                # The arithmetic has a loop of its own, which vectorises; the look-ups do not.
                for column in range(size):
                    gain = distance / (distance + line[row] * cos - line[column] * sin)
                    position = (line[column] * cos + line[row] * sin) * gain * per_bin + middle
                    whole = np.int32(position)
                    bins[column] = whole
                    rights[column] = (position - np.float32(whole)) * gain * gain
                    lefts[column] = gain * gain - rights[column]
                for column in range(size):
                    shares = lower_halves(spread(lefts, (column,)), spread(rights, (column,)))
                    added = load(table, (view, bins[column], 0)) * shares
                    store(sums, (row, column, 0), load(sums, (row, column, 0)) + added)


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
