"""A corrected scan as a new, derived DICOM series. It needs only numpy and pydicom, which Slicer has."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pydicom
from numpy.typing import ArrayLike
from pydicom import Dataset
from pydicom.uid import generate_uid

from ctmar.errors import MarError
from ctmar.files.dicom_derived import Maker, derived_headers, new_headers
from ctmar.files.dicom_headers import Frame, discreet
from ctmar.files.dicom_series import Series, find_series, read_headers
from ctmar.files.dicom_values import decimal
from ctmar.files.outputs import check_outputs, staged_outputs
from ctmar.files.regrid import is_even
from ctmar.files.scan import Scan
from ctmar.names import TITLES
from ctmar.result import Result
from ctmar.volume.checks import check_array, check_finite, checked_spacing
from ctmar.volume.orientation import AXIAL, MOST_SKEW, Orientation, affine_of, direction_of, skew
from ctmar.volume.scale import PADDING_HU

NO_PATIENT = "The input is not DICOM, so the series has a new study and a made-up patient ID."
_LOWEST, _HIGHEST = -(2**15), 2**15 - 1


def export_series(
    corrected: np.ndarray,
    spacing: Sequence[float],
    direction: ArrayLike,
    origin: Sequence[float],
    source_files: Iterable[str | os.PathLike[str]],
    folder: str | os.PathLike[str],
    method: str = "graphmar",
    *,
    network: str | None = None,
    weights: str | None = None,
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
        network: `Result.network`, which takes the place of the method's name.
        weights: `Result.weights`, for the derivation description.
    """
    check_array(corrected)
    sources, folder = [Path(path) for path in source_files], Path(folder)
    check_outputs([folder], sources, overwrite, folders=[folder])
    affine = affine_of(checked_spacing(spacing, corrected.ndim), direction, origin)
    volume, series = corrected.reshape(-1, *corrected.shape[-2:]), None
    if sources:
        volume, series = _as_source(volume, affine, sources)
    with staged_outputs(sources, overwrite) as stage:
        names = _write_series(
            stage(folder), volume, series, affine, Maker(network or TITLES.get(method, method), weights)
        )
    return [folder / name for name in names]


def write_result(folder: Path, result: Result, scan: Scan) -> list[str]:
    """Write the correction of `scan` into a new folder, and return what the user should be told."""
    volume = result.corrected.reshape(-1, *result.corrected.shape[-2:])
    maker = Maker(result.network or TITLES[result.method], result.weights)
    _write_series(folder, volume, scan.series, scan.lps_affine, maker)
    if scan.series is None:
        return [NO_PATIENT]
    return [] if is_even(scan) else ["Slices are missing or unevenly spaced. Each keeps its own position."]


def _as_source(volume: np.ndarray, affine: np.ndarray, sources: Sequence[Path]) -> tuple[np.ndarray, Series]:
    """The series that `volume` was read from, and `volume` in the order of its slices."""
    steps, origin = affine[:3, :3], affine[:3, 3]
    for series in find_series(read_headers(sources)):
        series.check()
        orientation = Orientation.of(AXIAL @ np.linalg.solve(direction_of(series.lps_affine), steps))
        turned, first = orientation.view(volume), series.frames[0]
        if turned.shape != (len(series.frames), *first.shape):
            continue
        own = steps[:, orientation.axes] * orientation.steps
        start = origin - own @ np.where(np.array(orientation.steps) < 0, np.subtract(turned.shape, 1), 0)
        drift = np.abs(own[:, 1:] - series.lps_affine[:3, 1:3]) * first.shape
        # Readers differ in what they make of tilt and uneven gaps, but each keeps one end of the stack in place.
        ends = np.array([start, start + own[:, 0] * (len(turned) - 1)]) - series.positions[[0, -1]]
        shift = 0 if series.guess else np.linalg.norm(ends, axis=1).min()
        if max(drift.max(), shift) < min(first.pixel_spacing) / 2:
            return turned, series
    raise MarError(
        "The volume's voxels are not those of its DICOM files, as after cropping, resampling or a hardened transform. "
        "Correct the series as it was loaded."
    )


def check_planar(steps: np.ndarray) -> None:
    if skew(steps) > MOST_SKEW:
        raise MarError("The scan's rows and columns are not at right angles, as DICOM needs. Write .nrrd or .mha.")


def _write_series(
    folder: Path, volume: np.ndarray, source: Series | None, affine: np.ndarray, maker: Maker
) -> list[str]:
    """One classic CT file a slice, in a new folder. `affine` places a volume that has no `source`."""
    check_planar(affine)
    low, high = float(np.fmin.reduce(volume, None)), float(np.fmax.reduce(volume, None))
    check_finite(low, high)
    is_float = volume.dtype.kind == "f"
    # DICOM has no NaN, but has padding for the same purpose.
    for_nan = min(PADDING_HU, math.floor(low) - 1) if is_float and np.isnan(volume.min()) else None
    is_whole = not is_float or not any((np.abs(np.rint(plane) - plane) > 0).any() for plane in volume)
    common = _rescale(low if for_nan is None else for_nan, high, is_whole)
    padding = source.padding if source else None
    names = [f"CT{number:05}.dcm" for number in range(1, len(volume) + 1)]
    folder.mkdir()
    with discreet():
        images = derived_headers(source, maker) if source else new_headers(len(volume), affine, maker)
        for number, (plane, (image, frame)) in enumerate(zip(volume, images)):
            if for_nan is not None:
                plane, padding = np.nan_to_num(plane, nan=for_nan), (for_nan, for_nan)
            slope, intercept = common if frame is None or is_whole else _own_rescale(plane, frame) or common
            _set_pixels(image, plane, slope, intercept, padding)
            if frame:
                _move_value_mappings(image, frame)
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
        return 1.0, 0.0 if _LOWEST <= low <= high <= _HIGHEST else low - _LOWEST
    slope = 2.0 ** math.ceil(math.log2(max(high - low, abs(low) * 1e-3) / 65000))
    return slope, 0.0 if max(-low, high) / slope < 32767 else round((low + high) / 2 / slope) * slope


def _own_rescale(plane: np.ndarray, frame: Frame) -> tuple[float, float] | None:
    """The source's own steps, on which untouched voxels keep their exact values."""
    for intercept in (frame.intercept, frame.intercept + frame.slope * 2**15):
        ends = np.rint((np.array([plane.min(), plane.max()], float) - intercept) / frame.slope)
        if ends.min() >= _LOWEST and ends.max() <= _HIGHEST:
            return frame.slope, intercept
    return None


def _set_pixels(
    image: Dataset, plane: np.ndarray, slope: float, intercept: float, padding: tuple[float, float] | None
) -> None:
    image.Rows, image.Columns = plane.shape
    image.RescaleSlope, image.RescaleIntercept = decimal(slope), decimal(intercept)
    slope, intercept = float(image.RescaleSlope), float(image.RescaleIntercept)
    stored = plane if (slope, intercept) == (1, 0) and plane.dtype.kind != "f" else None
    if stored is None:
        stored = np.rint((plane.astype(np.float64) - intercept) / slope).clip(_LOWEST, _HIGHEST)
    image.add_new("PixelData", "OW", stored.astype("<i2").tobytes())
    ends = sorted({round((value - intercept) / slope) for value in padding or ()})
    is_held = bool(ends) and ends[0] <= _HIGHEST and ends[-1] >= _LOWEST
    for keyword, value in zip_longest(("PixelPaddingValue", "PixelPaddingRangeLimit"), ends if is_held else ()):
        image.pop(keyword, None)
        if value is not None:
            image.add_new(keyword, "SS", min(max(value, _LOWEST), _HIGHEST))


def _move_value_mappings(image: Dataset, frame: Frame) -> None:
    """Multi-energy images give their unit by a map from stored values, which must follow the new rescale."""
    gain, shift = image.RescaleSlope / frame.slope, (image.RescaleIntercept - frame.intercept) / frame.slope
    for mapping in image.get("RealWorldValueMappingSequence", []):
        if "RealWorldValueSlope" not in mapping:
            del image.RealWorldValueMappingSequence
            return
        mapping.RealWorldValueIntercept = (
            mapping.get("RealWorldValueIntercept", 0) + mapping.RealWorldValueSlope * shift
        )
        mapping.RealWorldValueSlope *= gain
        mapping.add_new("RealWorldValueFirstValueMapped", "SS", _LOWEST)
        mapping.add_new("RealWorldValueLastValueMapped", "SS", _HIGHEST)
