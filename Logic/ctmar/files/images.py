"""Volume files, by their names' endings.

No name is passed to ITK. Its readers stop short of a stream's checksum, and take a cut NIfTI file for whole. They
abort on a name that is not UTF-8, and on Windows cannot open one that is not ASCII.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ctmar.errors import MarError
from ctmar.files.scan import Scan
from ctmar.files.text_headers import data_file
from ctmar.volume.orientation import MOST_SKEW, skew

NIFTI = (".nii", ".nii.gz", ".hdr")
_FORMATS = {**dict.fromkeys(NIFTI, "nifti"), ".nrrd": "nrrd", ".nhdr": "nrrd", ".mha": "metaimage", ".mhd": "metaimage"}
SUFFIXES = tuple(_FORMATS)


def suffix_of(path: Path) -> str:
    """The member of `SUFFIXES` that the name ends in."""
    for suffix in SUFFIXES:
        if path.name.lower().endswith(suffix):
            return suffix
    raise MarError(f"{path} is not named as a NIfTI, NRRD or MetaImage file. Use one of {', '.join(SUFFIXES)}.")


def _format(path: Path) -> Any:
    return importlib.import_module(f"ctmar.files.{_FORMATS[suffix_of(path)]}")


def partner(path: Path) -> Path:
    """The .img of a .hdr, or the reverse."""
    other = ".img" if path.suffix.lower() == ".hdr" else ".hdr"
    return path.with_suffix(other.upper() if path.suffix.isupper() else other)


def files_of(path: Path) -> list[Path]:
    """Every file that `write_image` makes for `path`."""
    if suffix_of(path) == ".hdr":
        return [path, partner(path)]
    return [path, data_file(path)] if suffix_of(path) in (".nhdr", ".mhd") else [path]


def read_image(path: Path) -> Scan:
    """Read a two- or three-dimensional image with one value per voxel."""
    from ctmar.files.streams import DAMAGE

    read = _format(path).read
    try:
        return read(path)
    except MarError as error:
        raise MarError(f"{path}: {error}") from None
    except FileNotFoundError as error:
        raise MarError(f"{path} is incomplete without {error.filename}. Copy that file as well.") from None
    except PermissionError:
        raise
    except DAMAGE:
        raise MarError(
            f"{path} is incomplete, damaged or not a {suffix_of(path)} file. Copy or export it again."
        ) from None


def check_fits(path: Path, scan: Scan) -> None:
    """Refuse a format that cannot hold the scan."""
    if suffix_of(path) in NIFTI and scan.nifti_header is None and skew(scan.lps_affine) > MOST_SKEW:
        raise MarError(f"The scan's slices are sheared, and ITK's tools could not open {path}. Write .nrrd or .mha.")


def write_image(path: Path, voxels: np.ndarray, like: Scan, keys: Mapping[str, str] | None = None) -> None:
    """Write `voxels` with the geometry of `like`, and with none of its other header fields.

    `keys` are further lines for the header of an NRRD or MetaImage file.
    """
    try:
        _format(path).write(path, voxels, like, keys or {})
    except OSError as error:
        raise MarError(f"{path.name} could not be written. Check that the disk is not full.") from error
