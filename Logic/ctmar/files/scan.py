"""A scan that was read, whatever format it came from."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctmar.volume.orientation import Placed

if TYPE_CHECKING:
    from ctmar.files.dicom_series import Series


@dataclass(frozen=True)
class Scan(Placed):
    """Its voxels are (slices, rows, columns), or (rows, columns) from a two-dimensional file."""

    sources: tuple[Path, ...] = ()
    """Every file that it was read from, the one that the user named first."""
    series: Series | None = None
    """The DICOM slices, with their exact positions. Where their gaps are uneven, the affine has the mean."""
    has_text: bool = False
    """Whether the header says that text is burnt into the pixels."""
    left_out: tuple[Path, ...] = ()
    """Files that may belong to the series, but are not in the voxels. `notes` only counts them: names may identify."""
    nifti_header: Any = field(default=None, repr=False)
    """That of a NIfTI source, whose qform and sform a NIfTI output on the same grid keeps."""
