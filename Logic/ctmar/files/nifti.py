"""Checks for what ITK's NIfTI code gets wrong without an error."""

from __future__ import annotations

import gzip
import math
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk

from ctmar.errors import MarError

_CHUNK_BYTES = 1 << 22
_FLOAT_DATATYPES = {16: "f4", 64: "f8"}
_HEADER_BYTES = 348


@contextmanager
def unambiguous(path: Path, suffix: str) -> Iterator[Path]:
    """`path`, or a private copy where ITK would misread it.

    Asked for scan.nii.gz, ITK takes the voxels of a scan.nii beside it. It also rejects capitals in the suffix.
    """
    if path.name.endswith(suffix) and not (suffix == ".nii.gz" and path.with_suffix("").exists()):
        yield path
    else:
        with TemporaryDirectory(prefix="ctmar-") as folder:
            yield shutil.copyfile(path, Path(folder, "scan" + suffix))


def is_whole(path: Path) -> bool:
    """Whether every voxel is there. ITK reads a cut file as if the rest were zero, and writes one to a full disk."""
    try:
        header = sitk.ImageFileReader()
        header.SetFileName(str(path))
        header.ReadImageInformation()
        offset, bits, datatype = (int(float(header.GetMetaData(key))) for key in ("vox_offset", "bitpix", "datatype"))
        remaining = math.prod(header.GetSize()) * bits // 8
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            byte_order = "<" if int.from_bytes(file.read(4), "little") == _HEADER_BYTES else ">"
            file.seek(offset)
            while remaining:
                wanted = min(remaining, _CHUNK_BYTES)
                chunk = file.read(wanted)
                if len(chunk) < wanted:
                    return False
                if datatype in _FLOAT_DATATYPES:
                    _refuse_missing_values(np.frombuffer(chunk, byte_order + _FLOAT_DATATYPES[datatype]))
                remaining -= wanted
            file.read(1)  # Reaching the end is what makes gzip compare its checksum.
    except (RuntimeError, EOFError, gzip.BadGzipFile, zlib.error):
        return False
    return True


def _refuse_missing_values(values: np.ndarray) -> None:
    """ITK would turn them into 0 HU, which passes for water."""
    if not np.isfinite(values).all():
        raise MarError("The file holds NaN or infinite values. Replace them, for example with -1024 HU for air.")
