"""From a volume node to its corrected nodes. Each job has a call that blocks, and a `start` one that returns a Run."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import slicer
import slicer.util

from ctmar import MarError
from ctmar.api import Progress
from ctmar.result import METAL
from ctmar.volume.calibration import Calibrate
from SlicerMARLib.Nodes import Volumes
from SlicerMARLib.Nodes.Blender import Blender
from SlicerMARLib.Nodes.OutputNodes import PREFIX, SOFT_TISSUE, OutputNodes, addOutputNodes, colourLabels, setWindow
from SlicerMARLib.Nodes.Segments import BONE_HU, addSegmentation
from SlicerMARLib.Nodes.Volumes import Volume, volumeLike
from SlicerMARLib.Translation import tr as _
from SlicerMARLib.Worker import Installer
from SlicerMARLib.Worker.Client import Job, Worker, sharedWorker
from SlicerMARLib.Worker.Run import Cancelled, Run, Steps

FilePath = str | os.PathLike[str]
Segment = tuple[Any, str]
"""A segmentation node and the ID of one of its segments."""
SCALAR, LABEL_MAP = "vtkMRMLScalarVolumeNode", "vtkMRMLLabelMapVolumeNode"


@dataclass(frozen=True)
class FoundMetal:
    node: slicer.vtkMRMLLabelMapVolumeNode
    """For display only: it is not saved with the scene."""
    sliceCount: int
    focus: list[float] | None
    """The (column, row, slice) of the metal in the slice that holds most of it."""
    softTissueWindow: tuple[float, float]
    """Window and level on the scan's own scale."""


class MARLogic:
    """What both modules do. They differ only in `method`."""

    method: str

    def __init__(self, worker: Worker = sharedWorker) -> None:
        self.worker = worker

    def process(self, volumeNode: Volume, *, progress: Progress | None = None, **options: Any) -> OutputNodes:
        """Correct a CT volume and add the outputs to its scene. It blocks, and on an error it adds nothing.

        The options are those of `start`. `progress` is called with (slices done, slices to do).
        """
        Volumes.checkInput(volumeNode)
        if not Installer.isReady():
            plan = Installer.makePlan()
            if not hasattr(slicer, "app") or not slicer.util.confirmOkCancelDisplay(plan.question):
                raise Cancelled(_("Python packages are missing. Call installPackages() on this logic first."))
            self.startInstall(plan).wait()
        return self.start(volumeNode, **options).wait(progress)

    def start(
        self,
        volumeNode: Volume,
        *,
        method: str | None = None,
        weights: FilePath | None = None,
        device: str = "auto",
        metal: np.ndarray | None = None,
        metalThreshold: float | None = None,
        metalSegment: Segment | None = None,
        calibrate: Calibrate = True,
        roi: slicer.vtkMRMLMarkupsROINode | None = None,
        onlySlice: int | None = None,
    ) -> Run[OutputNodes]:
        """Begin a correction. Options not listed here are those of `ctmar.correct`.

        Args:
            method: Runs another method, such as "nmar", in place of this logic's own.
            metal: A mask, indexed as `slicer.util.arrayFromVolume(volumeNode)` is.
            metalSegment: Takes the metal from a segment.
            roi: Changes only the voxels inside this box. Metal outside it still counts.
            onlySlice: Previews one axial slice. The outputs are then one slice thick.
        """
        arrays, options = _describe(volumeNode, metal, metalThreshold, metalSegment, calibrate)
        options.update(method=method or self.method, weights=weights and os.path.abspath(weights), device=device)
        axis, box = Volumes.axialAxis(volumeNode), None if roi is None else Volumes.indexToBox(volumeNode, roi)
        onlySlice = None if onlySlice is None else int(onlySlice)
        settings = {
            "metal": "mask" if arrays["metal"] is not None else "automatic" if metalThreshold is None else "threshold",
            "metalThreshold": metalThreshold,
            "calibrate": calibrate,
            "device": device,
            "roi": box,
            "onlySlice": onlySlice,
        }

        def steps(run: Run[OutputNodes]) -> Steps[OutputNodes]:
            before = Volumes.fingerprint(slicer.util.arrayFromVolume(volumeNode))
            request = {"axis": axis, "onlySlice": onlySlice, "ijkToBox": box, "options": options}
            start, volumes = [0, 0, 0], {}
            start[2 - axis] = onlySlice or 0
            with run.owning(self._submit("correct", volumeNode, arrays, **request)) as job:
                record = yield from run.follow(job)
                for role, className, name in (
                    ("Corrected", SCALAR, "corrected"),
                    ("Unblended", SCALAR, "corrected"),
                    ("Attention", SCALAR, "attention"),
                    ("Labels", LABEL_MAP, "labels"),
                ):
                    volumes[role] = volumeLike(volumeNode, className, job.array(name), start)
                    yield
            original = slicer.util.arrayFromVolume(volumeNode)
            if Volumes.fingerprint(original) != before:
                raise MarError(_("The input was edited during the run, so the result was dropped. Apply again."))
            if onlySlice is not None:
                original = original.take([onlySlice], axis)
                volumes["Original"], before = (
                    volumeLike(volumeNode, SCALAR, original, start),
                    Volumes.fingerprint(original),
                )
            return addOutputNodes(volumeNode, volumes, {**record, "settings": settings, "fingerprint": before})

        return Run(steps, _present(volumeNode))

    def findMetal(self, volumeNode: Volume, **options: Any) -> FoundMetal:
        """Add a label map of the metal that `process` would use. It needs no torch."""
        return self.startFindMetal(volumeNode, **options).wait()

    def startFindMetal(
        self,
        volumeNode: Volume,
        *,
        metalThreshold: float | None = None,
        metalSegment: Segment | None = None,
        calibrate: Calibrate = True,
    ) -> Run[FoundMetal]:
        arrays, options = _describe(volumeNode, None, metalThreshold, metalSegment, calibrate)
        axis = Volumes.axialAxis(volumeNode)

        def steps(run: Run[FoundMetal]) -> Steps[FoundMetal]:
            with run.owning(self._submit("findMetal", volumeNode, arrays, axis=axis, options=options)) as job:
                found = yield from run.follow(job)
                node = volumeLike(volumeNode, LABEL_MAP, job.array("labels"))
            node.SetAttribute(PREFIX + "Role", "FoundMetal")
            node.HideFromEditorsOn()
            colourLabels(Volumes.addBeside(volumeNode, node, _("Metal found"), listed=False))
            for part in (node, node.GetDisplayNode()):
                part.SaveWithSceneOff()
            window, level = np.multiply(SOFT_TISSUE, found["perHU"])
            return FoundMetal(node, found["metalSlices"], found["focus"], (window, level + found["water"]))

        return Run(steps, _present(volumeNode))

    def blend(self, outputs: OutputNodes, threshold: float = 0.5, tau: float = 1.0) -> None:
        """Show the full correction where attention exceeds `threshold`, and the share `tau` of it elsewhere."""
        blender = Blender(outputs)
        blender.start(threshold, tau)
        blender.finish()

    def difference(self, outputs: OutputNodes) -> Volume:
        """The volume of corrected minus input."""
        return Blender(outputs).addDifference()

    def segment(self, outputs: OutputNodes, boneThreshold: float = BONE_HU) -> slicer.vtkMRMLSegmentationNode:
        """Add a segmentation with Metal and Bone, from the corrected volume as it is blended now."""
        return self.startSegment(outputs, boneThreshold).wait()

    def startSegment(self, outputs: OutputNodes, boneThreshold: float = BONE_HU) -> Run[Any]:
        if outputs.labels is None:
            raise MarError(_("The labels of this result were deleted. Apply again."))
        corrected = outputs.corrected
        arrays = {"metal": slicer.util.arrayFromVolume(outputs.labels) == METAL}
        request = {"spacing": corrected.GetSpacing()[::-1], "threshold": outputs.stored(boneThreshold)}

        def steps(run: Run[Any]) -> Steps[Any]:
            with run.owning(self._submit("segment", corrected, arrays, **request)) as job:
                yield from run.follow(job)
                labels = np.array(job.array("labels"))
            return addSegmentation(outputs, labels)

        return Run(steps, _present(corrected))

    def exportDICOM(
        self, outputs: OutputNodes, folder: FilePath, sourceFiles: Sequence[FilePath] | None = None
    ) -> list[Path]:
        """Write the corrected volume into a new or empty folder, as a series derived from the input's.

        The input's files are found in Slicer's DICOM database unless `sourceFiles` names them. An input that did
        not come from DICOM, or an empty list, gives a new study and a made-up patient ID.
        """
        from ctmar.files.dicom_export import export_series

        node = outputs.corrected
        if outputs.isPreview:
            raise MarError(_("A preview holds one slice. Apply to the whole volume, and export that."))
        return export_series(
            slicer.util.arrayFromVolume(node),
            node.GetSpacing()[::-1],
            Volumes.direction(node),
            Volumes.indexToRAS(node)[:3, 3] * [-1, -1, 1],
            Volumes.dicomFiles(outputs.input) if sourceFiles is None else sourceFiles,
            folder,
            outputs.record["method"],
        )

    def loadSample(self) -> Volume:
        """Add the built-in phantom: a drawn pelvis and spine, with hip implants and screws."""
        return self.startSample().wait()

    def startSample(self) -> Run[Volume]:
        def steps(run: Run[Volume]) -> Steps[Volume]:
            with run.owning(self.worker.submit("sample")) as job:
                z, y, x = (yield from run.follow(job))["spacing"]
                voxels = np.array(job.array("scan"))
            name = slicer.mrmlScene.GenerateUniqueName("MetalPhantom")
            node = slicer.util.addVolumeFromArray(voxels, np.diag([-x, -y, z, 1.0]), name)
            setWindow(node, *SOFT_TISSUE)
            return node

        return Run(steps)

    def startDescribeDevice(self, device: str = "auto") -> Run[str]:
        """The result says which device a run would use, and why."""

        def steps(run: Run[str]) -> Steps[str]:
            with run.owning(self.worker.submit("describeDevice", device=device)) as job:
                return (yield from run.follow(job))["device"]

        return Run(steps)

    def installPackages(self, wheels: FilePath | None = None) -> None:
        """Install, or install afresh, what the networks need: from PyPI, or from a folder of wheels."""
        self.startInstall(Installer.makePlan(os.fspath(wheels) if wheels else None)).wait()

    def startInstall(self, plan: Installer.Plan) -> Run[None]:
        return Run(lambda run: Installer.install(run, self.worker, plan))

    def _submit(self, task: str, volumeNode: Volume, arrays: dict[str, Any], **request: Any) -> Job:
        return self.worker.submit(task, {"scan": slicer.util.arrayFromVolume(volumeNode), **arrays}, **request)


def _describe(
    node: Volume, metal: np.ndarray | None, threshold: float | None, segment: Segment | None, calibrate: Calibrate
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arrays and options that tell `ctmar` about a volume and its metal."""
    Volumes.checkInput(node)
    if sum(source is not None for source in (metal, threshold, segment)) > 1:
        raise MarError(_("The metal is given in more than one way. Give a mask, a threshold or a segment."))
    options = {
        "spacing": node.GetSpacing()[::-1],
        "direction": Volumes.direction(node).tolist(),
        "metal_threshold": threshold,
        "calibrate": calibrate,
    }
    return {"metal": metal if segment is None else Volumes.segmentMask(node, *segment)}, options


def _present(node: Volume) -> Callable[[], bool]:
    return lambda: Volumes.inScene(node) and Volumes.hasVoxels(node)


class GraphMARLogic(MARLogic):
    method = "graphmar"


class MARMambaLogic(MARLogic):
    method = "marmamba"
