"""A checked scan, seen as axial slices in HU. Nothing here needs torch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ctmar.errors import MarError
from ctmar.volume.calibration import Calibrate, find_scale
from ctmar.volume.checks import check_array, check_planes, checked_spacing
from ctmar.volume.orientation import Orientation


class Volume:
    def __init__(
        self,
        values: ArrayLike,
        spacing: Sequence[float],
        direction: ArrayLike | None,
        calibrate: Calibrate,
        finding_metal: bool,
    ) -> None:
        self.original = np.asarray(values)
        check_array(self.original)
        self.orientation = Orientation.of(direction)
        self.spacing = self.orientation.arrange(checked_spacing(spacing, self.original.ndim))
        self.axial = self.orientation.view(self.original)
        check_planes(*self.axial.shape[1:])
        self.scale, self.notes = find_scale(self.axial, calibrate, finding_metal)
        self.hu = self.scale.to_hu(self.axial)

    def metal(self, mask: ArrayLike | None, threshold: float | None) -> np.ndarray:
        """The metal, laid out as the input is."""
        if mask is not None:
            if threshold is not None:
                raise MarError("A metal mask and a metal threshold both say where the metal is. Give only one.")
            if np.shape(mask) != self.original.shape:
                raise MarError(
                    f"The metal mask has shape {np.shape(mask)}, but the scan has {self.original.shape}. "
                    "Resample the mask."
                )
            return np.asarray(mask) != 0
        if threshold is not None:
            if not np.isfinite(threshold):
                raise MarError(f"The metal threshold is {threshold}. Give a number.")
            return self.original >= threshold
        from ctmar.metal.rules import find_metal

        found = find_metal(self.hu, self.spacing)
        if self.orientation == Orientation.of(None):
            return found.reshape(self.original.shape)
        metal = np.zeros(self.original.shape, bool)
        for index in np.flatnonzero(found.any(axis=(1, 2))):
            self.orientation.view(metal)[index] = found[index]
        return metal

    def chosen(self, slices: Iterable[int] | None) -> np.ndarray:
        """For each slice of `hu`, whether it is among `slices`, which count along the input's own axial axis."""
        chosen = np.full(len(self.hu), slices is None)
        for index in () if slices is None else slices:
            if not isinstance(index, int | np.integer) or not 0 <= index < len(chosen):
                raise MarError(f"There is no axial slice {index}. Choose from 0 to {len(chosen) - 1}.")
            chosen[index] = True
        return chosen[:: self.orientation.steps[0]]
