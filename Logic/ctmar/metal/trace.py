"""The pixels whose rays are not to be trusted: the implant, and the bloom and saturated streaks that touch it."""

from __future__ import annotations

import numpy as np
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from ctmar.volume.field import bounds

_REACH = 10  # Pixels. Further out, a network does better on a streak than interpolation does.
_BLOOM_HU = (2500, 4000)
_BLOOM_SHARE = 0.2  # Of the peak. Where metal is not cut off, bone and teeth may be this bright.
SATURATED_SHARE = 0.93


def edge_share(implant: Tensor) -> Tensor:
    """How much of its brightness each pixel beside the implants (B, 1, H, W) keeps, so that their edge is smooth."""
    padded = functional.pad(implant.float(), (1, 1, 1, 1))
    sideways = padded[..., :-2] + padded[..., 2:]
    sides = sideways[..., 1:-1, :] + padded[..., :-2, 1:-1] + padded[..., 2:, 1:-1]
    corners = sideways[..., :-2, :] + sideways[..., 2:, :]
    return (0.25 * sides + 0.1 * corners * (sides > 0)).clamp_max(1)


def trace_of(hu: np.ndarray, implant: np.ndarray) -> np.ndarray:
    """For one slice with an implant. It depends on nothing else, so a mask gives the same result whoever made it."""
    box = bounds(implant, _REACH)
    peak = float(hu[box].max())
    level = min(float(np.clip(_BLOOM_SHARE * peak, *_BLOOM_HU)), max(SATURATED_SHARE * peak, 1850))
    trace = implant.copy()
    trace[box] = ndimage.binary_dilation(implant[box], iterations=_REACH, mask=hu[box] >= level)
    return trace
