"""Solid bone and the metal, as labels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from ctmar.segments import BONE, BONE_HU, METAL
from ctmar.volume.calibration import Scale
from ctmar.volume.checks import checked_spacing
from ctmar.volume.orientation import Orientation


def segment(
    values: np.ndarray,
    metal: np.ndarray,
    spacing: Sequence[float],
    direction: ArrayLike | None = None,
    *,
    bone_threshold: float = BONE_HU,
    scale: Scale | None = None,
) -> np.ndarray:
    """1 for metal and 2 for bone, as uint8 in the shape of `values`, which are left untouched.

    Args:
        values: The corrected scan.
        metal: Where the implants are.
        spacing, direction: As for `ctmar.correct`.
        bone_threshold: In HU, whatever the scale of `values`.
        scale: How `values` relate to HU, if they are not HU.
    """
    orientation = Orientation.of(direction)
    size = np.array(orientation.arrange(checked_spacing(spacing, values.ndim)))
    hu, implant = (scale or Scale()).to_hu(orientation.view(values)).astype(np.float32), orientation.view(metal)
    np.minimum(hu, 0, out=hu, where=ndimage.maximum_filter(implant, 3))
    bone = ndimage.gaussian_filter(hu, 0.6 / size, truncate=2) > bone_threshold
    parts, count = ndimage.label(bone)
    kept = np.bincount(parts[bone], minlength=count + 1) * np.minimum(size, 3).prod() >= 100
    labels = np.zeros(values.shape, np.uint8)
    for target, plane in zip(orientation.view(labels), parts):
        target[ndimage.binary_fill_holes(kept[plane])] = BONE.value
    labels[metal] = METAL.value
    return labels
