"""What the worker process can do. It imports neither Slicer nor Qt, and torch only to correct.

A task takes its job's folder, a function that reports events, and its request. Arrays are files in the folder.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import ctmar
from ctmar.result import METAL
from ctmar.volume.calibration import find_scale

Report = Callable[..., None]
BONE_BLUR_MM = 0.6
BLOOM_MM = 1.0
SMALLEST_BONE_MM3 = 100.0


def _load(folder: Path, name: str) -> Any:
    path = folder / f"{name}.npy"
    return np.load(path) if path.exists() else None


def _save(folder: Path, **arrays: np.ndarray) -> None:
    for name, array in arrays.items():
        np.save(folder / name, array)


def _metalSummary(metal: np.ndarray, axis: int) -> dict[str, Any]:
    """How many slices hold metal, and the IJK of the middle of the metal in the slice that holds most."""
    areas = np.array([np.count_nonzero(plane) for plane in np.moveaxis(metal, axis, 0)])
    if not areas.any():
        return {"metalSlices": 0, "focus": None}
    most = int(areas.argmax())
    focus = np.insert(np.argwhere(np.moveaxis(metal, axis, 0)[most]).mean(axis=0), axis, most)
    return {"metalSlices": int(np.count_nonzero(areas)), "focus": focus[::-1].tolist()}


def _insideBox(shape: tuple[int, ...], ijkToBox: list[list[float]]) -> np.ndarray:
    """The voxels that an affine map takes into the cube from -1 to 1."""
    inside = np.ones(shape, bool)
    j, i = np.ogrid[: shape[1], : shape[2]]
    for alongI, alongJ, alongK, offset in ijkToBox:
        plane = (alongI * i + alongJ * j + offset).astype(np.float32)
        for k in range(shape[0]):
            inside[k] &= np.abs(plane + np.float32(alongK * k)) <= 1
    return inside


def sample(folder: Path, report: Report) -> dict[str, Any]:
    from ctmar.phantom import make_phantom

    phantom = make_phantom()
    _save(folder, scan=phantom.corrupted)
    return {"spacing": phantom.spacing}


def findMetal(folder: Path, report: Report, axis: int, options: dict[str, Any]) -> dict[str, Any]:
    scan, metal = _load(folder, "scan"), _load(folder, "metal")
    if metal is None:
        metal = ctmar.find_metal(scan, **options)
    scale, _notes = find_scale(np.moveaxis(scan, axis, 0), options["calibrate"], finding_metal=False)
    _save(folder, labels=metal * np.uint8(METAL))
    return {"water": float(scale.water), "perHU": float(scale.per_hu), **_metalSummary(metal, axis)}


def describeDevice(folder: Path, report: Report, device: str) -> dict[str, Any]:
    from ctmar.devices import choose_device

    return {"device": choose_device(device)[1]}


def correct(
    folder: Path, report: Report, axis: int, onlySlice: int | None, ijkToBox: Any, options: dict[str, Any]
) -> dict[str, Any]:
    import torch

    device = describeDevice(folder, report, options["device"])["device"]
    report(device=device)
    scan = _load(folder, "scan")
    slices = None if onlySlice is None else [onlySlice]
    inside = None if ijkToBox is None else _insideBox(scan.shape, ijkToBox)
    if inside is not None:
        crossed = np.flatnonzero(np.moveaxis(inside, axis, 0).any(axis=(1, 2))).tolist()
        if not crossed:
            raise ctmar.MarError("The region lies outside the volume. Move it over the implant, or choose None.")
        slices = crossed if slices is None else slices
    try:
        result = ctmar.correct(
            scan,
            metal=_load(folder, "metal"),
            slices=slices,
            progress=lambda done, total: report(done=done, total=total),
            **options,
        )
    finally:
        torch.cuda.empty_cache()
    if inside is not None:
        outside = np.logical_not(inside, out=inside)
        np.copyto(result.corrected, scan, where=outside)
        np.copyto(result.attention, 0, where=outside)
    kept = (slice(None),) * axis + (slice(None) if onlySlice is None else slice(onlySlice, onlySlice + 1),)
    result = replace(
        result, corrected=result.corrected[kept], attention=result.attention[kept], metal=result.metal[kept]
    )
    _save(folder, corrected=result.corrected, attention=result.attention, labels=result.labels)
    return {
        "method": result.method,
        "attentionName": result.attention_name,
        "weights": result.weights,
        "device": device if result.device != "cpu" or device.startswith("CPU") else "CPU.",
        "notes": result.notes,
        "water": float(result.scale.water),
        "perHU": float(result.scale.per_hu),
        "version": ctmar.__version__,
        **_metalSummary(result.metal, axis),
    }


def segment(folder: Path, report: Report, spacing: list[float], threshold: float) -> dict[str, Any]:
    """1 for metal and 2 for bone: the lightly smoothed scan from `threshold` up, less metal's halo and specks."""
    from scipy import ndimage

    scan, metal, size = _load(folder, "scan"), _load(folder, "metal"), np.array(spacing)
    report(done=0, total=3)
    # Left bright, the metal would be smeared into a coat of false bone.
    halo = ndimage.maximum_filter(metal, 2 * np.rint(BLOOM_MM / size).astype(int) + 1)
    values = scan.astype(np.float32)
    np.minimum(values, threshold, out=values, where=halo)
    report(done=1, total=3)
    bone = (ndimage.gaussian_filter(values, BONE_BLUR_MM / size, output=values, truncate=2) > threshold) & ~metal
    del values, halo
    report(done=2, total=3)
    parts, count = ndimage.label(bone)
    # A thick slice counts as a thin one, or else a speck of noise in it would have the volume of a bone.
    kept = np.bincount(parts[bone], minlength=count + 1) * np.minimum(size, 3).prod() >= SMALLEST_BONE_MM3
    labels = np.stack([kept[plane] for plane in parts]) * np.uint8(2)
    labels[metal] = 1
    _save(folder, labels=labels)
    return {}
