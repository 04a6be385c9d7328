"""Voxels and their place in the patient, whatever format they came from."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ctmar.errors import MarError

if TYPE_CHECKING:
    from ctmar.files.dicom_series import Series

GRID_TOLERANCE_VOXELS = 0.05


@dataclass(frozen=True)
class Scan:
    voxels: np.ndarray
    """As (slices, rows, columns), or (rows, columns) from a two-dimensional file."""
    spacing: tuple[float, ...]
    """In mm. Like `origin` and `direction`, it is as ITK has it: columns first, in LPS."""
    origin: tuple[float, ...]
    direction: tuple[float, ...]
    sources: tuple[Path, ...]
    """Every file that it was read from, the one that the user named first."""
    series: Series | None = None
    """The DICOM slices, with their exact positions. Where their gaps are uneven, `spacing` has the mean."""
    has_text: bool = False
    """Whether the header says that text is burnt into the pixels."""

    @property
    def spacing_zyx(self) -> tuple[float, ...]:
        return (*self.spacing, 1.0)[2::-1]

    @property
    def steps(self) -> np.ndarray:
        """Column j is the move in mm, in LPS, of one voxel along axis j of (slices, rows, columns)."""
        return self.index_to_patient[:3, 2::-1]

    @property
    def direction_zyx(self) -> np.ndarray:
        """The `direction` of `ctmar.correct`, as `spacing_zyx` is its `spacing`."""
        return self.steps / self.spacing_zyx

    @property
    def axes(self) -> np.ndarray:
        """The directions of the array's axes, last axis first, as the columns of a matrix."""
        return np.reshape(self.direction, (self.voxels.ndim, -1))

    @property
    def index_to_patient(self) -> np.ndarray:
        """The 4×4 matrix from (column, row, slice, 1) to mm."""
        count = self.voxels.ndim
        matrix = np.eye(4)
        matrix[:count, :count] = self.axes * self.spacing
        matrix[:count, 3] = self.origin
        return matrix


def mask_on_grid(mask: Scan, scan: Scan) -> np.ndarray:
    """Where `mask` is non-zero, in the voxels of `scan`.

    Segmentation tools crop and flip what they save, which is undone here. A mask on any other grid was drawn on another
    scan or has lost its geometry, so it is refused rather than resampled.
    """
    name = mask.sources[0]
    if not mask.voxels.min() >= 0:
        raise MarError(f"{name} has negative or missing values, so it is not a mask. Give a label map of the metal.")
    marked = np.array(mask.voxels != 0, ndmin=3)
    placed = np.zeros((1, *scan.voxels.shape)[-3:], bool)
    to_scan = np.linalg.solve(scan.index_to_patient, mask.index_to_patient)[:3]
    whole = np.rint(to_scan).astype(int)
    corners = np.array(list(product(*((0, size - 1) for size in marked.shape[::-1]), [1]))).T
    landed = whole @ corners
    if (
        np.abs(to_scan @ corners - landed).max() > GRID_TOLERANCE_VOXELS
        or (np.abs(whole[:, :3]).sum(axis=0)[np.array(marked.shape[::-1]) > 1] != 1).any()
        or landed.min() < 0
        or (landed.max(axis=1) >= placed.shape[::-1]).any()
    ):
        raise MarError(f"The voxels of {name} are not those of the scan. Export the mask with the scan as reference.")
    columns, rows, slices = whole[:, :3] @ np.array(marked.nonzero())[::-1] + whole[:, 3:]
    placed[slices, rows, columns] = True
    return placed.reshape(scan.voxels.shape)
