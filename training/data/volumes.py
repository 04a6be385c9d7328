"""Finding and reading CT volumes."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ctmar.errors import MarError
from ctmar.files import read_scan
from ctmar.files.dicom_headers import discreet, open_dicom
from ctmar.files.dicom_read import read_series
from ctmar.files.dicom_series import Series
from ctmar.files.search import find_scans
from ctmar.volume.calibration import find_scale
from ctmar.volume.orientation import Orientation


@dataclass(frozen=True)
class StoredScan:
    path: Path
    """A file, or the folder of a DICOM series."""
    series: Series | None = None

    def read(self) -> tuple[np.ndarray, tuple[float, ...]]:
        """Axial slices in HU with the front at the top, and the spacing as (z, y, x)."""
        if self.path.suffix == ".npz" and self.path.is_file():
            with np.load(self.path) as arrays:
                if not {"hu", "spacing"} <= arrays.keys():
                    raise MarError(f"{self.path} lacks the array `hu` or `spacing`, so it is no CT volume. Move it.")
                return arrays["hu"], tuple(map(float, arrays["spacing"]))
        scan = read_series(self.series) if self.series else read_scan(self.path)
        axial = Orientation.of(scan.direction_zyx)
        values = np.ascontiguousarray(axial.view(scan.voxels))
        try:
            scale, _ = find_scale(values, finding_metal=False)
        except MarError as error:
            raise MarError(f"{self.path} is not CT in HU, as a label map or MR is not. Move it away.") from error
        return scale.to_hu(values), axial.arrange(scan.spacing_zyx)


def find_volumes(folder: Path, corrected_too: bool = False) -> list[StoredScan]:
    """The volume files and the DICOM CT series below a folder."""
    if not folder.is_dir():
        raise MarError(f"There is no folder {folder}. Check the path.")
    return [
        StoredScan(found.path, found.series)
        for found in find_scans(folder, keep_copies=False, more_suffixes=[".npz"])
        if not found.problem or (corrected_too and found.series and found.series.header.corrected)
    ]


def patients_of(volumes: list[StoredScan], folder: Path) -> list[str]:
    """Whose each volume is: by DICOM's patient ID, or else by the file or folder directly in `folder` that holds it."""
    identities = [_patient_id(volume.series) if volume.series else "" for volume in volumes]
    told_apart = len(set(identities) - {""}) > 1  # Some anonymisers give everyone the same.
    return [
        identity if told_apart and identity else (*volume.path.relative_to(folder).parts, "")[0]
        for volume, identity in zip(volumes, identities)
    ]


def _patient_id(series: Series) -> str:
    with discreet():
        return str(open_dicom(series.files[0]).get("PatientID") or "")
