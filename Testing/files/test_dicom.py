"""DICOM as it really comes, and the derived series that goes back."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom.data import get_testdata_file

import ctmar
from commands import correct, folder, refused, voxels
from ctmar.files import dicom_export, read_scan
from ctmar.files.dicom_export import export_series
from ctmar.phantom import make_phantom
from dicom_samples import NAME, enhanced, item, load, make_series, recode, save, store, validator_errors, values


@pytest.fixture(scope="module")
def hu():
    return make_phantom(size=128).corrupted[:, 8:-8]


@pytest.fixture(scope="module")
def expected(hu):
    return ctmar.correct(hu, (4, 2.5, 3), "li").corrected


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export(scan, array, target="out", **options):
    return export_series(array, scan.spacing_zyx, scan.direction_zyx, scan.origin, scan.sources, target, **options)


def test_a_messy_folder_gives_its_one_ct_series(hu, expected):
    images = make_series(hu)
    paths = save(images, "Hüfte 髋/a", "Hüfte 髋/b/c")
    scout = make_series(hu[:1, :50], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], SeriesNumber=1)
    dose = make_series(hu[:1], ImageType=["DERIVED", "SECONDARY", "SCREEN SAVE"], SeriesNumber=999)
    key = make_series(hu[:1, :60], SeriesInstanceUID=images[0].SeriesInstanceUID)
    save([*scout, *dose, *key, *make_series(hu, Modality="PT", SeriesNumber=4)], "Hüfte 髋/a")
    shutil.copy(paths[0], "Hüfte 髋/copy")
    shutil.copy(get_testdata_file("test-SR.dcm", download=False), "Hüfte 髋/report")
    shutil.copy(get_testdata_file("DICOMDIR", download=False), "Hüfte 髋/DICOMDIR")
    Path("Hüfte 髋/README.TXT").write_text("Viewer")
    Path("Hüfte 髋/a/lock").touch()
    for source in ("Hüfte 髋", "Hüfte 髋/DICOMDIR"):
        assert correct(source, "out.nii.gz", "--overwrite") == 0
        np.testing.assert_array_equal(voxels("out.nii.gz"), expected, strict=True)
    image = sitk.ReadImage("out.nii.gz")
    assert (image.GetOrigin(), image.GetSpacing()) == ((-190, -160, -50), (3, 2.5, 4))


def test_several_series_are_listed_and_chosen(hu, capfd):
    other = make_series(hu[:2], SeriesNumber=7, SeriesDescription="Bone")
    save(make_series(hu) + other, "in")
    refused(capfd, "2 ('Pelvis', 5 slices); 7 ('Bone', 2 slices). Use --series", "in", "out.nii")
    refused(capfd, "no series 3", "in", "out.nii", "--series", 3)
    assert correct("in", "out.nii", "--series", 7) == 0
    assert len(voxels("out.nii")) == len(read_scan("in", other[0].SeriesInstanceUID).voxels) == 2


def test_phases_of_one_series_are_told_apart_or_refused(hu, capfd):
    images = make_series([*hu[:2], *hu[2:4]], [0, 4, 0, 4])
    save(images, "mixed")
    refused(capfd, "4D", "mixed", "out.nii")
    for index, image in enumerate(images):
        image.AcquisitionNumber = index // 2 + 1
    save(images, "numbered")
    np.testing.assert_array_equal(read_scan("numbered", "2.2").voxels, hu[2:4])


FORMS = ["ImplicitVRLittleEndian", "ExplicitVRBigEndian", "DeflatedExplicitVRLittleEndian", "RLE", "JPEG", "JPEG2000"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layout", ["classic", "enhanced"])
def test_transfer_syntaxes_with_a_rescale_for_each_slice(form, layout, hu):
    images = make_series(hu)
    for index, image in enumerate(images):
        store(
            image,
            hu[index],
            (1, 0.5, 0.25)[index % 3],
            -1024 - 10 * index,
        )
    if layout == "classic":
        store(images[1], hu[1], 1, 0, signed=True)
    images = [enhanced(images[::-1])] if layout == "enhanced" else images
    for image in images:
        recode(image, form)
    save(images, "in")
    scan = read_scan("in")
    np.testing.assert_array_equal(scan.voxels, hu)
    export(scan, scan.voxels)
    np.testing.assert_array_equal(values(load("out")), hu)
    if layout == "enhanced":
        assert [image.SourceImageSequence[0].ReferencedFrameNumber for image in load("out")] == [5, 4, 3, 2, 1]


@pytest.mark.parametrize("name", ["MR_small_jpeg_ls_lossless.dcm", "MR_small_jp2klossless.dcm"])
def test_compression_from_other_encoders(name):
    image = pydicom.dcmread(get_testdata_file(name, download=False))
    image.Modality = "CT"
    plain = pydicom.dcmread(get_testdata_file("MR_small.dcm", download=False))
    np.testing.assert_array_equal(read_scan(*save([image], "in")).voxels[0], plain.pixel_array)


def test_lossy_jpeg_of_12_bits():
    path = get_testdata_file("JPGExtended.dcm", download=False)
    image = pydicom.dcmread(path)
    image.Modality, image.SOPClassUID = "CT", pydicom.uid.CTImageStorage
    np.testing.assert_array_equal(read_scan(*save([image], "in")).voxels, voxels(path))


def test_spare_bits_and_files_without_a_preamble(hu):
    (image,) = make_series(hu[:1])
    store(image, hu[0], 1, 1024, signed=True, bits=12)
    image.PixelData = (np.frombuffer(image.PixelData, "<u2") & 0x0FFF | 0x4000).tobytes()
    del image.file_meta
    pydicom.dcmwrite("bare", image, implicit_vr=True, little_endian=True)
    np.testing.assert_array_equal(read_scan("bare").voxels, hu[:1])


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd"])
@pytest.mark.parametrize("tilt", [0, 0.3])
@pytest.mark.parametrize("heights", [[0, 4, 8, 12, 16], [0, 4, 12, 16, 20], [0, 2, 4, 9, 14]])
def test_tilt_and_gaps_keep_every_point_in_its_place(heights, tilt, suffix):
    """The values are a linear function of the position, which interpolation must reproduce."""

    def field(x, y, z):
        return 2 * x + 3 * y + 20 * z + 1000

    row, column = np.indices((40, 30))
    y, dz = -160 + 2.5 * row * np.cos(tilt), -2.5 * row * np.sin(tilt)
    hu = [field(-190 + 3 * column, y, height - 50 + dz) for height in heights]
    images = make_series(hu, heights, tilt)
    for image, plane in zip(images, hu):
        store(image, plane, 0.125, 0, signed=True)
    save(images, "in")
    assert correct("in", "out" + suffix, "--assume-hu") == correct("in", "out", "--assume-hu") == 0
    image = sitk.ReadImage("out" + suffix)
    for index in [(i, j, k) for i in (0, 29) for j in (10, 30) for k in range(image.GetDepth())]:
        assert image[index] == pytest.approx(field(*image.TransformIndexToPhysicalPoint(index)), abs=2.5)
    for new, old in zip(load("out"), images, strict=True):
        assert new.ImagePositionPatient == old.ImagePositionPatient
        assert new.ImageOrientationPatient == old.ImageOrientationPatient


def test_a_missing_slice_is_said_and_the_others_keep_their_values(hu, expected, capsys):
    save(make_series(hu, [0, 4, 12, 16, 20]), "in")
    assert correct("in", "out.nii", "--labels", "labels.nii") == 0
    assert "missing" in capsys.readouterr().out
    np.testing.assert_array_equal(voxels("out.nii")[[0, 1, 3, 4, 5]], expected)
    assert voxels("labels.nii").shape == voxels("out.nii").shape


@pytest.mark.parametrize("form", ["ExplicitVRLittleEndian", "JPEG"])
@pytest.mark.parametrize("kept", [140, 400, 620, 700, -900])
def test_a_cut_file_is_refused(kept, form, hu, capfd):
    images = make_series(hu)
    recode(images[-1], form)
    last = save(images, "in")[-1]
    last.write_bytes(last.read_bytes()[:kept])
    refused(capfd, "damaged", "in", "out")


@pytest.mark.parametrize(
    ("cause", "tags"),
    [
        ("MR, not CT", {"Modality": "MR"}),
        ("PET, not CT", {"Modality": "PT"}),
        ("colour", {"SamplesPerPixel": 3}),
        ("scouts", {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}),
        ("8-bit", {"BitsAllocated": 8}),
        ("past the limit", {"Rows": 60000, "Columns": 60000}),
        ("burnt", {"BurnedInAnnotation": "YES"}),
    ],
)
def test_other_images_are_refused(cause, tags, hu, capfd):
    images = make_series(hu)
    for image in images:
        image.update(tags)
    save(images, "in")
    refused(capfd, cause, "in", "out", "--report", "out.html")


@pytest.mark.parametrize(
    ("charset", "name"), [("ISO_IR 100", NAME), ("ISO_IR 192", "王^小东"), (["", "ISO 2022 IR 87"], "山田^太郎")]
)
def test_the_output_is_a_derived_series_of_the_same_study(charset, name, hu, expected):
    images = make_series(hu, SpecificCharacterSet=charset, PatientName=name, IconImageSequence=[item(Rows=1)])
    for image in images:
        image.add_new("PixelPaddingValue", "US", 0)
    save(images, "in")
    assert correct("in", "out") == 0
    derived = load("out")
    np.testing.assert_array_equal(values(derived), expected)
    for new, old in zip(derived, images, strict=True):
        for keyword in ("PatientName", "PatientID", "StudyInstanceUID", "FrameOfReferenceUID", "PixelSpacing"):
            assert new.get(keyword) == old.get(keyword)
        assert new.SourceImageSequence[0].ReferencedSOPInstanceUID == old.SOPInstanceUID
        assert new.file_meta.MediaStorageSOPInstanceUID == new.SOPInstanceUID
        assert new.ImageType[0] == "DERIVED" and new.PixelPaddingValue == -1024 and "IconImageSequence" not in new
        assert new.SeriesDescription == "LI, research use only: Pelvis"
    assert len({image.SOPInstanceUID for image in derived + images}) == 10
    assert len({image.SeriesInstanceUID for image in derived + images}) == 2


@pytest.mark.parametrize(
    ("low", "high", "dtype", "error"),
    [
        (-32768, 32767, "i2", 0),
        (0, 65535, "u2", 0),
        (-3024, 60000, "f4", 0),
        (-1024.3, 3071, "f8", 0.07),
        (0.01, 0.9, "f4", 1e-5),
    ],
)
def test_values_neither_wrap_nor_shift(low, high, dtype, error):
    array = np.linspace(low, high, 800).reshape(2, 20, 20)
    array = (array if error else array.round()).astype(dtype)
    export_series(array, (2, 1, 1), np.eye(3)[::-1], (0, 0, 0), [], "out")
    np.testing.assert_allclose(values(load("out")), array, rtol=0, atol=error)
    np.testing.assert_allclose(read_scan("out").voxels, array, rtol=0, atol=error)


@pytest.mark.parametrize("code", ["LPS", "LPI", "RAS", "PIR"])
def test_an_array_in_any_order_finds_its_slices(code, hu):
    paths = save(make_series(hu), "in")
    image = sitk.DICOMOrient(sitk.ReadImage([str(path) for path in paths]), code)
    geometry = image.GetSpacing()[::-1], np.reshape(image.GetDirection(), (3, 3))[:, ::-1]
    export_series(sitk.GetArrayFromImage(image), *geometry, image.GetOrigin(), paths[::-1], "out")
    np.testing.assert_array_equal(values(load("out")), hu)
    with pytest.raises(ctmar.MarError, match="not those of its DICOM"):
        export_series(sitk.GetArrayFromImage(image), *geometry, np.add(image.GetOrigin(), 5), paths, "moved")


def test_an_oblique_file_becomes_dicom_in_the_same_place(hu, expected, capsys):
    image = sitk.GetImageFromArray(hu)
    image.SetSpacing((3, 2.5, 4))
    image.SetDirection(sitk.VersorTransform((0, 0.6, 0.8), 0.2).GetMatrix())
    sitk.WriteImage(image, "in.nrrd")
    assert correct("in.nrrd", "v1.0/") == 0
    assert "made-up patient ID" in capsys.readouterr().out
    back = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames("v1.0"))
    np.testing.assert_array_equal(sitk.GetArrayFromImage(back), expected)
    for corner in ((0, 0, 0), (127, 111, 4)):
        assert back.TransformIndexToPhysicalPoint(corner) == pytest.approx(
            image.TransformIndexToPhysicalPoint(corner), abs=1e-4
        )


def test_only_an_earlier_result_is_ever_replaced(hu, capfd):
    save(make_series(hu), "in/deep")
    save(make_series(hu), "other")
    Path("out").mkdir()
    assert correct("in", "out") == 0
    first = load("out")[0].SeriesInstanceUID
    refused(capfd, "--overwrite", "in", "out")
    refused(capfd, "is an input", "in", "in", "--overwrite")
    refused(capfd, "did not write", "in", "in/deep", "--overwrite")
    refused(capfd, "holds an input", "out/CT00001.dcm", "out", "--overwrite")
    refused(capfd, "did not write", "in", "other", "--overwrite")
    refused(capfd, "inside the DICOM output", "in", "out", "--labels", "out/labels.nii", "--overwrite")
    assert correct("in", "out", "--overwrite") == 0
    assert len(load("out")) == 5 and load("out")[0].SeriesInstanceUID != first
    assert sorted(os.listdir()) == ["in", "other", "out"]


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "full"), 1)])
def test_a_series_appears_whole_or_not_at_all(error, status, hu, monkeypatch):
    save(make_series(hu), "in")
    assert correct("in", "out") == 0
    before, save_dicom = folder(), dicom_export.save_dicom

    def fail_late(image, path):
        if image.InstanceNumber == 4:
            raise error
        save_dicom(image, path)

    monkeypatch.setattr(dicom_export, "save_dicom", fail_late)
    assert correct("in", "out", "--overwrite") == correct("in", "new") == status
    assert folder() == before


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_kill_leaves_no_series_and_exporting_needs_no_torch(hu):
    save(make_series(hu), "in")
    script = """
import os, sys
sys.modules.update(torch=None, numba=None, nibabel=None, isal=None, scipy=None)
from ctmar.files import dicom_export, read_scan
scan = read_scan("in")
save = dicom_export.save_dicom
dicom_export.save_dicom = lambda image, path: save(image, path) if image.InstanceNumber < 4 else os.kill(os.getpid(), 9)
dicom_export.export_series(scan.voxels, scan.spacing_zyx, scan.direction_zyx, scan.origin, scan.sources, "out")
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    (left,) = set(Path().iterdir()) - {Path("in")}
    assert left.name.startswith(".ctmar-") and left.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("source", ["classic", "enhanced", "file"])
def test_the_validator_finds_no_error(source, hu):
    if source == "file":
        sitk.WriteImage(sitk.GetImageFromArray(hu + np.float32(0.3)), "in.nii")
    else:
        images = make_series(hu, [0, 2, 4, 9, 14], 0.2)
        save([enhanced(images)] if source == "enhanced" else images, "in")
    assert correct("in.nii" if source == "file" else "in", "out") == 0
    assert validator_errors("out") == []


@pytest.mark.parametrize("name", ["dental_filling", "dental_heavy"])
def test_real_series_validate_and_load_in_slicer(name, shared, tmp_path):
    import vtk

    from slicer_scene import ijk_to_ras, open_scene, slicer

    source = shared / "data" / "dicom" / name
    assert correct(source, "out") == 0
    with open_scene(tmp_path) as (_, logics):
        nodes = []
        for series in (source, tmp_path / "out"):
            files = vtk.vtkStringArray()
            for file in sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(series)):
                files.InsertNextValue(file)
            nodes.append(logics["Volumes"].AddArchetypeScalarVolume(files.GetValue(0), "scan", 0, files))
        before, after = map(slicer.util.arrayFromVolume, nodes)
        np.testing.assert_allclose(*map(ijk_to_ras, nodes))
        np.testing.assert_array_equal(
            after, ctmar.correct(before.astype(np.int16), nodes[0].GetSpacing()[::-1], "li").corrected
        )
        assert (after != before).any()
    assert validator_errors("out") == []
