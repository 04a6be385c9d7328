"""The nodes that show a correction."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import slicer
import slicer.util

from ctmar.names import TITLES
from ctmar.result import METAL, MILD, SEVERE, Result

SOFT_TISSUE_WINDOW_LEVEL = (400, 40)
LABELS = {
    0: ("Background", (0.0, 0.0, 0.0, 0.0)),
    MILD: ("Mild artifact", (1.0, 0.85, 0.2, 1.0)),
    SEVERE: ("Severe artifact", (0.9, 0.25, 0.1, 1.0)),
    METAL: ("Metal", (0.2, 0.6, 1.0, 1.0)),
}
_LABEL_COLOURS_MARK = "MetalArtifactReduction.LabelColours"


@dataclass(frozen=True)
class OutputNodes:
    """Three volumes, each with the input's geometry and parent transform."""

    corrected: slicer.vtkMRMLScalarVolumeNode
    attention: slicer.vtkMRMLScalarVolumeNode
    """Local size of the artifact: 0 is none and 1 is 200 HU or more."""
    labels: slicer.vtkMRMLLabelMapVolumeNode
    notes: tuple[str, ...]
    """Things the user should be told, such as that no metal was found."""


def addOutputNodes(inputNode: slicer.vtkMRMLScalarVolumeNode, result: Result) -> OutputNodes:
    """Add `result` to the scene of `inputNode`."""
    scene = inputNode.GetScene()
    name = f"{inputNode.GetName()} {TITLES[result.method]}"
    # All the voxels are copied before any node joins the scene, so running out of memory leaves the scene as it was.
    corrected = _volumeLike(inputNode, slicer.vtkMRMLScalarVolumeNode(), result.corrected)
    attention = _volumeLike(inputNode, slicer.vtkMRMLScalarVolumeNode(), result.attention)
    labels = _volumeLike(inputNode, slicer.vtkMRMLLabelMapVolumeNode(), result.labels)
    for node, nodeName in (
        (corrected, name),
        (attention, f"{name} attention ({result.attention_name})"),
        (labels, f"{name} labels"),
    ):
        node.SetName(scene.GenerateUniqueName(nodeName))
        scene.AddNode(node)
        node.SetAndObserveTransformNodeID(inputNode.GetTransformNodeID())
        node.CreateDefaultDisplayNodes()
    _setWindow(corrected, *_windowOf(inputNode))
    _setWindow(attention, 1, 0.5)
    labels.GetDisplayNode().SetAndObserveColorNodeID(_labelColours(scene).GetID())
    return OutputNodes(corrected, attention, labels, result.notes)


def _volumeLike(
    inputNode: slicer.vtkMRMLScalarVolumeNode, node: slicer.vtkMRMLScalarVolumeNode, voxels: np.ndarray
) -> slicer.vtkMRMLScalarVolumeNode:
    node.CopyOrientation(inputNode)
    slicer.util.updateVolumeFromArray(node, voxels)
    node.GetImageData().SetExtent(inputNode.GetImageData().GetExtent())
    return node


def _windowOf(node: slicer.vtkMRMLScalarVolumeNode) -> tuple[float, float]:
    """The window that the user chose. An automatic one is stretched by the metal until tissues look alike."""
    display = node.GetDisplayNode()
    if display is None or display.GetAutoWindowLevel():
        return SOFT_TISSUE_WINDOW_LEVEL
    return display.GetWindow(), display.GetLevel()


def _setWindow(node: slicer.vtkMRMLScalarVolumeNode, window: float, level: float) -> None:
    node.GetDisplayNode().AutoWindowLevelOff()
    node.GetDisplayNode().SetWindowLevel(window, level)


def _labelColours(scene: slicer.vtkMRMLScene) -> slicer.vtkMRMLColorTableNode:
    """The scene's one table of label names and colours, made on first use."""
    for index in range(scene.GetNumberOfNodesByClass("vtkMRMLColorTableNode")):
        table = scene.GetNthNodeByClass(index, "vtkMRMLColorTableNode")
        if table.GetAttribute(_LABEL_COLOURS_MARK):
            return table
    table = slicer.vtkMRMLColorTableNode()
    table.SetName("Metal artifact labels")
    table.SetAttribute(_LABEL_COLOURS_MARK, "1")
    table.SetTypeToUser()
    table.HideFromEditorsOff()  # Hidden nodes are left out of saved scenes.
    table.SetNumberOfColors(len(LABELS))
    for value, (name, colour) in LABELS.items():
        table.SetColor(value, name, *colour)
    return scene.AddNode(table)
