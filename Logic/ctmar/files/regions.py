"""Regions of interest as users give them: two corners, a box saved by 3D Slicer, or a mask."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ctmar.errors import MarError
from ctmar.files.scan import Scan
from ctmar.segments.region import inside_box
from ctmar.volume.orientation import SWAP_RAS_LPS, affine_of


def between_corners(corners: Sequence[float], scan: Scan) -> np.ndarray:
    """`corners` are two opposite points in LPS, one after the other."""
    one, other = np.reshape(corners, (2, 3))
    return _inside(np.eye(3), np.abs(other - one), (one + other) / 2, scan)


def inside_markup(path: Path, scan: Scan) -> np.ndarray:
    try:
        (markup,) = json.loads(path.read_bytes())["markups"]
        axes = np.reshape(markup["orientation"], (3, 3)).astype(float)
        size, centre = (np.reshape(markup[key], 3).astype(float) for key in ("size", "center"))
        if markup["type"] != "ROI":
            raise ValueError("another kind of markup")
    except (LookupError, TypeError, ValueError) as error:
        raise MarError(f"{path} does not hold one ROI. Save the ROI from Slicer as .mrk.json.") from error
    to_lps = SWAP_RAS_LPS[:3, :3] if markup.get("coordinateSystem") == "RAS" else np.eye(3)
    return _inside(to_lps @ axes, size, to_lps @ centre, scan) ^ bool(markup.get("insideOut"))


def _inside(axes: np.ndarray, size: np.ndarray, centre: np.ndarray, scan: Scan) -> np.ndarray:
    if not ((size > 0) & np.isfinite(size)).all():
        raise MarError("The region is not a box. Give it a size along all three axes.")
    to_box = np.linalg.inv(affine_of(size / 2, axes, centre))
    if scan.series is None:
        return inside_box(scan.voxels.shape, to_box @ scan.lps_affine)
    # DICOM slices may lie unevenly.
    affines = (np.c_[scan.lps_affine[:, :3], (*position, 1)] for position in scan.series.positions)
    return np.array([inside_box(scan.voxels.shape[1:], to_box @ affine) for affine in affines])
