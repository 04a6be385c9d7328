"""What an array must be before it is treated as a scan."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ctmar.errors import MarError

MOST_VOXELS = 2**32
MOST_SLICE_PIXELS = 4096**2
OUT_OF_MEMORY = "There is not enough memory for this scan. Close other programs, or crop it around the metal."
NOT_FINITE = "The scan holds infinite values, or nothing but NaN. Replace them, for example with -1024 HU for air."
COLOUR_CHANNELS = 4


def check_size(shape: Sequence[int]) -> None:
    """Readers call this with the header's figures, before they allocate."""
    if math.prod(shape) > MOST_VOXELS:
        raise MarError(
            f"The scan has {'×'.join(map(str, shape))} voxels, past the limit of {MOST_VOXELS:,}. "
            "Crop it to the slices with metal."
        )


def one_volume(size: Sequence[int]) -> tuple[int, ...]:
    """An image's size, columns first, without the further axes of length one that some writers add."""
    if len(size) < 2 or math.prod(size[3:]) != 1:
        raise MarError(f"The image has {len(size)} dimensions. Save one volume of it and give that.")
    check_size(size[2::-1])
    return tuple(size[:3])


def check_channels(count: int) -> None:
    if count > 1:
        raise MarError("The image has several values per voxel, as colour and 4D data do. Give one CT volume.")


def check_array(array: np.ndarray) -> None:
    if array.ndim not in (2, 3):
        raise MarError(f"A scan has 2 or 3 dimensions, but this one has {array.ndim}. Pass one CT volume.")
    if array.dtype.kind == "b":
        raise MarError("The image is a mask, not a scan. Give the CT scan that it was drawn on.")
    if array.dtype.kind not in "iuf":
        raise MarError(f"The image holds {array.dtype} values. Give a CT scan of integers or real numbers.")
    if array.size == 0:
        raise MarError("The image is empty. Give a CT scan with at least one slice.")
    check_size(array.shape)


def check_planes(rows: int, columns: int) -> None:
    """The size of an axial slice."""
    if min(rows, columns) <= COLOUR_CHANNELS:
        raise MarError(
            f"The axial slices are only {rows}×{columns} pixels, as in a colour picture or a sagittal or coronal "
            "slice. Give whole axial slices of a CT scan."
        )
    if rows * columns > MOST_SLICE_PIXELS:
        raise MarError(f"The axial slices have {rows}×{columns} pixels, past the limit of 4096×4096. Crop them.")


def checked_spacing(spacing: Sequence[float], dimensions: int) -> tuple[float, ...]:
    """Three sizes. One slice may leave out the first."""
    sizes = np.asarray(spacing, float)
    if sizes.shape not in ((3,), (dimensions,)) or not (np.isfinite(sizes) & (sizes > 0)).all():
        raise MarError(f"The spacing {sizes.tolist()} is not usable. Give three positive sizes in mm, slices first.")
    return (1.0, *sizes.tolist())[-3:]


def check_finite(*values: float) -> None:
    if not np.isfinite(values).all():
        raise MarError(NOT_FINITE)
