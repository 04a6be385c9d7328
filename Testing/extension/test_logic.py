"""The Logic classes, on real MRML nodes and with the real worker process."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pydicom
import pytest
import slicer
import vtk
from slicer.util import addVolumeFromArray, arrayFromVolume, arrayFromVolumeModified

import ctmar
from ctmar.commands.demo import error_hu
from ctmar.phantom import make_phantom
from ctmar.segments import bone
from ctmar.segments.surfaces import surfaces
from slicer_scene import add_phantom, add_sequence, ijk_to_ras, open_scene, reopen, segment_voxels
from SlicerMARLib import GraphMARLogic, MARMambaLogic, OutputNodes
from SlicerMARLib.Nodes.Blender import Blender

logic = GraphMARLogic()


@pytest.fixture(scope="module")
def phantom():
    return make_phantom(size=128)


@pytest.fixture
def application(tmp_path):
    with open_scene(tmp_path / "cache") as opened:
        yield opened


@pytest.fixture
def scene(application):
    return application[0]


@pytest.fixture
def volume(scene, phantom):
    return add_phantom(phantom)


def outputs(nodes):
    return nodes.corrected, nodes.attention, nodes.labels


def colour_names(labels):
    table = labels.GetDisplayNode().GetColorNode()
    return [table.GetColorName(value) for value in (1, 2, 3)]


def add_shift(scene, *millimetres):
    shift = vtk.vtkTransform()
    shift.Translate(*millimetres)
    node = scene.AddNewNodeByClass("vtkMRMLLinearTransformNode")
    node.SetMatrixTransformToParent(shift.GetMatrix())
    return node


@pytest.mark.parametrize(("logic", "title"), [(GraphMARLogic, "GraphMAR"), (MARMambaLogic, "MARMamba")])
def test_each_network_corrects_a_volume_node(logic, title, volume, phantom):
    seen = []
    nodes = logic().process(volume, progress=lambda *counts: seen.append(counts))
    assert nodes.corrected.GetName() == f"CT {title}"
    assert error_hu(phantom, arrayFromVolume(nodes.corrected)) < error_hu(phantom, phantom.corrupted)
    assert 0 < arrayFromVolume(nodes.attention).max() <= 1
    np.testing.assert_array_equal(arrayFromVolume(volume), phantom.corrupted)
    assert seen[-1] == (4, 4)
    for node in outputs(nodes):
        assert node.GetAttribute("MetalArtifactReduction.Method") == title.lower()
        assert f"{title.lower()}.safetensors (sha256" in node.GetAttribute("MetalArtifactReduction.Weights")


def test_the_uncertainty_is_that_of_the_array_call(volume, phantom):
    nodes = logic.process(volume, onlySlice=3)
    result = ctmar.correct(phantom.corrupted, phantom.spacing, slices=[3])
    assert result.uncertainty.any() and nodes.notes == result.notes
    np.testing.assert_allclose(arrayFromVolume(nodes.uncertainty), result.uncertainty[3:4], atol=0.5)
    np.testing.assert_array_equal(arrayFromVolume(nodes.part("MetalShare")), result.metal_share[3:4])
    assert logic.process(volume, method="li").uncertainty is None


def test_results_are_named_after_the_network_that_the_weights_hold(volume):
    from ctmar.networks.weights import shipped

    nodes = logic.process(volume, weights=shipped("marmamba"), onlySlice=3)
    assert nodes.corrected.GetName() == "CT MARMamba preview"


def test_nodes_hold_what_the_array_call_returns(volume, phantom):
    nodes = logic.process(volume, method="nmar", metalThreshold=2800, device="cpu")
    result = ctmar.correct(phantom.corrupted, phantom.spacing, "nmar", metal_threshold=2800)
    for node, expected in zip(outputs(nodes), (result.corrected, result.attention, result.labels)):
        np.testing.assert_array_equal(arrayFromVolume(node), expected, strict=True)
    assert result.attention_name in nodes.attention.GetName()
    assert nodes.labels.GetClassName() == "vtkMRMLLabelMapVolumeNode"
    assert nodes.record["settings"]["metalThreshold"] == 2800
    assert nodes.record["device"] == "CPU, as chosen."


@pytest.mark.parametrize(("axes", "flips"), [((2, 0, 1), ()), ((1, 0, 2), (1,)), ((0, 1, 2), (0, 2))])
def test_sagittal_coronal_and_flipped_volumes_give_the_axial_result(volume, phantom, axes, flips):
    def turned(array):
        return np.flip(array.transpose(axes), flips)

    matrix = ijk_to_ras(volume)[:, [*(2 - axis for axis in axes[::-1]), 3]]
    for axis in flips:
        matrix[:, 3] += matrix[:, 2 - axis] * (turned(phantom.corrupted).shape[axis] - 1)
        matrix[:, 2 - axis] *= -1
    stored = addVolumeFromArray(turned(phantom.corrupted), matrix)
    expected = turned(arrayFromVolume(logic.process(volume, method="nmar").corrected))
    np.testing.assert_array_equal(arrayFromVolume(logic.process(stored, method="nmar").corrected), expected)

    axis, preview = axes.index(0), logic.process(stored, method="nmar", onlySlice=1).corrected
    np.testing.assert_array_equal(arrayFromVolume(preview), expected.take([1], axis))
    np.testing.assert_allclose(ijk_to_ras(preview)[:, 3], matrix[:, 3] + matrix[:, 2 - axis])


def test_outputs_lie_where_the_input_does(scene, volume):
    transform, hierarchy = add_shift(scene, 5, 6, 7), scene.GetSubjectHierarchyNode()
    study = hierarchy.CreateStudyItem(hierarchy.CreateSubjectItem(hierarchy.GetSceneItemID(), "Patient"), "Study")
    hierarchy.CreateItem(study, volume)
    volume.SetAndObserveTransformNodeID(transform.GetID())
    volume.SetAttribute("DICOM.instanceUIDs", "1.2.3")
    nodes = logic.process(volume, method="li")
    segmentation = logic.segment(nodes)
    for node in (*outputs(nodes), logic.difference(nodes), segmentation):
        assert node is segmentation or np.array_equal(ijk_to_ras(node), ijk_to_ras(volume))
        assert node.GetParentTransformNode() is transform
        assert hierarchy.GetItemParent(hierarchy.GetItemByDataNode(node)) == study
        assert node.GetAttribute("DICOM.instanceUIDs") is None
    assert not hierarchy.GetItemByDataNode(nodes.unblended)


def test_the_window_is_the_users_or_else_soft_tissue_on_the_scans_own_scale(volume, phantom):
    def window(node):
        display = logic.process(node, method="li").corrected.GetDisplayNode()
        return display.GetWindow(), display.GetLevel()

    assert window(volume) == (400, 40)
    assert window(addVolumeFromArray((phantom.corrupted + 1024).astype(np.uint16), ijk_to_ras(volume))) == (400, 1064)
    volume.GetDisplayNode().AutoWindowLevelOff()
    volume.GetDisplayNode().SetWindowLevel(1800, 450)
    assert window(volume) == (1800, 450)


@pytest.mark.parametrize("handedness", [1, -1])
def test_results_survive_saving_and_still_blend(scene, volume, phantom, tmp_path, handedness):
    volume.SetIJKToRASMatrix(slicer.util.vtkMatrixFromArray(ijk_to_ras(volume) * [1, 1, handedness, 1]))
    first, second = (logic.process(volume, method=method) for method in ("nmar", "li"))
    assert first.labels.GetDisplayNode().GetColorNode() is second.labels.GetDisplayNode().GetColorNode()
    logic.blend(first, 0.9, 0)
    record = first.record
    reopen(scene, tmp_path / "scene.mrb")

    nodes = OutputNodes.of(scene.GetFirstNodeByName("CT NMAR"))
    assert nodes.corrected is not first.corrected
    assert (nodes.record, nodes.blend) == (record, (0.9, 0))
    assert colour_names(nodes.labels) == ["Mild artifact", "Severe artifact", "Metal"]
    difference = logic.difference(nodes)
    logic.blend(nodes, 0.4, 0.3)
    expected = ctmar.correct(phantom.corrupted, phantom.spacing, "nmar").blend(0.4, 0.3)
    # Slicer reverses the slices of a left-handed volume as it loads them.
    np.testing.assert_array_equal(arrayFromVolume(nodes.corrected)[::handedness], expected)
    np.testing.assert_array_equal(arrayFromVolume(difference)[::handedness], expected - phantom.corrupted)


@pytest.mark.parametrize("damage", ["edited", "flipped", "reversed", "input", "unblended"])
def test_blending_refuses_what_would_come_out_wrong(scene, volume, damage):
    nodes = logic.process(volume, method="li")
    before = arrayFromVolume(nodes.corrected).copy()
    voxels = arrayFromVolume(volume)
    if damage in ("edited", "flipped", "reversed"):
        voxels[:] = {"edited": voxels.clip(-900), "flipped": voxels[..., ::-1], "reversed": voxels[::-1]}[damage]
        arrayFromVolumeModified(volume)
    else:
        scene.RemoveNode(getattr(nodes, damage))
    with pytest.raises(ctmar.MarError, match=r"(edited|deleted).*pply again"):
        logic.blend(nodes, 0.5, 0.2)
    np.testing.assert_array_equal(arrayFromVolume(nodes.corrected), before)
    assert nodes.blend == (0.5, 1)


def test_edits_survive_any_order_of_unfinished_blends_and_reopening(scene, volume, phantom, tmp_path):
    nodes, random = logic.process(volume, method="li"), np.random.default_rng(0)
    full, attention = (arrayFromVolume(node).copy() for node in (nodes.unblended, nodes.attention))
    blender, shown, edits = Blender(nodes), arrayFromVolume(nodes.corrected), {}
    for move in range(30):
        planes = [(axis, int(random.integers(size))) for axis, size in enumerate(shown.shape) if random.random() < 0.7]
        blender.start(*random.random(2), planes)
        place = tuple(random.integers(shown.shape))
        edits[place] = shown[place] = shown[place] + 1  # So slight that some later blend gives the same.
        if move % 7 == 0:
            logic.blend(nodes, *random.random(2))
    blender.finish()
    reopen(scene, tmp_path / "scene.mrb")
    nodes = OutputNodes.of(scene.GetFirstNodeByName("CT LI"))
    logic.blend(nodes, 0.7, 0.2)
    expected = ctmar.blend(phantom.corrupted, full, attention, 0.7, 0.2)
    for place, value in edits.items():
        expected[place] = value
    np.testing.assert_array_equal(arrayFromVolume(nodes.corrected), expected)


def test_a_scene_of_version_0_1_opens_whole(scene):
    assert scene.ReadFromMRB(str(Path(__file__).parent / "released/scene.mrb"), True)
    nodes = OutputNodes.of(scene.GetFirstNodeByName("CT LI"))
    assert (nodes.blend, nodes.title, nodes.uncertainty) == ((0.8, 0.25), "LI", None)
    assert colour_names(nodes.labels) == ["Mild artifact", "Severe artifact", "Metal"]
    assert segment_voxels(nodes.segmentation, "Bone", nodes.input).any()
    original, full = arrayFromVolume(nodes.input), arrayFromVolume(nodes.unblended)
    assert not np.array_equal(arrayFromVolume(nodes.corrected), full)
    logic.blend(nodes, 0.5, 1)
    np.testing.assert_array_equal(arrayFromVolume(nodes.corrected), full)
    np.testing.assert_array_equal(arrayFromVolume(nodes.difference), full - original)
    original[:] = original[:, ::-1]
    with pytest.raises(ctmar.MarError, match="input was edited"):
        logic.blend(nodes, 0.5, 0)


def test_working_copies_go_with_their_result_and_not_with_its_clone(application, scene, volume):
    nodes = logic.process(volume, method="li")
    clones = [application[1]["Volumes"].CloneVolume(scene, nodes.corrected, "Clone") for _ in range(2)]
    scene.RemoveNode(clones[0])
    logic.blend(nodes, 0.5, 0.5)
    in_data = scene.AddNewNodeByClass("vtkMRMLScalarVolumeNode")
    in_data.CopyContent(nodes.corrected)  # As the Data module clones.
    assert OutputNodes.of(clones[1]) is OutputNodes.of(in_data) is None
    scene.RemoveNode(in_data)
    scene.RemoveNode(nodes.corrected)
    names = {node.GetName() for node in slicer.util.getNodesByClass("vtkMRMLVolumeNode")}
    assert names == {"CT", clones[1].GetName(), "CT LI labels", "CT LI attention (size of the correction)"}


def test_a_sequence_is_corrected_frame_by_frame(scene, volume, phantom):
    frames = [phantom.corrupted, phantom.corrupted[:, :, ::-1], phantom.clean.clip(max=1500).astype(np.int16)]
    volumes = [addVolumeFromArray(frame, ijk_to_ras(volume)) for frame in frames]
    expected = [arrayFromVolume(logic.process(one, method="li").corrected) for one in volumes]
    sequence = add_sequence(volumes)
    nodes = logic.process(sequence, method="li")
    assert nodes.sequence.GetName() == "4D LI"
    assert any(note.startswith("Frame 3: No metal") for note in nodes.notes)
    browser = scene.GetFirstNodeByClass("vtkMRMLSequenceBrowserNode")
    for number in (1, 2, 0):
        browser.SetSelectedItemNumber(number)
        assert nodes.sequence.GetNthIndexValue(number) == sequence.GetNthIndexValue(number)
        np.testing.assert_array_equal(arrayFromVolume(nodes.input), frames[number])
        np.testing.assert_array_equal(arrayFromVolume(nodes.corrected), expected[number])
        assert arrayFromVolume(nodes.labels).any() == (number < 2)
        assert OutputNodes.of(nodes.corrected) == nodes
    nodes.remove()
    assert slicer.util.getNodesByClass("vtkMRMLSequenceNode") == [sequence]


@pytest.mark.parametrize("mirror", [1, -1])
def test_saved_models_are_those_of_ctmar_and_lie_on_the_scan(scene, volume, phantom, tmp_path, mirror):
    toWorld = np.array([[mirror, 0, 0, 5], [0, 1, 0, 6], [0, 0, 1, 7], [0, 0, 0, 1.0]])
    transform = scene.AddNewNodeByClass("vtkMRMLLinearTransformNode")
    transform.SetMatrixTransformToParent(slicer.util.vtkMatrixFromArray(toWorld))
    volume.SetAndObserveTransformNodeID(transform.GetID())
    nodes = logic.process(volume, method="li")
    logic.segment(nodes)
    result = ctmar.correct(phantom.corrupted, phantom.spacing, "li")
    labels = bone.segment(result.corrected, result.metal, phantom.spacing)
    affine = np.diag([-1, -1, 1, 1]) @ toWorld @ ijk_to_ras(volume)[:, [2, 1, 0, 3]]
    for path, mesh in zip(logic.saveModels(nodes, tmp_path), surfaces(labels, affine, result.metal_share).values()):
        saved = np.fromfile(path, np.dtype("3f4,(3,3)f4,u2"), offset=84)["f1"]
        np.testing.assert_allclose(saved, mesh.vertices[mesh.faces], atol=1e-3)
    with pytest.raises(ctmar.MarError, match="already exists"):
        logic.saveModels(nodes, tmp_path)


def test_a_turned_region_limits_the_change(scene, volume, phantom):
    full = arrayFromVolume(logic.process(volume, method="li").corrected)
    volume.SetAndObserveTransformNodeID(add_shift(scene, 30, 0, 40).GetID())
    roi = scene.AddNewNodeByClass("vtkMRMLMarkupsROINode")
    roi.SetCenter(90, -50, 45)
    roi.SetSize(120, 90, 30)
    nodes = logic.process(volume, method="li", roi=roi)

    world = np.moveaxis(np.indices(full.shape)[::-1], 0, -1) @ ijk_to_ras(volume)[:3, :3].T + ijk_to_ras(volume)[:3, 3]
    inside = (np.abs(world + np.array([30, 0, 40]) - [90, -50, 45]) <= [60, 45, 15]).all(axis=-1)
    assert (full != phantom.corrupted)[inside].any()
    np.testing.assert_array_equal(arrayFromVolume(nodes.corrected), np.where(inside, full, phantom.corrupted))
    roi.SetCenter(0, 0, 5000)
    with pytest.raises(ctmar.MarError, match="outside the volume"):
        logic.process(volume, method="li", roi=roi)


def test_segments_are_those_of_ctmar_and_can_mark_the_metal(scene, volume, phantom):
    nodes = logic.process(volume, method="li")
    segmentation = logic.segment(nodes)
    metal, solid = (segment_voxels(segmentation, name, volume) for name in ("Metal", "Bone"))
    np.testing.assert_array_equal(metal, arrayFromVolume(nodes.labels) == 3)
    np.testing.assert_array_equal(solid, bone.segment(arrayFromVolume(nodes.corrected), metal, phantom.spacing) == 2)
    assert solid.any()

    again = logic.process(volume, method="li", metalSegment=(segmentation, "Metal"))
    np.testing.assert_array_equal(arrayFromVolume(again.labels) == 3, metal)
    segmentation.SetAndObserveTransformNodeID(add_shift(scene, *ijk_to_ras(volume)[:3, 0] * 3).GetID())
    moved = logic.findMetal(volume, metalSegment=(segmentation, "Metal"))
    np.testing.assert_array_equal(arrayFromVolume(moved.node) > 0, np.roll(metal, 3, axis=2))
    with pytest.raises(ctmar.MarError, match="segment was not found"):
        logic.process(volume, metalSegment=(segmentation, "Screws"))


def test_a_volume_without_metal_comes_back_with_a_note(scene, phantom):
    nodes = logic.process(addVolumeFromArray(phantom.corrupted[2:3]), method="nmar")
    np.testing.assert_array_equal(arrayFromVolume(nodes.corrected), phantom.corrupted[2:3])
    assert any("No metal" in note for note in nodes.notes)


@pytest.mark.parametrize(
    ("node_class", "components", "cause"),
    [
        ("vtkMRMLModelNode", 0, "not a scalar volume"),
        ("vtkMRMLSequenceNode", 0, "sequence is empty"),
        ("vtkMRMLScalarVolumeNode", 0, "holds no image"),
        ("vtkMRMLScalarVolumeNode", 5, "4D"),
        ("vtkMRMLLabelMapVolumeNode", 1, "label map"),
        ("vtkMRMLVectorVolumeNode", 3, "several values"),
    ],
)
def test_other_nodes_are_refused(scene, node_class, components, cause):
    node = scene.AddNode(getattr(slicer, node_class)())
    if components:
        image = vtk.vtkImageData()
        image.SetDimensions(4, 4, 2)
        image.AllocateScalars(vtk.VTK_SHORT, components)
        node.SetAndObserveImageData(image)
    with pytest.raises(ctmar.MarError, match=cause):
        logic.process(node)


def test_refusals_of_the_core_arrive_as_they_are(scene, volume, phantom, tmp_path):
    (tmp_path / "bad.safetensors").write_text("not weights")
    not_finite = addVolumeFromArray(np.where(phantom.metal, np.nan, phantom.corrupted))
    before = scene.GetNumberOfNodes()
    with pytest.raises(ctmar.MarError, match=r"^bad\.safetensors is damaged"):
        logic.process(volume, weights=tmp_path / "bad.safetensors")
    with pytest.raises(ctmar.MarError, match="NaN"):
        logic.process(not_finite)
    assert scene.GetNumberOfNodes() == before


@pytest.mark.parametrize("logic", [GraphMARLogic, MARMambaLogic])
def test_a_real_scan_loaded_by_slicer_is_corrected(logic, application, shared):
    volume = application[1]["Volumes"].AddArchetypeVolume(str(shared / "data/real/spine_rods.nii.gz"), "spine")
    worst = (arrayFromVolume(volume) > 2500).sum(axis=(1, 2)).argmax()
    nodes = logic().process(volume, onlySlice=worst)
    before = arrayFromVolume(volume)[worst : worst + 1]
    after, labels = arrayFromVolume(nodes.corrected), arrayFromVolume(nodes.labels)
    assert set(np.unique(labels)) == {0, 1, 2, 3}
    np.testing.assert_array_equal(after[labels == 3], before[labels == 3])
    assert np.abs(after - before.astype(float))[labels == 2].mean() > 50


def load_dicom(logics, files):
    files = sorted(files, key=lambda path: pydicom.dcmread(path).ImagePositionPatient[2])
    names = vtk.vtkStringArray()
    for path in files:
        names.InsertNextValue(str(path))
    return logics["Volumes"].AddArchetypeScalarVolume(str(files[0]), "series", 0, names)


@pytest.mark.parametrize("source", ["phantom", "dental_filling"])
def test_dicom_export_derives_from_the_source_and_loads_back(
    application, volume, source, request, tmp_path, monkeypatch
):
    if source == "phantom":
        with pytest.warns(UserWarning, match="made-up patient ID"):
            files = logic.exportDICOM(logic.process(volume, method="li"), tmp_path / "first")
    else:
        files = list((request.getfixturevalue("shared") / "data/dicom" / source).iterdir())
    by_uid = {pydicom.dcmread(path).SOPInstanceUID: str(path) for path in files}
    scan = load_dicom(application[1], files)
    nodes = logic.process(scan, method="li")
    logic.blend(nodes, 0.5, 0.3)
    dropped = logic.exportDICOM(nodes, tmp_path / "loaded as files")
    scan.SetAttribute("DICOM.instanceUIDs", " ".join(by_uid))
    with pytest.raises(ctmar.MarError, match="DICOM files were not found"):
        logic.exportDICOM(nodes, tmp_path / "lost")
    given = logic.exportDICOM(nodes, tmp_path / "given", files)
    monkeypatch.setattr(slicer, "dicomDatabase", SimpleNamespace(fileForInstance=by_uid.get), raising=False)
    for written in (dropped, given, logic.exportDICOM(nodes, tmp_path / "looked up")):
        loaded, header = load_dicom(application[1], written), pydicom.dcmread(written[0])
        np.testing.assert_array_equal(arrayFromVolume(loaded), arrayFromVolume(nodes.corrected))
        np.testing.assert_allclose(ijk_to_ras(loaded), ijk_to_ras(volume if source == "phantom" else scan), atol=1e-3)
        assert header.StudyInstanceUID == pydicom.dcmread(files[0]).StudyInstanceUID
        assert header.SourceImageSequence[0].ReferencedSOPInstanceUID in by_uid
