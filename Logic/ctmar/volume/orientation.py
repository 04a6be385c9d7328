"""Streaks lie in the scanner's axial plane, so every volume is turned to axial slices, without resampling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np
from numpy.typing import ArrayLike

from ctmar.errors import MarError

AXIAL = np.eye(3)[::-1]
"""Slices run to the head, rows to the back and columns to the patient's left."""


@dataclass(frozen=True)
class Orientation:
    """The transposition and flips that bring an array nearest to `AXIAL`."""

    axes: tuple[int, ...]
    steps: tuple[int, ...]

    @classmethod
    def of(cls, direction: ArrayLike | None) -> Orientation:
        """Column j of `direction` is the unit vector in LPS of array axis j."""
        matrix = AXIAL if direction is None else np.asarray(direction, float)
        if matrix.shape != (3, 3) or not np.isfinite(matrix).all() or abs(np.linalg.det(matrix)) < 1e-3:
            raise MarError("The direction is not three independent axes. Give a 3×3 matrix of unit columns.")
        along = AXIAL @ matrix / np.linalg.norm(matrix, axis=0)
        axes = max(permutations(range(3)), key=lambda order: np.square(along[range(3), order]).sum())
        return cls(axes, tuple(-1 if cosine < 0 else 1 for cosine in along[range(3), axes]))

    def view(self, array: np.ndarray) -> np.ndarray:
        """`array`, which may be one slice, as axial (slices, rows, columns). It shares the array's memory."""
        volume = array[np.newaxis] if array.ndim == 2 else array
        return volume.transpose(self.axes)[tuple(slice(None, None, step) for step in self.steps)]

    def arrange(self, values: Sequence[float]) -> tuple[float, ...]:
        """One value for each array axis, such as the spacing, in the order of `view`."""
        return tuple(values[axis] for axis in self.axes)


def axial_axis(direction: ArrayLike | None) -> int:
    """The array axis whose index picks an axial slice."""
    return Orientation.of(direction).axes[0]
