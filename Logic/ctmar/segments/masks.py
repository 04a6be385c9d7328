"""Operations on boolean volumes."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

Box = tuple[slice, ...]


def bounds(mask: np.ndarray, margin: ArrayLike = 0) -> Box:
    """The box round a mask that is not empty, with a margin in voxels as far as the array reaches."""
    plane = mask.any(axis=0)
    lines = mask.any(axis=(1, 2)), plane.any(axis=1), plane.any(axis=0)
    return tuple(
        slice(max(0, int(line.argmax() - extra)), min(len(line), int(len(line) - line[::-1].argmax() + extra)))
        for line, extra in zip(lines, np.broadcast_to(margin, 3))
    )
