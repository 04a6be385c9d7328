"""The panel's widgets and their layout. What they do is in Panel."""

from __future__ import annotations

from typing import Any

import ctk
import qt
import slicer

from ctmar import METHODS
from ctmar.names import TITLES
from SlicerMARLib.Nodes.OutputNodes import ROLE
from SlicerMARLib.Translation import tr as _


class Form:
    """Widgets that show a setting are in `controls`, under the setting's name."""

    def __init__(self, layout: Any, method: str) -> None:
        self.controls: dict[str, Any] = {}
        self._labels: dict[str, Any] = {}
        self._layout = layout
        self._addInput()
        self._addRunning()
        self._addResult()
        self._addAdvanced(method)
        layout.addWidget(_text(_("Research software, not a medical device. Check results against the original scan.")))
        layout.addStretch(1)

    def showRow(self, name: str, visible: bool) -> None:
        self.controls[name].visible = visible
        self._labels[name].visible = visible

    def showDevice(self, text: str) -> None:
        self.deviceLabel.text = _("In use: {device}").format(device=text) if text else ""

    def _section(self, title: str, collapsed: bool = False) -> Any:
        section = ctk.ctkCollapsibleButton()
        section.text = title
        self._layout.addWidget(section)
        self._rows = qt.QFormLayout(section)
        section.collapsed = collapsed
        return section

    def _row(self, name: str, label: str, widget: Any, tip: str) -> None:
        widget.toolTip = tip
        self.controls[name], self._labels[name] = widget, qt.QLabel(label)
        self._rows.addRow(self._labels[name], widget)

    def _addInput(self) -> None:
        self.inputSection = self._section(_("Scan"))
        self._row("input", _("CT volume:"), _nodes("vtkMRMLScalarVolumeNode"), _("It is never changed."))
        self._row("allFrames", _("Sequence:"), qt.QCheckBox(), _("Makes a new sequence. Or else, corrects this frame."))
        self.sampleButton = _button(_("Load sample"), _("A drawn phantom with implants. Nothing is downloaded."))
        self._rows.addRow("", self.sampleButton)
        sources = {"automatic": _("Find automatically"), "threshold": _("Threshold"), "segment": _("Segment")}
        self._row("metalSource", _("Metal:"), _choice(sources), _("The metal is shown in blue before you apply."))
        self._row("metalThreshold", _("From value:"), _slider(500, 30000, 0), _("All from this value up is metal."))
        tip = _("The segment should hold every implant that causes streaks.")
        self._row("metalSegmentation", _("Segmentation:"), _nodes("vtkMRMLSegmentationNode"), tip)
        self._row("metalSegmentID", _("Segment:"), qt.QComboBox(), tip)
        self.metalLabel = _text("")
        self._rows.addRow(self.metalLabel)
        self._row("roi", _("Only inside:"), _nodes("vtkMRMLMarkupsROINode"), _("An optional ROI from Markups."))

    def _addRunning(self) -> None:
        self.previewButton = _button(_("Preview slice"), _("Corrects only the slice in the red view."))
        self.applyButton = _button(_("Apply"), _("Corrects every slice with metal, into new volumes."))
        self.cancelButton = _button(_("Cancel"), _("Stops, and leaves the scene as it was."))
        self._layout.addLayout(_sideBySide(self.previewButton, self.applyButton, self.cancelButton))
        self.progressBar = qt.QProgressBar()
        self._layout.addWidget(self.progressBar)
        self.statusLabel = _text("")
        self._layout.addWidget(self.statusLabel)

    def _addResult(self) -> None:
        self.resultSection = self._section(_("Result"))
        results = _nodes("vtkMRMLScalarVolumeNode")
        results.addAttribute("vtkMRMLScalarVolumeNode", ROLE, "Corrected")
        self._row("result", _("Result:"), results, _("Every run is kept, so that you can compare methods."))
        self.notesLabel = _text("")
        self._rows.addRow(self.notesLabel)
        views = {"corrected": _("Before and after"), "difference": _("Before and difference")}
        self._row("view", _("Show:"), _choice(views), _("The difference is what the correction added, ±200 HU."))
        self.softTissueButton = _button(_("Soft tissue"), _("Window 400, level 40."))
        self.boneButton = _button(_("Bone"), _("Window 1800, level 400."))
        self._rows.addRow(_("Window:"), _sideBySide(self.softTissueButton, self.boneButton))
        labels = self.controls["showLabels"] = qt.QCheckBox(_("Artifact labels"))
        labels.toolTip = _("On the left. Yellow: mild, from 30 HU. Red: severe, from 100 HU. Blue: metal.")
        uncertainty = self.controls["showUncertainty"] = qt.QCheckBox(_("Uncertainty"))
        uncertainty.toolTip = _("On the right: the error that is expected to remain. NMAR and LI have none.")
        self._rows.addRow(_("Overlay:"), _sideBySide(labels, uncertainty))
        tip = _("The share of the correction that is applied below the attention threshold: 0 is none and 1 is all.")
        self._row("tau", _("Strength (τ):"), _slider(0, 1, 2), tip)
        tip = _("Artifacts above this size (1 is 200 HU) are corrected in full. Lower τ to use it.")
        self._row("attentionThreshold", _("Attention threshold:"), _slider(0, 1, 2), tip)
        self._row("boneThreshold", _("Bone from (HU):"), _slider(100, 1500, 0), _("Lower it for porous bone."))
        self.segmentButton = _button(_("Show in 3D"), _("Segments bone and implant. Your edits of them are kept."))
        self.saveButton = _button(_("Save models…"), _("Writes bone.stl and metal.stl, with your edits."))
        self.exportButton = _button(_("Export DICOM…"), _("Writes the result as a new series in the input's study."))
        self._rows.addRow(_sideBySide(self.segmentButton, self.saveButton, self.exportButton))

    def _addAdvanced(self, own: str) -> None:
        self.advancedSection = self._section(_("Advanced"), collapsed=True)
        others = {name: _("{method}, for comparison").format(method=TITLES[name]) for name in METHODS if name != own}
        tip = _("NMAR and LI are classical methods without a network.")
        self._row("method", _("Method:"), _choice({"": TITLES[own], **others}), tip)
        devices = {"auto": _("Automatic"), "cpu": _("CPU"), "cuda": _("NVIDIA GPU")}
        self._row("device", _("Device:"), _choice(devices), _("Automatic takes the GPU when it works."))
        self.deviceLabel = _text("")
        self._rows.addRow(self.deviceLabel)  # Across both columns: beside a label, Qt clips wrapped text.
        weights = ctk.ctkPathLineEdit()
        weights.filters = ctk.ctkPathLineEdit.Files
        self._row("weights", _("Own weights:"), weights, _("Leave it empty for the weights that come with the module."))
        values = {"check": _("Check, and calibrate if not HU"), "hu": _("Take as HU"), "given": _("Calibrate by hand")}
        self._row("values", _("Voxel values:"), _choice(values), _("Dental CBCT is often not in true HU."))
        self._row("airValue", _("Air reads:"), _slider(-33000, 66000, 0), _("Point at air and read the Data Probe."))
        self._row("tissueValue", _("Soft tissue reads:"), _slider(-33000, 66000, 0), _("Point at muscle likewise."))
        # Not a setting: a scene from someone else must not choose where code is installed from.
        self.wheelsEdit = ctk.ctkPathLineEdit()
        self.wheelsEdit.filters = ctk.ctkPathLineEdit.Dirs
        self.wheelsEdit.toolTip = _("Without internet access, packages are installed from the .whl files in it.")
        self._rows.addRow(_("Folder of wheels:"), self.wheelsEdit)
        self.reinstallButton = _button(_("Reinstall packages"), _("Installs the extension's Python packages afresh."))
        self._rows.addRow(self.reinstallButton)


def _text(text: str) -> Any:
    label = qt.QLabel(text)
    label.wordWrap = True
    label.textFormat = qt.Qt.PlainText
    label.textInteractionFlags = qt.Qt.TextSelectableByMouse
    return label


def _button(text: str, tip: str) -> Any:
    button = qt.QPushButton(text)
    button.toolTip = tip
    return button


def _sideBySide(*widgets: Any) -> Any:
    layout = qt.QHBoxLayout()
    for widget in widgets:
        layout.addWidget(widget)
    return layout


def _choice(titles: dict[str, str]) -> Any:
    box = qt.QComboBox()
    for value, title in titles.items():
        box.addItem(title, value)
    return box


def _slider(minimum: float, maximum: float, decimals: int) -> Any:
    slider = ctk.ctkSliderWidget()
    slider.decimals = decimals
    slider.maximum = maximum
    slider.minimum = minimum
    slider.singleStep = 0.01 if decimals else 10
    slider.pageStep = 0.1 if decimals else 100
    return slider


def _nodes(className: str) -> Any:
    selector = slicer.qMRMLNodeComboBox()
    selector.nodeTypes = [className]
    selector.showChildNodeTypes = False
    selector.noneEnabled = True
    selector.addEnabled = False
    selector.removeEnabled = False
    selector.selectNodeUponCreation = False
    return selector
