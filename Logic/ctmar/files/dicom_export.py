"""A corrected scan as a new, derived DICOM series. It needs neither torch nor SimpleITK."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import lru_cache
from pathlib import Path

import numpy as np
import pydicom
from numpy.typing import ArrayLike
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, generate_uid
from pydicom.valuerep import format_number_as_ds

from ctmar import __version__
from ctmar.errors import MarError
from ctmar.files.dicom_headers import CT_IMAGE, WRITER, Frame, FrameTags, discreet, open_dicom
from ctmar.files.dicom_series import Series, find_series, read_headers
from ctmar.files.outputs import check_outputs, staged_outputs
from ctmar.files.regrid import is_even
from ctmar.files.scan import Scan
from ctmar.names import TITLES
from ctmar.result import Result
from ctmar.volume.checks import check_array, check_finite, checked_spacing
from ctmar.volume.orientation import AXIAL, Orientation

WARNING = "Research use only, not for diagnosis or dose calculation."
NO_PATIENT = "The input is not DICOM, so the series has a new study and a made-up patient ID."
_IMPLEMENTATION_UID = "2.25.91078704742029484326916699689974865893"

# Only named attributes are carried over. Private ones, icons and overlays may describe the old pixels.
_PATIENT_GROUPS = (0x0010, 0x0012)
_REQUIRED = """PatientName PatientID PatientBirthDate PatientSex StudyDate StudyTime ReferringPhysicianName StudyID
    AccessionNumber PositionReferenceIndicator Manufacturer PatientPosition"""
_OF_SERIES = """SpecificCharacterSet StudyInstanceUID FrameOfReferenceUID StudyDescription ProcedureCodeSequence
    IssuerOfAccessionNumberSequence TimezoneOffsetFromUTC BodyPartExamined Laterality ProtocolName InstitutionName
    InstitutionAddress InstitutionalDepartmentName StationName ManufacturerModelName DeviceSerialNumber
    SoftwareVersions ContrastBolusAgent LongitudinalTemporalInformationModified RecognizableVisualFeatures"""
_OF_SLICE = """ImagePositionPatient ImageOrientationPatient PixelSpacing SliceThickness SliceLocation KVP
    AcquisitionNumber AcquisitionDate AcquisitionTime AcquisitionDateTime GantryDetectorTilt TableHeight
    ConvolutionKernel ReconstructionDiameter DataCollectionDiameter ExposureTime XRayTubeCurrent Exposure
    WindowCenter WindowWidth RescaleType BurnedInAnnotation LossyImageCompression LossyImageCompressionRatio
    LossyImageCompressionMethod"""
_REQUIRED_OF_SLICE = ("SliceThickness", "KVP", "AcquisitionNumber")


def export_series(
    corrected: np.ndarray,
    spacing: Sequence[float],
    direction: ArrayLike,
    origin: Sequence[float],
    source_files: Iterable[str | os.PathLike[str]],
    folder: str | os.PathLike[str],
    method: str = "graphmar",
    *,
    overwrite: bool = False,
) -> list[Path]:
    """Write `corrected` into `folder`, whole or not at all, and return the files.

    Args:
        corrected: (slices, rows, columns). It may be flipped or transposed against the source's slices.
        spacing: In mm, along the array's axes.
        direction: As `ctmar.correct` takes it: column j is the unit vector in LPS of array axis j.
        origin: The centre of `corrected[0, 0, 0]` in LPS.
        source_files: The DICOM files that the scan was read from, in any order. They give the patient, the study and
            each slice's exact position. With none, the series gets a new study and a made-up patient ID.
        folder: New or empty. With `overwrite` it may hold an earlier export, and nothing else.
        method: One of `ctmar.METHODS`, for the series description.
    """
    check_array(corrected)
    sources, folder = [Path(path) for path in source_files], Path(folder)
    check_outputs([folder], sources, overwrite, folders=[folder])
    steps = np.asarray(direction, float) * checked_spacing(spacing, corrected.ndim)
    volume, series = corrected.reshape(-1, *corrected.shape[-2:]), None
    if sources:
        volume, series = _as_source(volume, steps, np.asarray(origin, float), sources)
    with staged_outputs(sources, overwrite) as stage:
        names = write_series(stage(folder), volume, series, steps, origin, method)
    return [folder / name for name in names]


def write_result(folder: Path, result: Result, scan: Scan) -> list[str]:
    """Write the correction of `scan` into a new folder, and return what the user should be told."""
    volume = result.corrected.reshape(-1, *result.corrected.shape[-2:])
    write_series(folder, volume, scan.series, scan.lps_affine[:3, :3], scan.origin, result.method)
    if scan.series is None:
        return [NO_PATIENT]
    return [] if is_even(scan) else ["Slices are missing or unevenly spaced. Each keeps its own position."]


def _as_source(
    volume: np.ndarray, steps: np.ndarray, origin: np.ndarray, sources: Sequence[Path]
) -> tuple[np.ndarray, Series]:
    """The series that `volume` was read from, and `volume` in the order of its slices."""
    for series in find_series(read_headers(sources)):
        series.check()
        local = np.linalg.solve(series.axes, steps)
        orientation = Orientation.of(AXIAL @ local / np.linalg.norm(local, axis=0))
        turned, first = orientation.view(volume), series.frames[0]
        if turned.shape != (len(series.frames), *first.shape):
            continue
        own = steps[:, orientation.axes] * orientation.steps
        start = origin - own @ np.where(np.array(orientation.steps) < 0, np.subtract(turned.shape, 1), 0)
        drift = np.abs(own[:, 1:] - series.axes[:, 1:] * first.pixel_spacing) * first.shape
        # Readers differ in what they make of tilt and uneven gaps, but each keeps one end of the stack in place.
        ends = np.array([start, start + own[:, 0] * (len(turned) - 1)]) - series.positions[[0, -1]]
        if max(drift.max(), np.linalg.norm(ends, axis=1).min()) < min(first.pixel_spacing) / 2:
            return turned, series
    raise MarError(
        "The volume's voxels are not those of its DICOM files, as after cropping, resampling or a hardened transform. "
        "Correct the series as it was loaded."
    )


def check_planar(steps: np.ndarray) -> None:
    down, across = (steps / np.linalg.norm(steps, axis=0)).T[1:]
    if abs(down @ across) > 1e-3:
        raise MarError("The scan's rows and columns are not at right angles, as DICOM needs. Write .nrrd or .mha.")


def write_series(
    folder: Path, volume: np.ndarray, source: Series | None, steps: np.ndarray, origin: Sequence[float], method: str
) -> list[str]:
    """One classic CT file a slice, in a new folder. `steps` and `origin` place a volume that has no `source`."""
    low, high = float(volume.min()), float(volume.max())
    check_finite(low, high)
    is_whole = volume.dtype.kind != "f" or all((np.rint(plane) == plane).all() for plane in volume)
    common = _rescale(low, high, is_whole)
    names = [f"CT{number:05}.dcm" for number in range(1, len(volume) + 1)]
    folder.mkdir()
    with discreet():
        images = _derived(source, method) if source else _new(len(volume), steps, origin, method)
        for number, (plane, (image, frame, padding)) in enumerate(zip(volume, images)):
            slope, intercept = common if frame is None or is_whole else _own_rescale(plane, frame) or common
            _set_pixels(image, plane, slope, intercept, padding)
            image.InstanceNumber, image.SOPInstanceUID = number + 1, generate_uid(None)
            try:
                save_dicom(image, folder / names[number])
            except OSError as error:
                raise MarError(f"{folder.name} could not be written. Check that the disk is not full.") from error
    return names


def save_dicom(image: Dataset, path: Path) -> None:
    image.file_meta.MediaStorageSOPClassUID = image.SOPClassUID
    image.file_meta.MediaStorageSOPInstanceUID = image.SOPInstanceUID
    if pydicom.__version__.startswith("2."):
        image.is_little_endian, image.is_implicit_VR = True, False
        pydicom.dcmwrite(path, image, write_like_original=False)
    else:
        pydicom.dcmwrite(path, image, enforce_file_format=True)


def _rescale(low: float, high: float, is_whole: bool) -> tuple[float, float]:
    """The slope and intercept that put a range into signed 16 bits, exactly for whole numbers where that can be."""
    if is_whole and high - low < 2**16:
        return 1.0, 0.0 if -(2**15) <= low <= high < 2**15 else low + 2**15
    slope = 2.0 ** math.ceil(math.log2(max(high - low, abs(low) * 1e-3) / 65000))
    return slope, 0.0 if max(-low, high) / slope < 32767 else round((low + high) / 2 / slope) * slope


def _own_rescale(plane: np.ndarray, frame: Frame) -> tuple[float, float] | None:
    """The source's own steps, on which untouched voxels keep their exact values."""
    for intercept in (frame.intercept, frame.intercept + frame.slope * 2**15):
        ends = np.rint((np.array([plane.min(), plane.max()], float) - intercept) / frame.slope)
        if ends.min() >= -(2**15) and ends.max() < 2**15:
            return frame.slope, intercept
    return None


def _decimal(value: float) -> str:
    return str(int(value)) if value % 1 == 0 and abs(value) < 1e15 else format_number_as_ds(float(value))


def _set_pixels(image: Dataset, plane: np.ndarray, slope: float, intercept: float, padding: float | None) -> None:
    image.Rows, image.Columns = plane.shape
    image.RescaleSlope, image.RescaleIntercept = _decimal(slope), _decimal(intercept)
    slope, intercept = float(image.RescaleSlope), float(image.RescaleIntercept)
    stored = plane if (slope, intercept) == (1, 0) and plane.dtype.kind != "f" else None
    if stored is None:
        stored = np.rint((plane.astype(np.float64) - intercept) / slope).clip(-(2**15), 2**15 - 1)
    image.add_new("PixelData", "OW", stored.astype("<i2").tobytes())
    image.pop("PixelPaddingValue", None)
    if padding is not None and -(2**15) <= (value := round((padding - intercept) / slope)) < 2**15:
        image.add_new("PixelPaddingValue", "SS", value)


Image = tuple[Dataset, Frame | None, float | None]
"""A slice's header, the frame that it derives from and the value of that frame's padding."""


def _derived(source: Series, method: str) -> Iterator[Image]:
    read = lru_cache(1)(open_dicom)
    image = _series_header(read(source.frames[0].path), method)
    for frame in source.frames:
        original = read(frame.path)
        tags = FrameTags(original, frame.index)
        for keyword in _OF_SLICE.split():
            value = tags.get(keyword)
            if value is not None or keyword in _REQUIRED_OF_SLICE:
                setattr(image, keyword, value)
            else:
                image.pop(keyword, None)
        reference = Dataset()
        reference.ReferencedSOPClassUID = original.get("SOPClassUID", CT_IMAGE)
        reference.ReferencedSOPInstanceUID = frame.instance
        if "PerFrameFunctionalGroupsSequence" in original:
            reference.ReferencedFrameNumber = frame.index + 1
        reference.PurposeOfReferenceCodeSequence = _code("121322", "Source image for image processing operation")
        reference.SpatialLocationsPreserved = "YES"
        image.SourceImageSequence = [reference]
        padding = original.get("PixelPaddingValue")
        if isinstance(padding, int) and original.PixelRepresentation and padding >= 2**15:
            padding -= 2**16
        yield image, frame, padding * frame.slope + frame.intercept if isinstance(padding, int) else None


def _new(count: int, steps: np.ndarray, origin: Sequence[float], method: str) -> Iterator[Image]:
    check_planar(steps)
    image = _series_header(Dataset(), method)
    image.PatientID = f"ctmar-{image.StudyInstanceUID[-12:]}"
    image.StudyDate, image.StudyTime, image.StudyID = image.SeriesDate, image.SeriesTime, "1"
    image.KVP = image.AcquisitionNumber = None
    sizes = np.linalg.norm(steps, axis=0)
    image.SliceThickness, image.PixelSpacing = _decimal(sizes[0]), list(map(_decimal, sizes[1:]))
    image.ImageOrientationPatient = list(map(_decimal, (steps / sizes).T[:0:-1].round(10).flat))
    for index in range(count):
        image.ImagePositionPatient = list(map(_decimal, (origin + index * steps[:, 0]).round(8)))
        yield image, None, None


def _code(value: str, meaning: str) -> list[Dataset]:
    item = Dataset()
    item.CodeValue, item.CodingSchemeDesignator, item.CodeMeaning = value, "DCM", meaning
    return [item]


def _series_header(original: Dataset, method: str) -> Dataset:
    image = Dataset()
    for keyword in _REQUIRED.split():
        setattr(image, keyword, None)
    kept = {pydicom.tag.Tag(keyword) for keyword in (_REQUIRED + " " + _OF_SERIES).split()}
    for tag in original.keys():  # noqa: SIM118 (iterating a dataset would parse every element)
        if tag in kept or (tag.group in _PATIENT_GROUPS and tag.element):
            image.add(original[tag])
    for keyword in ("StudyInstanceUID", "FrameOfReferenceUID"):
        setattr(image, keyword, image.get(keyword) or generate_uid(None))
    if "Laterality" not in image:
        image.ImageLaterality = original.get("ImageLaterality")

    title, now = TITLES.get(method, method), datetime.now()
    image.SOPClassUID, image.Modality, image.ImageType = CT_IMAGE, "CT", ["DERIVED", "SECONDARY", "AXIAL"]
    image.SeriesInstanceUID = generate_uid(None)
    image.SeriesNumber = 9000 + int(original.get("SeriesNumber") or 0) % 1000
    image.SeriesDescription = f"{title}: research use only, not for diagnosis/dose calculation"[:64]
    image.DerivationDescription = f"Metal artifact reduction by {title} (ctmar {__version__}). {WARNING}"
    image.ImageComments = image.DerivationDescription
    image.SeriesDate = image.ContentDate = image.InstanceCreationDate = now.strftime("%Y%m%d")
    image.SeriesTime = image.ContentTime = image.InstanceCreationTime = now.strftime("%H%M%S")
    equipment = Dataset()
    equipment.Manufacturer, equipment.SoftwareVersions = "ctmar", __version__
    equipment.PurposeOfReferenceCodeSequence = _code("109102", "Processing Equipment")
    image.ContributingEquipmentSequence = [equipment]
    image.SamplesPerPixel, image.PhotometricInterpretation = 1, "MONOCHROME2"
    image.BitsAllocated, image.BitsStored, image.HighBit, image.PixelRepresentation = 16, 16, 15, 1

    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    image.file_meta.ImplementationClassUID = pydicom.uid.UID(_IMPLEMENTATION_UID)
    image.file_meta.ImplementationVersionName = WRITER
    return image
