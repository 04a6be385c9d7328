"""Which axis of a bare array counts its slices."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ctmar.errors import MarError
from ctmar.volume.checks import COLOUR_CHANNELS
from ctmar.volume.orientation import AXIAL

_LEAST_MATRIX = 128  # Smaller crops have two equal sides by chance.
_DIRECTIONS = {1: AXIAL[:, (1, 0, 2)], 2: AXIAL[:, ::-1]}


def guess_direction(shape: Sequence[int], spacing: Sequence[float]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Axial slices have square pixels and most often a square matrix, so theirs is the odd axis out."""
    if len(shape) == 2:
        return AXIAL, ()
    by_spacing, by_shape = _odd_axis(spacing), _odd_axis(shape)
    if by_spacing == 1 and by_shape != 1:  # No library has this order, so the pixels are more likely oblong.
        by_spacing = None
    if by_spacing and by_shape in (by_spacing, None):
        note = f"The shape and spacing show that axis {by_spacing} counts the slices, so they were corrected across it."
        return _DIRECTIONS[by_spacing], (note,)
    looks_turned = by_shape and shape[0] >= _LEAST_MATRIX and shape[by_shape] > COLOUR_CHANNELS
    if by_spacing or (by_spacing is None and looks_turned):
        raise MarError(
            f"With shape {tuple(shape)} and spacing {tuple(spacing)}, it is not clear which axis counts the slices. "
            "Give the spacing in the array's own order, or its direction, or pass the image in place of its array."
        )
    return AXIAL, ()


def _odd_axis(sizes: Sequence[float]) -> int | None:
    odd = [axis for axis in range(3) if math.isclose(sizes[axis - 1], sizes[axis - 2], rel_tol=1e-3)]
    return odd[0] if len(odd) == 1 else None
