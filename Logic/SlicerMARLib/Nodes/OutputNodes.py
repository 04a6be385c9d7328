"""The nodes that hold a correction. All that is known about it is stored on them, so it survives saving."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import slicer

from ctmar import MarError
from ctmar.names import TITLES
from ctmar.result import METAL, MILD, SEVERE
from SlicerMARLib.Nodes.Volumes import Volume, addBeside, inScene, nodesOfClass, removeNode
from SlicerMARLib.Translation import tr as _

FORMAT_VERSION = 1
PREFIX = "MetalArtifactReduction."
SOFT_TISSUE, BONE = (400, 40), (1800, 400)
"""Window and level, in HU."""


@dataclass(frozen=True)
class OutputNodes:
    """A corrected volume and the nodes it refers to. Any that the user has deleted is None."""

    corrected: Volume

    @classmethod
    def of(cls, node: Volume | None) -> OutputNodes | None:
        """The outputs that a corrected volume belongs to, as after reopening a scene. None for any other node."""
        if node is None or not inScene(node) or node.GetAttribute(PREFIX + "Role") != "Corrected":
            return None
        if int(node.GetAttribute(PREFIX + "Format")) > FORMAT_VERSION:
            raise MarError(_("This result was saved by a newer version of the extension. Update the extension."))
        return cls(node)

    def part(self, role: str) -> Any:
        return self.corrected.GetNodeReference(PREFIX + role)

    def attach(self, role: str, node: Any) -> None:
        """Refer to a node that was made from this result, and record on it how."""
        self.corrected.SetNodeReferenceID(PREFIX + role, node.GetID())
        node.SetAttribute(PREFIX + "Role", role)
        for name in ("Format", "Method", "Weights", "Record"):
            node.SetAttribute(PREFIX + name, self.corrected.GetAttribute(PREFIX + name))

    @property
    def input(self) -> Volume:
        return self.part("Input")

    @property
    def original(self) -> Volume:
        """What blending starts from: the input or, for a preview, a copy of its one slice."""
        return self.part("Original") or self.input

    @property
    def unblended(self) -> Volume:
        """The full correction, which the Data module does not list."""
        return self.part("Unblended")

    @property
    def attention(self) -> Volume:
        """Local size of the artifact: 0 is none and 1 is 200 HU or more."""
        return self.part("Attention")

    @property
    def labels(self) -> slicer.vtkMRMLLabelMapVolumeNode:
        return self.part("Labels")

    @property
    def difference(self) -> Volume:
        """Corrected minus input, once it has been asked for."""
        return self.part("Difference")

    @property
    def record(self) -> dict[str, Any]:
        """The method, weights, device and settings that made the result."""
        return json.loads(self.corrected.GetAttribute(PREFIX + "Record"))

    @property
    def isPreview(self) -> bool:
        return self.record["settings"]["onlySlice"] is not None

    @property
    def notes(self) -> tuple[str, ...]:
        """Things the user should be told, such as that no metal was found."""
        return tuple(self.record["notes"])

    @property
    def blend(self) -> tuple[float, float]:
        """The attention threshold and tau that `corrected` shows."""
        threshold, tau = (float(self.corrected.GetAttribute(PREFIX + name)) for name in ("Threshold", "Tau"))
        return threshold, tau

    def recordBlend(self, threshold: float, tau: float) -> None:
        self.corrected.SetAttribute(PREFIX + "Threshold", str(threshold))
        self.corrected.SetAttribute(PREFIX + "Tau", str(tau))

    def stored(self, hu: float) -> float:
        """The value that stands for `hu` in this scan, which may not be in true HU."""
        return self.record["water"] + hu * self.record["perHU"]

    def remove(self) -> None:
        for role in ("Original", "Unblended", "Attention", "Labels", "Difference"):
            removeNode(self.part(role))
        removeNode(self.corrected)


def addOutputNodes(inputNode: Volume, volumes: dict[str, Volume], record: dict[str, Any]) -> OutputNodes:
    """Add finished volumes, given by role, to the scene of `inputNode`."""
    title = f"{inputNode.GetName()} {TITLES[record['method']]}"
    if "Original" in volumes:
        title = _("{name} preview").format(name=title)
    corrected = volumes["Corrected"]
    for name, value in {
        "Role": "Corrected",
        "Format": str(FORMAT_VERSION),
        "Method": record["method"],
        "Weights": record["weights"] or "",
        "Record": json.dumps(record, default=float),
    }.items():
        corrected.SetAttribute(PREFIX + name, value)
    outputs = OutputNodes(corrected)
    outputs.recordBlend(0.5, 1.0)
    addBeside(inputNode, corrected, title)
    corrected.SetNodeReferenceID(PREFIX + "Input", inputNode.GetID())
    for role, name, listed in (
        ("Attention", _("{name} attention ({kind})"), True),
        ("Labels", _("{name} labels"), True),
        ("Unblended", _("{name} (unblended, for the sliders)"), False),
        ("Original", _("{name} (input slice)"), False),
    ):
        if role in volumes:
            volumes[role].SetAttribute(PREFIX + "Role", role)
            name = name.format(name=corrected.GetName(), kind=record["attentionName"])
            outputs.attach(role, addBeside(inputNode, volumes[role], name, listed))
    display = inputNode.GetDisplayNode()
    if display is None or display.GetAutoWindowLevel():  # Metal stretches an automatic window until tissues look alike.
        setWindowHU(outputs, corrected, SOFT_TISSUE)
    else:
        setWindow(corrected, display.GetWindow(), display.GetLevel())
    setWindow(outputs.attention, 1, 0.5)
    setWindowHU(outputs, outputs.unblended, SOFT_TISSUE)
    colourLabels(outputs.labels)
    return outputs


def setWindow(node: Volume, window: float, level: float) -> None:
    node.CreateDefaultDisplayNodes()
    node.GetDisplayNode().AutoWindowLevelOff()
    node.GetDisplayNode().SetWindowLevel(window, level)


def setWindowHU(outputs: OutputNodes, node: Volume, preset: tuple[float, float]) -> None:
    setWindow(node, preset[0] * outputs.record["perHU"], outputs.stored(preset[1]))


def colourLabels(node: slicer.vtkMRMLLabelMapVolumeNode) -> None:
    """Give a label map the scene's one table of names and colours, which is made on first use."""
    scene, mark = node.GetScene(), PREFIX + "LabelColours"
    table = next((one for one in nodesOfClass(scene, "vtkMRMLColorTableNode") if one.GetAttribute(mark)), None)
    if table is None:
        table = slicer.vtkMRMLColorTableNode()
        table.SetName(_("Metal artifact labels"))
        table.SetAttribute(mark, "1")
        table.SetTypeToUser()
        table.HideFromEditorsOff()  # Hidden nodes are left out of saved scenes.
        table.SetNumberOfColors(4)
        table.SetColor(0, _("Background"), 0.0, 0.0, 0.0, 0.0)
        table.SetColor(MILD, _("Mild artifact"), 1.0, 0.85, 0.2, 1.0)
        table.SetColor(SEVERE, _("Severe artifact"), 0.9, 0.25, 0.1, 1.0)
        table.SetColor(METAL, _("Metal"), 0.2, 0.6, 1.0, 1.0)
        scene.AddNode(table)
    node.GetDisplayNode().SetAndObserveColorNodeID(table.GetID())
