"""Masks with the faults that real ones have, so that the networks do not depend on a perfect outline."""

from __future__ import annotations

import numpy as np
from scipy import ndimage

from training.simulator.chance import Chance

_SQUARE = np.ones((3, 3), bool)


def thin_parts(metal: np.ndarray) -> np.ndarray:
    """Walls and wires: metal that is not at the edge of anything three pixels thick."""
    return metal & ~ndimage.binary_dilation(ndimage.binary_opening(metal, _SQUARE), _SQUARE)


def rough_mask(corrupted: np.ndarray, outline: np.ndarray, chance: Chance) -> np.ndarray:
    true = outline >= 0.5
    kind = chance.pick({"outline": 8, "threshold": 1.2, "drawn": 0.4})
    if kind == "threshold":
        return corrupted >= min(chance.uniform(2000, 3000), 0.97 * corrupted.max())
    if kind == "drawn":
        return ndimage.binary_dilation(true, iterations=int(chance.integers(1, 3)))
    drift = ndimage.gaussian_filter(chance.standard_normal(true.shape, np.float32), 4)
    level = (chance.normal(0.5, 0.08) + drift * (chance.uniform(0, 0.15) / drift.std())).clip(0.15, 0.85)
    mask = np.where(thin_parts(true), outline, ndimage.gaussian_filter(outline, 0.6)) >= level
    if chance.happens(0.25):
        mask &= ~(thin_parts(true) & (corrupted < chance.uniform(1200, 2600)))
    if chance.happens(0.06):
        mask &= drift < drift.std()
    if chance.happens(0.25):
        mask = ndimage.binary_dilation(mask, iterations=int(chance.integers(1, 4)), mask=corrupted >= 2900)
    return mask
