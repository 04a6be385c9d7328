"""The steps of finding the metal in a volume, and of correcting a volume or a sequence."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import slicer
from slicer.util import arrayFromVolume

from ctmar import MarError
from ctmar.volume.calibration import Calibrate
from SlicerMARLib.Nodes import Geometry, Segments, Sequences
from SlicerMARLib.Nodes.Colours import SOFT_TISSUE, colourLabels
from SlicerMARLib.Nodes.OutputNodes import ROLE, OutputNodes, addOutputNodes
from SlicerMARLib.Nodes.Volumes import LABEL_MAP, SCALAR, VolumeNode, addBeside, checksum, volumeOf
from SlicerMARLib.Steps import Steps
from SlicerMARLib.Translation import tr as _
from SlicerMARLib.Worker.Client import Worker
from SlicerMARLib.Worker.Run import Run

_VOLUME_ROLES = ("Corrected", "Attention", "Labels", "Uncertainty", "Unblended", "MetalShare")
_FRAME_ROLES = ("Corrected", "Labels", "Uncertainty")  # The others, for every frame, would double the memory.


@dataclass(frozen=True)
class FoundMetal:
    node: slicer.vtkMRMLLabelMapVolumeNode
    """For display only: it is not saved with the scene."""
    sliceCount: int
    focus: list[float] | None
    """The index of the middle of the metal, in the slice that holds most of it."""
    softTissueWindow: tuple[float, float]
    """Window and level on the scan's own scale."""


@dataclass(frozen=True)
class Options:
    """Those not described here are as in `ctmar.correct`."""

    method: str
    weights: str | os.PathLike[str] | None = None
    device: str = "auto"
    metal: np.ndarray | None = None
    """A mask, indexed as `slicer.util.arrayFromVolume` gives the scan."""
    metalThreshold: float | None = None
    metalSegment: tuple[Any, str] | None = None
    """A segmentation node, and the ID of its segment that holds the metal."""
    calibrate: Calibrate = True
    roi: slicer.vtkMRMLMarkupsROINode | None = None
    """Changes only the voxels inside this box. Metal outside it still counts."""
    onlySlice: int | None = None
    """Previews one axial slice. The outputs are then one slice thick."""

    def __post_init__(self) -> None:
        if sum(source is not None for source in (self.metal, self.metalThreshold, self.metalSegment)) > 1:
            raise MarError(_("The metal is given in more than one way. Give a mask, a threshold or a segment."))
        if self.metalSegment is not None:
            Segments.checkSegment(*self.metalSegment)

    @property
    def metalSource(self) -> str:
        if self.metal is not None or self.metalSegment is not None:
            return "mask"
        return "automatic" if self.metalThreshold is None else "threshold"


def _describe(node: VolumeNode, parent: Any, options: Options) -> Steps[tuple[dict[str, Any], dict[str, Any]]]:
    """The arrays and arguments that tell `ctmar` about a volume and its metal."""
    metal = None if options.metal is None else np.asarray(options.metal)
    if options.metalSegment is not None:
        metal = yield from Segments.segmentMask(node, parent, *options.metalSegment)
    arguments = {**Geometry.placement(node), "metal_threshold": options.metalThreshold, "calibrate": options.calibrate}
    del arguments["origin"]
    return {"scan": arrayFromVolume(node), "metal": metal}, arguments


def findMetal(run: Run[Any], worker: Worker, node: VolumeNode, options: Options) -> Steps[FoundMetal]:
    arrays, arguments = yield from _describe(node, node.GetParentTransformNode(), options)
    with run.job(worker) as job:
        found = yield from run.perform(job, "findMetal", arrays, options=arguments)
        labels = yield from volumeOf(job.array("Labels"), node, LABEL_MAP)
    labels.SetAttribute(ROLE, "FoundMetal")
    labels.HideFromEditorsOn()
    colourLabels(addBeside(node, labels, _("Metal found"), listed=False))
    for part in (labels, labels.GetDisplayNode()):
        part.SaveWithSceneOff()
    window, level = np.multiply(SOFT_TISSUE, found["perHU"])
    return FoundMetal(labels, found["metalSlices"], found["focus"], (window, level + found["water"]))


def _corrected(
    run: Run[Any], worker: Worker, node: VolumeNode, parent: Any, options: Options, roles: tuple[str, ...]
) -> Steps[tuple[dict[str, VolumeNode], dict[str, Any]]]:
    """The volumes of one correction, in no scene yet, and its record."""
    box = None if options.roi is None else Geometry.indexToBox(node, parent, options.roi)
    axis, onlySlice = Geometry.axialAxis(node), None if options.onlySlice is None else int(options.onlySlice)
    start, volumes = np.eye(3)[axis] * (onlySlice or 0), {}
    before = yield from checksum(arrayFromVolume(node), node)
    arrays, arguments = yield from _describe(node, parent, options)
    weights = options.weights and os.path.abspath(options.weights)
    arguments.update(method=options.method, weights=weights, device=options.device)
    with run.job(worker) as job:
        record = yield from run.perform(job, "correct", arrays, onlySlice=onlySlice, indexToBox=box, options=arguments)
        worker.warmFor.add(options.method)
        for role in roles:
            if (layer := job.array("Corrected" if role == "Unblended" else role)) is not None:
                volumes[role] = yield from volumeOf(layer, node, LABEL_MAP if role == "Labels" else SCALAR, start)
        del layer
    if (yield from checksum(arrayFromVolume(node), node)) != before:
        raise MarError(_("The input was edited during the run, so the result was dropped. Apply again."))
    if onlySlice is not None:
        original = arrayFromVolume(node).take([onlySlice], axis)
        volumes["Original"] = yield from volumeOf(original, node, SCALAR, start)
        before = yield from checksum(original, node)
    settings = {name: getattr(options, name) for name in ("metalThreshold", "calibrate", "device")}
    settings.update(metal=options.metalSource, roi=box, onlySlice=onlySlice)
    return volumes, {**record, "settings": settings, "checksum": before}


def correct(run: Run[Any], worker: Worker, node: VolumeNode, options: Options) -> Steps[OutputNodes]:
    volumes, record = yield from _corrected(run, worker, node, node.GetParentTransformNode(), options, _VOLUME_ROLES)
    return addOutputNodes(node, volumes, record)


def correctSequence(run: Run[Any], worker: Worker, sequence: Any, options: Options) -> Steps[OutputNodes]:
    """Each frame is corrected by itself. The outputs show one frame of new sequences, which play with the input."""
    proxy, frames = Sequences.proxyOf(sequence), Sequences.framesOf(sequence)
    parent, made, records = proxy.GetParentTransformNode() if proxy else None, {}, {}
    run.frames = len(frames)
    for run.frame, (value, frame) in enumerate(frames.items()):
        made[value], records[value] = yield from _corrected(run, worker, frame, parent, options, _FRAME_ROLES)
    shown = Sequences.shownIndexValue(sequence)
    proxies = {role: type(volume)() for role, volume in made[shown].items()}
    for role, node in proxies.items():
        node.CopyContent(made[shown][role], False)
    record = {**records[shown], "frames": len(frames), "notes": _notesByFrame(list(records.values()))}
    outputs = addOutputNodes(Sequences.proxyOf(sequence), proxies, record)
    for role, node in proxies.items():
        Sequences.addSequence(sequence, {value: volumes[role] for value, volumes in made.items()}, node)
    return outputs


def _notesByFrame(records: list[dict[str, Any]]) -> list[str]:
    frames: dict[str, list[str]] = {}
    for number, record in enumerate(records, 1):
        for note in record["notes"]:
            frames.setdefault(note, []).append(str(number))
    text = _("Frame {numbers}: {note}")
    return [
        note if len(numbers) == len(records) else text.format(numbers=", ".join(numbers), note=note)
        for note, numbers in frames.items()
    ]
