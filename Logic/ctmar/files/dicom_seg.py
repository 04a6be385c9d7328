"""Segments as one DICOM SEG file that refers to the source series."""

from __future__ import annotations

import copy
from pathlib import Path

import highdicom
import numpy as np
from highdicom.sr import CodedConcept
from pydicom import Dataset
from pydicom.uid import generate_uid

from ctmar import __version__
from ctmar.errors import MarError
from ctmar.files.dicom_derived import WARNING, Maker, derived_headers
from ctmar.files.dicom_headers import discreet
from ctmar.files.dicom_series import Series
from ctmar.files.dicom_values import valid_uid
from ctmar.names import TITLES
from ctmar.result import DOUBTFUL_HU, Result
from ctmar.segments import BONE, METAL, SEGMENTS, UNCERTAIN, Segment

_CATEGORIES_AND_TYPES = {
    METAL: (("260787004", "SCT", "Physical object"), ("40388003", "SCT", "Implant")),
    BONE: (("85756007", "SCT", "Tissue"), ("3138006", "SCT", "Bone")),
    UNCERTAIN: (("309825002", "SCT", "Spatial and Relational Concept"), ("111207", "DCM", "Image artifact(s)")),
}
_SEG_SERIES_OFFSET = -1000  # From the corrected series' number.


def write_seg(path: Path, labels: np.ndarray, result: Result, series: Series) -> None:
    """`labels` are in the order of the series' frames. The uncertain region is a segment that may overlap bone."""
    segments = [*SEGMENTS, *([] if result.uncertainty is None else [UNCERTAIN])]
    labels, title = labels.reshape(-1, *labels.shape[-2:]), result.network or TITLES[result.method]
    masks = np.empty((len(segments), *labels.shape), bool)
    for mask, segment in zip(masks, segments):
        mask[...] = result.doubtful if segment == UNCERTAIN else labels == segment.value
    with discreet():
        # highdicom needs whole, valid headers of single frames. The source's own are often neither.
        stand_ins = []
        for image, _ in derived_headers(series, Maker(title, result.weights)):
            image.SOPInstanceUID, (image.Rows, image.Columns) = generate_uid(None), labels.shape[1:]
            image.SliceThickness = image.SliceThickness or round(np.linalg.norm(series.lps_affine[:3, 0]), 4)
            stand_ins.append(copy.deepcopy(image))
        seg = highdicom.seg.Segmentation(
            stand_ins,
            np.moveaxis(masks.view(np.uint8), 0, -1),
            highdicom.seg.SegmentationTypeValues.BINARY,
            [_description(segment, title) for segment in segments],
            series_instance_uid=generate_uid(None),
            series_number=stand_ins[0].SeriesNumber + _SEG_SERIES_OFFSET,
            sop_instance_uid=generate_uid(None),
            instance_number=1,
            manufacturer="ctmar",
            manufacturer_model_name="ctmar",
            software_versions=__version__,
            device_serial_number="0",
            series_description=f"{title} segments: research use only",
            content_description=WARNING,
            content_label="METAL_AND_BONE",
            specific_character_set="ISO_IR 192",
        )
        _refer_to_source(seg, stand_ins, series)
        try:
            seg.save_as(path)
        except OSError as error:
            raise MarError(f"{path.name} could not be written. Check that the disk is not full.") from error


def _description(segment: Segment, title: str) -> highdicom.seg.SegmentDescription:
    category, kind = (CodedConcept(*code) for code in _CATEGORIES_AND_TYPES[segment])
    family = CodedConcept("123110", "DCM", "Artificial Intelligence")
    if title in (TITLES["li"], TITLES["nmar"]):
        family = CodedConcept("123104", "DCM", "Morphological Operations")
    description = highdicom.seg.SegmentDescription(
        segment.value,
        segment.name,
        category,
        kind,
        highdicom.seg.SegmentAlgorithmTypeValues.AUTOMATIC,
        highdicom.AlgorithmIdentificationSequence(f"ctmar {title}", family, __version__),
        display_color=highdicom.color.CIELabColor.from_rgb(*(round(255 * part) for part in segment.colour)),
    )
    if segment == UNCERTAIN:
        description.SegmentDescription = f"After correction, probably still wrong by over {DOUBTFUL_HU:.0f} HU"
    return description


def _refer_to_source(seg: Dataset, stand_ins: list[Dataset], series: Series) -> None:
    """Turn each reference to a stand-in into one to the frame that it stands for."""
    sources = {image.SOPInstanceUID: image.SourceImageSequence for image in stand_ins if "SourceImageSequence" in image}
    for groups in seg.PerFrameFunctionalGroupsSequence:
        for derivation in groups.DerivationImageSequence:
            derivation.SourceImageSequence = sources[derivation.SourceImageSequence[0].ReferencedSOPInstanceUID]
    instances = {source.ReferencedSOPInstanceUID: source.ReferencedSOPClassUID for (source,) in sources.values()}
    references = [Dataset() for _ in instances]
    for reference, (instance, kind) in zip(references, instances.items()):
        reference.ReferencedSOPClassUID, reference.ReferencedSOPInstanceUID = kind, instance
    (referenced,) = seg.ReferencedSeriesSequence
    referenced.SeriesInstanceUID = valid_uid(series.header.series)
    seg.SourceImageSequence = referenced.ReferencedInstanceSequence = references
