"""From a volume node to its corrected nodes."""

from __future__ import annotations

import os
from collections.abc import Callable

import numpy as np
import slicer
import slicer.util

import ctmar
from ctmar.api import Progress
from SlicerMARLib.OutputNodes import OutputNodes, addOutputNodes


def checkInput(volumeNode: slicer.vtkMRMLScalarVolumeNode | None) -> None:
    """Refuse a node that cannot hold a CT scan."""
    if not isinstance(volumeNode, slicer.vtkMRMLScalarVolumeNode):
        raise ctmar.MarError("The input is not a scalar volume. Choose a CT volume.")
    name, image = volumeNode.GetName(), volumeNode.GetImageData()
    if volumeNode.IsA("vtkMRMLLabelMapVolumeNode"):
        raise ctmar.MarError(f"{name} is a label map. Choose a CT volume.")
    if image is None or image.GetPointData().GetScalars() is None or image.GetNumberOfPoints() == 0:
        raise ctmar.MarError(f"{name} holds no image. Load a CT volume and choose it.")
    if volumeNode.IsA("vtkMRMLTensorVolumeNode") or image.GetNumberOfScalarComponents() > 1:
        raise ctmar.MarError(f"{name} has several values per voxel, as colour does. Choose a CT volume.")
    if volumeNode.GetScene() is None:
        raise ctmar.MarError(f"{name} is not in a scene. Add it to the scene first.")


class MARLogic:
    """What both modules do. They differ only in `method`."""

    method: str

    def __init__(self, correct: Callable[..., ctmar.Result] = ctmar.correct) -> None:
        """`correct` does the work on arrays, and is called as `ctmar.correct` is."""
        self._correct = correct

    def process(
        self,
        volumeNode: slicer.vtkMRMLScalarVolumeNode,
        *,
        method: str | None = None,
        weights: str | os.PathLike[str] | None = None,
        device: str = "auto",
        metal: np.ndarray | None = None,
        metalThreshold: float | None = None,
        progress: Progress | None = None,
    ) -> OutputNodes:
        """Correct a CT volume and add the outputs to its scene. It blocks, and on an error it adds nothing.

        The options are those of `ctmar.correct`. `metal` is indexed as `slicer.util.arrayFromVolume(volumeNode)` is,
        and `method` runs another method, such as "nmar", in place of this logic's own.
        """
        checkInput(volumeNode)
        result = self._correct(
            slicer.util.arrayFromVolume(volumeNode),
            volumeNode.GetSpacing()[::-1],
            method or self.method,
            weights=weights,
            device=device,
            metal=metal,
            metal_threshold=metalThreshold,
            progress=progress,
        )
        return addOutputNodes(volumeNode, result)


class GraphMARLogic(MARLogic):
    method = "graphmar"


class MARMambaLogic(MARLogic):
    method = "marmamba"
