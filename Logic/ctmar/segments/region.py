"""Correcting only a region of interest."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ctmar.api import correct
from ctmar.errors import MarError
from ctmar.result import Result
from ctmar.volume.axial import place
from ctmar.volume.orientation import axial_axis


def inside_box(shape: tuple[int, ...], index_to_box: ArrayLike) -> np.ndarray:
    """The voxels that a 3×4 or 4×4 matrix takes from (slice, row, column, 1) into the cube from -1 to 1."""
    inside = np.ones((1, *shape)[-3:], bool)
    rows, columns = np.ogrid[: shape[-2], : shape[-1]]
    for per_slice, per_row, per_column, offset in np.asarray(index_to_box, float)[:3]:
        first = (per_row * rows + per_column * columns + offset).astype(np.float32)
        for index, plane in enumerate(inside):
            plane &= np.abs(first + np.float32(per_slice * index)) <= 1
    return inside.reshape(shape)


def correct_region(
    hu: Any, inside: np.ndarray | None, *, slices: Iterable[int] | None = None, **options: Any
) -> Result:
    """`ctmar.correct`, changing only the voxels of the mask `inside`, or all if it is None.

    Metal outside the region still counts, since its streaks may cross it. Attention and uncertainty are 0 outside.
    """
    if inside is None:
        return correct(hu, slices=slices, **options)
    placed = place(hu, options.get("spacing"), options.get("direction"), None)
    if inside.shape != placed.voxels.shape:
        raise MarError(f"The region has shape {inside.shape}, but the scan has {placed.voxels.shape}. Resample it.")
    inside = inside.astype(bool, copy=False)
    planes = np.moveaxis(inside.reshape(-1, *inside.shape[-2:]), axial_axis(placed.direction_zyx), 0)
    crossed = np.flatnonzero(planes.any(axis=(1, 2))).tolist()
    if not crossed:
        raise MarError("The region lies outside the volume. Move it over the implant, or leave it out.")
    result = correct(hu, slices=crossed if slices is None else slices, **options)
    outside = ~inside
    np.copyto(result.corrected, result.original, where=outside)
    for layer in (result.attention, result.uncertainty):
        if layer is not None:
            np.copyto(layer, 0, where=outside)
    return result
