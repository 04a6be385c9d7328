"""The headers of a derived series: what is carried over from its source, and what says how it was made."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from pydicom import Dataset
from pydicom.charset import python_encoding
from pydicom.dataset import FileMetaDataset
from pydicom.tag import Tag
from pydicom.uid import UID, ExplicitVRLittleEndian, generate_uid

from ctmar import __version__
from ctmar.files.dicom_headers import CT_IMAGE, WRITER, Frame, FrameTags, open_dicom
from ctmar.files.dicom_series import Series
from ctmar.files.dicom_values import decimal, fitted, valid_copy, valid_uid, words_of
from ctmar.volume.orientation import direction_of, spacing_of

WARNING = "Research use only, not for diagnosis or dose calculation."
_IMPLEMENTATION_UID = "2.25.91078704742029484326916699689974865893"
_LONGEST_DESCRIPTION = 64
_SQUARE = 5e-5

# Only named attributes are carried over. Private ones, icons and overlays may describe the old pixels.
_PATIENT_GROUPS = (0x0010, 0x0012)
_REQUIRED = """PatientName PatientID PatientBirthDate PatientSex StudyDate StudyTime ReferringPhysicianName StudyID
    AccessionNumber PositionReferenceIndicator Manufacturer PatientPosition"""
_OF_SERIES = """StudyInstanceUID FrameOfReferenceUID StudyDescription ProcedureCodeSequence
    IssuerOfAccessionNumberSequence TimezoneOffsetFromUTC BodyPartExamined Laterality ProtocolName InstitutionName
    InstitutionAddress InstitutionalDepartmentName StationName ManufacturerModelName DeviceSerialNumber
    SoftwareVersions ContrastBolusAgent LongitudinalTemporalInformationModified RecognizableVisualFeatures
    MultienergyCTAcquisition"""
_OF_SLICE = """SliceThickness SliceLocation KVP AcquisitionNumber AcquisitionDate AcquisitionTime AcquisitionDateTime
    GantryDetectorTilt TableHeight ConvolutionKernel ReconstructionDiameter DataCollectionDiameter ExposureTime
    XRayTubeCurrent Exposure WindowCenter WindowWidth RescaleType BurnedInAnnotation LossyImageCompression
    LossyImageCompressionRatio LossyImageCompressionMethod MultienergyCTAcquisitionSequence
    MultienergyCTProcessingSequence MultienergyCTCharacteristicsSequence RealWorldValueMappingSequence"""
_REQUIRED_OF_SLICE = ("SliceThickness", "KVP", "AcquisitionNumber")

Image = tuple[Dataset, Frame | None]
"""A slice's header, which is reused for the next, and the frame that it derives from."""


class Maker(NamedTuple):
    title: str
    weights: str | None
    """Their file name and digest."""


def derived_headers(source: Series, maker: Maker) -> Iterator[Image]:
    read = lru_cache(1)(open_dicom)
    image = _series_header(read(source.frames[0].path), maker)
    _set_plane(image, source.frames[0].pixel_spacing, source.frames[0].orientation)
    seen: dict[str, object] = {}
    for frame in source.frames:
        original = read(frame.path)
        tags = FrameTags(original, frame.index)
        for keyword in _OF_SLICE.split():
            holder = tags.holder(keyword)
            # Most are the same from slice to slice, and checking them is slow.
            stored = getattr(holder.get_item(Tag(keyword)), "value", None)
            if isinstance(stored, bytes | None) and seen.get(keyword, ...) == stored and "Sequence" not in keyword:
                continue
            seen[keyword] = stored
            _carry(image, holder, keyword)
        if not _has_window(image):
            for keyword in ("WindowCenter", "WindowWidth"):
                image.pop(keyword, None)
                seen.pop(keyword)
        if source.guess:
            image.pop("SliceLocation", None)
        image.ImagePositionPatient = list(map(decimal, frame.position))
        image.SourceImageSequence = [_reference(original, frame)]
        if not frame.instance:
            del image.SourceImageSequence
        yield image, frame


def new_headers(count: int, affine: np.ndarray, maker: Maker) -> Iterator[Image]:
    image = _series_header(Dataset(), maker)
    image.PatientID = f"ctmar-{image.StudyInstanceUID[-12:]}"
    image.StudyDate, image.StudyTime, image.StudyID = image.SeriesDate, image.SeriesTime, "1"
    image.KVP = image.AcquisitionNumber = None
    image.SliceThickness = decimal(spacing_of(affine)[0])
    _set_plane(image, spacing_of(affine)[1:], direction_of(affine).T[:0:-1].round(10).ravel().tolist())
    for index in range(count):
        image.ImagePositionPatient = list(map(decimal, (affine @ (index, 0, 0, 1))[:3].round(8)))
        yield image, None


def _carry(image: Dataset, original: Dataset, keyword: str) -> None:
    image.pop(keyword, None)
    if copy := valid_copy(original, keyword):
        image.add(copy)
    elif keyword in _REQUIRED_OF_SLICE:
        setattr(image, keyword, None)


def _has_window(image: Dataset) -> bool:
    centres, widths = (words_of(image, keyword) for keyword in ("WindowCenter", "WindowWidth"))
    return len(centres) == len(widths) and all(float(width) >= 1 for width in widths)


def _set_plane(image: Dataset, pixel_spacing: Sequence[float], orientation: Sequence[float]) -> None:
    axes = np.reshape(orientation, (2, 3))
    if np.abs(axes @ axes.T - np.eye(2)).max() > _SQUARE:  # Directions that were rounded too far are not valid.
        left, _, right = np.linalg.svd(axes, full_matrices=False)
        axes = (left @ right).round(10)
    image.PixelSpacing = list(map(decimal, pixel_spacing))
    image.ImageOrientationPatient = list(map(decimal, axes.flat))


def _reference(original: Dataset, frame: Frame) -> Dataset:
    reference = Dataset()
    reference.ReferencedSOPClassUID = valid_uid(next(iter(words_of(original, "SOPClassUID")), CT_IMAGE))
    reference.ReferencedSOPInstanceUID = valid_uid(frame.instance)
    if "PerFrameFunctionalGroupsSequence" in original:
        reference.ReferencedFrameNumber = frame.index + 1
    reference.PurposeOfReferenceCodeSequence = _code("121322", "Source image for image processing operation")
    reference.SpatialLocationsPreserved = "YES"
    return reference


def _code(value: str, meaning: str) -> list[Dataset]:
    item = Dataset()
    item.CodeValue, item.CodingSchemeDesignator, item.CodeMeaning = value, "DCM", meaning
    return [item]


def _series_header(original: Dataset, maker: Maker) -> Dataset:
    image = Dataset()
    for keyword in _REQUIRED.split():
        setattr(image, keyword, None)
    kept = {Tag(keyword) for keyword in (_REQUIRED + " " + _OF_SERIES).split()}
    for tag in list(original.keys()):
        if (tag in kept or (tag.group in _PATIENT_GROUPS and tag.element)) and (copy := valid_copy(original, tag)):
            image.add(copy)
    for keyword in ("StudyInstanceUID", "FrameOfReferenceUID"):
        setattr(image, keyword, image.get(keyword) or generate_uid(None))
    if "Laterality" not in image:
        image.ImageLaterality = _value(original, "ImageLaterality")

    # From its fourth value on, the image type says which energy or material the series shows.
    image.ImageType = ["DERIVED", "SECONDARY", "AXIAL", *_further_types(original)]
    image.SOPClassUID, image.Modality, image.SeriesInstanceUID = CT_IMAGE, "CT", generate_uid(None)
    image.SeriesNumber = 9000 + int(_value(original, "SeriesNumber") or 0) % 1000
    _describe(image, original, maker)
    zone = image.get("TimezoneOffsetFromUTC")
    now = datetime.now(datetime.strptime(zone, "%z").tzinfo if zone else None)
    image.SeriesDate = image.ContentDate = image.InstanceCreationDate = now.strftime("%Y%m%d")
    image.SeriesTime = image.ContentTime = image.InstanceCreationTime = now.strftime("%H%M%S")
    equipment = Dataset()
    equipment.Manufacturer, equipment.SoftwareVersions = "ctmar", __version__
    equipment.PurposeOfReferenceCodeSequence = _code("109102", "Processing Equipment")
    image.ContributingEquipmentSequence = [equipment]
    image.SamplesPerPixel, image.PhotometricInterpretation = 1, "MONOCHROME2"
    image.BitsAllocated, image.BitsStored, image.HighBit, image.PixelRepresentation = 16, 16, 15, 1
    _set_character_set(image, words_of(original, "SpecificCharacterSet"))

    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    image.file_meta.ImplementationClassUID = UID(_IMPLEMENTATION_UID)
    image.file_meta.ImplementationVersionName = WRITER
    return image


def _value(original: Dataset, keyword: str) -> str | None:
    return str(copy.value) if (copy := valid_copy(original, keyword)) else None


def _further_types(original: Dataset) -> list[str]:
    if not valid_copy(original, "ImageType"):
        return []
    return [word.upper() for word in words_of(original, "ImageType")[3:] if word]


def _describe(image: Dataset, original: Dataset, maker: Maker) -> None:
    """The source's name tells its kernel or energy from its neighbours', so the warning gives way to it."""
    name, title = _value(original, "SeriesDescription"), maker.title
    choices = [f"{title}: research use only, not for diagnosis/dose calculation", f"{title}: research use only"]
    if name:
        choices = [f"{title}, {warning}: {name}" for warning in ("research use only", "research")]
    text = next((text for text in choices if len(text.encode()) <= _LONGEST_DESCRIPTION), choices[-1])
    image.SeriesDescription = fitted(text.encode()[:_LONGEST_DESCRIPTION].decode(errors="ignore"), "LO")
    weights = f", weights {maker.weights.encode('ascii', 'replace').decode()}" if maker.weights else ""
    derivation = f"Metal artifact reduction by {title} (ctmar {__version__}{weights}). {WARNING}"
    image.DerivationDescription = fitted(derivation + (f" Source series: {name}" if name else ""), "ST")
    image.ImageComments = fitted(f"{derivation} {_value(original, 'ImageComments') or ''}", "LT")


def _set_character_set(image: Dataset, names: list[str]) -> None:
    """The source's, unless that is misspelt, or is missing where the text needs one."""
    if names and all(name in python_encoding for name in names) and names != ["ISO_IR 6"]:
        image.SpecificCharacterSet = names
    elif not all(str(element.value).isascii() for element in image.iterall()):
        image.SpecificCharacterSet = "ISO_IR 192"
