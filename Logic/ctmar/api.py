"""The public call: check a scan, find its metal and have the affected slices corrected."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

import numpy as np

from ctmar.errors import MarError
from ctmar.result import Result

METHODS = ("graphmar", "marmamba", "nmar", "li")

Progress = Callable[[int, int], None]


def correct(
    hu: np.ndarray,
    spacing: Sequence[float] = (1.0, 1.0, 1.0),
    method: str = "graphmar",
    *,
    weights: str | os.PathLike[str] | None = None,
    device: str = "auto",
    metal: np.ndarray | None = None,
    metal_threshold: float | None = None,
    progress: Progress | None = None,
) -> Result:
    """Reduce the metal artifacts of a CT scan. The input is left untouched.

    Args:
        hu: Hounsfield units, as (slices, rows, columns) or one slice.
        spacing: Voxel size in mm, as (z, y, x).
        method: One of `METHODS`.
        weights: A file to use in place of the shipped weights.
        device: "auto" (CUDA when it is usable, else the CPU) or a torch device name.
        metal: A mask to use in place of the automatic one.
        metal_threshold: Take everything from this value up as metal, in place of the automatic mask.
        progress: Called with (slices done, slices to do). An exception raised in it stops the run.
    """
    from ctmar.engine import Engine
    from ctmar.metal import find_metal

    hu = np.asarray(hu)
    if method not in METHODS:
        raise MarError(f"There is no method {method!r}. Choose one of {', '.join(METHODS)}.")
    if hu.ndim not in (2, 3):
        raise MarError(f"A scan has 2 or 3 dimensions, but this one has {hu.ndim}. Pass one CT volume.")
    if metal is not None and np.shape(metal) != hu.shape:
        raise MarError(f"The metal mask has shape {np.shape(metal)}, but the scan has {hu.shape}. Resample the mask.")
    stack = hu.reshape(-1, *hu.shape[-2:])
    mask = find_metal(stack, spacing, metal_threshold) if metal is None else np.reshape(metal, stack.shape) != 0
    engine = Engine(method, weights, device)
    corrected, attention = engine.correct(stack, mask, progress)
    return Result(
        original=hu,
        corrected=corrected.reshape(hu.shape),
        metal=mask.reshape(hu.shape),
        attention=attention.reshape(hu.shape),
        method=engine.method,
        attention_name=engine.attention_name,
        weights=engine.weights_name,
        device=str(engine.device),
        notes=(*engine.notes, *([] if mask.any() else ["No metal was found, so the output equals the input."])),
    )
