"""SimpleITK and nibabel images, in and out. Neither library is imported unless the caller has done so."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from ctmar.errors import MarError
from ctmar.volume.checks import check_channels, one_volume
from ctmar.volume.orientation import SWAP_RAS_LPS, Placed, affine_of_columns_first

_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and microns.


def _is(image: Any, module: str, name: str) -> bool:
    return isinstance(image, getattr(sys.modules.get(module), name, ()))


def unpack(image: Any) -> Placed | None:
    """The voxels and geometry of an image, in its own library's order of axes. None for a bare array."""
    if isinstance(image, str | os.PathLike):
        raise MarError("That is a path, not a scan. Pass read_scan(path), from ctmar.files.")
    if _is(image, "SimpleITK", "Image"):
        return _from_itk(image)
    if _is(image, "nibabel.spatialimages", "SpatialImage"):
        return _from_nibabel(image)
    if hasattr(image, "affine"):  # As a bare array, a TorchIO image or a MONAI tensor would lose its geometry.
        raise MarError("The tensor has an affine. Pass both as nibabel.Nifti1Image(numpy.asarray(tensor)[0], affine).")
    return image if isinstance(image, Placed) else None


def repack(voxels: np.ndarray, like: Any) -> Any:
    """`voxels` as the kind of image that `like` is, with its geometry."""
    stored = voxels.view(np.uint8) if voxels.dtype == bool else voxels
    if _is(like, "SimpleITK", "Image"):
        image = sys.modules["SimpleITK"].GetImageFromArray(stored.reshape(like.GetSize()[::-1]), isVector=False)
        image.CopyInformation(like)
        return image
    if _is(like, "nibabel.spatialimages", "SpatialImage"):
        image = type(like)(stored.reshape(like.shape), like.affine, like.header)
        image.set_data_dtype(stored.dtype)
        if "cal_max" in image.header:  # The scan's display window does not suit its labels.
            image.header["cal_min"] = image.header["cal_max"] = 0
        return image
    return replace(like, voxels=voxels) if isinstance(like, Placed) else voxels


def _from_itk(image: Any) -> Placed:
    check_channels(image.GetNumberOfComponentsPerPixel())
    voxels = sys.modules["SimpleITK"].GetArrayFromImage(image).reshape(one_volume(image.GetSize())[::-1])
    steps = np.reshape(image.GetDirection(), (image.GetDimension(), -1)) * image.GetSpacing()
    return Placed(voxels, affine_of_columns_first(steps.T, np.array(image.GetOrigin())))


def _from_nibabel(image: Any) -> Placed:
    shape = one_volume(image.shape)
    voxels = np.asanyarray(image.dataobj).reshape(shape)
    # A mapped file would change under the result when the user saves over it.
    voxels = np.array(voxels) if isinstance(voxels, np.memmap) else voxels
    affine = nifti_to_lps(image.header.get_best_affine() if image.affine is None else image.affine, image.header)
    return Placed(voxels, affine[:, (2, 0, 1, 3)] if len(shape) == 2 else affine)


def nifti_to_lps(ras: np.ndarray, header: Any) -> np.ndarray:
    """One of nibabel's affines, in mm and LPS."""
    affine = SWAP_RAS_LPS @ ras
    affine[:3] *= _MM_PER_UNIT.get(int(header["xyzt_units"]) % 8, 1.0) if "xyzt_units" in header else 1.0
    return affine
