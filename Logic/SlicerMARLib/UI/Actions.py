"""What the panel's buttons start. One piece of work runs at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import qt
import slicer.util

from ctmar.segments import SEGMENTS
from SlicerMARLib import Export
from SlicerMARLib.Nodes import Views
from SlicerMARLib.Nodes.OutputNodes import OutputNodes
from SlicerMARLib.Nodes.Sequences import sequenceShownBy
from SlicerMARLib.Nodes.Volumes import checkInput
from SlicerMARLib.Translation import tr as _
from SlicerMARLib.UI.Runner import Runner
from SlicerMARLib.Worker import Plan
from SlicerMARLib.Worker.Run import Cancelled, Run

if TYPE_CHECKING:
    from SlicerMARLib.UI.Panel import Panel


class Actions:
    def __init__(self, panel: Panel, onChange: Callable[[], None]) -> None:
        self._panel, self._logic, self._status = panel, panel.logic, panel.status
        self.work = Runner(panel.status.fail, onChange)
        form = panel.form
        for button, action in (
            (form.sampleButton, self._loadSample),
            (form.previewButton, lambda: self._withPackages(lambda: self._correct(preview=True))),
            (form.applyButton, lambda: self._withPackages(lambda: self._correct(preview=False))),
            (form.cancelButton, self._cancel),
            (form.segmentButton, lambda: self._withPackages(self._segment)),
            (form.saveButton, lambda: self._withPackages(self._saveModels)),
            (form.exportButton, self._exportDICOM),
            (form.reinstallButton, lambda: self._install(panel.checkDevice)),
        ):
            button.connect("clicked()", action)

    def _begin(
        self, activity: str, begin: Callable[[], Run[Any]], onResult: Callable[[Any], None], mayCompile: bool = False
    ) -> None:
        self._status.begin(activity, mayCompile)
        self.work.start(begin, onResult)

    def _cancel(self) -> None:
        self._panel.stopChecks()
        self.work.cancel()
        self._status.say(_("Cancelled. The scene is as it was."))

    def _loadSample(self) -> None:
        def loaded(volume: Any) -> None:
            self._status.say("")
            self._panel.edit("input", volume)

        self._begin(_("Drawing the sample…"), self._logic.startSample, loaded)

    def _withPackages(self, then: Callable[[], None]) -> None:
        if Plan.isReady():
            then()
        else:
            self._install(then)

    def _install(self, then: Callable[[], None]) -> None:
        def begin() -> Run[None]:
            plan = Plan.makePlan(self._panel.form.wheelsEdit.currentPath)
            _insist(plan.question, _("Nothing was installed. Without internet, see Folder of wheels under Advanced."))
            self._panel.stopChecks()
            return self._logic.startInstall(plan, slicer.util.confirmOkCancelDisplay)

        def installed(_result: None) -> None:
            self._status.say(_("The packages are installed."))
            self._panel.metal.forget()
            self._panel.refresh()
            then()

        self._begin(_("Installing packages…"), begin, installed)

    def _correct(self, preview: bool) -> None:
        settings = self._panel.settings
        volume, options = settings["input"], settings.options()

        def begin() -> Run[OutputNodes]:
            checkInput(volume)
            if preview:
                return self._logic.start(volume, onlySlice=Views.currentSlice(volume), **options)
            return self._logic.start((settings["allFrames"] and sequenceShownBy(volume)) or volume, **options)

        isWarm = (options["method"] or self._logic.method) in self._logic.worker.warmFor
        self._begin(_("Starting…"), begin, self._panel.showCorrected, mayCompile=not isWarm)

    def _segment(self, then: Callable[[], None] = lambda: None) -> None:
        def made(segmentation: Any) -> None:
            self._panel.results.showIn3D()
            if segmentation:
                self._status.say(_("Bone and implant are segmented. Refine them in Segment Editor, or save them."))
            else:
                self._status.say(_("The segmentation was edited, so it is kept. To start again, delete it in Data."))
            then()

        if outputs := self._panel.results.outputs:
            threshold = self._panel.settings["boneThreshold"]
            self._begin(_("Segmenting…"), lambda: self._logic.startSegment(outputs, threshold, update=True), made)

    def _saveModels(self) -> None:
        def begin() -> Run[list[Path]]:
            assert outputs and folder
            existing = [kind.model_name for kind in SEGMENTS if (folder / kind.model_name).exists()]
            if existing:
                question = _("Replace {names} in {folder}?").format(names=", ".join(existing), folder=folder)
                _insist(question, _("Nothing was saved."))
            return self._logic.startSaveModels(outputs, folder, overwrite=bool(existing))

        def saved(paths: list[Path]) -> None:
            names = ", ".join(path.name for path in paths)
            self._status.say(_("Saved {names} in {folder}.").format(names=names, folder=folder))

        def save() -> None:
            self._begin(_("Saving the models…"), begin, saved)

        if (outputs := self._panel.results.outputs) and (folder := _askFolder(_("Save bone.stl and metal.stl in"))):
            save() if outputs.segmentation else self._segment(save)

    def _exportDICOM(self) -> None:
        def begin() -> Run[list[Path]]:
            assert outputs
            if not (sources := Export.dicomFiles(outputs.input)):
                _insist(Export.noPatientWarning() + "\n\n" + _("Export all the same?"), _("Nothing was exported."))
            if not (parent := _askFolder(_("Export DICOM into a new folder in"))):
                raise Cancelled(_("Nothing was exported."))
            names = (f"{outputs.record['method']}-{number}" for number in itertools.count(1))
            folder = next(parent / name for name in names if not (parent / name).exists())
            return self._logic.startExportDICOM(outputs, folder, sources)

        def exported(files: list[Path]) -> None:
            self._status.say(_("Exported {count} files to {folder}.").format(count=len(files), folder=files[0].parent))

        if outputs := self._panel.results.outputs:
            self._begin(_("Exporting…"), begin, exported)


def _insist(question: str, otherwise: str) -> None:
    if not slicer.util.confirmOkCancelDisplay(question):
        raise Cancelled(otherwise)


def _askFolder(title: str) -> Path | None:
    folder = qt.QFileDialog.getExistingDirectory(slicer.util.mainWindow(), title)
    return Path(folder) if folder else None
