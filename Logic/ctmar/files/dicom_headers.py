"""What a DICOM file says of each image in it. Only pydicom calls that 2.4 and 3 share are used."""

from __future__ import annotations

import logging
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pydicom
from pydicom import Dataset

from ctmar.errors import MarError
from ctmar.files.dicom_values import numbers_in, words_of

CT_IMAGE, ENHANCED_CT = "1.2.840.10008.5.1.4.1.1.2", "1.2.840.10008.5.1.4.1.1.2.1"
CT_CLASSES = (CT_IMAGE, ENHANCED_CT, "1.2.840.10008.5.1.4.1.1.2.2")
WRITER = "CTMAR"
"""The Implementation Version Name of the files that this package writes."""

_SECONDARY_CAPTURE = "1.2.840.10008.5.1.4.1.1.7"
_NOT_SLICES = re.compile(r"LOCALI[SZ]ER|SCOUT|SCREEN ?SAVE|DOSE[ _]?(INFO|REPORT|SUMMARY)|CT_SOM\d+ PROT")
_PATIENT = ("PatientID", "PatientName", "PatientBirthDate")
_MOST_FRAMES = 2**16
_AXIAL = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)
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
    number: int | None
    acquisition: int
    shape: tuple[int, int]
    position: tuple[float, ...]
    """Empty if the file gives none."""
    orientation: tuple[float, ...]
    pixel_spacing: tuple[float, ...]
    thickness: float
    """In mm, or 0 if the file does not say. So is `pitch`, the spacing between slices."""
    pitch: float
    location: float | None
    slope: float
    intercept: float
    padding: tuple[float, float] | None
    """The lowest and highest value that mean "outside the field of view", after rescaling."""


@dataclass(frozen=True, slots=True)
class Header:
    path: Path
    series: str = ""
    number: int = 0
    description: str = ""
    modality: str = ""
    frames: tuple[Frame, ...] = ()
    """Empty for a scout, a report or anything else that is not a slice."""
    damaged: bool = False
    corrected: bool = False
    """Whether this package wrote it."""
    patient: tuple[str, ...] = field(default=(), repr=False)
    study: str = ""
    space: str = ""
    """The frame of reference."""
    secondary: bool = False
    """Whether it is of the class for screen captures, which some cone-beam scanners use for slices."""
    blank: bool = False
    """Whether the file is empty or starts with nothing but zeros, as an unfinished copy does."""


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

    def holder(self, keyword: str) -> Dataset:
        """The innermost place that has the attribute."""
        return next((place for place in self._places[:-1] if keyword in place), self._places[-1])

    def words(self, keyword: str) -> list[str]:
        return words_of(self.holder(keyword), keyword)

    def numbers(self, keyword: str) -> tuple[float, ...]:
        return numbers_in(self.words(keyword))

    def number(self, keyword: str) -> float | None:
        return next(iter(self.numbers(keyword)), None)


def read_header(path: Path) -> Header | None:
    """None for a file that is not DICOM. Call it inside `discreet`."""
    with path.open("rb") as file:
        start = file.read(132)
    is_marked = start[128:] == b"DICM"
    if not is_marked and start[:2] not in (b"\x08\x00", b"\x02\x00"):
        is_blank = b"DICM".startswith(start[128:].rstrip(b"\0")) and not any(start[:128])
        return Header(path, blank=True) if is_blank else None
    series = ""
    try:
        dataset = open_dicom(path)
        series = _text(dataset, "SeriesInstanceUID")
        kind = _text(dataset, "SOPClassUID") or _text(dataset.file_meta, "MediaStorageSOPClassUID")
        if not kind or (kind in CT_CLASSES and "PixelRepresentation" not in dataset):
            return Header(path, series, damaged=True) if is_marked or kind else None
        is_secondary = kind.startswith(_SECONDARY_CAPTURE) and not kind.startswith(_SECONDARY_CAPTURE + "7")
        is_picture = is_secondary and dataset.get("BitsAllocated", 0) <= 8
        return Header(
            path,
            series,
            int(next(iter(numbers_in(words_of(dataset, "SeriesNumber"))), 0)),
            str(dataset.get("SeriesDescription") or ""),
            _text(dataset, "Modality") or ("CT" if kind in CT_CLASSES else ""),
            () if is_picture else tuple(_frames(path, dataset)),
            corrected=is_ours(dataset),
            patient=tuple(_text(dataset, keyword) for keyword in _PATIENT),
            study=_text(dataset, "StudyInstanceUID"),
            space=_text(dataset, "FrameOfReferenceUID"),
            secondary=is_secondary,
        )
    except Exception:  # pydicom raises whatever its parser runs into.
        return Header(path, series, damaged=True) if is_marked else None


def _text(dataset: Dataset, keyword: str) -> str:
    return "\\".join(words_of(dataset, keyword))


def _frames(path: Path, dataset: Dataset) -> Iterator[Frame]:
    if "Rows" not in dataset or dataset.get("SamplesPerPixel", 1) != 1:
        return
    if _text(dataset, "PhotometricInterpretation") == "PALETTE COLOR":
        return
    for index in range(frame_count(dataset)):
        tags = FrameTags(dataset, index)
        pixel_spacing = tags.numbers("PixelSpacing") or tags.numbers("ImagerPixelSpacing")
        kinds = tags.words("FrameType") or tags.words("ImageType")
        if min(pixel_spacing, default=0) <= 0 or any(_NOT_SLICES.fullmatch(kind.upper()) for kind in kinds):
            continue
        position, orientation = tags.numbers("ImagePositionPatient"), tags.numbers("ImageOrientationPatient")
        if len(orientation) != 6 or not (any(orientation[:3]) and any(orientation[3:])):
            orientation = _AXIAL
        # Text in place of a rescale leaves the values unknown, and fails here.
        slope, intercept = (
            tags.numbers(keyword)[0] if tags.words(keyword) else default
            for keyword, default in (("RescaleSlope", 1.0), ("RescaleIntercept", 0.0))
        )
        if slope == 0:
            raise ValueError("no values")
        number = tags.number("InstanceNumber")
        yield Frame(
            path,
            index,
            _text(dataset, "SOPInstanceUID"),
            None if number is None else int(number),
            int(
                tags.holder("FrameAcquisitionNumber").get("FrameAcquisitionNumber")
                or tags.number("AcquisitionNumber")
                or 0
            ),
            (int(dataset.Rows), int(dataset.Columns)),
            position if len(position) == 3 else (),
            orientation,
            (pixel_spacing * 2)[:2],
            abs(tags.number("SliceThickness") or 0),
            abs(tags.number("SpacingBetweenSlices") or 0),
            tags.number("SliceLocation"),
            slope,
            intercept,
            _padding(dataset, slope, intercept),
        )


def frame_count(dataset: Dataset) -> int:
    count = int(next(iter(numbers_in(words_of(dataset, "NumberOfFrames"))), 1)) or 1
    if count > _MOST_FRAMES:
        raise ValueError("more frames than any scanner writes")
    return count


def _padding(dataset: Dataset, slope: float, intercept: float) -> tuple[float, float] | None:
    stored = [dataset.get(keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if not isinstance(stored[0], int):
        return None
    # Writers often give these the wrong sign, so the pixels' own decides.
    lowest = -(2**15) if dataset.get("PixelRepresentation") else 0
    ends = [((value - lowest) % 2**16 + lowest) * slope + intercept for value in stored if isinstance(value, int)]
    return min(ends), max(ends)
