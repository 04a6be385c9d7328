"""Parallel-beam projection and reconstruction, in units of pixels.

View v of V looks along the angle a = pi v / V. The pixel at (x, y) from the image's centre falls on the detector at
x cos a + y sin a from its centre. Bins are one pixel wide.
"""

from __future__ import annotations

import functools
import math
from types import ModuleType

import torch
from scipy.fft import next_fast_len
from torch import Tensor

from ctmar.kernels.cpu import has_kernels
from ctmar.kernels.gpu import triton_passes
from ctmar.kernels.projection import on_torch


def bin_count(height: int, width: int) -> int:
    """An odd number of bins that covers the image in every view, with a few empty ones at each end."""
    return 2 * math.ceil(math.hypot(height, width) / 2) + 9


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)  # What a correction caches must serve training too.
def directions(views: int, device: torch.device) -> Tensor:
    """(views, 2): the cosine and sine of each view's angle."""
    angles = torch.arange(views, dtype=torch.float64) * (math.pi / views)
    return torch.stack([angles.cos(), angles.sin()], 1).float().to(device)


def project(images: Tensor, rays: Tensor) -> Tensor:
    """Line integrals (B, C, views, bins) of images (B, C, H, W) along the `rays` (B, views, bins) that are true.

    Other rays give zero. Joseph's method: one linear interpolation in each row or column crossed.
    """
    return _backend(images).project(images, rays, directions(rays.shape[1], images.device))


def backproject(sinograms: Tensor, height: int, width: int) -> Tensor:
    """The mean over views (B, C, H, W) of sinograms (B, C, views, bins), with at least `bin_count` bins."""
    views, bins = sinograms.shape[2:]
    if bins < bin_count(height, width):
        raise ValueError(f"{bins} bins do not cover an image of {height} x {width}")
    return _backend(sinograms).backproject(sinograms, height, width, directions(views, sinograms.device)) / views


def ramp_filter(sinograms: Tensor) -> Tensor:
    """Filter along the bins, scaled so that `backproject` of the result reconstructs the image."""
    bins = sinograms.shape[-1]
    length = 2 * next_fast_len(bins, real=True)
    return torch.fft.irfft(torch.fft.rfft(sinograms, length) * _ramp(length, sinograms.device), length)[..., :bins]


def reconstruct(sinograms: Tensor, height: int, width: int) -> Tensor:
    """Filtered back-projection."""
    return backproject(ramp_filter(sinograms), height, width)


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def _ramp(length: int, device: torch.device) -> Tensor:
    # Sampled in space: a ramp sampled in frequency would shift the image's mean.
    lag = torch.arange(length, dtype=torch.float64)
    lag = torch.minimum(lag, length - lag)
    response = torch.where(lag % 2 == 1, -1 / (math.pi * lag) ** 2, 0.0)
    response[0] = 0.25
    return (math.pi * torch.fft.rfft(response).real).float().to(device)


def _backend(values: Tensor) -> ModuleType:
    if values.requires_grad and torch.is_grad_enabled():
        return on_torch
    if has_kernels(values.device):
        from ctmar.kernels.projection import on_cpu

        return on_cpu
    if triton_passes(check_triton, values.device):
        from ctmar.kernels.projection import on_triton

        return on_triton
    return on_torch


def check_triton(device: torch.device) -> None:
    """Raise unless the Triton kernels agree with plain torch."""
    from ctmar.kernels.projection import on_triton

    generator = torch.Generator().manual_seed(0)
    images = torch.rand(2, 2, 13, 18, generator=generator).to(device)
    rays = (torch.rand(2, 7, bin_count(13, 18), generator=generator) < 0.5).to(device)
    views = directions(7, device)
    sinograms = on_torch.project(images, rays, views)
    torch.testing.assert_close(on_triton.project(images, rays, views), sinograms, atol=1e-3, rtol=1e-3)
    found, expected = (end.backproject(sinograms, 13, 18, views) for end in (on_triton, on_torch))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
