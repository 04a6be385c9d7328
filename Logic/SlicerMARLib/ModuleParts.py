"""What the two module files share. Slicer imports this as it starts, so the panel is imported only when opened."""

from __future__ import annotations

from typing import Any

import slicer

from SlicerMARLib.MARLogic import GraphMARLogic, MARLogic
from SlicerMARLib.Nodes.OutputNodes import watchResults
from SlicerMARLib.Translation import tr as _
from SlicerMARLib.Translation import translate

try:
    from slicer.ScriptedLoadableModule import (
        ScriptedLoadableModule,
        ScriptedLoadableModuleTest,
        ScriptedLoadableModuleWidget,
    )
except ImportError:  # slicer-core has the nodes that the logic needs, but no modules.
    ScriptedLoadableModule = ScriptedLoadableModuleTest = ScriptedLoadableModuleWidget = object

__all__ = ["MARWidget", "ScriptedLoadableModule", "ScriptedLoadableModuleTest", "describeModule", "registerSample"]


def describeModule(parent: Any, title: str, summary: str) -> None:
    parent.title = title
    parent.categories = [translate("qSlicerAbstractCoreModule", "Filtering")]
    parent.contributors = ["The MetalArtifactReduction contributors"]
    steps = _(
        "Choose a CT volume and press Apply. To compare, run the other network from Method, under Advanced. "
        "Research software, not a medical device."
    )
    parent.helpText = f"<p>{summary}</p><p>{steps}</p>"
    parent.acknowledgementText = _(
        "The networks follow the GraphMAR and MARMamba papers. This is an independent implementation with its own "
        "weights. The model card credits the scans that they were trained on."
    )
    slicer.app.connect("startupCompleted()", lambda: watchResults(slicer.mrmlScene))


def registerSample(thumbnail: str) -> None:
    """Offer the phantom in the Sample Data module, once Slicer has started."""

    def load(source: Any) -> None:
        slicer.util.setSliceViewerLayers(background=GraphMARLogic().loadSample(), fit=True)

    def register() -> None:
        import SampleData

        SampleData.SampleDataLogic.registerCustomSampleDataSource(
            category="MetalArtifactReduction",
            sampleName="MetalPhantom",
            uris="",
            fileNames="",
            nodeNames="MetalPhantom",
            customDownloader=load,
            thumbnailFileName=thumbnail,
        )

    slicer.app.connect("startupCompleted()", register)


class MARWidget(ScriptedLoadableModuleWidget):
    logicClass: type[MARLogic]

    def setup(self) -> None:
        from SlicerMARLib.UI.Panel import Panel

        super().setup()
        self.logic = self.logicClass()
        self.panel = Panel(self.layout, self.logic, self.moduleName)
        if self.parent.isEntered:  # After Reload, Slicer does not call enter().
            self.enter()

    def enter(self) -> None:
        self.panel.enter()

    def exit(self) -> None:
        self.panel.exit()

    def cleanup(self) -> None:
        self.panel.cleanup()
