"""NIfTI, NRRD and MetaImage files, through SimpleITK."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from ctmar.errors import MarError
from ctmar.files import nifti
from ctmar.files.scan import Scan
from ctmar.volume.checks import check_size
from ctmar.volume.foreign import itk_affine

NIFTI = (".nii", ".nii.gz")
HEADERS = (".nhdr", ".mhd")
"""Formats that keep their voxels in a second file."""
SUFFIXES = (*NIFTI, ".nrrd", ".mha", *HEADERS)

_IMAGE_IO = {".nii": "NiftiImageIO", ".nii.gz": "NiftiImageIO", ".nrrd": "NrrdImageIO", ".nhdr": "NrrdImageIO"}
_DATA_FILE = re.compile(rb"^(?:ElementDataFile\s*=|data ?file:)\s*(.+?)\s*$", re.MULTILINE)
_one_at_a_time = threading.RLock()


def suffix_of(path: Path) -> str:
    """The member of `SUFFIXES` that the name ends in."""
    for suffix in SUFFIXES:
        if path.name.lower().endswith(suffix):
            return suffix
    raise MarError(f"{path} is not named as a NIfTI, NRRD or MetaImage file. Use one of {', '.join(SUFFIXES)}.")


def files_of(path: Path) -> list[Path]:
    """Every file that `write_image` makes for `path`."""
    return [path, path.with_suffix(".raw")] if suffix_of(path) in HEADERS else [path]


@contextmanager
def quiet() -> Iterator[None]:
    """Silence the C libraries under ITK, which print their own account of a failure."""
    with _one_at_a_time:
        original = os.dup(2)
        try:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), 2)
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)


def read_image(path: Path) -> Scan:
    """Read a two- or three-dimensional image with one value per voxel."""
    suffix = suffix_of(path)
    path.open("rb").close()  # ITK reports a lack of permission as an unknown format.
    reader = sitk.ImageFileReader()
    reader.SetImageIO(_IMAGE_IO.get(suffix, "MetaImageIO"))
    try:
        with quiet(), nifti.header_file(path) if suffix in NIFTI else nullcontext(path) as source:
            reader.SetFileName(str(source))
            reader.ReadImageInformation()
            shape = reader.GetSize()[::-1]
            if len(shape) not in (2, 3):
                raise MarError(f"{path} has {len(shape)} dimensions. Save one volume of it and give that.")
            if reader.GetNumberOfComponents() > 1:
                raise MarError(f"{path} has several values per voxel, as colour and 4D data do. Give one CT volume.")
            check_size(shape)
            voxels = nifti.read_voxels(path, shape) if suffix in NIFTI else sitk.GetArrayFromImage(reader.Execute())
    except (RuntimeError, *nifti.DAMAGE) as error:
        if "orthonormal" in str(error):
            raise MarError(f"{path} is sheared, as by gantry tilt, and ITK cannot read it. Give the DICOM.") from error
        if "allocate" in str(error):
            raise MemoryError from error
        raise MarError(f"{path} is incomplete, damaged or not a {suffix} file. Copy or export it again.") from error
    data_files = _DATA_FILE.findall(path.read_bytes()) if suffix in HEADERS else []
    return Scan(voxels, itk_affine(reader), sources=(path, *(path.parent / os.fsdecode(name) for name in data_files)))


def check_fits(path: Path, scan: Scan) -> None:
    """Refuse a format that cannot hold the scan."""
    down, across = scan.direction_zyx.T[1:]
    if suffix_of(path) in NIFTI and (abs(across @ down) > 1e-3 or max(scan.voxels.shape) > nifti.MOST_PER_AXIS):
        raise MarError(f"The scan's slices are sheared or too many for {path}. Write .nrrd or .mha.")


def write_image(path: Path, voxels: np.ndarray, like: Scan) -> None:
    """Write `voxels` with the geometry of `like`, and with none of its other header fields."""
    suffix = suffix_of(path)
    image = sitk.GetImageFromArray(voxels[(slice(2),) * voxels.ndim] if suffix in NIFTI else voxels, isVector=False)
    image.SetSpacing(like.spacing_zyx[::-1][: voxels.ndim])
    image.SetOrigin(like.origin[: voxels.ndim])
    image.SetDirection(like.direction_zyx[:, ::-1][: voxels.ndim, : voxels.ndim].ravel())
    lower_case = path.with_name(path.name[: -len(suffix)] + suffix)
    with quiet():
        try:
            if suffix in NIFTI:
                nifti.write(lower_case, voxels, image)
            else:
                sitk.WriteImage(image, str(lower_case), useCompression=suffix not in HEADERS, compressionLevel=1)
        except (RuntimeError, OSError, *nifti.DAMAGE) as error:
            raise MarError(f"{path.name} could not be written. Check that the disk is not full.") from error
    lower_case.rename(path)
