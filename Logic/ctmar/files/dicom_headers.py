"""What a DICOM file says of each image in it. Only pydicom calls that 2.4 and 3 share are used."""

from __future__ import annotations

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset

from ctmar.errors import MarError

CT_IMAGE, ENHANCED_CT = "1.2.840.10008.5.1.4.1.1.2", "1.2.840.10008.5.1.4.1.1.2.1"
CT_CLASSES = (CT_IMAGE, ENHANCED_CT, "1.2.840.10008.5.1.4.1.1.2.2")
WRITER = "CTMAR"
"""The Implementation Version Name of the files that this package writes."""

_NOT_SLICES = ("LOCALIZER", "SCOUT", "SCREEN SAVE", "DOSE", " PROT")
_FUNCTIONAL_GROUPS = (
    *("PlanePositionSequence", "PlaneOrientationSequence", "PixelMeasuresSequence"),
    *("PixelValueTransformationSequence", "FrameVOILUTSequence", "FrameContentSequence", "CTImageFrameTypeSequence"),
    *("CTXRayDetailsSequence", "CTReconstructionSequence", "CTAcquisitionDetailsSequence"),
)
_one_at_a_time = threading.RLock()


@dataclass(frozen=True, slots=True)
class Frame:
    """One slice."""

    path: Path
    index: int
    """Its place in a multi-frame file."""
    instance: str
    acquisition: int
    shape: tuple[int, int]
    position: tuple[float, ...]
    orientation: tuple[float, ...]
    pixel_spacing: tuple[float, ...]
    thickness: float
    slope: float
    intercept: float


@dataclass(frozen=True, slots=True)
class Header:
    path: Path
    series: str = ""
    number: int = 0
    description: str = ""
    modality: str = ""
    frames: tuple[Frame, ...] = ()
    """Empty for a scout, a report or anything else that is not a slice with a place in the patient."""
    damaged: bool = False
    corrected: bool = False
    """Whether this package wrote it."""


def damaged_error(path: Path) -> MarError:
    return MarError(f"{path} is an incomplete or damaged DICOM file. Copy or export the series again.")


@contextmanager
def discreet() -> Iterator[None]:
    """pydicom quotes the values that it dislikes, names among them, in warnings and in its log."""
    logger = logging.getLogger("pydicom")
    with _one_at_a_time, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        was_disabled, logger.disabled = logger.disabled, True
        try:
            yield
        finally:
            logger.disabled = was_disabled


def open_dicom(path: Path, pixels: bool = False) -> Dataset:
    return pydicom.dcmread(path, force=True, stop_before_pixels=not pixels)


def is_ours(dataset: Dataset) -> bool:
    return bool(dataset.file_meta.get("ImplementationVersionName") == WRITER)


class FrameTags:
    """The attributes of one frame, wherever a classic or an enhanced file keeps them."""

    def __init__(self, dataset: Dataset, index: int) -> None:
        groups = []
        if "PerFrameFunctionalGroupsSequence" in dataset:
            groups = [
                dataset.PerFrameFunctionalGroupsSequence[index],
                *dataset.get("SharedFunctionalGroupsSequence", []),
            ]
        self._places = [*(item for g in groups for name in _FUNCTIONAL_GROUPS for item in g.get(name, [])), dataset]

    def get(self, keyword: str, default: Any = None) -> Any:
        values = (place.get(keyword) for place in self._places)
        return next((value for value in values if value is not None and value != ""), default)


def read_header(path: Path) -> Header | None:
    """None for a file that is not DICOM. Call it inside `discreet`."""
    with path.open("rb") as file:
        start = file.read(132)
    is_marked = start[128:] == b"DICM"
    if not is_marked and start[:2] not in (b"\x08\x00", b"\x02\x00"):
        return None
    series = ""
    try:
        dataset = open_dicom(path)
        series = str(dataset.get("SeriesInstanceUID", ""))
        kind = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
        if not kind or (kind in CT_CLASSES and "PixelRepresentation" not in dataset):
            return Header(path, series, damaged=True) if is_marked or kind else None
        return Header(
            path,
            series,
            int(dataset.get("SeriesNumber") or 0),
            str(dataset.get("SeriesDescription") or ""),
            str(dataset.get("Modality") or ("CT" if kind in CT_CLASSES else "")),
            tuple(_frames(path, dataset)),
            corrected=is_ours(dataset),
        )
    except Exception:  # pydicom raises whatever its parser runs into.
        return Header(path, series, damaged=True) if is_marked else None


def _frames(path: Path, dataset: Dataset) -> Iterator[Frame]:
    if "Rows" not in dataset or dataset.get("SamplesPerPixel", 1) != 1:
        return
    if dataset.get("PhotometricInterpretation") == "PALETTE COLOR":
        return
    count = int(dataset.get("NumberOfFrames") or 1)
    if count > 1 and "PerFrameFunctionalGroupsSequence" not in dataset:
        return
    for index in range(count):
        tags = FrameTags(dataset, index)
        kind = str(tags.get("FrameType") or tags.get("ImageType")).upper()
        geometry = [tags.get(name) for name in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")]
        if None in geometry or any(word in kind for word in _NOT_SLICES):
            continue
        position, orientation, pixel_spacing = (tuple(map(float, values)) for values in geometry)
        slope, intercept = float(tags.get("RescaleSlope", 1)), float(tags.get("RescaleIntercept", 0))
        if (
            (len(position), len(orientation), len(pixel_spacing)) != (3, 6, 2)
            or not np.isfinite((*position, *orientation, *pixel_spacing, slope, intercept)).all()
            or min(*pixel_spacing, abs(slope), abs(np.hypot.reduce(orientation[:3]))) <= 0
        ):
            raise ValueError("unusable geometry")
        yield Frame(
            path,
            index,
            str(dataset.get("SOPInstanceUID", "")),
            int(tags.get("FrameAcquisitionNumber") or tags.get("AcquisitionNumber", 0)),
            (int(dataset.Rows), int(dataset.Columns)),
            position,
            orientation,
            pixel_spacing,
            abs(float(tags.get("SliceThickness", 1))) or 1.0,
            slope,
            intercept,
        )
