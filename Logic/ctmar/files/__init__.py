"""Scans on disk. `read_scan` reads any supported file or DICOM folder, and `job.Job` goes from input to outputs."""

from __future__ import annotations

import os
from pathlib import Path

from ctmar.errors import MarError
from ctmar.files.scan import Scan

__all__ = ["Scan", "read_scan"]


def read_scan(path: str | os.PathLike[str], series: str | int | None = None) -> Scan:
    """Read a NIfTI, NRRD or MetaImage file, a DICOM file, or the CT series in a folder and its subfolders.

    `series` is a series number or UID, for a folder that holds several.
    """
    from ctmar.files.images import SUFFIXES, partner, read_image

    path = Path(path)
    if not path.exists():
        raise MarError(f"There is no file {path}. Check the name.")
    if path.suffix.lower() == ".img" and partner(path).is_file():
        path = partner(path)
    if path.is_file() and path.name.lower().endswith(SUFFIXES):
        if series is not None:
            raise MarError(f"{path} holds one scan, so there is no series to choose. Choose none.")
        return read_image(path)
    from ctmar.files.dicom_read import read_series
    from ctmar.files.dicom_series import choose_series

    return read_series(choose_series(path, series))
