"""Finding and reading CT volumes. A folder of `.npz` files needs neither SimpleITK nor pydicom."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ctmar.errors import MarError
from ctmar.volume.calibration import find_scale
from ctmar.volume.orientation import Orientation

if TYPE_CHECKING:
    from ctmar.files.dicom_series import Series

SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd", ".npz")
NEVER_DICOM = (*SUFFIXES, ".csv", ".json", ".md", ".raw", ".txt")


@dataclass(frozen=True)
class Volume:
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
        from ctmar.files import read_scan
        from ctmar.files.dicom_read import read_series

        scan = read_series(self.series) if self.series else read_scan(self.path)
        axial = Orientation.of(scan.direction_zyx)
        values = np.ascontiguousarray(axial.view(scan.voxels))
        try:
            scale, _ = find_scale(values, finding_metal=False)
        except MarError as error:
            raise MarError(f"{self.path} is not CT in HU, as a label map or MR is not. Move it away.") from error
        return scale.to_hu(values), axial.arrange(scan.spacing_zyx)


def find_volumes(folder: Path, corrected_too: bool = False) -> list[Volume]:
    """The volume files and the DICOM CT series below a folder."""
    if not folder.is_dir():
        raise MarError(f"There is no folder {folder}. Check the path.")
    files = sorted(path for path in folder.rglob("[!.]*") if path.is_file())
    volumes = [Volume(path) for path in files if path.name.lower().endswith(SUFFIXES)]
    if others := [path for path in files if not path.name.lower().endswith(NEVER_DICOM)]:
        from ctmar.files.dicom_series import find_series, read_headers

        for series in find_series(read_headers(others)):
            if series.header.modality == "CT" and (corrected_too or not series.header.corrected):
                volumes.append(Volume(series.files[0].parent, series))
    return sorted(volumes, key=lambda volume: volume.path)


def patients_of(volumes: list[Volume], folder: Path) -> list[str]:
    """Whose each volume is: by DICOM's patient ID, or else by the file or folder directly in `folder` that holds it."""
    identities = [_patient_id(volume.series) if volume.series else "" for volume in volumes]
    told_apart = len(set(identities) - {""}) > 1  # Some anonymisers give everyone the same.
    return [
        identity if told_apart and identity else (*volume.path.relative_to(folder).parts, "")[0]
        for volume, identity in zip(volumes, identities)
    ]


def _patient_id(series: Series) -> str:
    from ctmar.files.dicom_headers import discreet, open_dicom

    with discreet():
        return str(open_dicom(series.files[0]).get("PatientID") or "")
