"""Segments, models, uncertainty, the blend and regions, from file to file."""

import json
import os
from dataclasses import replace
from pathlib import Path

import highdicom
import numpy as np
import pytest
import SimpleITK as sitk

import ctmar
from commands import correct, refused, voxels
from ctmar.files import job, read_scan
from ctmar.files.stl import save_models
from ctmar.networks import weights
from ctmar.networks.model import Model, ModelSpec
from dicom_samples import NAME, enhanced, make_series, save
from meshes import measure, triangles_in

Z, Y, X = np.indices((6, 40, 48))
ROD, BONE = np.hypot(Y - 15, X - 30) < 2.5, np.hypot(Y - 24, X - 18) < 6
HU = np.select([ROD & (Z > 1), BONE, np.hypot(Y - 20, X - 24) < 19], [3071, 800, 40], -1000).astype(np.int16)
HU[2:, 15, 8:27] -= 200
UNCERTAINTY = np.where((Z == 3) & (np.abs(Y - 22) < 2), 150, 10).astype(np.float32)
FOUND = ("--metal-threshold", "2500")


@pytest.fixture(autouse=True)
def image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image = sitk.GetImageFromArray(HU)
    image.SetSpacing((1.5, 1.5, 3))
    image.SetOrigin((-30, 100, -700))
    image.SetDirection(sitk.VersorTransform((0, 0.6, 0.8), 0.2).GetMatrix())
    sitk.WriteImage(image, "scan.nrrd")
    return image


@pytest.fixture
def result(image):
    return ctmar.correct(image, method="li", metal_threshold=2500)


@pytest.fixture
def uncertain(monkeypatch):
    """Jobs run LI, with a known uncertainty."""
    correct_region = job.correct_region
    monkeypatch.setattr(
        job,
        "correct_region",
        lambda *given, **options: replace(
            correct_region(*given, **options | {"method": "li"}), uncertainty=UNCERTAINTY
        ),
    )


def test_segments_and_models_lie_on_the_scan_and_equal_pythons(image, result):
    assert correct("scan.nrrd", "out.nii", "--segments", "s.nii.gz", "--models", "models", *FOUND) == 0
    labels = voxels("s.nii.gz")
    np.testing.assert_array_equal(labels, result.segment(), strict=True)
    assert np.array_equal(labels[0] == 2, BONE[0]) and np.array_equal(labels == 1, HU > 2500)
    for value, path in enumerate(save_models("python", result.surfaces()), 1):
        triangles = triangles_in(Path("models", path.name))
        np.testing.assert_allclose(triangles, triangles_in(path), atol=1e-3)
        closed, *_, volume = measure(triangles)
        assert closed and volume == pytest.approx((labels == value).sum() * 1.5**2 * 3, rel=0.08)
        centre = image.TransformContinuousIndexToPhysicalPoint(np.argwhere(labels == value).mean(axis=0)[::-1])
        np.testing.assert_allclose(triangles.mean(axis=(0, 1)), centre, atol=1)


def test_slicer_opens_named_segments_and_models_on_the_scan(result):
    slicer = pytest.importorskip("slicer")
    assert correct("scan.nrrd", "out.nii", "--segments", "s.seg.nrrd", "--models", ".", *FOUND) == 0
    np.testing.assert_array_equal(voxels("s.seg.nrrd"), result.segment())
    scene, bounds = slicer.vtkMRMLScene(), np.zeros((2, 6))
    for kind, name, box in (("Segmentation", "s.seg.nrrd", bounds[0]), ("Model", "bone.stl", bounds[1])):
        node, storage = (scene.AddNode(getattr(slicer, f"vtkMRML{kind}{end}")()) for end in ("Node", "StorageNode"))
        storage.SetFileName(os.path.abspath(name))
        assert storage.ReadData(node)
        node.GetRASBounds(box)
    segmentation = scene.GetFirstNodeByClass("vtkMRMLSegmentationNode").GetSegmentation()
    metal, bone = (segmentation.GetNthSegment(number) for number in range(2))
    assert (metal.GetName(), bone.GetName(), bone.GetLabelValue()) == ("Metal", "Bone", 2)
    assert metal.GetColor() == pytest.approx((0.2, 0.6, 1))
    in_ras = triangles_in("bone.stl").reshape(-1, 3) * (-1, -1, 1)
    np.testing.assert_allclose(bounds[1].reshape(3, 2).T, [in_ras.min(axis=0), in_ras.max(axis=0)], atol=1e-3)


@pytest.mark.filterwarnings("ignore:Invalid value for VR")
@pytest.mark.parametrize("form", ["classic", "enhanced", "sparse"])
def test_a_seg_refers_to_its_source_and_holds_the_uncertain_region(form, uncertain):
    images = make_series(HU, heights=[0, 4, 8, 12, 20, 24], tilt=0.2)
    if form == "sparse":
        for one in images:
            del one.SliceThickness, one.FrameOfReferenceUID
            one.PatientSex, one.PatientName = "Unknown", "Anonymous"
    sources = [enhanced(images)] if form == "enhanced" else images
    save(sources, "in")
    assert correct("in", "out", "--segments", "seg.dcm", "--method", "graphmar", *FOUND) == 0
    seg = highdicom.seg.segread("seg.dcm")
    assert [one.SegmentLabel for one in seg.SegmentSequence] == ["Metal", "Bone", "Uncertain"]
    assert seg.PatientName == ("Anonymous" if form == "sparse" else NAME)
    first = images[0]
    expected_uids = [(first.StudyInstanceUID, first.SeriesInstanceUID, one.SOPInstanceUID) for one in sources]
    assert sorted(seg.get_source_image_uids()) == sorted(expected_uids)
    if form == "enhanced":
        masks = seg.get_pixels_by_source_frame(first.SOPInstanceUID, range(1, 7))
    else:
        masks = seg.get_pixels_by_source_instance([one.SOPInstanceUID for one in images])
    labels = ctmar.correct(read_scan("in"), method="li", metal_threshold=2500).segment()
    np.testing.assert_array_equal(masks, np.stack([labels == 1, labels == 2, (UNCERTAINTY > 100) & (labels != 1)], -1))
    places = {tuple(one.PlanePositionSequence[0].ImagePositionPatient) for one in seg.PerFrameFunctionalGroupsSequence}
    assert places == {tuple(one.ImagePositionPatient) for one in images}


def test_models_of_uneven_slices_keep_their_places():
    save(make_series(HU, heights=[0, 12, 16, 20, 24, 28]), "in")
    assert correct("in", "out", "--models", "models", *FOUND) == 0
    heights = triangles_in("models/metal.stl")[..., 2] + 50
    assert (heights.min(), heights.max()) == pytest.approx((14, 30), abs=1.5)


def test_a_scan_with_nothing_to_segment(capsys):
    save(make_series(HU.clip(None, 40)), "in")
    assert correct("in", "out", "--models", "models", "--segments", "seg.dcm", *FOUND) == 0
    assert "metal.stl is empty" in capsys.readouterr().out and len(triangles_in("models/bone.stl")) == 0
    assert not highdicom.seg.segread("seg.dcm").pixel_array.any()


def test_the_uncertainty_is_written(uncertain):
    assert correct("scan.nrrd", "out.nii", "--uncertainty", "u.nii.gz", "--method", "graphmar", *FOUND) == 0
    np.testing.assert_array_equal(voxels("u.nii.gz"), UNCERTAINTY, strict=True)


def test_the_blend(result):
    assert correct("scan.nrrd", "out.nrrd", "--blend", "0.9", "0.3", *FOUND) == 0
    np.testing.assert_array_equal(voxels("out.nrrd"), result.blend(0.9, 0.3))
    assert not np.array_equal(voxels("out.nrrd"), result.corrected)


@pytest.mark.parametrize("form", ["box", "markup", "mask"])
def test_only_a_region_is_corrected(form, image, result):
    points = np.stack([Z, Y, X, np.ones_like(Z)], -1) @ result.lps_affine[:3].T
    centre, size, axes = points[3, 15, 15], np.array([20.0, 12, 7]), np.eye(3)
    options = ["--box", *(centre + size / 2), *(centre - size / 2)]
    if form == "markup":
        axes, options = np.array([[0.8, -0.6, 0], [0.6, 0.8, 0], [0, 0, 1]]), ["--region", "roi.mrk.json"]
        roi = {"type": "ROI", "center": list(centre), "size": list(size), "orientation": list(axes.flat)}
        Path("roi.mrk.json").write_text(json.dumps({"markups": [{**roi, "coordinateSystem": "LPS"}]}))
    inside = (np.abs((points - centre) @ axes) <= size / 2).all(axis=-1)
    if form == "mask":
        sitk.WriteImage(result.image(inside.astype(np.uint8)), "roi.nrrd")
        options = ["--region", "roi.nrrd"]
    assert correct("scan.nrrd", "out.nrrd", "--attention", "a.nrrd", *options, *FOUND) == 0
    np.testing.assert_array_equal(voxels("out.nrrd"), np.where(inside, result.corrected, HU))
    assert voxels("a.nrrd")[inside].any() and not voxels("a.nrrd")[~inside].any()


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("Write .seg.nrrd", ["--segments", "seg.dcm"]),
        ("not named as", ["--segments", "seg.stl"]),
        ("need a folder", ["--models", "scan.nrrd"]),
        ("--overwrite", ["--models", "old"]),
        ("no folder", ["--models", "absent/models"]),
        ("no uncertainty", ["--uncertainty", "u.nii"]),
        ("bone threshold", ["--models", "new", "--bone-threshold", "-5"]),
        ("between 0 and 1", ["--blend", "0.5", "2"]),
        ("outside the volume", ["--models", "new", "--box", 0, 0, 0, 9, 9, 9]),
        ("not a box", ["--box", 0, 0, 0, 9, 9, 0]),
        ("one ROI", ["--region", "old/empty.json"]),
    ],
)
def test_what_cannot_be_done_is_refused(cause, options, capfd):
    Path("old").mkdir()
    for name in ("bone.stl", "empty.json"):
        Path("old", name).write_text("{}")
    refused(capfd, cause, "scan.nrrd", "out.nii", *options, *FOUND)


def test_weights_without_an_uncertainty_are_refused_before_any_work(capfd, monkeypatch):
    weights.save(Model(ModelSpec("unet", "guided", {"widths": [8, 8], "depths": [1, 1]})), Path("old.safetensors"))
    monkeypatch.delattr(job, "correct_region")
    refused(capfd, "no uncertainty", "scan.nrrd", "out.nii", "--uncertainty", "u.nii", "--weights", "old.safetensors")
