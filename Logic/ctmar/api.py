"""The public calls: check a scan, find its metal and have the affected slices corrected."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from ctmar.errors import MarError
from ctmar.result import Result, cast_like
from ctmar.volume.axial import Volume
from ctmar.volume.calibration import Calibrate
from ctmar.volume.orientation import Orientation

if TYPE_CHECKING:
    from ctmar.engine import Engine

METHODS = ("graphmar", "marmamba", "nmar", "li")
NO_METAL = "No metal was found, so the output equals the input."
_CHUNK_PIXELS = 128 * 512 * 512

Progress = Callable[[int, int], None]

_idle_engines: dict[tuple[str, str], Engine] = {}


def find_metal(
    hu: ArrayLike,
    spacing: Sequence[float] = (1.0, 1.0, 1.0),
    *,
    direction: ArrayLike | None = None,
    metal_threshold: float | None = None,
    calibrate: Calibrate = True,
) -> np.ndarray:
    """The mask that `correct` would use, after the same checks. It does not need torch."""
    return Volume(hu, spacing, direction, calibrate, metal_threshold is None).metal(None, metal_threshold)


def correct(
    hu: ArrayLike,
    spacing: Sequence[float] = (1.0, 1.0, 1.0),
    method: str = "graphmar",
    *,
    direction: ArrayLike | None = None,
    weights: str | os.PathLike[str] | None = None,
    device: str = "auto",
    metal: ArrayLike | None = None,
    metal_threshold: float | None = None,
    calibrate: Calibrate = True,
    slices: Iterable[int] | None = None,
    progress: Progress | None = None,
) -> Result:
    """Reduce the metal artifacts of a CT scan. The input is left untouched.

    Args:
        hu: Hounsfield units, as (slices, rows, columns) or one slice.
        spacing: Voxel size in mm, along the array's axes.
        method: One of `METHODS`.
        direction: A 3×3 matrix whose column j is the unit vector in LPS of array axis j. The default is axial.
        weights: A file to use in place of the shipped weights.
        device: "auto" (CUDA when it is usable, else the CPU) or a torch device name.
        metal: A mask to use in place of the automatic one.
        metal_threshold: Take everything from this value up, on the input's own scale, as metal.
        calibrate: True calibrates CT that is not in HU and refuses other images. False takes the values as HU.
            A pair gives the values of air and soft tissue. The output always has the input's scale.
        slices: Correct only these indices along `axial_axis(direction)`. Metal is still found in the whole scan.
        progress: Called with (slices done, slices to do). An exception raised in it stops the run.
    """
    if method not in METHODS:
        raise MarError(f"There is no method {method!r}. Choose one of {', '.join(METHODS)}.")
    volume = Volume(hu, spacing, direction, calibrate, metal is None and metal_threshold is None)
    chosen = volume.chosen(slices)
    mask = volume.metal(metal, metal_threshold)
    has_metal = volume.orientation.view(mask).any(axis=(1, 2))
    with _engine(method, weights, device) as engine:
        if slices is None and volume.scale.is_hu and volume.orientation == Orientation.of(None):
            corrected, attention = engine.correct(volume.hu, volume.orientation.view(mask), progress)
        else:
            corrected, attention = _in_chunks(engine, volume, mask, np.flatnonzero(has_metal & chosen), progress)
        return Result(
            original=volume.original,
            corrected=corrected.reshape(mask.shape),
            metal=mask,
            attention=attention.reshape(mask.shape),
            method=engine.method,
            attention_name=engine.attention_name,
            weights=engine.weights_name,
            device=str(engine.device),
            notes=(*volume.notes, *engine.notes, *([] if has_metal.any() else [NO_METAL])),
            scale=volume.scale,
        )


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
    engine: Engine, volume: Volume, metal: np.ndarray, indices: np.ndarray, progress: Progress | None
) -> tuple[np.ndarray, np.ndarray]:
    """Correct some axial slices, and put them back in the input's layout and scale."""
    view = volume.orientation.view
    corrected, attention = volume.original.copy(), np.zeros(metal.shape, np.float32)
    count = max(1, _CHUNK_PIXELS // volume.hu[0].size)
    start = 0

    def report(done: int, _: int) -> None:
        if progress and (done or not start):
            progress(start + done, len(indices))

    for start in range(0, max(1, len(indices)), count):
        chunk = indices[start : start + count]
        before, mask = (np.ascontiguousarray(part[chunk]) for part in (volume.hu, view(metal)))
        after, view(attention)[chunk] = engine.correct(before, mask, report)
        if volume.scale.is_hu:
            view(corrected)[chunk] = after
            continue
        for index, old, new in zip(chunk, before, after):
            values = volume.axial[index] + (new.astype(np.float64) - old) * volume.scale.per_hu
            np.copyto(view(corrected)[index], cast_like(values, corrected.dtype), where=new != old)
    return corrected, attention
