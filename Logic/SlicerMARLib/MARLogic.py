"""From a volume node to its corrected nodes. Each job has a call that blocks, and a `start` one that returns a Run."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import slicer
import slicer.util

from ctmar import MarError
from ctmar.api import Progress
from ctmar.segments import BONE_HU
from SlicerMARLib import Correction, Export, Models
from SlicerMARLib.Correction import FoundMetal, Options
from SlicerMARLib.Nodes import Sequences
from SlicerMARLib.Nodes.Blender import Blender
from SlicerMARLib.Nodes.Colours import SOFT_TISSUE, setWindow
from SlicerMARLib.Nodes.OutputNodes import OutputNodes
from SlicerMARLib.Nodes.Volumes import VolumeNode, checkInput, inScene, isUsable
from SlicerMARLib.Steps import Steps, atOnce
from SlicerMARLib.Translation import tr as _
from SlicerMARLib.Worker import Installer, Plan
from SlicerMARLib.Worker.Client import Worker, sharedWorker
from SlicerMARLib.Worker.Run import Cancelled, Run

FilePath = str | os.PathLike[str]


class MARLogic:
    """What both modules do. They differ only in `method`."""

    method: str

    def __init__(self, worker: Worker = sharedWorker) -> None:
        self.worker = worker

    def process(self, volumeNode: Any, *, progress: Progress | None = None, **options: Any) -> OutputNodes:
        """Correct a CT volume, or a sequence of them, and add the outputs to its scene. On an error it adds nothing.

        The options are those of `Correction.Options`. `progress` is called with (slices done, slices to do).
        """
        return self._withPackages(self.start(volumeNode, **options)).wait(progress)

    def start(self, volumeNode: Any, *, method: str | None = None, **options: Any) -> Run[OutputNodes]:
        """Begin a correction. `method` runs another, such as "nmar", in place of this logic's own."""
        chosen = Options(method or self.method, **options)
        if sequence := Sequences.sequenceOf(volumeNode):
            Sequences.framesOf(sequence)
            if chosen.onlySlice is not None:
                raise MarError(_("A sequence has no preview. Preview the volume that shows one of its frames."))
            return self._run(Correction.correctSequence, lambda: inScene(sequence), sequence, chosen)
        checkInput(volumeNode)
        return self._run(Correction.correct, lambda: isUsable(volumeNode), volumeNode, chosen)

    def findMetal(self, volumeNode: VolumeNode, **options: Any) -> FoundMetal:
        """Add a label map of the metal that `process` would use."""
        run = self.startFindMetal(volumeNode, **options)
        return (self._withPackages(run) if self.outlinesMetal(**options) else run).wait()

    def startFindMetal(self, volumeNode: VolumeNode, **options: Any) -> Run[FoundMetal]:
        checkInput(volumeNode)
        chosen = Options(self.method, **options)
        return self._run(Correction.findMetal, lambda: isUsable(volumeNode), volumeNode, chosen)

    def outlinesMetal(self, **options: Any) -> bool:
        """Whether, with these options, finding the metal takes a network and so the installed packages."""
        return Options(self.method, **options).metalSource == "automatic"

    def blend(self, outputs: OutputNodes, threshold: float = 0.5, tau: float = 1.0) -> None:
        """Show the full correction where attention exceeds `threshold`, and the share `tau` of it elsewhere."""
        blender = Blender(outputs)
        blender.start(threshold, tau)
        blender.finish()

    def difference(self, outputs: OutputNodes) -> VolumeNode:
        """The volume of corrected minus input."""
        return atOnce(Blender(outputs).addDifference())

    def segment(self, outputs: OutputNodes, boneThreshold: float = BONE_HU) -> slicer.vtkMRMLSegmentationNode:
        """Add a segmentation with Metal and Bone, and their surfaces, from the corrected volume as it is now."""
        return self._withPackages(self.startSegment(outputs, boneThreshold)).wait()

    def startSegment(self, outputs: OutputNodes, boneThreshold: float = BONE_HU, update: bool = False) -> Run[Any]:
        """With `update` the result's segmentation is reused. One that the user has edited stays, and gives None."""
        return self._run(Models.segment, lambda: isUsable(outputs.corrected), outputs, boneThreshold, update)

    def saveModels(self, outputs: OutputNodes, folder: FilePath, overwrite: bool = False) -> list[Path]:
        """Write metal.stl and bone.stl, in LPS, from the result's latest segmentation with any edits of it."""
        return self._withPackages(self.startSaveModels(outputs, folder, overwrite)).wait()

    def startSaveModels(self, outputs: OutputNodes, folder: FilePath, overwrite: bool = False) -> Run[list[Path]]:
        return self._run(Models.saveModels, lambda: isUsable(outputs.corrected), outputs, Path(folder), overwrite)

    def exportDICOM(
        self, outputs: OutputNodes, folder: FilePath, sourceFiles: Sequence[FilePath] | None = None
    ) -> list[Path]:
        """Write the corrected volume into a new or empty folder, as a series derived from the input's.

        The input's files are looked up unless `sourceFiles` names them. Without any, the series gets a new study and
        a made-up patient ID. That gives a warning, unless `sourceFiles` asks for it by being empty.
        """
        sources = Export.dicomFiles(outputs.input) if sourceFiles is None else sourceFiles
        if sourceFiles is None and not sources:
            warnings.warn(Export.noPatientWarning(), stacklevel=2)
        return self.startExportDICOM(outputs, folder, sources).wait()

    def startExportDICOM(
        self, outputs: OutputNodes, folder: FilePath, sourceFiles: Sequence[FilePath]
    ) -> Run[list[Path]]:
        sources = [Path(path) for path in sourceFiles]
        return self._run(Export.exportDICOM, lambda: isUsable(outputs.corrected), outputs, Path(folder), sources)

    def loadSample(self) -> VolumeNode:
        """Add the built-in phantom: a drawn pelvis and spine, with hip implants and screws."""
        return self.startSample().wait()

    def startSample(self) -> Run[VolumeNode]:
        def steps(run: Run[VolumeNode]) -> Steps[VolumeNode]:
            with run.job(self.worker) as job:
                z, y, x = (yield from run.perform(job, "sample"))["spacing"]
                voxels = np.array(job.array("scan"))
            name = slicer.mrmlScene.GenerateUniqueName("MetalPhantom")
            node = slicer.util.addVolumeFromArray(voxels, np.diag([-x, -y, z, 1.0]), name)
            setWindow(node, *SOFT_TISSUE)
            return node

        return Run(steps)

    def startDescribeDevice(self, device: str = "auto") -> Run[str]:
        """The result says which device and back end a run would use, and why."""

        def steps(run: Run[str]) -> Steps[str]:
            with run.job(self.worker) as job:
                return (yield from run.perform(job, "describeDevice", device=device))["device"]

        return Run(steps)

    def installPackages(self, wheels: FilePath | None = None) -> None:
        """Install, or install afresh, what the networks need: from the internet, or from a folder of wheels."""
        self.startInstall(Plan.makePlan(os.fspath(wheels) if wheels else None)).wait()

    def startInstall(self, plan: Plan.Plan, confirm: Installer.Confirm = lambda question: False) -> Run[None]:
        return Run(lambda run: Installer.install(run, self.worker, plan, confirm))

    def _run(self, steps: Callable[..., Steps[Any]], stillWanted: Callable[[], bool], *arguments: Any) -> Run[Any]:
        return Run(lambda run: steps(run, self.worker, *arguments), stillWanted)

    def _withPackages(self, run: Run[Any]) -> Run[Any]:
        """`run`, which has not been polled yet, once the packages are there."""
        if not Plan.isReady():
            plan = Plan.makePlan()
            if not hasattr(slicer, "app") or not slicer.util.confirmOkCancelDisplay(plan.question):
                raise Cancelled(_("Python packages are missing. Call installPackages() on this logic first."))
            self.startInstall(plan, slicer.util.confirmOkCancelDisplay).wait()
        return run


class GraphMARLogic(MARLogic):
    method = "graphmar"


class MARMambaLogic(MARLogic):
    method = "marmamba"
