"""A checked scan, seen as axial slices in HU."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ctmar.errors import MarError
from ctmar.result import cast_like
from ctmar.volume.calibration import Calibrate, find_scale
from ctmar.volume.checks import check_array, check_planes, checked_spacing
from ctmar.volume.foreign import unpack
from ctmar.volume.layout import guess_direction
from ctmar.volume.orientation import Orientation, Placed, affine_of, mask_on_grid
from ctmar.volume.scale import HIGHEST_HU, PADDING_HU


def place(image: Any, spacing: Sequence[float] | None, direction: ArrayLike | None, origin: ArrayLike | None) -> Placed:
    """An image with its own geometry, or an array with the given one."""
    placed = unpack(image)
    if placed is not None:
        if not (spacing is None and direction is None and origin is None):
            raise MarError("The image has its own geometry. Leave out the spacing, direction and origin.")
        check_array(placed.voxels)
        return placed
    voxels = np.asarray(image)
    check_array(voxels)
    sizes = checked_spacing((1, 1, 1) if spacing is None else spacing, voxels.ndim)
    direction, notes = guess_direction(voxels.shape, sizes) if direction is None else (direction, ())
    return Placed(voxels, affine_of(sizes, direction, (0, 0, 0) if origin is None else origin), notes=notes)


class AxialScan:
    def __init__(self, placed: Placed, calibrate: Calibrate, finding_metal: bool) -> None:
        self.placed, self.original = placed, placed.voxels
        self.orientation = Orientation.of(placed.direction_zyx)
        self.spacing = self.orientation.arrange(placed.spacing_zyx)
        self.axial = self.orientation.view(self.original)
        check_planes(*self.axial.shape[1:])
        self.scale, notes = find_scale(self.axial, calibrate, finding_metal, placed.padding)
        self.notes = [*placed.notes, *notes]
        self.hu = self.scale.to_hu(self.axial)

    def given_metal(self, mask: Any, threshold: float | None) -> np.ndarray | None:
        """The metal as the user states it, laid out as the input is. None if it is left to be found."""
        if mask is None:
            return None if threshold is None else self._from_threshold(threshold)
        if threshold is not None:
            raise MarError("A metal mask and a metal threshold both say where the metal is. Give only one.")
        if (placed := unpack(mask)) is not None:
            return mask_on_grid(placed, self.placed)
        if np.shape(mask) != self.original.shape:
            raise MarError(
                f"The metal mask has shape {np.shape(mask)}, but the scan has {self.original.shape}. Resample the mask."
            )
        return np.asarray(mask) != 0

    def _from_threshold(self, threshold: float) -> np.ndarray:
        if not np.isfinite(threshold):
            raise MarError(f"The metal threshold is {threshold}. Give a number.")
        metal = self.original >= threshold
        if self.scale.needs_mending:
            view = self.orientation.view(metal)
            view &= self.hu != PADDING_HU
            view |= self.hu == HIGHEST_HU
        return metal

    def as_input(self, axial: np.ndarray) -> np.ndarray:
        """An array that is laid out as `hu` is, and is mostly zero, in the input's layout."""
        if self.orientation == Orientation.of(None):
            return axial.reshape(self.original.shape)
        turned = np.zeros(self.original.shape, axial.dtype)
        for index in np.flatnonzero(axial.any(axis=(1, 2))):
            self.orientation.view(turned)[index] = axial[index]
        return turned

    def put_back(self, corrected: np.ndarray, indices: np.ndarray, hu: np.ndarray) -> None:
        """Write corrected slices of `self.hu` into a copy of the input, in its layout, type and scale."""
        target = self.orientation.view(corrected)
        if self.hu is self.axial:
            target[indices] = hu
            return
        for index, new in zip(indices, hu):
            change = (new.astype(np.float64) - self.hu[index]) * self.scale.per_hu
            np.copyto(target[index], cast_like(self.axial[index] + change, target.dtype), where=change != 0)

    def chosen(self, slices: Iterable[int] | None) -> np.ndarray:
        """For each slice of `hu`, whether it is among `slices`, which count along the input's own axial axis."""
        chosen = np.full(len(self.hu), slices is None)
        for index in () if slices is None else slices:
            if not isinstance(index, int | np.integer) or not 0 <= index < len(chosen):
                raise MarError(f"There is no axial slice {index}. Choose from 0 to {len(chosen) - 1}.")
            chosen[index] = True
        return chosen[:: self.orientation.steps[0]]
