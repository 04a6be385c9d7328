"""The nodes that hold a correction. All that is known about it is stored on them, so it survives saving."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import slicer
import vtk

from ctmar import MarError
from ctmar.names import TITLES
from SlicerMARLib.Nodes import Colours
from SlicerMARLib.Nodes.Sequences import removeSequence, sequenceShownBy
from SlicerMARLib.Nodes.Volumes import SCALAR, VolumeNode, addBeside, inScene, nodesOfClass, removeNode
from SlicerMARLib.Translation import tr as _

FORMAT_VERSION = 2
PREFIX = "MetalArtifactReduction."
ROLE = PREFIX + "Role"
_LISTED = ("Attention", "Labels", "Uncertainty", "Difference")
_UNLISTED = ("Unblended", "Original", "MetalShare", "Edits")
"""Working copies. The Data module does not show them, so they go when their result goes."""
_DESCRIPTION = ("Format", "Method", "Weights", "Record")


@dataclass(frozen=True)
class OutputNodes:
    """A corrected volume and the nodes it refers to. Any that the user has deleted is None."""

    corrected: VolumeNode

    @classmethod
    def of(cls, node: VolumeNode | None) -> OutputNodes | None:
        """The outputs that a corrected volume belongs to, as after reopening a scene. None for any other node."""
        if node is None or not inScene(node):
            return None
        disownClones(node.GetScene())
        if node.GetAttribute(ROLE) != "Corrected":
            return None
        if int(node.GetAttribute(PREFIX + "Format")) > FORMAT_VERSION:
            raise MarError(_("This result was saved by a newer version of the extension. Update the extension."))
        return cls(node)

    def part(self, role: str) -> Any:
        return self.corrected.GetNodeReference(PREFIX + role)

    def attach(self, role: str, node: Any) -> None:
        """Refer to a node that was made from this result, and record on it how."""
        self.corrected.SetNodeReferenceID(PREFIX + role, node.GetID())
        node.SetAttribute(ROLE, role)
        for name in _DESCRIPTION:
            node.SetAttribute(PREFIX + name, self.corrected.GetAttribute(PREFIX + name))

    def add(self, role: str, node: VolumeNode) -> VolumeNode:
        """Put a volume into the scene as a part of this result."""
        name = {
            "Attention": _("{name} attention ({kind})"),
            "Labels": _("{name} labels"),
            "Uncertainty": _("{name} uncertainty (HU)"),
            "Difference": _("{name} difference"),
            "Unblended": _("{name} (unblended, for the sliders)"),
            "Original": _("{name} (input slice)"),
            "MetalShare": _("{name} (share of metal, for the model)"),
            "Edits": _("{name} (edited voxels)"),
        }[role].format(name=self.corrected.GetName(), kind=self.record["attentionName"])
        node.SetAttribute(ROLE, role)
        self.attach(role, addBeside(self.corrected, node, name, role in _LISTED))
        return node

    @property
    def input(self) -> VolumeNode:
        return self.part("Input")

    @property
    def original(self) -> VolumeNode:
        """What blending starts from: the input or, for a preview, a copy of its one slice."""
        return self.part("Original") or self.input

    @property
    def unblended(self) -> VolumeNode:
        """The full correction, which the Data module does not list."""
        return self.part("Unblended")

    @property
    def attention(self) -> VolumeNode:
        """Local size of the artifact: 0 is none and 1 is 200 HU or more."""
        return self.part("Attention")

    @property
    def uncertainty(self) -> VolumeNode:
        """The error that is expected to remain, in HU. None for NMAR, LI and weights that predict none."""
        return self.part("Uncertainty")

    @property
    def labels(self) -> slicer.vtkMRMLLabelMapVolumeNode:
        return self.part("Labels")

    @property
    def difference(self) -> VolumeNode:
        """Corrected minus input, once it has been asked for."""
        return self.part("Difference")

    @property
    def segmentation(self) -> slicer.vtkMRMLSegmentationNode:
        """The latest that was made from this result."""
        return self.part("Segmentation")

    @property
    def sequence(self) -> slicer.vtkMRMLSequenceNode:
        """The corrected frames, of which `corrected` shows one. None for the result of a single volume."""
        return sequenceShownBy(self.corrected)

    @property
    def record(self) -> dict[str, Any]:
        """The method, weights, device and settings that made the result."""
        return json.loads(self.corrected.GetAttribute(PREFIX + "Record"))

    @property
    def title(self) -> str:
        return _title(self.record)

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

    def setWindowHU(self, node: VolumeNode, window: float, level: float) -> None:
        """The scan may not be in true HU."""
        record = self.record
        Colours.setWindow(node, window * record["perHU"], record["water"] + level * record["perHU"])

    def remove(self) -> None:
        for node in filter(None, [*map(self.part, _UNLISTED + _LISTED), self.corrected]):
            removeSequence(node)
            removeNode(node)


def _title(record: dict[str, Any]) -> str:
    return record.get("network") or TITLES[record["method"]]


def addOutputNodes(inputNode: VolumeNode, volumes: dict[str, VolumeNode], record: dict[str, Any]) -> OutputNodes:
    """Add finished volumes, given by role, to the scene of `inputNode`."""
    name = f"{(sequenceShownBy(inputNode) if 'frames' in record else inputNode).GetName()} {_title(record)}"
    if "Original" in volumes:
        name = _("{name} preview").format(name=name)
    corrected = volumes["Corrected"]
    corrected.SetAttribute(ROLE, "Corrected")
    description = str(FORMAT_VERSION), record["method"], record["weights"] or "", json.dumps(record, default=float)
    for key, value in zip(_DESCRIPTION, description):
        corrected.SetAttribute(PREFIX + key, value)
    outputs = OutputNodes(corrected)
    outputs.recordBlend(0.5, 1.0)
    watchResults(inputNode.GetScene())
    addBeside(inputNode, corrected, name)
    corrected.SetNodeReferenceID(PREFIX + "Input", inputNode.GetID())
    for role, node in volumes.items():
        if node is not corrected:
            outputs.add(role, node)
    for node in filter(None, (corrected, outputs.unblended)):
        outputs.setWindowHU(node, *Colours.SOFT_TISSUE)
    if Colours.hasOwnWindow(inputNode):
        Colours.setWindow(corrected, inputNode.GetDisplayNode().GetWindow(), inputNode.GetDisplayNode().GetLevel())
    if outputs.attention:
        Colours.setWindow(outputs.attention, 1, 0.5)
    if outputs.uncertainty:
        Colours.colourUncertainty(outputs.uncertainty)
    Colours.colourLabels(outputs.labels)
    return outputs


def disownClones(scene: slicer.vtkMRMLScene) -> None:
    """Make a clone of a result a plain volume. It has the result's attributes, and its parts or none at all."""
    roles, claimed = [PREFIX + role for role in _UNLISTED + _LISTED], set[str]()
    for node in nodesOfClass(scene, SCALAR):
        if node.GetAttribute(ROLE) == "Corrected":
            parts = set(filter(None, map(node.GetNodeReferenceID, roles)))
            if parts & claimed or not (parts or node.GetNodeReferenceID(PREFIX + "Input")):
                node.SetAttribute(ROLE, "Clone")
                for role in (*roles, PREFIX + "Segmentation"):
                    node.RemoveNodeReferenceIDs(role)
            claimed |= parts


@vtk.calldata_type(vtk.VTK_OBJECT)
def _onRemoving(scene: slicer.vtkMRMLScene, event: str, node: slicer.vtkMRMLNode) -> None:
    if node.GetAttribute(ROLE) == "Corrected" and not scene.IsClosing():
        disownClones(scene)
        for role in _UNLISTED:
            removeNode(OutputNodes(node).part(role))


def watchResults(scene: slicer.vtkMRMLScene) -> None:
    """From now on, deleting a result deletes its working copies."""
    if not hasattr(scene, "metalArtifactObserver"):
        scene.metalArtifactObserver = scene.AddObserver(scene.NodeAboutToBeRemovedEvent, _onRemoving)
