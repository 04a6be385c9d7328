"""SimpleITK and nibabel images, in and out. Neither library is imported unless the caller has done so."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from ctmar.errors import MarError
from ctmar.volume.checks import check_size, one_volume
from ctmar.volume.orientation import SWAP_RAS_LPS, Placed

_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and microns.


def _is(image: Any, module: str, name: str) -> bool:
    return isinstance(image, getattr(sys.modules.get(module), name, ()))


def unpack(image: Any) -> Placed | None:
    """The voxels and geometry of an image, in its own library's order of axes. None for a bare array."""
    if isinstance(image, str | os.PathLike):
        raise MarError("That is a path, not a scan. Pass read_scan(path), from ctmar.files.")
    if _is(image, "SimpleITK", "Image"):
        return from_itk(image)
    if _is(image, "nibabel.spatialimages", "SpatialImage"):
        return from_nibabel(image)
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


def from_itk(image: Any) -> Placed:
    if image.GetNumberOfComponentsPerPixel() > 1:
        raise MarError("The image has several values per voxel, as colour and 4D data do. Give one CT volume.")
    shape = one_volume(image.GetSize())[::-1]
    return Placed(sys.modules["SimpleITK"].GetArrayFromImage(image).reshape(shape), itk_affine(image))


def itk_affine(image: Any) -> np.ndarray:
    """Of an ITK image or reader, whose axes count from the columns."""
    dimensions = len(image.GetSpacing())
    count, affine = min(dimensions, 3), np.eye(4)
    affine[:count, :count] = (np.reshape(image.GetDirection(), (dimensions, -1)) * image.GetSpacing())[:count, :count]
    affine[:count, 3] = image.GetOrigin()[:count]
    return affine[:, (2, 1, 0, 3)]


def from_nibabel(image: Any) -> Placed:
    shape = one_volume(image.shape)
    check_size(shape)
    voxels = np.asanyarray(image.dataobj).reshape(shape)
    # A mapped file would change under the result when the user saves over it.
    voxels = np.array(voxels) if isinstance(voxels, np.memmap) else voxels
    affine = nibabel_affine(image)
    return Placed(voxels, affine[:, (2, 0, 1, 3)] if len(shape) == 2 else affine)


def nibabel_affine(image: Any) -> np.ndarray:
    """From (i, j, k) to mm in LPS."""
    affine = SWAP_RAS_LPS @ (image.header.get_best_affine() if image.affine is None else image.affine)
    if "xyzt_units" in image.header:
        affine[:3] *= _MM_PER_UNIT.get(int(image.header["xyzt_units"]) % 8, 1.0)
    return affine
