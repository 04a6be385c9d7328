"""The voxels and geometry of a DICOM series."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
from pydicom import uid
from pydicom.pixels import pixel_array

from ctmar.errors import MarError
from ctmar.files.dicom_headers import Frame, damaged_error, discreet, frame_count, open_dicom
from ctmar.files.dicom_series import Series
from ctmar.files.dicom_stacks import grouped
from ctmar.files.scan import Scan
from ctmar.volume.checks import check_planes, check_size

_one_at_a_time = threading.RLock()


def read_series(series: Series) -> Scan:
    """The slices as they are, each with its own rescale applied. Nothing is resampled."""
    series.check()
    frames, first = series.frames, series.frames[0]
    check_size((len(frames), *first.shape))
    check_planes(*first.shape)
    whole = all(frame.slope % 1 == 0 and frame.intercept % 1 == 0 for frame in frames)
    voxels = np.empty((len(frames), *first.shape), np.int16 if whole else np.float32)
    padding = series.padding
    has_text = False
    with discreet():
        for places in grouped(range(len(frames)), lambda place: frames[place].path):
            stored, burned_in = _stored_values(frames[places[0]].path)
            has_text |= burned_in
            for place in places:
                plane = _rescaled(stored[frames[place].index], frames[place], whole, padding)
                if voxels.dtype == np.int16 and not -(2**15) <= plane.min() <= plane.max() < 2**15:
                    voxels = voxels.astype(np.int32)
                voxels[place] = plane
    notes = [series.guess] if series.guess else []
    if series.left_out:
        notes.append(f"Files that are empty, or are not slices like the others, were left out: {len(series.left_out)}.")
    return Scan(voxels, series.lps_affine, padding, tuple(notes), series.files, series, has_text, series.left_out)


def _rescaled(stored: np.ndarray, frame: Frame, whole: bool, padding: tuple[float, float] | None) -> np.ndarray:
    """With the series' `padding`, where the slice's own rescale would give it another value."""
    plane: np.ndarray = stored.astype(np.int32 if whole else np.float64)
    if frame.slope != 1:
        plane *= plane.dtype.type(frame.slope)
    plane += plane.dtype.type(frame.intercept)
    if padding and frame.padding and frame.padding != padding:
        plane[(plane >= frame.padding[0]) & (plane <= frame.padding[1])] = padding[0]
    return plane


def _stored_values(path: Path) -> tuple[np.ndarray, bool]:
    """A file's (frames, rows, columns) before rescaling, and whether text is burnt into them."""
    try:
        dataset = open_dicom(path, pixels=True)
        if dataset.BitsAllocated <= 8:
            raise MarError(f"{path} has 8-bit values, as a windowed picture has. Give the original CT series.")
        syntax = dataset.file_meta.get("TransferSyntaxUID") or uid.ImplicitVRLittleEndian
        # pydicom withholds 12-bit lossy JPEG from GDCM, which goes by the stream itself and decodes it.
        dataset.file_meta.TransferSyntaxUID = uid.JPEGLossless if syntax == uid.JPEGExtended12Bit else syntax
        dataset.add_new("NumberOfFrames", "IS", frame_count(dataset))
        dataset.SamplesPerPixel, dataset.PhotometricInterpretation = 1, "MONOCHROME2"
        is_packed = dataset["PixelData"].is_undefined_length
        try:
            with _quiet() if is_packed else nullcontext():
                stored = pixel_array(dataset)
        except RuntimeError:
            raise MarError(
                f"{path} is damaged, or its compression ({syntax.name}) cannot be decoded. Export it uncompressed."
            ) from None
        return stored.reshape(-1, dataset.Rows, dataset.Columns), dataset.get("BurnedInAnnotation") == "YES"
    except (MarError, MemoryError, OSError):
        raise
    except Exception:  # pydicom raises whatever its parser runs into.
        raise damaged_error(path) from None


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the C libraries that decode, which print their own account of a failure."""
    with _one_at_a_time:
        original = os.dup(2)
        try:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), 2)
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
