"""What the panel of both modules does. The parameter node is the truth, and the widgets follow it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import slicer
import slicer.util
import vtk

from ctmar import MarError
from ctmar.errors import ClippedError, UnknownScaleError
from ctmar.names import TITLES
from SlicerMARLib.MARLogic import FoundMetal, MARLogic
from SlicerMARLib.Nodes import Views
from SlicerMARLib.Nodes.OutputNodes import PREFIX, OutputNodes, setWindow
from SlicerMARLib.Nodes.Settings import Settings
from SlicerMARLib.Nodes.Volumes import Volume, checkInput, hasVoxels, nodesOfClass, removeNode
from SlicerMARLib.Translation import tr as _
from SlicerMARLib.UI.Binding import Binding
from SlicerMARLib.UI.Form import Form
from SlicerMARLib.UI.ResultView import ResultView
from SlicerMARLib.UI.Runner import Runner, timer
from SlicerMARLib.Worker import Installer
from SlicerMARLib.Worker.Run import Cancelled, Run

_SEARCH_DELAY_MILLISECONDS = 300  # So that dragging the threshold starts one search, not dozens.


class Panel(slicer.util.VTKObservationMixin):
    def __init__(self, layout: Any, logic: MARLogic, moduleName: str) -> None:
        super().__init__()
        self.logic, self._moduleName, self._entered = logic, moduleName, False
        self.form = form = Form(layout, TITLES[logic.method])
        self.results = ResultView(self._showError)
        self.metal: FoundMetal | None = None
        self._searchedFor: Any = None
        self._lookedAt: Volume | None = None
        self._activity = ""
        self._binding = Binding(form.controls, self._onEdit)
        self._work = Runner(self._showError, self._showProgress)
        self._search = Runner(lambda error: self._say(form.metalLabel, _explain(error)))
        self._deviceCheck = Runner(lambda error: self._say(form.deviceLabel, _explain(error)))
        self._refreshTimer = timer(0, self._refresh)
        self._searchTimer = timer(_SEARCH_DELAY_MILLISECONDS, self._findMetal)
        self._pickInput = self._metalEdited = False

        form.sampleButton.connect("clicked()", self._onSample)
        form.previewButton.connect("clicked()", lambda: self._withPackages(lambda: self._correct(preview=True)))
        form.applyButton.connect("clicked()", lambda: self._withPackages(lambda: self._correct(preview=False)))
        form.cancelButton.connect("clicked()", self._onCancel)
        form.softTissueButton.connect("clicked()", self.results.showSoftTissue)
        form.boneButton.connect("clicked()", self.results.showBone)
        form.segmentButton.connect("clicked()", self._onSegment)
        form.reinstallButton.connect("clicked()", lambda: self._install(self._checkDevice))
        form.advancedSection.connect("contentsCollapsed(bool)", lambda collapsed: self._checkDevice())
        scene = slicer.mrmlScene
        self.addObserver(scene, scene.StartCloseEvent, self._onSceneClosing)
        self.addObserver(scene, scene.StartSaveEvent, self._onSceneSaving)
        for event in (scene.NodeAddedEvent, scene.EndImportEvent, scene.EndCloseEvent):
            self.addObserver(scene, event, self._onSceneGrew)
        self.addObserver(scene, scene.NodeRemovedEvent, self._onChange)
        self._showProgress()

    @property
    def settings(self) -> Settings:
        settings = Settings(slicer.mrmlScene, self._moduleName)
        if not self.hasObserver(settings.node, vtk.vtkCommand.ModifiedEvent, self._onChange):
            self.addObserver(settings.node, vtk.vtkCommand.ModifiedEvent, self._onChange)
        return settings

    @property
    def busy(self) -> bool:
        """Whether anything is still to happen without the user."""
        waiting = self._refreshTimer.active or self._searchTimer.active or self.results.busy
        return waiting or any(runner.run for runner in (self._work, self._search, self._deviceCheck))

    def enter(self) -> None:
        self._entered = self._pickInput = True
        self._refresh()

    def exit(self) -> None:
        """A correction carries on. An idle worker ends, so that other modules have the GPU."""
        self._entered = self._metalEdited = False
        self._forgetMetal()
        self._deviceCheck.cancel(keepWarm=True)
        self.results.finish()
        self.logic.worker.stopIfIdle()

    def cleanup(self) -> None:
        self.removeObservers()
        self._refreshTimer.stop()
        self._work.cancel()
        self.exit()

    def _onChange(self, caller: Any = None, event: Any = None) -> None:
        self._refreshTimer.start()

    def _onSceneGrew(self, caller: Any, event: Any) -> None:
        self._pickInput = True
        self._refreshTimer.start()

    def _onSceneSaving(self, caller: Any, event: Any) -> None:
        self.results.finish()

    def _onSceneClosing(self, caller: Any, event: Any) -> None:
        self._forgetMetal()
        self._work.cancel()
        self.results.select(None)
        self._lookedAt, self._metalEdited = None, False
        self._showStatus("")

    def _onEdit(self, changes: dict[str, Any]) -> None:
        if slicer.mrmlScene.IsBatchProcessing():  # Selectors change by themselves while a scene closes or loads.
            return
        settings = self.settings
        for name, value in changes.items():
            settings[name] = value
        self._metalEdited |= name == "input" or name.startswith("metal")
        self._refresh()
        if name in ("result", "view", "showLabels"):
            self.results.show(settings, arrange=name == "result")
        elif name == "device":
            self._checkDevice()

    def _refresh(self) -> None:
        self._refreshTimer.stop()
        if not self._entered:
            return
        if slicer.mrmlScene.IsBatchProcessing():
            self._refreshTimer.start()
            return
        settings, form = self.settings, self.form
        if self._pickInput and settings["input"] is None and (scan := _newestScan()):
            settings["input"] = scan
        self._pickInput = False
        self.results.follow(settings)
        self._binding.show(settings)
        form.showRow("metalThreshold", settings["metalSource"] == "threshold")
        form.showRow("metalSegmentID", settings["metalSource"] == "segment")
        for name in ("airValue", "tissueValue"):
            form.showRow(name, settings["values"] == "given")
        form.controls["weights"].enabled = not settings["method"]
        wanted = settings["input"], settings.metalOptions()
        if wanted != self._searchedFor:
            self._forgetMetal()
            self._searchedFor = wanted
            form.metalLabel.text = _("Looking for metal…") if wanted[0] else _("Load a CT volume, or the sample.")
            if wanted[0]:
                self._searchTimer.start()
        self._showProgress()

    def _forgetMetal(self) -> None:
        self._searchTimer.stop()
        self._search.cancel(keepWarm=True)
        found, self.metal, self._searchedFor = self.metal, None, None
        removeNode(found.node if found else None)

    def _findMetal(self) -> None:
        settings = self.settings
        volume = settings["input"]
        self._search.start(
            lambda: self.logic.startFindMetal(volume, **settings.metalOptions()),
            lambda found: self._onMetal(volume, found),
        )

    def _onMetal(self, volume: Volume, found: FoundMetal) -> None:
        self.metal = found
        none = _("No metal was found. If there is some, choose Threshold or Segment.")
        some = _("Slices with metal: {count}.").format(count=found.sliceCount)
        self.form.metalLabel.text = some if found.sliceCount else none
        result = self.results.outputs
        if result and result.input is volume and not self._metalEdited:
            return  # As after reopening a scene: the comparison stays on screen.
        if volume.GetDisplayNode() is None or volume.GetDisplayNode().GetAutoWindowLevel():
            setWindow(volume, *found.softTissueWindow)
        Views.showMetal(volume, found.node)
        self._lookAt(volume, found.focus)

    def _lookAt(self, volume: Volume, focus: list[float] | None) -> None:
        """Only once for a volume. After that the views are the user's to move."""
        if self._lookedAt is not volume:
            self._lookedAt = volume
            Views.lookAt(volume, focus)

    def _begin(self, activity: str, begin: Callable[[], Run[Any]], onResult: Callable[[Any], None]) -> None:
        self._activity = activity
        self._showStatus("")
        self._work.start(begin, onResult)

    def _onSample(self) -> None:
        def loaded(volume: Volume) -> None:
            self._showStatus("")
            self._onEdit({"input": volume})

        self._begin(_("Drawing the sample…"), self.logic.startSample, loaded)

    def _withPackages(self, then: Callable[[], None]) -> None:
        if Installer.isReady():
            then()
        else:
            self._install(then)

    def _install(self, then: Callable[[], None]) -> None:
        def begin() -> Run[None]:
            plan = Installer.makePlan(self.form.wheelsEdit.currentPath)
            if not slicer.util.confirmOkCancelDisplay(plan.question):
                raise Cancelled(
                    _("Nothing was installed. Without internet access, see Folder of wheels under Advanced.")
                )
            self._stopChecks()
            return self.logic.startInstall(plan)

        def installed(_result: None) -> None:
            self._showStatus(_("The packages are installed."))
            if self.metal is None:
                self._searchedFor = None
                self._onChange()
            then()

        self._begin(_("Installing packages…"), begin, installed)

    def _correct(self, preview: bool) -> None:
        settings = self.settings
        volume = settings["input"]

        def begin() -> Run[OutputNodes]:
            checkInput(volume)
            onlySlice = Views.currentSlice(volume) if preview else None
            return self.logic.start(volume, onlySlice=onlySlice, **settings.options())

        self._begin(_("Starting. The first run takes longer, while code is compiled…"), begin, self._onCorrected)

    def _onCorrected(self, outputs: OutputNodes) -> None:
        settings, earlier, record = self.settings, self.results.outputs, outputs.record
        self._metalEdited = False
        blend = settings["attentionThreshold"], settings["tau"]
        settings["result"] = outputs.corrected
        self.results.follow(settings)
        settings["attentionThreshold"], settings["tau"] = blend
        self.results.follow(settings)
        self._binding.show(settings)  # First, or the selector would report the removal as the user's choice.
        if earlier and earlier.isPreview:
            earlier.remove()
        if not outputs.isPreview:
            self._lookAt(outputs.input, record["focus"])
        self.results.show(settings, arrange=True)
        self.form.deviceLabel.text = record["device"]
        if not outputs.isPreview:
            done = _("{method} is done. Left: before. Right: after.")
        elif record["metalSlices"]:
            done = _("This is {method} on one slice. Press Apply to correct them all.")
        else:
            done = _("This slice holds no metal, so it is unchanged. Scroll the red view to an implant.")
        self._showStatus(" ".join([done.format(method=TITLES[record["method"]]), *outputs.notes]))
        if not self._entered:
            self.logic.worker.stopIfIdle()

    def _onSegment(self) -> None:
        def made(segmentation: Any) -> None:
            self._showStatus(_("Metal and Bone are segmented. Refine them, or show them in 3D, in Segment Editor."))

        self.results.finish()
        if outputs := self.results.outputs:
            threshold = self.settings["boneThreshold"]
            self._begin(_("Segmenting…"), lambda: self.logic.startSegment(outputs, threshold), made)

    def _onCancel(self) -> None:
        self._stopChecks()
        self._work.cancel()
        self._showStatus(_("Cancelled. The scene is as it was."))

    def _stopChecks(self) -> None:
        """Drop the panel's own jobs, which would keep the worker alive."""
        if self._search.run or self._searchTimer.active:
            self.form.metalLabel.text = ""
        if self._deviceCheck.run:
            self.form.deviceLabel.text = ""
        self._searchTimer.stop()
        self._search.cancel()
        self._deviceCheck.cancel()

    def _checkDevice(self) -> None:
        label = self.form.deviceLabel
        if self.form.advancedSection.collapsed or self._work.run:
            return
        if not Installer.isReady():
            label.text = _("None yet: packages are installed when you first press Apply.")
            return
        label.text = _("Checking…")
        device = self.settings["device"]
        self._deviceCheck.start(lambda: self.logic.startDescribeDevice(device), lambda text: self._say(label, text))

    def _showProgress(self) -> None:
        form, run = self.form, self._work.run
        hasInput, outputs = form.controls["input"].currentNode() is not None, self.results.outputs
        form.previewButton.enabled = form.applyButton.enabled = hasInput and run is None
        form.segmentButton.enabled = run is None and outputs is not None and not outputs.isPreview
        for widget in (form.softTissueButton, form.boneButton, *(form.controls[name] for name in _NEED_RESULT)):
            widget.enabled = outputs is not None
        form.inputSection.enabled = form.reinstallButton.enabled = run is None
        form.cancelButton.enabled = form.progressBar.visible = run is not None
        if run is not None:
            form.progressBar.setRange(0, run.total if run.done else 0)
            form.progressBar.value = run.done
            form.statusLabel.text = _progressText(run, self._activity)
            form.deviceLabel.text = run.device or form.deviceLabel.text

    def _showStatus(self, text: str, failed: bool = False) -> None:
        self.form.statusLabel.text = text
        self.form.statusLabel.styleSheet = "color: #d9362b; font-weight: bold" if failed else ""

    def _showError(self, error: Exception) -> None:
        self._showStatus(_explain(error), failed=not isinstance(error, Cancelled))

    @staticmethod
    def _say(label: Any, text: str) -> None:
        label.text = text


_NEED_RESULT = ("view", "showLabels", "attentionThreshold", "tau", "boneThreshold")


def _newestScan() -> Volume | None:
    volumes = nodesOfClass(slicer.mrmlScene, "vtkMRMLScalarVolumeNode")
    plain = [node for node in volumes if node.GetClassName() == "vtkMRMLScalarVolumeNode" and hasVoxels(node)]
    scans = [node for node in plain if not (node.GetAttribute(PREFIX + "Role") or node.GetHideFromEditors())]
    return scans[-1] if scans else None


def _progressText(run: Run[Any], activity: str) -> str:
    if not (run.done and run.device):
        return f"{activity} {run.detail}".strip()
    text, seconds = _("Slice {done} of {total}.").format(done=run.done, total=run.total), run.secondsLeft
    if seconds is None:
        return text
    if seconds < 90:
        return text + " " + _("About {seconds} s left.").format(seconds=round(seconds))
    return text + " " + _("About {minutes} min left.").format(minutes=round(seconds / 60))


def _explain(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return _("The computer ran out of memory. Delete earlier results or crop the volume, and try again.")
    if not isinstance(error, MarError):
        logging.error("Metal artifact reduction failed", exc_info=error)
        return _("Something unexpected failed ({detail}). Please report it with the error log.").format(detail=error)
    if isinstance(error, UnknownScaleError):
        return str(error) + " " + _("Here, that is Voxel values under Advanced.")
    if isinstance(error, ClippedError):
        return str(error) + " " + _("Here, set Metal to Threshold or Segment.")
    return str(error)
