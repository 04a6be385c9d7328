"""Finding and reading CT volumes. A folder of `.npz` files needs nothing but numpy."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ctmar.errors import MarError

SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd", ".npz")


def find_volumes(folder: Path) -> list[Path]:
    """The volumes below a folder."""
    return sorted(path for path in folder.rglob("*") if path.name.lower().endswith(SUFFIXES))


def read_volume(path: Path) -> tuple[np.ndarray, tuple[float, ...]]:
    """Axial slices with the front at the top, and the spacing as (z, y, x)."""
    if path.suffix == ".npz":
        with np.load(path) as arrays:
            if not {"hu", "spacing"} <= arrays.keys():
                raise MarError(f"{path} lacks the array `hu` or `spacing`, so it is no CT volume. Give another.")
            return arrays["hu"], tuple(map(float, arrays["spacing"]))
    import SimpleITK as sitk

    image = sitk.DICOMOrient(sitk.ReadImage(path), "LPS")
    return sitk.GetArrayFromImage(image), image.GetSpacing()[::-1]
