"""Slices with gaps or gantry tilt, put on the regular grid that a volume file needs. DICOM output never needs it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ctmar.files.scan import Scan
from ctmar.result import cast_like
from ctmar.volume.checks import check_size

_EXACT = 0.05  # Of a voxel. Headers round their positions.
_MOST_GROWTH = 4


def _places(scan: Scan, steps: np.ndarray) -> np.ndarray:
    """Where each slice starts, in voxels of the grid that has these `steps`."""
    moves = (
        scan.series.positions - scan.origin
        if scan.series
        else np.outer(range(len(scan.voxels)), scan.lps_affine[:3, 0])
    )
    return np.linalg.solve(steps, moves.T).T


def is_even(scan: Scan) -> bool:
    return bool(
        np.abs(_places(scan, scan.lps_affine[:3, :3]) - np.outer(range(len(scan.voxels)), (1, 0, 0))).max() <= _EXACT
    )


class Grid:
    """Where the voxels of `scan` go in a format that has even gaps and, unless `shear`, right angles."""

    def __init__(self, scan: Scan, shear: bool) -> None:
        self.scan = self.target = scan
        self.notes: list[str] = []
        if scan.voxels.ndim == 2 or len(scan.voxels) == 1:
            return
        steps, count = scan.lps_affine[:3, :3].copy(), len(scan.voxels)
        slices = count
        if not is_even(scan):
            fine = max(np.quantile(np.diff(_places(scan, steps)[:, 0]), 0.1, method="lower"), 1 / _MOST_GROWTH)
            slices = round((count - 1) / fine) + 1
            steps[:, 0] *= (count - 1) / (slices - 1)
            self.notes.append(
                f"Slices are missing or unevenly spaced, so the file's {slices} even slices are interpolated from the "
                f"scan's {count}."
            )
        normal = np.cross(steps[:, 1], steps[:, 2])
        upright = normal * (normal @ steps[:, 0]) / (normal @ normal)
        if not shear and np.linalg.norm(upright - steps[:, 0]) > 1e-4 * np.linalg.norm(upright):
            steps[:, 0] = upright
            self.notes.append("NIfTI cannot keep the gantry tilt, so each slice is shifted onto an upright grid.")
        if not self.notes:
            return
        places = _places(scan, steps)
        places = np.where(np.abs(places - np.rint(places)) < _EXACT, np.rint(places), places)
        corner = np.r_[0, np.floor(places[:, 1:].min(axis=0))]
        self.places = places - corner
        self.shape = (slices, *(np.ceil(self.places[:, 1:].max(axis=0)).astype(int) + scan.voxels.shape[1:]).tolist())
        check_size(self.shape)
        self.target = replace(scan, lps_affine=np.r_[np.c_[steps, scan.origin + steps @ corner], [[0, 0, 0, 1]]])

    def place(self, voxels: np.ndarray, labels: bool = False) -> np.ndarray:
        """`voxels` on the grid of `target`: linear between voxels, or the nearest for `labels`."""
        if not self.notes:
            return voxels
        placed = np.empty(self.shape, voxels.dtype)
        background = float(voxels[:, 0, 0].min())
        for index, at in enumerate(np.interp(range(self.shape[0]), self.places[:, 0], range(len(voxels)))):
            plane = np.full(self.shape[1:], background)
            for source, weight in _neighbours(at, labels):
                lift = weight * (voxels[source].astype(np.float64) - background)
                for row, down in _neighbours(self.places[source, 1], labels):
                    for column, across in _neighbours(self.places[source, 2], labels):
                        plane[row : row + lift.shape[0], column : column + lift.shape[1]] += down * across * lift
            placed[index] = cast_like(plane, voxels.dtype)
        return placed


def _neighbours(place: float, nearest: bool) -> list[tuple[int, float]]:
    low, rest = int(place), place % 1
    return [(round(place), 1.0)] if nearest or rest == 0 else [(low, 1 - rest), (low + 1, rest)]
