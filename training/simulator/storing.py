"""What happens to a slice between its reconstruction and the file. Images are (2, H, W): corrupted, then clean."""

from __future__ import annotations

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

from training.simulator.anatomy import Anatomy
from training.simulator.chance import Chance
from training.simulator.settings import Settings

_SOFT_TISSUE_TOP = 100


def brighten_bone(anatomy: Anatomy, peak: float) -> None:
    """Scale everything above soft tissue so that the densest bone reaches about `peak`."""
    densest = float(np.percentile(anatomy.hu, 99.95))
    gain = np.clip((peak - _SOFT_TISSUE_TOP) / max(densest - _SOFT_TISSUE_TOP, 1), 1, 3.5)
    anatomy.hu += np.float32(gain - 1) * np.maximum(anatomy.hu - _SOFT_TISSUE_TOP, 0)


def shade(anatomy: Anatomy, chance: Chance) -> None:
    """A cone beam's scatter makes the same tissue brighter in one place than in another."""
    knots = torch.from_numpy(chance.normal(0, chance.uniform(0, 0.1), (1, 1, 4, 4))).float()
    anatomy.hu += (anatomy.hu + 1000) * functional.interpolate(knots, anatomy.hu.shape, mode="bicubic")[0, 0].numpy()


def truncate(anatomy: Anatomy, chance: Chance) -> None:
    """The bright rim where a body leaves the measured field."""
    size = len(anatomy.hu)
    depth = size / 2 - np.hypot(*(np.indices(anatomy.hu.shape, np.float32) - (size - 1) / 2))
    anatomy.field = depth >= 0
    crossing = ndimage.gaussian_filter((anatomy.hu > -500).astype(np.float32), chance.uniform(1, 5))
    anatomy.hu += crossing * chance.uniform(800, 4000) * np.exp(-depth.clip(0) / chance.scale(1, 7))


def sharpen(images: np.ndarray, chance: Chance) -> np.ndarray:
    """A bone kernel, which lifts thin dense bone past the value at which files saturate."""
    width = chance.uniform(0.7, 1.6)
    return images + chance.uniform(0.5, 2.6) * (images - ndimage.gaussian_filter(images, (0, width, width)))


def store(images: np.ndarray, settings: Settings, chance: Chance) -> np.ndarray:
    """Cut the values off as files do, and sometimes smooth or resample them afterwards."""
    if not chance.happens(settings.saturated):
        return np.stack([images[0].clip(chance.pick({-1000: 1, -1024: 1, -8000: 3}), 30000), images[1]])
    low = chance.pick({-1024: 3, -1000: 1})
    high = chance.pick({3071: 6.5, 2976: 1.5, 4095: 0.7, round(chance.uniform(2000, 3000)): 1, 8191: 0.3})
    if not chance.happens(settings.reworked):
        return images.clip(low, high)
    if chance.happens(0.5):
        width = chance.uniform(0.4, 1.1)
        smoothed = ndimage.gaussian_filter(images.clip(low, high), (0, width, width))
        return smoothed + chance.uniform(0, 0.6) * (smoothed - ndimage.gaussian_filter(smoothed, (0, 1, 1)))
    other = [round(length * zoom) for zoom in [chance.uniform(0.6, 1.3)] for length in images.shape[1:]]
    stored = functional.interpolate(torch.from_numpy(images)[None], other, mode="bicubic", antialias=True)
    mode = chance.pick({"bilinear": 1, "bicubic": 1})
    return functional.interpolate(stored.clamp(low, high), images.shape[1:], mode=mode)[0].numpy()
