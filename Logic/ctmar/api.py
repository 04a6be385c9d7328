"""The public calls: check a scan, find its metal and have the affected slices corrected."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from ctmar.doubt import doubt_notes
from ctmar.errors import MarError
from ctmar.result import Result
from ctmar.volume.axial import AxialScan, place
from ctmar.volume.calibration import Calibrate

if TYPE_CHECKING:
    from ctmar.engine import Engine

METHODS = ("graphmar", "marmamba", "nmar", "li")
NO_METAL = "No metal was found, so the output equals the input."
_CHUNK_PIXELS = 128 * 512 * 512

Progress = Callable[[int, int], None]

_idle_engines: dict[tuple[str, str], Engine] = {}


def find_metal(
    hu: Any,
    spacing: Sequence[float] | None = None,
    *,
    direction: ArrayLike | None = None,
    metal_threshold: float | None = None,
    calibrate: Calibrate = True,
) -> np.ndarray:
    """The mask that `correct` would use, after the same checks."""
    volume = AxialScan(place(hu, spacing, direction, None), calibrate, metal_threshold is None)
    return _metal(volume, None, metal_threshold)[0]


def correct(
    hu: Any,
    spacing: Sequence[float] | None = None,
    method: str = "graphmar",
    *,
    direction: ArrayLike | None = None,
    origin: ArrayLike | None = None,
    weights: str | os.PathLike[str] | None = None,
    device: str = "auto",
    metal: Any = None,
    metal_threshold: float | None = None,
    calibrate: Calibrate = True,
    slices: Iterable[int] | None = None,
    progress: Progress | None = None,
) -> Result:
    """Reduce the metal artifacts of a CT scan. The input is left untouched.

    Args:
        hu: Hounsfield units, as (slices, rows, columns) or one slice. Or an image, which brings its own geometry:
            from SimpleITK, nibabel or `ctmar.files.read_scan`.
        spacing: Voxel size in mm, along the array's axes. The default is 1.
        method: One of `METHODS`.
        direction: A 3×3 matrix whose column j is the unit vector in LPS of array axis j. The default is axial.
        origin: The first voxel's centre in LPS, in mm. It only places surfaces.
        weights: A file to use in place of the shipped weights.
        device: "auto" (CUDA when it is usable, else the CPU) or a torch device name.
        metal: A mask to use in place of the automatic one: an array of the same shape, or an image.
        metal_threshold: Take everything from this value up, on the input's own scale, as metal.
        calibrate: True calibrates CT that is not in HU and refuses other images. False takes the values as HU.
            A pair gives the values of air and soft tissue. The output always has the input's scale.
        slices: Correct only these indices along `axial_axis(direction)`. Metal is still found in the whole scan.
        progress: Called with (slices done, slices to do). An exception raised in it stops the run.
    """
    if method not in METHODS:
        raise MarError(f"There is no method {method!r}. Choose one of {', '.join(METHODS)}.")
    volume = AxialScan(place(hu, spacing, direction, origin), calibrate, metal is None and metal_threshold is None)
    chosen = volume.chosen(slices)
    mask, share = _metal(volume, metal, metal_threshold)
    has_metal = volume.orientation.view(mask).any(axis=(1, 2))
    with _engine(method, weights, device) as engine:
        indices = np.flatnonzero(has_metal & chosen)
        corrected, attention, uncertainty = _in_chunks(engine, volume, mask, share is not None, indices, progress)
        notes = [*volume.notes, *engine.notes, *([] if has_metal.any() else [NO_METAL])]
        if uncertainty is not None:
            notes += doubt_notes(uncertainty, volume, indices)
        return Result(
            original=volume.original,
            corrected=corrected,
            metal=mask,
            attention=attention,
            method=engine.method,
            attention_name=engine.attention_name,
            weights=engine.weights_name,
            device=str(engine.device),
            notes=tuple(notes),
            scale=volume.scale,
            uncertainty=uncertainty,
            metal_share=share,
            lps_affine=volume.placed.lps_affine,
            network=engine.network,
            source=hu,
        )


def _metal(volume: AxialScan, mask: Any, threshold: float | None) -> tuple[np.ndarray, np.ndarray | None]:
    """The metal and, unless the user states it, each voxel's share of it. Both are laid out as the input is."""
    if (given := volume.given_metal(mask, threshold)) is not None:
        return given, None
    from ctmar.metal import HALF, metal_share

    share = volume.as_input(metal_share(volume.hu, volume.spacing[0]))
    return share >= HALF, share


@contextmanager
def _engine(method: str, weights: str | os.PathLike[str] | None, device: str) -> Iterator[Engine]:
    """An engine that no other thread is using. Only shipped weights are kept, because a user's file may change."""
    from ctmar.engine import Engine

    kept = _idle_engines.pop((method, device), None) if weights is None else None
    engine = kept or Engine(method, weights, device)
    settings = engine.device, engine.batch_pixels
    yield engine
    if weights is None and not engine.notes and settings == (engine.device, engine.batch_pixels):
        _idle_engines[method, device] = engine


def _in_chunks(
    engine: Engine, volume: AxialScan, metal: np.ndarray, outlined: bool, indices: np.ndarray, progress: Progress | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Correct some axial slices, and put them back in the input's layout and scale."""
    view = volume.orientation.view
    corrected, attention = volume.original.copy("K"), np.zeros(metal.shape, np.float32)
    uncertainty = np.zeros(metal.shape, np.float32) if engine.predicts_uncertainty else None
    count = max(1, _CHUNK_PIXELS // volume.hu[0].size)
    start = 0

    def report(done: int, _: int) -> None:
        if progress and (done or not start):
            progress(start + done, len(indices))

    for start in range(0, max(1, len(indices)), count):
        chunk = indices[start : start + count]
        before, mask = (np.ascontiguousarray(part[chunk]) for part in (volume.hu, view(metal)))
        after, view(attention)[chunk], doubt = engine.correct(before, mask, report, outlined)
        if uncertainty is not None:
            view(uncertainty)[chunk] = doubt
        volume.put_back(corrected, chunk, after)
    return corrected, attention, uncertainty
