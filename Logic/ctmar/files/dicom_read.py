"""The voxels and geometry of a DICOM series."""

from __future__ import annotations

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset

from ctmar.errors import MarError
from ctmar.files.dicom_export import save_dicom
from ctmar.files.dicom_headers import CT_IMAGE, ENHANCED_CT, damaged_error, discreet, open_dicom
from ctmar.files.dicom_series import Series, grouped
from ctmar.files.images import quiet
from ctmar.files.scan import Scan
from ctmar.volume.checks import check_planes, check_size

_PIXEL_TAGS = (
    *("SamplesPerPixel", "NumberOfFrames", "Rows", "Columns"),
    *("BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation", "PixelData"),
)


def read_series(series: Series) -> Scan:
    """The slices as they are, each with its own rescale applied. Nothing is resampled."""
    series.check()
    frames, first = series.frames, series.frames[0]
    check_size((len(frames), *first.shape))
    check_planes(*first.shape)
    whole = all(frame.slope % 1 == 0 and frame.intercept % 1 == 0 for frame in frames)
    voxels = np.empty((len(frames), *first.shape), np.int16 if whole else np.float32)
    has_text = False
    with discreet():
        for places in grouped(range(len(frames)), lambda place: frames[place].path):
            stored, burned_in = _stored_values(frames[places[0]].path)
            has_text |= burned_in
            for place in places:
                frame = frames[place]
                plane = stored[frame.index]
                ends = [float(value) * frame.slope + frame.intercept for value in (plane.min(), plane.max())]
                if voxels.dtype == np.int16 and not -(2**15) <= min(ends) <= max(ends) < 2**15:
                    voxels = voxels.astype(np.int32)
                if whole:
                    voxels[place] = plane.astype(np.int32) * int(frame.slope) + int(frame.intercept)
                else:
                    voxels[place] = plane * frame.slope + frame.intercept

    positions, axes = series.positions, series.axes
    step = (positions[-1] - positions[0]) / (len(frames) - 1) if len(frames) > 1 else axes[:, 0] * first.thickness
    affine = np.r_[np.c_[step, axes[:, 1:] * first.pixel_spacing, first.position], [[0, 0, 0, 1]]]
    return Scan(voxels, affine, sources=series.files, series=series, has_text=has_text)


def _stored_values(path: Path) -> tuple[np.ndarray, bool]:
    """A file's (frames, rows, columns) before rescaling, and whether text is burnt into them."""
    try:
        dataset = open_dicom(path, pixels=True)
        shape = int(dataset.get("NumberOfFrames") or 1), dataset.Rows, dataset.Columns
        if dataset.BitsAllocated <= 8:
            raise MarError(f"{path} has 8-bit values, as a windowed picture has. Give the original CT series.")
        syntax = dataset.file_meta.get("TransferSyntaxUID")
        kind = f"{'i' if dataset.PixelRepresentation else 'u'}{dataset.BitsAllocated // 8}"
        if dataset["PixelData"].is_undefined_length:
            stored = _decompress(dataset, path).astype(kind, copy=False)
        else:
            order = ">" if syntax and not syntax.is_little_endian else "<"
            stored = np.frombuffer(dataset.PixelData, order + kind, int(np.prod(shape)))
        # The spare bits may hold an overlay, or lack the sign.
        spare = dataset.BitsAllocated - dataset.BitsStored
        stored = (stored << spare) >> spare if spare > 0 else stored
        return stored.reshape(shape), dataset.get("BurnedInAnnotation") == "YES"
    except (MarError, MemoryError, OSError):
        raise
    except Exception:  # pydicom raises whatever its parser runs into.
        raise damaged_error(path) from None


def _decompress(dataset: Dataset, path: Path) -> np.ndarray:
    """SimpleITK has every codec, but one rescale for a whole file. So it gets a private copy of the bare pixels."""
    bare = Dataset()
    for keyword in _PIXEL_TAGS:
        if keyword in dataset:
            bare.add(dataset[keyword])
    bare.PhotometricInterpretation = "MONOCHROME2"
    bare.SOPClassUID = ENHANCED_CT if int(dataset.get("NumberOfFrames") or 1) > 1 else CT_IMAGE
    bare.SOPInstanceUID = "1.2"
    bare.file_meta = FileMetaDataset()
    syntax = bare.file_meta.TransferSyntaxUID = dataset.file_meta.TransferSyntaxUID
    with TemporaryDirectory(prefix="ctmar-") as folder, quiet():
        save_dicom(bare, Path(folder, "pixels"))
        try:
            return sitk.GetArrayFromImage(sitk.ReadImage(str(Path(folder, "pixels")), imageIO="GDCMImageIO"))
        except RuntimeError:
            raise MarError(
                f"{path} is damaged, or its compression ({syntax.name}) cannot be decoded. Export it uncompressed."
            ) from None
