"""The Logic classes, on real MRML nodes."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import slicer
import vtk
from slicer.util import addVolumeFromArray, arrayFromVolume

import ctmar
from ctmar.demo import error_hu
from ctmar.phantom import make_phantom
from slicer_scene import ijk_to_ras, open_scene
from SlicerMARLib import GraphMARLogic, MARMambaLogic

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def phantom():
    return make_phantom(size=192)


@pytest.fixture
def application(tmp_path):
    with open_scene(tmp_path / "cache") as opened:
        yield opened


@pytest.fixture
def scene(application):
    return application[0]


@pytest.fixture
def volume(scene, phantom):
    cos, sin = np.cos(0.2), np.sin(0.2)
    matrix = np.array([[-cos, sin, 0, 190], [-sin, -cos, 0, 170], [0, 0, 1, -35], [0, 0, 0, 1]])
    matrix[:3, :3] *= phantom.spacing[::-1]
    return addVolumeFromArray(phantom.corrupted, matrix, "CT")


def outputs(nodes):
    return nodes.corrected, nodes.attention, nodes.labels


def colour_names(labels):
    table = labels.GetDisplayNode().GetColorNode()
    return [table.GetColorName(value) for value in (1, 2, 3)]


@pytest.mark.parametrize(("logic", "title"), [(GraphMARLogic, "GraphMAR"), (MARMambaLogic, "MARMamba")])
def test_each_network_corrects_a_volume_node(logic, title, volume, phantom):
    nodes = logic().process(volume)
    assert nodes.corrected.GetName() == f"CT {title}"
    assert error_hu(phantom, arrayFromVolume(nodes.corrected)) < error_hu(phantom, phantom.corrupted)
    assert 0 < arrayFromVolume(nodes.attention).max() <= 1
    np.testing.assert_array_equal(arrayFromVolume(volume), phantom.corrupted)


def test_nodes_hold_what_the_array_call_returns(volume, phantom):
    nodes = GraphMARLogic().process(volume, method="nmar")
    result = ctmar.correct(phantom.corrupted, phantom.spacing, "nmar")
    for node, expected in zip(outputs(nodes), (result.corrected, result.attention, result.labels)):
        np.testing.assert_array_equal(arrayFromVolume(node), expected, strict=True)
    assert nodes.attention.GetClassName() == "vtkMRMLScalarVolumeNode"
    assert result.attention_name in nodes.attention.GetName()
    assert nodes.labels.GetClassName() == "vtkMRMLLabelMapVolumeNode"


def test_outputs_lie_where_the_input_does(scene, volume):
    transform = scene.AddNewNodeByClass("vtkMRMLLinearTransformNode")
    volume.SetAndObserveTransformNodeID(transform.GetID())
    volume.SetAttribute("DICOM.instanceUIDs", "1.2.3")
    for node in outputs(GraphMARLogic().process(volume, method="li")):
        np.testing.assert_array_equal(ijk_to_ras(node), ijk_to_ras(volume))
        assert node.GetImageData().GetExtent() == volume.GetImageData().GetExtent()
        assert node.GetParentTransformNode() is transform
        assert node.GetAttribute("DICOM.instanceUIDs") is None


def test_the_window_is_the_users_or_else_soft_tissue(volume):
    def window():
        display = GraphMARLogic().process(volume, method="li").corrected.GetDisplayNode()
        return display.GetWindow(), display.GetLevel()

    assert window() == (400, 40)
    volume.GetDisplayNode().AutoWindowLevelOff()
    volume.GetDisplayNode().SetWindowLevel(1800, 450)
    assert window() == (1800, 450)


def test_runs_share_named_colours_that_survive_saving(scene, volume, tmp_path):
    first, second = (GraphMARLogic().process(volume, method="li").labels for _ in range(2))
    assert first.GetName() != second.GetName()
    assert first.GetDisplayNode().GetColorNode() is second.GetDisplayNode().GetColorNode()
    assert colour_names(first) == ["Mild artifact", "Severe artifact", "Metal"]
    name, voxels = first.GetName(), arrayFromVolume(first).copy()

    assert scene.WriteToMRB(str(tmp_path / "scene.mrb"))
    assert scene.ReadFromMRB(str(tmp_path / "scene.mrb"), True)
    reopened = scene.GetFirstNodeByName(name)
    assert reopened is not first
    np.testing.assert_array_equal(arrayFromVolume(reopened), voxels)
    assert colour_names(reopened) == ["Mild artifact", "Severe artifact", "Metal"]


def test_options_reach_the_correction(volume, phantom):
    seen = {}

    def record(hu, spacing, method, **options):
        seen.update(options, spacing=spacing, method=method)
        return ctmar.correct(hu, spacing, "li")

    MARMambaLogic(record).process(volume, weights="own.safetensors", device="cpu", metalThreshold=2800, progress=print)
    assert seen.pop("spacing") == pytest.approx(phantom.spacing)
    assert seen == {
        "method": "marmamba",
        "weights": "own.safetensors",
        "device": "cpu",
        "metal": None,
        "metal_threshold": 2800,
        "progress": print,
    }


def test_a_volume_without_metal_comes_back_with_a_note(scene, phantom):
    nodes = GraphMARLogic().process(addVolumeFromArray(phantom.corrupted[2:3]), method="nmar")
    np.testing.assert_array_equal(arrayFromVolume(nodes.corrected), phantom.corrupted[2:3])
    assert any("No metal" in note for note in nodes.notes)


def test_a_stopped_run_adds_nothing(scene, volume):
    def stop(done, total):
        raise InterruptedError

    before = scene.GetNumberOfNodes()
    with pytest.raises(InterruptedError):
        GraphMARLogic().process(volume, method="li", progress=stop)
    assert scene.GetNumberOfNodes() == before


@pytest.mark.parametrize(
    ("node_class", "components", "cause"),
    [
        ("vtkMRMLModelNode", 0, "not a scalar volume"),
        ("vtkMRMLScalarVolumeNode", 0, "holds no image"),
        ("vtkMRMLLabelMapVolumeNode", 1, "label map"),
        ("vtkMRMLVectorVolumeNode", 3, "several values"),
    ],
)
def test_other_nodes_are_refused(scene, node_class, components, cause):
    node = scene.AddNewNodeByClass(node_class)
    if components:
        image = vtk.vtkImageData()
        image.SetDimensions(4, 4, 2)
        image.AllocateScalars(vtk.VTK_SHORT, components)
        node.SetAndObserveImageData(image)
    with pytest.raises(ctmar.MarError, match=cause):
        GraphMARLogic().process(node)


@pytest.mark.parametrize("logic", [GraphMARLogic, MARMambaLogic])
def test_a_real_scan_loaded_by_slicer_is_corrected(logic, application, shared):
    volume = application[1]["Volumes"].AddArchetypeVolume(str(shared / "data/real/spine_rods.nii.gz"), "spine")
    hu = arrayFromVolume(volume)
    worst = (hu > 2500).sum(axis=(1, 2)).argmax()
    before = hu[worst : worst + 1].copy()
    slicer.util.updateVolumeFromArray(volume, before)
    nodes = logic().process(volume)
    after, labels = arrayFromVolume(nodes.corrected), arrayFromVolume(nodes.labels)
    assert set(np.unique(labels)) == {0, 1, 2, 3}
    np.testing.assert_array_equal(after[labels == 3], before[labels == 3])
    assert np.abs(after - before.astype(float))[labels == 2].mean() > 50
    np.testing.assert_array_equal(ijk_to_ras(nodes.corrected), ijk_to_ras(volume))


@pytest.mark.parametrize("name", ["GraphMAR", "MARMamba"])
def test_a_module_file_gives_its_logic_and_loads_nothing_heavy(name):
    script = (
        f"import sys; from {name}Module import {name}Logic; "
        f"print({name}Logic.method, *{{'torch', 'numba', 'scipy', 'SimpleITK', 'qt'}} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT / f"{name}Module", text=True)
    assert printed.split() == [name.lower()]
