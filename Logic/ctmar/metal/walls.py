"""Keeping thin walls and wires whole where the network is unsure of them."""

from __future__ import annotations

import numpy as np
from scipy import ndimage

_LEAST_SHARE = 0.1  # Streaks are crests too, but the network gives most of them less than this.
_LEAST_HU = 1500
_LEAST_RISE_HU = 600


def with_walls(share: np.ndarray, hu: np.ndarray) -> np.ndarray:
    """The share, raised to a half along the bright crests that run on from what is outlined."""
    solid = share >= 0.5
    if not solid.any():
        return share
    possible = (share >= _LEAST_SHARE) & (hu > _LEAST_HU) & _crests(hu)
    joined = ndimage.binary_propagation(solid, np.ones((3, 3), bool), solid | possible)
    return np.maximum(share, np.float32(0.5) * joined)


def _crests(hu: np.ndarray) -> np.ndarray:
    padded, crests = np.pad(hu, 2, "edge"), np.zeros(hu.shape, bool)

    def either_side(down: int, right: int) -> np.ndarray:
        return np.maximum(*(np.roll(padded, (side * down, side * right), (0, 1))[2:-2, 2:-2] for side in (1, -1)))

    for down, right in ((0, 1), (1, 0), (1, 1), (1, -1)):
        crests |= (hu >= either_side(down, right)) & (hu >= either_side(2 * down, 2 * right) + _LEAST_RISE_HU)
    return crests
