"""Finding implants in a volume."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

METAL_HU = 2500
CORE_HU = 2900  # Just under the lowest value at which scanners saturate. Enamel and dense bone stay below it.
FAINT_HU = 1500
FOLLOW_MM = 6.0

_SQUARE = np.ones((3, 3), bool)


def find_metal(hu: np.ndarray, spacing: Sequence[float], threshold: float | None = None) -> np.ndarray:
    """The metal of (slices, rows, columns): all from `threshold` up or, by default, what looks like an implant."""
    if threshold is not None:
        return hu >= threshold
    metal = np.zeros(hu.shape, bool)
    peaks = hu.max(axis=(1, 2))
    for index in np.flatnonzero(peaks >= CORE_HU):
        metal[index] = metal_in_slice(hu[index])
    seeds = np.flatnonzero(peaks >= CORE_HU)
    for direction in (1, -1):
        _follow(hu, metal, peaks, seeds[::direction], direction, max(1, round(FOLLOW_MM / spacing[0])))
    return metal


def bounds(mask: np.ndarray, margin: int) -> tuple[slice, ...]:
    """The bounding box of a 2-D mask that is not empty."""
    lines = (np.flatnonzero(mask.any(axis)) for axis in (1, 0))
    return tuple(slice(max(0, line[0] - margin), line[-1] + 1 + margin) for line in lines)


def _containing(candidates: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """The connected parts of `candidates` that hold a seed."""
    parts, count = ndimage.label(candidates, _SQUARE)
    kept = np.zeros(count + 1, bool)
    kept[parts[seeds & candidates]] = True
    return kept[parts]


def metal_in_slice(hu: np.ndarray) -> np.ndarray:
    """Bright parts that have a core of metal, without the streak tips that stick out of them."""
    metal = hu >= METAL_HU
    if metal.any():
        box = bounds(metal, 3)
        core = hu[box] >= CORE_HU
        # Enamel that touches a filling is as bright as the filling's rim, so the rim is kept thin.
        bright = _containing(metal[box], core) & ndimage.binary_dilation(core, _SQUARE, iterations=2)
        thick = ndimage.binary_opening(bright, np.ones((2, 2), bool))
        tips = _containing(bright, thick) & ~ndimage.binary_dilation(thick, _SQUARE)
        metal[box] = bright & ~tips
    return metal


def _follow(
    hu: np.ndarray, metal: np.ndarray, peaks: np.ndarray, seeds: np.ndarray, direction: int, reach: int
) -> None:
    """Extend implants from slice to slice, where partial volume keeps them under the threshold."""
    for seed in seeds:
        front = metal[seed]
        for index in range(seed + direction, seed + direction * (reach + 1), direction):
            if not (0 <= index < len(hu) and peaks[index] >= FAINT_HU and front.any()):
                break
            box = bounds(front, 8)
            found = _faint_metal(hu[index][box], front[box], metal[index][box])
            front = np.zeros_like(front)
            front[box] = found
            metal[index][box] |= found


def _faint_metal(hu: np.ndarray, neighbour: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Bright spots under a neighbouring slice's metal. Teeth and cortex differ by running on past its outline."""
    bright = hu >= FAINT_HU
    if not (bright & neighbour & ~known).any():
        return np.zeros_like(known)
    under = ndimage.binary_dilation(neighbour, _SQUARE)
    spots = _containing(bright, neighbour) & ~_containing(bright, known | ~under)
    return _containing(spots, hu >= 1800)
