"""Where voxels lie in the patient, and how to turn them to axial slices, in which streaks lie, without resampling.

Geometry is one 4×4 `lps_affine`, from the array's own indices to mm in LPS. One slice counts as (1, rows, columns).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations, product

import numpy as np
from numpy.typing import ArrayLike

from ctmar.errors import MarError

AXIAL = np.eye(3)[::-1]
"""Slices run to the head, rows to the back and columns to the patient's left."""
SWAP_RAS_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
SAME_VOXEL = 0.05
"""Places that are closer than this share of a voxel are the same, since headers round their positions."""
MOST_SKEW = 0.01
"""Directions that were rounded to two decimals still count as at right angles."""


def affine_of(spacing: ArrayLike, direction: ArrayLike | None = None, origin: ArrayLike = (0, 0, 0)) -> np.ndarray:
    """Column j of `direction` is the unit vector in LPS of array axis j, and `origin` is the first voxel's centre."""
    if np.shape(origin) != (3,) or not np.isfinite(origin).all():
        raise MarError("The origin is not a point. Give three numbers: the first voxel's centre in mm, in LPS.")
    affine = np.eye(4)
    affine[:3] = np.c_[_unit_columns(direction) * spacing, origin]
    return affine


def affine_of_columns_first(steps: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """From a header that lists the step in LPS along each of its axes, columns first, in two or more dimensions."""
    rows, start = np.zeros((3, 3)), np.zeros(3)
    rows[: len(steps), : steps.shape[1]], start[: len(origin)] = steps[:3, :3], origin[:3]
    if len(steps) == 2:
        normal = np.cross(*rows[:2])
        rows[2] = normal / (np.linalg.norm(normal) or 1)
    return affine_of(np.linalg.norm(rows, axis=1)[::-1], rows[::-1].T, start)


def skew(affine: np.ndarray) -> float:
    """The cosine of the angle between a slice's rows and columns."""
    _, down, across = direction_of(affine).T
    return float(abs(down @ across))


def spacing_of(affine: np.ndarray) -> tuple[float, ...]:
    return tuple(np.linalg.norm(affine[:3, :3], axis=0).tolist())


def direction_of(affine: np.ndarray) -> np.ndarray:
    return _unit_columns(affine[:3, :3])


def _unit_columns(direction: ArrayLike | None) -> np.ndarray:
    matrix = AXIAL if direction is None else np.asarray(direction, float)
    if matrix.shape == (3, 3) and np.isfinite(matrix).all() and matrix.any(axis=0).all():
        matrix = matrix / np.linalg.norm(matrix, axis=0)
        if abs(np.linalg.det(matrix)) >= 1e-3:
            return matrix
    raise MarError("The direction is not three independent axes. Give a 3×3 matrix of unit columns.")


@dataclass(frozen=True)
class Orientation:
    """The transposition and flips that bring an array nearest to `AXIAL`."""

    axes: tuple[int, ...]
    steps: tuple[int, ...]

    @classmethod
    def of(cls, direction: ArrayLike | None) -> Orientation:
        """Column j of `direction` runs along array axis j in LPS, as in the first three columns of an affine."""
        along = AXIAL @ _unit_columns(direction)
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


@dataclass(frozen=True)
class Placed:
    """Voxels and their place in the patient."""

    voxels: np.ndarray
    lps_affine: np.ndarray
    padding: tuple[float, float] | None = None
    """The lowest and the highest value that the source declares to mean "outside the field of view"."""
    notes: tuple[str, ...] = ()
    """What the user should be told of how it was read."""

    @property
    def spacing_zyx(self) -> tuple[float, ...]:
        """The `spacing` of `ctmar.correct`."""
        return spacing_of(self.lps_affine)

    @property
    def direction_zyx(self) -> np.ndarray:
        """The `direction` of `ctmar.correct`."""
        return direction_of(self.lps_affine)

    @property
    def origin(self) -> tuple[float, ...]:
        return tuple(self.lps_affine[:3, 3].tolist())


def mask_on_grid(mask: Placed, scan: Placed, name: str = "the mask") -> np.ndarray:
    """Where `mask` is non-zero, in the voxels of `scan`.

    Segmentation tools crop and flip what they save, which is undone here. A mask on any other grid was drawn on another
    scan or has lost its geometry, so it is refused rather than resampled.
    """
    if not mask.voxels.min() >= 0:
        raise MarError(f"With negative or missing values, {name} is not a mask. Give a label map of the metal.")
    marked = np.array(mask.voxels != 0, ndmin=3)
    placed = np.zeros((1, *scan.voxels.shape)[-3:], bool)
    to_scan = np.linalg.solve(scan.lps_affine, mask.lps_affine)[:3]
    whole = np.rint(to_scan).astype(int)
    corners = np.array(list(product(*((0, size - 1) for size in marked.shape), [1]))).T
    landed = whole @ corners
    if (
        np.abs(to_scan @ corners - landed).max() > SAME_VOXEL
        or (np.abs(whole[:, :3]).sum(axis=0)[np.array(marked.shape) > 1] != 1).any()
        or landed.min() < 0
        or (landed.max(axis=1) >= placed.shape).any()
    ):
        raise MarError(f"The voxels of {name} are not those of the scan. Export the mask with the scan as reference.")
    placed[tuple(whole[:, :3] @ np.array(marked.nonzero()) + whole[:, 3:])] = True
    return placed.reshape(scan.voxels.shape)
