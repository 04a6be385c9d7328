"""The panel of both modules. The parameter node is the truth, and the widgets and views follow it."""

from __future__ import annotations

from typing import Any

import slicer
import slicer.util
import vtk

from SlicerMARLib.Correction import FoundMetal
from SlicerMARLib.MARLogic import MARLogic
from SlicerMARLib.Nodes import Colours, Views
from SlicerMARLib.Nodes.OutputNodes import ROLE, OutputNodes, disownClones, watchResults
from SlicerMARLib.Nodes.Sequences import sequenceShownBy
from SlicerMARLib.Nodes.Settings import Settings
from SlicerMARLib.Nodes.Volumes import SCALAR, VolumeNode, hasVoxels, nodesOfClass
from SlicerMARLib.Translation import tr as _
from SlicerMARLib.UI.Actions import Actions
from SlicerMARLib.UI.Binding import Binding
from SlicerMARLib.UI.Form import Form
from SlicerMARLib.UI.MetalView import MetalView
from SlicerMARLib.UI.ResultView import ResultView
from SlicerMARLib.UI.Runner import Runner, timer
from SlicerMARLib.UI.Status import Status, explain
from SlicerMARLib.Worker import Plan

_SHOW_RESULT = ("result", "view", "showLabels", "showUncertainty")


class Panel(slicer.util.VTKObservationMixin):
    def __init__(self, layout: Any, logic: MARLogic, moduleName: str) -> None:
        super().__init__()
        self.logic, self._moduleName, self._entered = logic, moduleName, False
        self.form = form = Form(layout, logic.method)
        self.status = Status(form, lambda: self.settings.snapshot())
        self.results = ResultView(self.status.fail)
        self.metal = MetalView(logic, form.metalLabel, self._onMetal)
        self.work = Actions(self, self._showState).work
        self._deviceCheck = Runner(lambda error: form.showDevice(explain(error)))
        self._refreshTimer = timer(0, self.refresh)
        self._binding = Binding(form.controls, self.edit, self._onChange)
        self._lookedAt: VolumeNode | None = None
        self._pickInput = self._metalEdited = False

        form.softTissueButton.connect("clicked()", lambda: self.results.setWindow(Colours.SOFT_TISSUE))
        form.boneButton.connect("clicked()", lambda: self.results.setWindow(Colours.BONE))
        form.advancedSection.connect("contentsCollapsed(bool)", lambda collapsed: self.checkDevice())
        scene = slicer.mrmlScene
        watchResults(scene)
        self.addObserver(scene, scene.StartCloseEvent, self._onSceneClosing)
        self.addObserver(scene, scene.StartSaveEvent, self._onSceneSaving)
        self.addObserver(scene, scene.NodeAddedEvent, self._onNodeAdded)
        for event in (scene.NodeRemovedEvent, scene.EndImportEvent, scene.EndCloseEvent):
            self.addObserver(scene, event, self._onChange)
        self._showState()

    @property
    def settings(self) -> Settings:
        settings = Settings(slicer.mrmlScene, self._moduleName)
        if not self.hasObserver(settings.node, vtk.vtkCommand.ModifiedEvent, self._onChange):
            self.addObserver(settings.node, vtk.vtkCommand.ModifiedEvent, self._onChange)
        return settings

    @property
    def busy(self) -> bool:
        """Whether anything is still to happen without the user."""
        waiting = self._refreshTimer.active or self.metal.busy or self.results.busy
        return waiting or any(runner.run for runner in (self.work, self._deviceCheck))

    def enter(self) -> None:
        """Another module may have changed the views, so they are brought back to what this panel says."""
        self._entered = self._pickInput = True
        self.refresh()
        if (outputs := self.results.outputs) and outputs.input is self.settings["input"]:
            caption = self.results.show(self.settings)
            if not self.status.failed:  # A run may have failed while the user was away.
                self.status.caption(caption)
            keeps3D = outputs.segmentation and Views.layoutOf(slicer.mrmlScene) == Views.WITH_3D
            self.results.arrange(Views.WITH_3D if keeps3D else Views.SIDE_BY_SIDE)

    def exit(self) -> None:
        """A correction carries on. An idle worker ends, so that other modules have the GPU."""
        self._entered = self._metalEdited = False
        self.status.say("")
        self.metal.forget()
        self._deviceCheck.cancel(keepWarm=True)
        self.results.finish()
        self.logic.worker.stopIfIdle()

    def cleanup(self) -> None:
        self._binding.release()
        self.work.cancel()
        self.exit()
        self.removeObservers()
        self._refreshTimer.stop()

    def edit(self, name: str, value: Any) -> None:
        """Change a setting as the user does."""
        settings = self.settings
        settings[name] = value
        if name == "metalSegmentation":
            settings["metalSegmentID"] = next(iter(value.GetSegmentation().GetSegmentIDs() if value else ()), "")
        self._metalEdited = name == "input" or name.startswith("metal") or (self._metalEdited and name != "result")
        self.refresh()
        if name in _SHOW_RESULT:
            self.status.caption(self.results.show(settings))
        if name == "result":
            self.results.arrange()
        elif name == "device":
            self.checkDevice()

    def refresh(self) -> None:
        self._refreshTimer.stop()
        if not self._entered:
            return
        if slicer.mrmlScene.IsBatchProcessing():
            self._refreshTimer.start()
            return
        settings, form = self.settings, self.form
        disownClones(slicer.mrmlScene)
        if self._pickInput and settings["input"] is None and (scan := _newestScan()):
            settings["input"] = scan
        self._pickInput &= settings["input"] is None
        self._watch(settings["input"], settings["roi"])
        self.status.dropStaleError()
        self.results.follow(settings)
        if not (self.results.outputs and self.results.outputs.input):
            self.status.dropCaption()
        self.metal.follow(settings)
        self._binding.show(settings)
        if sequence := sequenceShownBy(settings["input"]):
            form.controls["allFrames"].text = _("All {count} frames").format(count=sequence.GetNumberOfDataNodes())
        form.showRow("allFrames", sequence is not None)
        form.showRow("metalThreshold", settings["metalSource"] == "threshold")
        for name in ("metalSegmentation", "metalSegmentID"):
            form.showRow(name, settings["metalSource"] == "segment")
        for name in ("airValue", "tissueValue"):
            form.showRow(name, settings["values"] == "given")
        form.controls["weights"].enabled = not settings["method"]
        self._showState()

    def showCorrected(self, outputs: OutputNodes) -> None:
        settings, earlier, record = self.settings, self.results.outputs, outputs.record
        self._metalEdited = False
        blend = settings["attentionThreshold"], settings["tau"]
        settings["result"] = outputs.corrected
        self.results.follow(settings)
        if not outputs.sequence:
            settings["attentionThreshold"], settings["tau"] = blend
            self.results.follow(settings)
        if earlier and earlier.isPreview:
            earlier.remove()
        self.form.showDevice(record["device"])
        if not self._entered:  # The views are another module's now.
            self.status.say("")
            self.logic.worker.stopIfIdle()
            return
        caption = self.results.show(settings)
        if not outputs.isPreview:
            self._lookAt(outputs.input, record["focus"])
        elif record["metalSlices"]:
            caption = _("This is {method} on one slice. Press Apply to correct them all.").format(method=outputs.title)
        else:
            caption = _("This slice holds no metal, so it is unchanged. Scroll the red view to an implant.")
        self.results.arrange()
        self.status.caption(caption)

    def stopChecks(self) -> None:
        """Drop the panel's own jobs, which would keep the worker alive."""
        if self._deviceCheck.run:
            self.form.showDevice("")
        self.metal.stop()
        self._deviceCheck.cancel()

    def checkDevice(self) -> None:
        if self.form.advancedSection.collapsed or self.work.run:
            return
        if not Plan.isReady():
            self.form.showDevice(_("nothing yet. Packages are installed when you first press Apply."))
            return
        self.form.showDevice(_("checking…"))
        device = self.settings["device"]
        self._deviceCheck.start(lambda: self.logic.startDescribeDevice(device), self.form.showDevice)

    def _watch(self, volume: VolumeNode | None, roi: Any) -> None:
        self.removeObservers(self._onContentChange)
        for node, event in ((volume, VolumeNode.ImageDataModifiedEvent), (roi, vtk.vtkCommand.ModifiedEvent)):
            if node:
                self.addObserver(node, event, self._onContentChange)

    def _onChange(self, caller: Any = None, event: Any = None) -> None:
        self._refreshTimer.start()

    def _onContentChange(self, caller: Any, event: Any) -> None:
        """Not `_onChange` itself, since observers are removed by their method."""
        self._onChange()

    @vtk.calldata_type(vtk.VTK_OBJECT)
    def _onNodeAdded(self, caller: Any, event: Any, node: Any) -> None:
        self._pickInput |= _isScan(node)
        self._onChange()

    def _onSceneSaving(self, caller: Any, event: Any) -> None:
        self.results.finish()

    def _onSceneClosing(self, caller: Any, event: Any) -> None:
        self.metal.forget()
        self.work.cancel()
        self.results.select(None)
        self._lookedAt, self._metalEdited = None, False
        self.status.say("")

    def _onMetal(self, volume: VolumeNode, found: FoundMetal) -> None:
        result = self.results.outputs
        if result and result.input is volume and not self._metalEdited:
            return  # As after reopening a scene: the comparison stays on screen.
        if not Colours.hasOwnWindow(volume):
            Colours.setWindow(volume, *found.softTissueWindow)
        Views.showMetal(volume, found.node)
        self._lookAt(volume, found.focus)
        self.status.dropCaption()

    def _lookAt(self, volume: VolumeNode, focus: list[float] | None) -> None:
        """Only once for a volume. After that the views are the user's to move."""
        if self._lookedAt is not volume:
            self._lookedAt = volume
            Views.lookAt(volume, focus)

    def _showState(self) -> None:
        form, controls, settings, outputs = self.form, self.form.controls, self.settings, self.results.outputs
        idle, blends = self.work.run is None, outputs is not None and not outputs.sequence
        form.inputSection.enabled = form.reinstallButton.enabled = idle
        form.previewButton.enabled = form.applyButton.enabled = idle and settings["input"] is not None
        for button in (form.segmentButton, form.saveButton, form.exportButton):
            button.enabled = idle and outputs is not None and not outputs.isPreview
        for widget in (form.softTissueButton, form.boneButton, controls["showLabels"], controls["boneThreshold"]):
            widget.enabled = outputs is not None
        controls["showUncertainty"].enabled = outputs is not None and outputs.uncertainty is not None
        controls["view"].enabled = blends
        controls["tau"].enabled = blends and idle  # Work in progress may be reading the voxels.
        controls["attentionThreshold"].enabled = blends and idle and settings["tau"] < 1
        form.notesLabel.text = "\n".join(outputs.notes if outputs else ())
        form.notesLabel.visible = bool(outputs and outputs.notes)
        self.status.showProgress(self.work.run)


def _isScan(node: Any) -> bool:
    return node.GetClassName() == SCALAR and not (node.GetAttribute(ROLE) or node.GetHideFromEditors())


def _newestScan() -> VolumeNode | None:
    scans = [node for node in nodesOfClass(slicer.mrmlScene, SCALAR) if _isScan(node) and hasVoxels(node)]
    return scans[-1] if scans else None
