"""The real panel code, clicked in a real Qt window against a slicer-core scene."""

import json
import sys
import time
import unittest
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import slicer
from slicer.util import addVolumeFromArray, arrayFromVolume

import ctmar
from ctmar.devices import choose_device
from ctmar.phantom import make_phantom
from desktop import ctk, open_desktop, qt
from desktop.pythonqt import unwrap
from slicer_scene import add_phantom, add_sequence, open_scene, render, reopen, segment_voxels
from SlicerMARLib.Nodes.Colours import colourUncertainty
from SlicerMARLib.Nodes.OutputNodes import PREFIX
from SlicerMARLib.Nodes.Volumes import SCALAR, volumeOf
from SlicerMARLib.SelfTest import runAll, settle
from SlicerMARLib.Steps import atOnce
from SlicerMARLib.Worker import Plan
from SlicerMARLib.Worker.Client import sharedWorker
from SlicerMARLib.Worker.Run import Run


@pytest.fixture(scope="module")
def phantom():
    return make_phantom(size=128)


@pytest.fixture
def desktop(tmp_path, monkeypatch):
    with open_scene(tmp_path / "cache") as (_, logics), open_desktop(logics) as opened:
        yield opened
        monkeypatch.setattr(sharedWorker, "stopIfIdle", lambda: None)  # Spares the next test the import of torch.


@pytest.fixture
def panel(desktop, phantom):
    """GraphMAR's panel on a scene with one scan, set to the quick NMAR."""
    add_phantom(phantom)
    desktop.select("GraphMARModule")
    widget = desktop.widget("GraphMARModule")
    choose(widget.panel, "method", "nmar")
    settle(widget.panel)
    return widget.panel


def choose(panel, name, value):
    box = panel.form.controls[name]
    if isinstance(value, str):
        box.currentIndex = box.findData(value)
    else:
        unwrap(box).pick(value)


def press(panel, name):
    button = getattr(panel.form, name + "Button")
    assert button.enabled
    button.click()
    settle(panel)


def layers(desktop, view):
    composite, scene = desktop.logics[view].GetSliceCompositeNode(), slicer.mrmlScene
    return tuple(
        scene.GetNodeByID(one or "") for one in (composite.GetBackgroundVolumeID(), composite.GetLabelVolumeID())
    )


def volume_names():
    return {node.GetName() for node in slicer.util.getNodesByClass("vtkMRMLVolumeNode")}


def test_the_stand_in_rejects_what_pythonqt_rejects(desktop):
    label, slider = qt.QLabel("a"), ctk.ctkSliderWidget()
    for mistake in (
        lambda: label.text(),
        lambda: label.setText(text="b"),
        lambda: setattr(label, "mine", 1),
        lambda: slider.setRange(0, 1),
        lambda: slider.setMinimum(0),
        lambda: slider.connect("valueChanged(int)", print),
        lambda: qt.QComboBox().currentIndex(),
    ):
        with pytest.raises((AttributeError, TypeError, ValueError)):
            mistake()
    received = []
    slider.connect("valueChanged(double)", lambda defaulted="kept": received.append(defaulted))
    slider.value = 3
    assert received == [3]


def test_both_self_tests_pass(desktop, monkeypatch):
    statuses = []
    monkeypatch.setattr(slicer.util, "exit", statuses.append)
    monkeypatch.setattr(sharedWorker, "stopIfIdle", lambda: None)
    for name in ("GraphMARModule", "MARMambaModule"):
        assert issubclass(getattr(desktop.module(name), f"{name}Test"), unittest.TestCase)
    runAll()
    assert statuses == [0]
    first, second = (widget.panel.settings for widget in desktop.widgets.values())
    assert first.node is not second.node


def test_the_module_describes_itself_and_registers_the_sample(desktop, monkeypatch):
    parent, sources = SimpleNamespace(), []
    registry = SimpleNamespace(registerCustomSampleDataSource=lambda **source: sources.append(source))
    monkeypatch.setitem(sys.modules, "SampleData", SimpleNamespace(SampleDataLogic=registry))
    monkeypatch.setattr(slicer.util, "setSliceViewerLayers", lambda **layers: sources.append(layers))
    desktop.module("GraphMARModule").GraphMARModule(parent)
    assert (parent.title, parent.categories) == ("GraphMAR", ["Filtering"])
    assert "Start with" in parent.helpText and "papers" in parent.acknowledgementText
    for callback in desktop.on_startup:
        callback()
    sources[0]["customDownloader"](None)
    assert sources[1]["background"].GetName() == "MetalPhantom"


def test_metal_is_shown_before_running_and_follows_the_threshold(desktop, panel, phantom):
    volume = panel.settings["input"]
    assert layers(desktop, "Red") == (volume, panel.metal.found.node)
    assert "4" in panel.form.metalLabel.text
    picture = render(desktop.logics["Red"]).astype(int)
    assert (picture[..., 2] - picture[..., 0] > 100).sum() > 50  # Blue is on screen.
    assert not panel.form.controls["metalThreshold"].visible
    choose(panel, "metalSource", "threshold")
    panel.form.controls["metalThreshold"].value = 900
    settle(panel)
    assert panel.form.controls["metalThreshold"].visible
    np.testing.assert_array_equal(arrayFromVolume(layers(desktop, "Red")[1]) > 0, phantom.corrupted >= 900)
    assert volume_names() == {"CT", panel.metal.found.node.GetName()}


def test_apply_compares_in_linked_views(desktop, panel):
    press(panel, "apply")
    nodes, left, right = panel.results.outputs, desktop.logics["Red"], desktop.logics["Yellow"]
    assert (layers(desktop, "Red"), layers(desktop, "Yellow")) == ((nodes.input, None), (nodes.corrected, None))
    layout = slicer.mrmlScene.GetFirstNodeByClass("vtkMRMLLayoutNode")
    assert layout.GetViewArrangement() == layout.SlicerLayoutSideBySideView
    assert all(view.GetSliceCompositeNode().GetLinkedControl() for view in (left, right))
    assert not np.array_equal(render(left), render(right))
    assert panel.form.deviceLabel.text.startswith(("In use: CPU", "In use: GPU"))

    assert not panel.form.controls["attentionThreshold"].enabled
    panel.form.controls["tau"].value = 0
    assert panel.form.controls["attentionThreshold"].enabled
    panel.form.controls["attentionThreshold"].value = 1
    assert panel.results.busy  # What is on screen has changed before the rest.
    np.testing.assert_array_equal(render(left), render(right))
    press(panel, "bone")
    assert [node.GetDisplayNode().GetWindow() for node in (nodes.input, nodes.corrected)] == [1800, 1800]
    press(panel, "softTissue")
    assert nodes.input.GetDisplayNode().GetWindow() == 400
    choose(panel, "view", "difference")
    panel.form.controls["showLabels"].checked = True
    settle(panel)
    assert (layers(desktop, "Red")[1], layers(desktop, "Yellow")[0]) == (nodes.labels, nodes.difference)
    assert not arrayFromVolume(nodes.difference).any()


def test_previews_share_a_warm_worker_and_give_way_to_the_result(desktop, panel):
    previews, process = {}, sharedWorker.process
    for index in (1, 2, 3):
        desktop.logics["Red"].SetSliceOffset(-35 + 40 * index)
        press(panel, "preview")
        assert panel.results.outputs, panel.form.statusLabel.text
        previews[index] = arrayFromVolume(panel.results.outputs.corrected)[0].copy()
        assert ("no metal" in panel.form.statusLabel.text) == (index == 2)
        assert render(desktop.logics["Yellow"]).any()
    assert sharedWorker.process is process
    press(panel, "apply")
    for index, preview in previews.items():
        np.testing.assert_array_equal(preview, arrayFromVolume(panel.results.outputs.corrected)[index])
    assert not any("preview" in name for name in volume_names())


def test_settings_and_sliders_survive_reopening(desktop, panel, phantom, tmp_path):
    press(panel, "apply")
    press(panel, "segment")
    choose(panel, "metalSource", "segment")
    choose(panel, "metalSegmentation", panel.results.outputs.segmentation)
    assert panel.form.controls["metalSegmentID"].currentText == "Metal"
    settle(panel)
    panel.form.controls["tau"].value = 0.25
    panel.results.finish()
    reopen(slicer.mrmlScene, tmp_path / "scene.mrb")
    settle(panel)

    controls, expected = panel.form.controls, ctmar.correct(phantom.corrupted, phantom.spacing, "nmar")
    assert (controls["tau"].value, controls["method"].currentText) == (0.25, "NMAR, for comparison")
    assert panel.metal.found.sliceCount == 4
    assert [name for name in volume_names() if "Metal found" in name] == ["Metal found"]
    corrected = controls["result"].currentNode()
    np.testing.assert_array_equal(arrayFromVolume(corrected), expected.blend(0.5, 0.25))
    controls["attentionThreshold"].value = 0.2
    settle(panel)
    np.testing.assert_array_equal(arrayFromVolume(corrected), expected.blend(0.2, 0.25))


def test_each_result_keeps_its_own_blend(panel):
    press(panel, "apply")
    first = panel.results.outputs
    choose(panel, "method", "li")
    press(panel, "apply")
    second = panel.results.outputs
    panel.form.controls["tau"].value = 0.1
    choose(panel, "result", first.corrected)
    assert (panel.form.controls["tau"].value, first.blend[1], second.blend[1]) == (1, 1, 0.1)
    slicer.mrmlScene.RemoveNode(first.input)
    panel.form.controls["tau"].value = 0.5
    assert "was deleted" in panel.form.statusLabel.text
    assert panel.form.controls["tau"].value == 1


def test_changes_of_the_scene_are_not_the_users(desktop, panel, tmp_path):
    scene, settings, controls = slicer.mrmlScene, panel.settings, panel.form.controls
    press(panel, "apply")
    press(panel, "apply")
    reopen(scene, tmp_path / "scene.mrb")
    settle(panel)
    nodes = panel.results.outputs
    assert (layers(desktop, "Red")[0], layers(desktop, "Yellow")[0]) == (nodes.input, nodes.corrected)

    layout = scene.GetFirstNodeByClass("vtkMRMLLayoutNode")
    layout.SetViewArrangement(layout.SlicerLayoutFourUpView)
    rois = [scene.AddNewNodeByClass("vtkMRMLMarkupsROINode") for _ in range(2)]
    choose(panel, "roi", rois[0])
    for node in (scene.GetFirstNodeByName("CT NMAR"), rois[0], nodes.input):
        scene.RemoveNode(node)
        settle(panel)
    assert layout.GetViewArrangement() == layout.SlicerLayoutFourUpView
    assert [settings[name] for name in ("input", "roi", "result")] == [None, None, nodes.corrected]
    assert [controls[name].currentNode() for name in ("input", "roi")] == [None, None]


@pytest.mark.parametrize("size", [(420, 420), (900, 300)])
def test_the_first_comparison_shows_the_whole_slice(desktop, panel, size):
    desktop.logics["Red"].ResizeSliceNode(*size)
    desktop.logics["Red"].FitSliceToAll()
    seen = min(desktop.logics["Red"].GetSliceNode().GetFieldOfView()[:2])
    press(panel, "apply")
    left, right = (desktop.logics[name].GetSliceNode().GetFieldOfView()[:2] for name in ("Red", "Yellow"))
    assert left == right
    assert 0.8 * seen < min(left) <= 1.01 * seen


def test_the_panel_works_after_reload_and_the_old_one_is_deaf(desktop, panel):
    desktop.reload("GraphMARModule")
    fresh = desktop.widget("GraphMARModule").panel
    panel.form.controls["boneThreshold"].value = 900
    press(fresh, "apply")
    assert fresh.results.outputs and fresh.settings["boneThreshold"] == 200
    assert not panel.busy and not unwrap(panel.form.controls["input"]).offered()


def test_each_module_shows_its_own_result_on_coming_back(desktop, panel, monkeypatch):
    monkeypatch.setattr(sharedWorker, "stopIfIdle", lambda: None)
    press(panel, "apply")
    desktop.select("MARMambaModule")
    other = desktop.widget("MARMambaModule").panel
    choose(other, "method", "graphmar")
    press(other, "apply")
    assert layers(desktop, "Yellow")[0].GetName() == "CT GraphMAR"
    desktop.select("GraphMARModule")
    settle(panel)
    assert [layers(desktop, view)[0].GetName() for view in ("Red", "Yellow")] == ["CT", "CT NMAR"]
    assert panel.form.statusLabel.text == "Left: before. Right: NMAR."


def test_one_press_segments_and_another_saves_and_edits_are_kept(desktop, panel, tmp_path):
    def bone():
        return segment_voxels(node, "Bone", nodes.input)

    press(panel, "apply")
    press(panel, "segment")
    nodes = panel.results.outputs
    node, first = nodes.segmentation, segment_voxels(nodes.segmentation, "Bone", nodes.input)
    assert all(node.GetClosedSurfaceInternalRepresentation(name).GetNumberOfPolys() for name in ("Metal", "Bone"))
    reopen(slicer.mrmlScene, tmp_path / "scene.mrb")
    settle(panel)
    nodes = panel.results.outputs
    node = nodes.segmentation
    panel.form.controls["boneThreshold"].value = 600
    press(panel, "segment")
    assert slicer.util.getNodesByClass("vtkMRMLSegmentationNode") == [node]
    assert 0 < bone().sum() < first.sum()
    desktop.folder = tmp_path
    press(panel, "save")
    whole = (tmp_path / "bone.stl").stat().st_size

    shared = slicer.util.arrayFromSegmentInternalBinaryLabelmap(node, "Bone")
    shared[:, :, : shared.shape[2] // 2] = 0
    edited = bone()
    press(panel, "segment")
    assert "edited" in panel.form.statusLabel.text
    np.testing.assert_array_equal(bone(), edited)
    press(panel, "save")
    assert desktop.questions == [f"Replace metal.stl, bone.stl in {tmp_path}?"]
    assert 84 < (tmp_path / "bone.stl").stat().st_size < 0.8 * whole


def test_uncertainty_colours_the_result_and_notes_stay_with_it(desktop, panel, phantom):
    press(panel, "apply")
    nodes, checkbox, right = panel.results.outputs, panel.form.controls["showUncertainty"], desktop.logics["Yellow"]
    assert not checkbox.enabled
    plain, doubt = render(right), np.full(phantom.corrupted.shape, 10, np.float32)
    doubt[:, :, :64] = 150
    colourUncertainty(nodes.add("Uncertainty", atOnce(volumeOf(doubt, nodes.corrected, SCALAR))))
    nodes.corrected.SetAttribute(PREFIX + "Record", json.dumps({**nodes.record, "notes": ["Slice 3 is doubtful."]}))
    settle(panel)
    checkbox.click()
    changed = (render(right) != plain).any(axis=-1)
    assert changed[:, :180].any() and not changed[:, 270:].any()
    assert (panel.form.notesLabel.text, panel.form.notesLabel.visible) == ("Slice 3 is doubtful.", True)


def test_export_asks_before_making_up_a_patient(desktop, panel, tmp_path):
    press(panel, "apply")
    desktop.folder = tmp_path / "out"
    desktop.folder.mkdir()
    for desktop.answer in (False, True, True):
        press(panel, "export")
    assert all("made-up patient ID" in question for question in desktop.questions) and len(desktop.questions) == 3
    assert {path.name: len(list(path.iterdir())) for path in desktop.folder.iterdir()} == {"nmar-1": 5, "nmar-2": 5}


def test_a_sequence_is_corrected_whole_unless_one_frame_is_asked_for(desktop, panel, phantom):
    assert not panel.form.controls["allFrames"].visible
    browser = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSequenceBrowserNode")
    sequence = add_sequence([add_phantom(phantom) for _ in range(2)])
    browser.SetAndObserveMasterSequenceNodeID(sequence.GetID())
    choose(panel, "input", browser.GetProxyNode(sequence))
    assert panel.form.controls["allFrames"].text == "All 2 frames"
    press(panel, "apply")
    assert panel.results.outputs.sequence.GetNumberOfDataNodes() == 2
    assert not panel.form.controls["tau"].enabled
    panel.form.controls["allFrames"].checked = False
    press(panel, "apply")
    assert panel.results.outputs.sequence is None


def test_the_panel_takes_up_a_scene_of_version_0_1(desktop, panel):
    assert slicer.mrmlScene.ReadFromMRB(str(Path(__file__).parent / "released/scene.mrb"), True)
    settle(panel)
    controls, nodes = panel.form.controls, panel.results.outputs
    sliders = [controls[name].value for name in ("metalThreshold", "attentionThreshold", "tau", "boneThreshold")]
    assert sliders == [2000, 0.8, 0.25, 300]
    assert (controls["method"].currentText, controls["showLabels"].checked) == ("LI, for comparison", True)
    assert (layers(desktop, "Red"), layers(desktop, "Yellow")[0]) == ((nodes.input, nodes.labels), nodes.difference)


def test_the_device_is_explained_under_advanced(panel):
    panel.form.advancedSection.collapsed = False
    settle(panel)
    assert panel.form.deviceLabel.text.startswith(("In use: CPU", "In use: GPU"))
    choose(panel, "device", "cpu")
    settle(panel)
    assert panel.form.deviceLabel.text == "In use: " + choose_device("cpu")[1]


def test_errors_are_shown_with_what_to_do(panel, phantom):
    choose(panel, "method", "")
    panel.form.controls["weights"].currentPath = "<b>nowhere.safetensors"
    press(panel, "apply")
    assert "<b>nowhere.safetensors does not exist" in panel.form.statusLabel.text
    assert panel.form.statusLabel.textFormat == qt.Qt.PlainText
    panel.form.controls["weights"].currentPath = ""
    assert not panel.form.statusLabel.text
    noise = np.random.default_rng(0).exponential(3, phantom.corrupted.shape).astype(np.float32) * 900
    choose(panel, "input", addVolumeFromArray(noise * (noise > 2500)))
    settle(panel)
    assert "Voxel values under Advanced" in panel.form.metalLabel.text
    assert panel.form.applyButton.enabled


def test_first_use_asks_once_then_installs_and_runs(desktop, panel, monkeypatch):
    installed = []

    def install(run):
        yield
        installed.append(True)

    monkeypatch.setattr(Plan, "isReady", lambda: bool(installed))
    monkeypatch.setattr(panel.logic, "startInstall", lambda *plan: Run(install))
    desktop.answer = False
    press(panel, "apply")
    assert "Nothing was installed" in panel.form.statusLabel.text
    desktop.answer = True
    press(panel, "apply")
    assert panel.results.outputs is not None
    press(panel, "apply")
    assert (len(desktop.questions), installed) == (2, [True])


def test_progress_shows_while_the_window_stays_alive(panel, phantom):
    in_ras = phantom.corrupted[:, ::-1, ::-1]
    choose(panel, "input", addVolumeFromArray(np.tile(in_ras, (10, 1, 1))))
    panel.form.applyButton.click()
    deadline = time.monotonic() + 120
    while "left" not in panel.form.statusLabel.text:
        assert panel.form.cancelButton.enabled and not panel.form.applyButton.enabled and time.monotonic() < deadline
        slicer.app.processEvents()
        time.sleep(0.005)
    assert 0 < panel.form.progressBar.value <= panel.form.progressBar.maximum == 40
    settle(panel)
    assert not panel.form.progressBar.visible


@pytest.mark.parametrize("ending", ["cancel", "delete", "close"])
def test_a_run_can_be_ended_in_any_way(panel, ending):
    panel.form.applyButton.click()
    while not sharedWorker.jobs:
        slicer.app.processEvents()
    scene = slicer.mrmlScene
    {
        "cancel": panel.form.cancelButton.click,
        "delete": lambda: scene.RemoveNode(panel.settings["input"]),
        "close": scene.Clear,
    }[ending]()
    settle(panel)
    assert not any("NMAR" in name for name in volume_names())
    assert not sharedWorker.running
    assert panel.form.applyButton.enabled == (ending == "cancel")


def test_leaving_the_module_frees_the_worker_and_the_scene(desktop, panel):
    desktop.select(None)
    assert not sharedWorker.running
    assert volume_names() == {"CT"}
