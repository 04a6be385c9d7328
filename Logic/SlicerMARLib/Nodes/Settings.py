"""The panel's settings, which live in a module's parameter node and are saved with the scene.

Slicer's parameterNodeWrapper is not used. Its selectors take the scene's changes for the user's, and it needs Qt.
"""

from __future__ import annotations

from typing import Any

import slicer

from ctmar.segments import BONE_HU
from SlicerMARLib.Nodes.OutputNodes import FORMAT_VERSION

DEFAULTS: dict[str, Any] = {
    "allFrames": True,
    "metalSource": "automatic",  # Or "threshold" or "segment".
    "metalThreshold": 2500.0,
    "metalSegmentID": "",
    "method": "",  # The module's own, or another of `ctmar.METHODS`.
    "device": "auto",
    "weights": "",
    "values": "check",  # Or "hu", or "given" for the next two.
    "airValue": -1000.0,
    "tissueValue": 0.0,
    "attentionThreshold": 0.5,
    "tau": 1.0,
    "view": "corrected",  # Or "difference".
    "showLabels": False,
    "showUncertainty": False,
    "boneThreshold": BONE_HU,
}
NODES = ("input", "metalSegmentation", "roi", "result")


class Settings:
    """`settings["tau"]` reads or writes a parameter, typed as its default is. The names in NODES hold nodes."""

    def __init__(self, scene: slicer.vtkMRMLScene, moduleName: str) -> None:
        self.node = scene.GetSingletonNode(moduleName, "vtkMRMLScriptedModuleNode")
        if self.node is None:
            node = slicer.vtkMRMLScriptedModuleNode()
            node.SetSingletonTag(moduleName)
            node.SetName(moduleName)
            node.SetAttribute("ModuleName", moduleName)
            self.node = scene.AddNode(node)

    def __getitem__(self, name: str) -> Any:
        if name in NODES:
            return self.node.GetNodeReference(name)
        default = DEFAULTS[name]
        if not self.node.HasParameter(name):
            return default
        text = self.node.GetParameter(name)
        return text == "True" if isinstance(default, bool) else type(default)(text)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in NODES:
            self.node.SetNodeReferenceID(name, value.GetID() if value else None)
        else:
            self.node.SetParameter(name, str(type(DEFAULTS[name])(value)))
        self.node.SetParameter("format", str(FORMAT_VERSION))

    def snapshot(self) -> list[Any]:
        """Differs from an earlier one if a setting has changed, or the input or the region was edited."""
        volume, roi = self["input"], self["roi"]
        edited = (volume and volume.GetImageData(), roi)
        return [*(self[name] for name in (*DEFAULTS, *NODES)), *(one.GetMTime() for one in edited if one)]

    def reset(self) -> None:
        self.node.UnsetAllParameters()
        for name in NODES:
            self[name] = None

    def metalOptions(self) -> dict[str, Any]:
        """As `MARLogic.findMetal` takes them."""
        segment = self["metalSegmentation"], self["metalSegmentID"]
        chosen = {"threshold": {"metalThreshold": self["metalThreshold"]}, "segment": {"metalSegment": segment}}
        calibrate = (self["airValue"], self["tissueValue"]) if self["values"] == "given" else self["values"] == "check"
        return {"calibrate": calibrate, **chosen.get(self["metalSource"], {})}

    def options(self) -> dict[str, Any]:
        """As `MARLogic.process` takes them."""
        return {
            **self.metalOptions(),
            "method": self["method"] or None,
            "weights": None if self["method"] else self["weights"] or None,
            "device": self["device"],
            "roi": self["roi"],
        }
