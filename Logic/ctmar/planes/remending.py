"""Guidance in two passes. A network corrects the slice at half size, and the trace is mended again against that.

The classical priors know only air, water and bone, so mending against them erases whatever else the trace crosses.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from ctmar.filters import enlarge, grow, shrink, shrink_mask, smooth
from ctmar.kernels.projection import reconstruct
from ctmar.planes.guidance import AIR_HU, Guides, Trace, fit_hardening, grid_step, without_metal

FirstPass = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""From a half-size slice, its trace and its implants to the corrected slice and the trace's coverage."""


def halved(hu: Tensor, metal: Tensor, implant: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """What the first pass is given."""
    step = 2 * grid_step(hu)
    return shrink(hu, step), shrink_mask(metal, step), shrink(implant.float(), step)


def remended_guides(hu: Tensor, metal: Tensor, implant: Tensor, first_pass: FirstPass) -> Guides:
    step = grid_step(hu)
    first, coverage = first_pass(*halved(hu, metal, implant))
    prior = enlarge(first.clamp_min(AIR_HU), 2 * step, hu, "bicubic")
    # Under the metal and its rim, the difference from the prior is continued from around them.
    difference, rim = without_metal(hu - prior, metal)

    trace, small = Trace(shrink_mask(metal, step)), shrink(difference, step)
    rays, metal_rays = trace.project(small, shrink(implant.float(), step))
    change, path = trace.mend(rays), trace.relative_path(metal_rays)
    images = reconstruct(trace.sinograms(change, change * path, *trace.hardening(path)), *small.shape[2:])
    mending, long_paths, bases = enlarge(images, step, hu).split([1, 1, 2], 1)

    hardening = fit_hardening(bases, mending, ~grow(metal, 2) & (prior > -500) & (hu > AIR_HU))
    # The prior has no fine detail, so the finest part of the mending may take bone away as well as streaks.
    broad = smooth(mending, 1.0)
    return Guides(prior - hu, rim + mending, hardening, rim + broad, long_paths, enlarge(coverage, 2 * step, hu))
