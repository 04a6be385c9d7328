"""The steps of segmenting a result into metal and bone, and of saving both as models."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from slicer.util import arrayFromVolume

from ctmar import MarError
from ctmar.files.stl import save_models
from ctmar.segments import SEGMENTS
from ctmar.volume.orientation import SWAP_RAS_LPS
from SlicerMARLib.Nodes import Geometry, Segments
from SlicerMARLib.Nodes.Blender import Blender
from SlicerMARLib.Nodes.OutputNodes import OutputNodes
from SlicerMARLib.Nodes.Segments import Surface
from SlicerMARLib.Nodes.Volumes import LABEL_MAP, checksum, isUsable, volumeOf
from SlicerMARLib.Steps import WORKING, Steps
from SlicerMARLib.Translation import tr as _
from SlicerMARLib.Worker.Client import Worker, WorkerJob
from SlicerMARLib.Worker.Run import Run


def _layer(outputs: OutputNodes, role: str) -> np.ndarray | None:
    """The voxels of a part of the result, unless it was deleted or resampled."""
    node = outputs.part(role)
    fits = isUsable(node) and arrayFromVolume(node).shape == arrayFromVolume(outputs.corrected).shape
    return arrayFromVolume(node) if fits else None


def _meshes(job: WorkerJob) -> list[Surface]:
    return [
        Surface(*(np.array(job.array(f"{kind.name} {part}")) for part in ("vertices", "faces"))) for kind in SEGMENTS
    ]


def segment(run: Run[Any], worker: Worker, outputs: OutputNodes, boneThreshold: float, update: bool) -> Steps[Any]:
    """With `update`, the result's segmentation is made anew. If the user has edited it, the result is None."""
    Blender.settle(outputs)
    if update and outputs.segmentation and (yield from Segments.isEdited(outputs)):
        return None
    volume, record, place = outputs.corrected, outputs.record, Geometry.placement(outputs.corrected)
    arrays = {"scan": arrayFromVolume(volume), "layers": _layer(outputs, "Labels")}
    if arrays["layers"] is None:
        raise MarError(_("The labels of this result were deleted or resampled. Apply again."))
    with run.job(worker) as job:
        yield from run.perform(
            job,
            "segment",
            {**arrays, "share": _layer(outputs, "MetalShare")},
            scale={"water": record["water"], "per_hu": record["perHU"], **record.get("scale", {})},
            affine=Geometry.indexToRAS(volume).tolist(),
            spacing=place["spacing"],
            direction=place["direction"],
            bone_threshold=boneThreshold,
        )
        labels = yield from volumeOf(job.array("labels"), volume, LABEL_MAP)
        meshes = _meshes(job)
    made = yield from checksum(arrayFromVolume(labels), volume)
    earlier = outputs.segmentation if update else None
    if earlier and (yield from Segments.isEdited(outputs)):  # While the worker was busy.
        return None
    return Segments.setSegments(outputs, earlier, labels, meshes, made)


def saveModels(run: Run[Any], worker: Worker, outputs: OutputNodes, folder: Path, overwrite: bool) -> Steps[list[Path]]:
    """Write the result's segmentation as it is now, where it lies in the world."""
    if outputs.segmentation is None:
        raise MarError(_("This result has no segmentation. Segment it first."))
    volume = outputs.corrected
    arrays = {"labels": (yield from Segments.labelsOf(outputs)), "share": _layer(outputs, "MetalShare")}
    with run.job(worker) as job:
        yield from run.perform(job, "mesh", arrays, affine=Geometry.indexToRAS(volume).tolist())
        meshes = _meshes(job)
    placed: dict[Any, Any] = {}
    for kind, mesh in zip(SEGMENTS, meshes):
        placed[kind] = _inWorldLPS(mesh, volume.GetParentTransformNode())
        yield WORKING
    return save_models(folder, placed, overwrite)


def _inWorldLPS(mesh: Surface, parent: Any) -> Surface:
    if not len(mesh.faces):
        return mesh
    probe = Geometry.moved(mesh.vertices[0] + np.eye(4, 3), parent, None)
    mirrors = np.linalg.det(probe[:3] - probe[3]) < 0
    vertices = Geometry.applied(SWAP_RAS_LPS, Geometry.moved(mesh.vertices, parent, None))
    return Surface(vertices.astype(np.float32), mesh.faces[:, ::-1] if mirrors else mesh.faces)
