"""NIfTI, NRRD and MetaImage files, through SimpleITK."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from ctmar.errors import MarError
from ctmar.files import nifti
from ctmar.files.scan import Scan

NIFTI = (".nii", ".nii.gz")
HEADERS = (".nhdr", ".mhd")
"""Formats that keep their voxels in a second file."""
SUFFIXES = (*NIFTI, ".nrrd", ".mha", *HEADERS)

_IMAGE_IO = {".nii": "NiftiImageIO", ".nii.gz": "NiftiImageIO", ".nrrd": "NrrdImageIO", ".nhdr": "NrrdImageIO"}
_DATA_FILE = re.compile(rb"^(?:ElementDataFile\s*=|data ?file:)\s*(.+?)\s*$", re.MULTILINE)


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
def _quiet() -> Iterator[None]:
    """Silence the C libraries under ITK, which print their own account of a failure."""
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
    if path.is_dir():
        raise MarError(f"{path} is a folder. Give a NIfTI, NRRD or MetaImage file.")
    if not path.exists():
        raise MarError(f"There is no file {path}. Check the name.")
    suffix = suffix_of(path)
    path.open("rb").close()  # ITK reports a lack of permission as an unknown format.
    damaged = MarError(f"{path} is incomplete, damaged or not a {suffix} file. Copy or export it again.")
    with _quiet(), nifti.unambiguous(path, suffix) if suffix in NIFTI else nullcontext(path) as source:
        if suffix in NIFTI and not nifti.is_whole(source):
            raise damaged
        try:
            image = sitk.ReadImage(str(source), imageIO=_IMAGE_IO.get(suffix, "MetaImageIO"))
        except RuntimeError as error:
            raise damaged from error
    if image.GetDimension() > 3:
        raise MarError(f"{path} has {image.GetDimension()} dimensions. Save one volume of it and give that.")
    if image.GetNumberOfComponentsPerPixel() > 1:
        raise MarError(f"{path} has several values per voxel, as colour does. Give a CT scan in Hounsfield units.")
    data_files = _DATA_FILE.findall(path.read_bytes()) if suffix in HEADERS else []
    return Scan(
        sitk.GetArrayFromImage(image),
        image.GetSpacing(),
        image.GetOrigin(),
        image.GetDirection(),
        sources=(path, *(path.parent / os.fsdecode(name) for name in data_files)),
    )


def check_fits(path: Path, scan: Scan) -> None:
    """Refuse a format that would change the scan's geometry."""
    if suffix_of(path) in NIFTI and not np.allclose(scan.axes.T @ scan.axes, np.eye(scan.voxels.ndim), atol=1e-3):
        raise MarError(f"The scan is sheared, as by gantry tilt, and {path} would lose that. Write .nrrd or .mha.")


def write_image(path: Path, voxels: np.ndarray, like: Scan) -> None:
    """Write `voxels` with the geometry of `like`, and with none of its other header fields."""
    image = sitk.GetImageFromArray(voxels, isVector=False)
    image.SetSpacing(like.spacing)
    image.SetOrigin(like.origin)
    image.SetDirection(like.direction)
    suffix = suffix_of(path)
    lower_case = path.with_name(path.name[: -len(suffix)] + suffix)
    failed = MarError(f"{path.name} could not be written. Check that the disk is not full.")
    with _quiet():
        try:
            sitk.WriteImage(image, str(lower_case), useCompression=suffix not in HEADERS, compressionLevel=1)
        except RuntimeError as error:
            raise failed from error
        if suffix in NIFTI and not nifti.is_whole(lower_case):
            raise failed
    lower_case.rename(path)
