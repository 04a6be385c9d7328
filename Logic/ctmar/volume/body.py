"""Where the patient is."""

from __future__ import annotations

import numpy as np
from scipy import ndimage

SKIN_HU = -500


def body_mask(hu: np.ndarray) -> np.ndarray:
    """Tissue with the air that it encloses, in one slice or in each of (slices, rows, columns)."""
    return ndimage.binary_fill_holes(hu > SKIN_HU) if hu.ndim == 2 else np.stack([body_mask(plane) for plane in hu])
