"""Classical corrections from the image alone. They guide the networks, and LI and NMAR are methods of their own.

The slice is projected along the rays that cross metal, those rays are mended, and only the change is reconstructed and
added to the slice, so the round trip blurs nothing. Images are (B, 1, H, W), in HU.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ctmar.filters import enlarge, grow, shrink, shrink_mask, smooth
from ctmar.kernels.projection import backproject, bin_count, directions, project, ramp_filter, reconstruct

AIR_HU = -1000.0
VIEWS_PER_PIXEL = 1.5
WIDEST_GRID = 768  # Projecting grows with the cube of the width, and scanners resolve no more than this.


class Guides(NamedTuple):
    """Changes to add to the slice, in HU, and one map of how much was lost."""

    rough: Tensor
    """The first correction, from which the prior is made: LI, or the first pass."""
    mended: Tensor
    """The trace mended against that prior: NMAR, or its learnt counterpart."""
    hardening: Tensor
    """Undoes beam hardening as fitted from the metal's shape. It removes no anatomy, and no noise either."""
    sharper: Tensor
    """A mending that spares more of the bone beside the metal, and more of the streaks."""
    long_paths: Tensor
    """The part of the mending that comes from the rays with the most metal."""
    coverage: Tensor
    """The share of views in which a pixel lies behind metal."""


class Trace:
    """The rays that cross the metal grown by one pixel, and straight-line interpolation across them."""

    def __init__(self, metal: Tensor) -> None:
        batch, _, height, width = metal.shape
        views, bins = max(32, math.ceil(VIEWS_PER_PIXEL * max(height, width))), bin_count(height, width)
        # A connected shape casts the same shadow as its outline, which has far fewer pixels.
        grown = functional.pad(grow(metal[:, 0]), (1, 1, 1, 1))
        sample, row, column = (grown & grow(~grown)).nonzero().unbind(1)
        points = torch.stack([column - (width + 1) / 2, row - (height + 1) / 2])
        cos, sin = directions(views, metal.device).split(1, 1)
        rows = torch.arange(views, device=metal.device)[:, None] * bins
        hit = torch.zeros(batch * views * bins, dtype=torch.bool, device=metal.device)
        for part, owner in zip(points.split(8192, 1), sample.split(8192)):
            hit[(cos * part[0] + sin * part[1] + (bins - 1) / 2).long() + (rows + owner * (views * bins))] = True
        self.inside = hit | hit.roll(1)
        self.shape = (batch, views, bins)
        self.index = self.inside.nonzero()[:, 0]
        self.rays = (self.inside | self.inside.roll(1) | self.inside.roll(-1)).view(self.shape)

        # Both ends of the detector are empty, so every run has a clean bin on each side, in its own view.
        starts, ends = ~self.inside[self.index - 1], ~self.inside[self.index + 1]
        self.before = (self.index * starts).cummax(0).values - 1
        self.after = self.index.masked_fill(~ends, len(hit)).flip(0).cummin(0).values.flip(0) + 1
        self.fraction = (self.index - self.before) / (self.after - self.before)

    def project(self, *images: Tensor) -> Tensor:
        """(images, all rays): line integrals on and beside the trace."""
        return project(torch.cat(images, 1), self.rays).transpose(0, 1).flatten(1)

    def mend(self, rays: Tensor) -> Tensor:
        """What to add to the trace's rays so that they run straight between their clean neighbours."""
        return torch.lerp(rays[..., self.before], rays[..., self.after], self.fraction) - rays[..., self.index]

    def relative_path(self, metal_rays: Tensor) -> Tensor:
        """The metal that each ray of the trace crosses, as a share of the most in its slice."""
        batch, views, bins = self.shape
        return metal_rays[self.index] / metal_rays.view(batch, -1).amax(1).clamp_min(1.0)[self.index // (views * bins)]

    @staticmethod
    def hardening(path: Tensor) -> tuple[Tensor, Tensor]:
        """Two ways in which hardening bends a ray. Both are flat at zero: the mask's edge is too uncertain."""
        return path**2, torch.sqrt(path**2 + 0.04) - 0.2

    def sinograms(self, *values: Tensor) -> Tensor:
        """(B, values, views, bins), zero off the trace."""
        full = values[0].new_zeros(len(values), len(self.inside))
        full[:, self.index] = torch.stack(values)
        return full.unflatten(1, self.shape).transpose(0, 1)


def grid_step(hu: Tensor) -> int:
    """How many pixels, each way, make one of the grid on which a slice is projected."""
    return math.ceil(max(hu.shape[2:]) / WIDEST_GRID)


def li_change(hu: Tensor, metal: Tensor) -> Tensor:
    """Linear interpolation across the metal trace (Kalender et al. 1987)."""
    filled, rim = without_metal(hu, metal)
    return rim + _mending(filled - AIR_HU, metal, grid_step(hu))


def nmar_change(hu: Tensor, metal: Tensor) -> Tensor:
    """Interpolation of the difference from a tissue-class prior (after Meyer et al. 2010)."""
    (filled, rim), step = without_metal(hu, metal), grid_step(hu)
    prior = _tissue_prior(filled + _mending(filled - AIR_HU, metal, step), metal)
    return rim + _mending(filled - prior, metal, step)


def guides(hu: Tensor, metal: Tensor, fill: bool = False) -> Guides:
    """The classical guides, from two projections and two back-projections. With `fill`, they remove the metal too."""
    trace, (hu, rim), size = Trace(metal), without_metal(hu, metal), hu.shape[2:]
    rim = rim if fill else rim.masked_fill(metal, 0)
    slice_rays, metal_rays = trace.project(hu - AIR_HU, metal.float())
    path = trace.relative_path(metal_rays)
    sinograms = trace.sinograms(trace.mend(slice_rays), *trace.hardening(path), torch.ones_like(path))
    first = backproject(torch.cat([ramp_filter(sinograms[:, :3]), sinograms[:, 3:]], 1), *size)
    li, bases, coverage = first.split([1, 2, 1], 1)

    hardening = fit_hardening(bases, li, ~grow(metal, 2) & (hu + li > -500) & (hu > AIR_HU))
    prior = _tissue_prior(hu + li, metal)
    plain, bony = trace.mend(trace.project(hu - prior, hu - _keep_bone(prior, hu + hardening, metal)))
    nmar, bone_nmar, long_paths = reconstruct(trace.sinograms(plain, bony, bony * path), *size).split(1, 1)
    return Guides(rim + li, rim + nmar, hardening, rim + bone_nmar, long_paths, coverage)


def without_metal(hu: Tensor, metal: Tensor) -> tuple[Tensor, Tensor]:
    """The slice with its metal and rim filled from around them, and what that changed.

    Mending removes both anyway, but their sharp edges would leave a dark ring on the way.
    """
    grown = grow(metal)
    filled = torch.where(grown, _continued(hu, grown, 0.0, 2.0), hu)
    return filled, filled - hu


def _continued(image: Tensor, hole: Tensor, fallback: Tensor | float, sigma: float) -> Tensor:
    """A blur of what lies outside the hole, which gives way to `fallback` deep inside it."""
    outside = (~hole).float()
    total, share = smooth(torch.cat([image * outside, outside], 1), sigma).split(1, 1)
    return (total + 0.02 * fallback) / (share + 0.02)


def _mending(image: Tensor, metal: Tensor, step: int) -> Tensor:
    """What mending the trace changes in an image, computed on a grid of `step` pixels."""
    trace, small = Trace(shrink_mask(metal, step)), shrink(image, step)
    return enlarge(reconstruct(trace.sinograms(trace.mend(trace.project(small)[0])), *small.shape[2:]), step, image)


def _ramp(values: Tensor, low: float, high: float) -> Tensor:
    return ((values - low) / (high - low)).clamp_(0, 1)


def _tissue_prior(estimate: Tensor, metal: Tensor) -> Tensor:
    """Air, lung and bone as they are, and everything between as water. Soft steps cast no streaks of their own."""
    smoothed = smooth(estimate, 1.0).clamp_min(AIR_HU)
    prior = smoothed * (_ramp(smoothed, -250, -500) + _ramp(smoothed, 150, 300))
    return torch.where(metal, prior.clamp_max(0), prior)


def _keep_bone(prior: Tensor, estimate: Tensor, metal: Tensor) -> Tensor:
    """Add the estimate's bone to the prior, continued under the metal from around it."""
    filled = _continued(estimate.clamp(AIR_HU, 2000), grow(metal), prior, 1.0)
    return torch.lerp(prior, filled, _ramp(filled, 250, 500))


def fit_hardening(bases: Tensor, target: Tensor, region: Tensor) -> Tensor:
    """The mix of two bases nearest to the target inside the region, robustly: the target has lost some bone."""
    planes = torch.cat([bases, target], 1)[..., ::2, ::2].flatten(2).double()
    inside = region[..., ::2, ::2].flatten(2).double()
    weights = inside
    for _ in range(3):
        moments = (planes[:, :2] * weights) @ planes.mT
        normal = moments[..., :2] + torch.diag_embed(moments.diagonal(0, 1, 2) * 1e-3 + 1e-12)
        mix = torch.linalg.solve_ex(normal, moments[..., 2:]).result
        weights = inside / ((mix.mT @ planes[:, :2] - planes[:, 2:]).abs() + 50)
    return (bases * mix.float()[..., None]).sum(1, keepdim=True)
