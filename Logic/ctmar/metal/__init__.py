"""Finding implants: a threshold proposes places, a network outlines what is there, and neighbouring slices vote."""

from __future__ import annotations

import numpy as np

from ctmar.metal.proposals import proposed_slices

WHOLE = 255
"""The share of a voxel that is all metal."""
HALF = 128
"""From this share up, a voxel belongs to the implant."""


def metal_share(hu: np.ndarray, slice_mm: float) -> np.ndarray:
    """How much of each voxel of (slices, rows, columns) is metal. A scan with nothing bright does not load torch."""
    share, peaks = np.zeros(hu.shape, np.uint8), hu.max(axis=(1, 2))
    if proposed := proposed_slices(peaks):
        from ctmar.metal.outline import examine
        from ctmar.metal.voting import agreed

        for index, box, values in agreed(examine(hu, peaks, proposed, slice_mm), slice_mm):
            share[index][box] = np.where(values >= 0.5, np.maximum(values * WHOLE, HALF), values * WHOLE)
    return share
