"""Slices with gaps or gantry tilt, put on the regular grid that a volume file needs. DICOM output never needs it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ctmar.errors import GapError
from ctmar.files.scan import Scan
from ctmar.result import cast_like
from ctmar.volume.checks import check_size
from ctmar.volume.orientation import SAME_VOXEL

_MOST_GROWTH = 4
_MOST_MISSING_SLICES = 3
_HARMLESS_HOLE_MM = 3.0  # However many thin slices it lacks.
_GAPS_IN_A_RUN = 3


def _places(scan: Scan, steps: np.ndarray) -> np.ndarray:
    """Where each slice starts, in voxels of the grid that has these `steps`."""
    even = np.outer(range(len(scan.voxels)), scan.lps_affine[:3, 0])
    return np.linalg.solve(steps, (scan.series.positions - scan.origin if scan.series else even).T).T


def is_even(scan: Scan) -> bool:
    wanted = np.outer(range(len(scan.voxels)), (1, 0, 0))
    return bool(np.abs(_places(scan, scan.lps_affine[:3, :3]) - wanted).max() <= SAME_VOXEL)


def _check_gaps(gaps: np.ndarray, thicknesses: np.ndarray) -> None:
    """Refuse to invent more than a few slices. A protocol may change its spacing, so gaps are judged locally."""
    padded = np.pad(gaps, _GAPS_IN_A_RUN - 1, constant_values=gaps.min())
    runs = sliding_window_view(padded, _GAPS_IN_A_RUN).min(axis=1)
    usual = np.max([sliding_window_view(runs, _GAPS_IN_A_RUN).max(axis=1), thicknesses[:-1], thicknesses[1:]], axis=0)
    holes = gaps - usual > np.maximum((_MOST_MISSING_SLICES + 0.5) * usual, _HARMLESS_HOLE_MM)
    if holes.any():
        raise GapError(
            f"The series has a gap of {gaps[holes].max():.0f} mm, which a volume file would fill with invented slices. "
            "Write DICOM alone, in which each slice keeps its position, or give each block of slices on its own."
        )


class Grid:
    """Where the voxels of `scan` go in a format that has even gaps and, unless `shear`, right angles.

    A NIfTI source keeps its shear, since whatever made it can open it.
    """

    def __init__(self, scan: Scan, shear: bool) -> None:
        self.scan = self.target = scan
        self.notes: list[str] = []
        if scan.voxels.ndim == 2 or len(scan.voxels) == 1 or scan.nifti_header is not None:
            return
        steps, count = scan.lps_affine[:3, :3].copy(), len(scan.voxels)
        slices = count
        if scan.series and not is_even(scan):
            gaps = np.diff(_places(scan, steps)[:, 0])
            _check_gaps(gaps * scan.spacing_zyx[0], np.array([frame.thickness for frame in scan.series.frames]))
            fine = max(np.quantile(gaps, 0.1, method="lower"), 1 / _MOST_GROWTH)
            slices = round((count - 1) / fine) + 1
            steps[:, 0] *= (count - 1) / (slices - 1)
            self.notes.append(
                f"Slices are missing or unevenly spaced, so the file's {slices} even slices are interpolated from the "
                f"scan's {count}."
            )
        normal = np.cross(steps[:, 1], steps[:, 2])
        upright = normal * (normal @ steps[:, 0]) / (normal @ normal)
        drift = np.linalg.norm(upright - steps[:, 0]) * (slices - 1) / min(scan.spacing_zyx[1:])
        if not shear and drift > SAME_VOXEL:
            steps[:, 0] = upright
            self.notes.append("ITK cannot open tilted NIfTI, so each slice is shifted onto an upright grid.")
        if not self.notes:
            return
        places = _places(scan, steps)
        places = np.where(np.abs(places - np.rint(places)) < SAME_VOXEL, np.rint(places), places)
        corner = np.r_[0, np.floor(places[:, 1:].min(axis=0))]
        self.places = places - corner
        self.shape = (slices, *(np.ceil(self.places[:, 1:].max(axis=0)).astype(int) + scan.voxels.shape[1:]).tolist())
        check_size(self.shape)
        self.target = replace(scan, lps_affine=np.r_[np.c_[steps, scan.origin + steps @ corner], [[0, 0, 0, 1]]])

    def place(self, voxels: np.ndarray, labels: bool = False) -> np.ndarray:
        """`voxels` on the grid of `target`: linear between voxels, or the nearest for `labels` and beside padding."""
        if not self.notes:
            return voxels
        placed = np.empty(self.shape, voxels.dtype)
        background = voxels[:, 0, 0].min()
        for target, at in zip(placed, np.interp(range(self.shape[0]), self.places[:, 0], range(len(voxels)))):
            nearest = self._moved(voxels, at, background, True)[0][1]
            parts = [] if labels else self._moved(voxels, at, background, False)
            target[...] = nearest
            if len(parts) > 1:
                mixed = sum(weight * part.astype(np.float64) for weight, part in parts)
                # Padding that is mixed into tissue would be neither.
                usable = np.isfinite(mixed)
                if self.scan.padding and voxels.dtype == self.scan.voxels.dtype:
                    low, high = self.scan.padding
                    usable &= ~np.any([(part >= low) & (part <= high) for _, part in parts], axis=0)
                target[usable] = cast_like(np.asarray(mixed)[usable], voxels.dtype)
        return placed

    def _moved(self, voxels: np.ndarray, at: float, background: float, nearest: bool) -> list[tuple[float, np.ndarray]]:
        """The slices around `at`, shifted by whole voxels, and their weights."""
        parts = []
        for source, weight in _neighbours(at, nearest):
            for row, down in _neighbours(self.places[source, 1], nearest):
                for column, across in _neighbours(self.places[source, 2], nearest):
                    plane = np.full(self.shape[1:], background, voxels.dtype)
                    plane[row : row + voxels.shape[1], column : column + voxels.shape[2]] = voxels[source]
                    parts.append((weight * down * across, plane))
        return parts


def _neighbours(place: float, nearest: bool) -> list[tuple[int, float]]:
    low, rest = int(place), place % 1
    return [(round(place), 1.0)] if nearest or rest == 0 else [(low, 1 - rest), (low + 1, rest)]
