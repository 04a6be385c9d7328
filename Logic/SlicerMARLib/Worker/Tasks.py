"""What the worker process can do. It imports neither Slicer nor Qt.

A task takes its job's folder, a function that reports events, and its request. Arrays are files in the folder.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import Arrays
import numpy as np

import ctmar
from ctmar.result import METAL
from ctmar.volume.calibration import find_scale
from ctmar.volume.scale import Scale

Report = Callable[..., None]


def _save(folder: Path, **arrays: np.ndarray | None) -> None:
    for name, array in arrays.items():
        if array is not None:
            list(Arrays.write(folder, name, array))


def _summary(metal: np.ndarray, axis: int, scale: Scale) -> dict[str, Any]:
    """The scale, how many slices hold metal, and the middle of the metal in the slice that holds most."""
    areas = np.array([np.count_nonzero(plane) for plane in np.moveaxis(metal, axis, 0)])
    summary = {"water": scale.water, "perHU": scale.per_hu, "metalSlices": int(np.count_nonzero(areas)), "focus": None}
    if areas.any():
        most = int(areas.argmax())
        summary["focus"] = np.insert(np.argwhere(np.moveaxis(metal, axis, 0)[most]).mean(axis=0), axis, most).tolist()
    return summary


def sample(folder: Path, report: Report) -> dict[str, Any]:
    from ctmar.phantom import make_phantom

    phantom = make_phantom()
    _save(folder, scan=phantom.corrupted)
    return {"spacing": phantom.spacing}


def findMetal(folder: Path, report: Report, options: dict[str, Any]) -> dict[str, Any]:
    scan, metal = Arrays.read(folder, "scan"), Arrays.read(folder, "metal")
    if metal is None:
        metal = ctmar.find_metal(scan, **options)
    axis = ctmar.axial_axis(options["direction"])
    scale, _notes = find_scale(np.moveaxis(scan, axis, 0), options["calibrate"], finding_metal=False)
    _save(folder, Labels=metal * np.uint8(METAL))
    return _summary(metal, axis, scale)


def describeDevice(folder: Path, report: Report, device: str) -> dict[str, Any]:
    from ctmar.devices import choose_device

    return {"device": choose_device(device)[1]}


def correct(
    folder: Path, report: Report, onlySlice: int | None, indexToBox: Any, options: dict[str, Any]
) -> dict[str, Any]:
    """The arrays are named by their roles in OutputNodes."""
    import torch

    from ctmar.segments.region import correct_region, inside_box

    device = describeDevice(folder, report, options["device"])["device"]
    report(device=device)
    scan, axis = Arrays.read(folder, "scan"), ctmar.axial_axis(options["direction"])
    try:
        result = correct_region(
            scan,
            None if indexToBox is None else inside_box(scan.shape, indexToBox),
            metal=Arrays.read(folder, "metal"),
            slices=None if onlySlice is None else [onlySlice],
            progress=lambda done, total: report(done=done, total=total),
            **options,
        )
    finally:
        torch.cuda.empty_cache()
    kept = (slice(None),) * axis + (slice(None) if onlySlice is None else slice(onlySlice, onlySlice + 1),)
    fields = {"Corrected": "corrected", "Attention": "attention", "Uncertainty": "uncertainty"}
    fields["MetalShare"] = "metal_share"
    cropped = {
        name: layer[kept] for name in (*fields.values(), "metal") if (layer := getattr(result, name)) is not None
    }
    result = replace(result, **cropped)
    _save(folder, Labels=result.labels, **{role: cropped.get(name) for role, name in fields.items()})
    return {
        "method": result.method,
        "network": result.network,
        "attentionName": result.attention_name,
        "weights": result.weights,
        "device": device if result.device != "cpu" or device.startswith("CPU") else "CPU.",
        "notes": result.notes,
        "scale": asdict(result.scale),
        "version": ctmar.__version__,
        **_summary(result.metal, axis, result.scale),
    }


def segment(folder: Path, report: Report, scale: dict[str, Any], affine: Any, **options: Any) -> dict[str, Any]:
    from ctmar.segments import bone

    metal = Arrays.read(folder, "layers") == METAL
    labels = bone.segment(Arrays.read(folder, "scan"), metal, scale=Scale(**scale), **options)
    _save(folder, labels=labels)
    return mesh(folder, report, affine)


def mesh(folder: Path, report: Report, affine: Any) -> dict[str, Any]:
    from ctmar.segments.surfaces import surfaces

    for kind, surface in surfaces(Arrays.read(folder, "labels"), affine, Arrays.read(folder, "share")).items():
        _save(folder, **{f"{kind.name} vertices": surface.vertices, f"{kind.name} faces": surface.faces})
    return {}


def exportDICOM(folder: Path, report: Report, options: dict[str, Any]) -> dict[str, Any]:
    from ctmar.files.dicom_export import export_series

    return {"names": [path.name for path in export_series(Arrays.read(folder, "scan"), **options)]}
