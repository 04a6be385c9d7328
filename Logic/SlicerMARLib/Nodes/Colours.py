"""How the layers of a result are drawn."""

from __future__ import annotations

from typing import Any

import slicer

from ctmar.result import DOUBTFUL_HU, METAL, MILD, MILD_HU, SEVERE
from SlicerMARLib.Nodes.Volumes import VolumeNode, nodesOfClass
from SlicerMARLib.Translation import tr as _

SOFT_TISSUE, BONE = (400, 40), (1800, 400)
"""Window and level, in HU."""
_TABLE_MARK = "MetalArtifactReduction.LabelColours"


def setWindow(node: VolumeNode, window: float, level: float) -> None:
    node.CreateDefaultDisplayNodes()
    node.GetDisplayNode().AutoWindowLevelOff()
    node.GetDisplayNode().SetWindowLevel(window, level)


def hasOwnWindow(node: VolumeNode) -> bool:
    """Whether someone chose it. Metal stretches an automatic window until all tissues look alike."""
    return node.GetDisplayNode() is not None and not node.GetDisplayNode().GetAutoWindowLevel()


def colourUncertainty(node: VolumeNode) -> None:
    """Clear where the error would not even count as a mild artifact."""
    setWindow(node, 2 * DOUBTFUL_HU, DOUBTFUL_HU)
    display = node.GetDisplayNode()
    display.SetAndObserveColorNodeID("vtkMRMLColorTableNodeIron")
    display.SetThreshold(MILD_HU, 1e9)
    display.ApplyThresholdOn()


def colourLabels(node: Any) -> None:
    """Give a label map the scene's one table of names and colours, which is made on first use."""
    scene = node.GetScene()
    table = next((one for one in nodesOfClass(scene, "vtkMRMLColorTableNode") if one.GetAttribute(_TABLE_MARK)), None)
    if table is None:
        table = slicer.vtkMRMLColorTableNode()
        table.SetName(_("Metal artifact labels"))
        table.SetAttribute(_TABLE_MARK, "1")
        table.SetTypeToUser()
        table.HideFromEditorsOff()  # Hidden nodes are left out of saved scenes.
        table.SetNumberOfColors(4)
        table.SetColor(0, _("Background"), 0.0, 0.0, 0.0, 0.0)
        table.SetColor(MILD, _("Mild artifact"), 1.0, 0.85, 0.2, 1.0)
        table.SetColor(SEVERE, _("Severe artifact"), 0.9, 0.25, 0.1, 1.0)
        table.SetColor(METAL, _("Metal"), 0.2, 0.6, 1.0, 1.0)
        scene.AddNode(table)
    node.GetDisplayNode().SetAndObserveColorNodeID(table.GetID())
