"""`ctmar correct`, from file to file."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import ctmar
from commands import correct, folder, refused, voxels
from ctmar.commands.cli import main
from ctmar.files import job
from ctmar.files.images import SUFFIXES
from ctmar.phantom import make_phantom


@pytest.fixture(scope="module")
def phantom():
    return make_phantom(size=128)


@pytest.fixture(scope="module")
def expected(phantom):
    return ctmar.correct(phantom.corrupted, phantom.spacing, "li")


@pytest.fixture
def save(phantom, tmp_path, monkeypatch):
    """Writes an oblique image into the working folder, which starts with scan.nii.gz in it."""
    monkeypatch.chdir(tmp_path)

    def save(name, voxels=phantom.corrupted):
        image = sitk.GetImageFromArray(voxels)
        image.SetSpacing(phantom.spacing[::-1])
        image.SetOrigin((-190.5, -170.25, 33))
        image.SetDirection(sitk.VersorTransform((0, 0.6, 0.8), 0.2).GetMatrix())
        sitk.WriteImage(image, name)
        return image

    save("scan.nii.gz")
    return save


@pytest.mark.parametrize(("source", "target"), list(zip(SUFFIXES, SUFFIXES[1:] + SUFFIXES[:1])))
def test_every_format_keeps_voxels_and_geometry(source, target, save, expected):
    original = save(f"in put{source}")
    assert correct(f"in put{source}", f"out{target}", "--labels", f"l{target}", "--attention", f"a{target}") == 0
    for name, array in (("out", expected.corrected), ("l", expected.labels), ("a", expected.attention)):
        image = sitk.ReadImage(name + target)
        np.testing.assert_array_equal(sitk.GetArrayFromImage(image), array, strict=True)
        for part in ("GetOrigin", "GetSpacing", "GetDirection"):
            assert getattr(image, part)() == pytest.approx(getattr(original, part)(), abs=1e-5)
    assert not list(Path().glob(".*"))


def test_it_shows_progress_and_says_what_it_did(save, capsys):
    assert correct("scan.nii.gz", "out.nrrd") == 0
    printed = capsys.readouterr()
    assert "100%" in printed.err
    assert "Wrote out.nrrd" in printed.out and "metal in 4 of 5 slices" in printed.out


def test_a_two_dimensional_file_stays_so(save, phantom):
    sitk.WriteImage(save("scan.nii.gz")[:, :, 0], "slice.nrrd")
    assert correct("slice.nrrd", "out.nrrd") == 0
    np.testing.assert_array_equal(
        voxels("out.nrrd"), ctmar.correct(phantom.corrupted[0], phantom.spacing, "li").corrected
    )


def test_no_metal_is_said_and_changes_nothing(save, phantom, capsys):
    assert correct("scan.nii.gz", "out.nii", "--metal-threshold", "5000") == 0
    assert "No metal was found" in capsys.readouterr().out
    np.testing.assert_array_equal(voxels("out.nii"), phantom.corrupted)


def test_capitals_and_accents_in_names(save, expected):
    Path("scan.nii.gz").rename("Hüfte.NII.GZ")
    assert correct("Hüfte.NII.GZ", "Hüfte neu.MHA") == 0
    assert sorted(os.listdir()) == ["Hüfte neu.MHA", "Hüfte.NII.GZ"]
    np.testing.assert_array_equal(voxels(str(Path("Hüfte neu.MHA").rename("out.mha"))), expected.corrected)


def test_an_uncompressed_namesake_is_not_read_instead(save, phantom, expected):
    save("scan.nii", np.zeros_like(phantom.corrupted))
    assert correct("scan.nii.gz", "out.nrrd") == 0
    np.testing.assert_array_equal(voxels("out.nrrd"), expected.corrected)


@pytest.mark.parametrize("stored", [np.s_[:, :, :], np.s_[10:120, 40:100, 0:2], np.s_[::-1, :, ::-1]])
def test_a_mask_may_be_cropped_or_flipped(stored, save, phantom):
    mask = phantom.metal.astype(np.uint8)
    mask[2:] = 0
    sitk.WriteImage(save("mask.nrrd", 7 * mask)[stored], "mask.nrrd")
    assert correct("scan.nii.gz", "out.nii", "--metal", "mask.nrrd", "--labels", "labels.nii") == 0
    np.testing.assert_array_equal(voxels("labels.nii") == 3, mask)


def test_a_mask_that_does_not_fit_is_refused(save, phantom, capfd):
    mask = phantom.metal.astype(np.uint8)
    sitk.WriteImage(sitk.GetImageFromArray(mask), "lost.nrrd")
    sitk.WriteImage(save("coarse.nrrd", mask)[::2, ::2, :], "coarse.nrrd")
    for name in ("lost.nrrd", "coarse.nrrd"):
        refused(capfd, "not those of the scan", "scan.nii.gz", "out.nii", "--metal", name)
    refused(capfd, "not a mask", "scan.nii.gz", "out.nii", "--metal", "scan.nii.gz")
    refused(capfd, "only one", "scan.nii.gz", "out.nii", "--metal", "lost.nrrd", "--metal-threshold", "2000")


def test_an_output_is_replaced_only_on_request(save, capfd, expected):
    Path("out.nii").write_text("earlier")
    refused(capfd, "--overwrite", "scan.nii.gz", "out.nii")
    refused(capfd, "--overwrite", "scan.nii.gz", "new.nii", "--labels", "out.nii")
    assert correct("scan.nii.gz", "out.nii", "--overwrite") == 0
    np.testing.assert_array_equal(voxels("out.nii"), expected.corrected)


def test_an_input_is_never_replaced(save, phantom, capfd):
    os.link("scan.nii.gz", "link.nii.gz")
    save("mask.nii", phantom.metal.astype(np.uint8))
    save("pair.mhd")
    refused(capfd, "is an input", "scan.nii.gz", os.path.abspath("scan.nii.gz"), "--overwrite")
    refused(capfd, "is an input", "scan.nii.gz", "link.nii.gz", "--overwrite")
    refused(
        capfd, "is an input", "scan.nii.gz", "out.nii", "--metal", "mask.nii", "--labels", "mask.nii", "--overwrite"
    )
    refused(capfd, "pair.raw is an input", "pair.mhd", "pair.nhdr", "--overwrite")


@pytest.mark.parametrize(
    ("cause", "arguments"),
    [
        ("no file absent.nii", ["absent.nii", "out.nii"]),
        ("folder without DICOM", [".", "out.nii"]),
        ("not named as", ["scan.nii.gz", "out.png"]),
        ("no folder absent", ["scan.nii.gz", "absent/out.nii"]),
        ("Two outputs", ["scan.nii.gz", "out.nii", "--labels", "out.nii"]),
        ("absent.safetensors", ["scan.nii.gz", "out.nii", "--method", "graphmar", "--weights", "absent.safetensors"]),
        ("abacus", ["scan.nii.gz", "out.nii", "--method", "graphmar", "--device", "abacus"]),
    ],
)
def test_bad_arguments_are_refused(cause, arguments, save, capfd):
    refused(capfd, cause, *arguments)


@pytest.mark.parametrize("name", ["cut.nii", "cut.nii.gz", "cut.nrrd", "cut.mha"])
@pytest.mark.parametrize("kept", [0, 0.9])
def test_a_cut_file_is_refused(name, kept, save, capfd):
    save(name)
    os.truncate(name, int(kept * os.path.getsize(name)))
    refused(capfd, "incomplete", name, "out.nii")


def test_images_that_are_not_one_scan_are_refused(save, phantom, capfd):
    sitk.WriteImage(sitk.Image((8, 8, 2), sitk.sitkVectorUInt8, 3), "colour.nrrd")
    sitk.WriteImage(sitk.Image((8, 8, 2, 3), sitk.sitkInt16), "series.nii")
    save("holes.nii", np.where(phantom.metal, np.nan, phantom.corrupted))
    refused(capfd, "several values", "colour.nrrd", "out.nii")
    refused(capfd, "4 dimensions", "series.nii", "out.nii")
    refused(capfd, "NaN", "holes.nii", "out.nii")


def test_shear_is_kept(save):
    tilted = save("tilted.nrrd")
    tilted.SetDirection((1, 0, 0, 0, 0.96, 0, 0, 0.28, 1))
    sitk.WriteImage(tilted, "tilted.nrrd")
    assert correct("tilted.nrrd", "out.mha") == 0
    assert sitk.ReadImage("out.mha").GetDirection() == pytest.approx(tilted.GetDirection())


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_while_writing_leaves_everything_as_it_was(stop, save, monkeypatch):
    write_image = job.write_image

    def write_then_stop(path, *rest):
        write_image(path, *rest)
        if path.name == "labels.nii":
            signal.raise_signal(stop)

    monkeypatch.setattr(job, "write_image", write_then_stop)
    Path("out.nii").write_text("earlier")
    before = folder()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs start with it ignored.
    try:
        assert correct("scan.nii.gz", "out.nii", "--labels", "labels.nii", "--overwrite") == 130
    finally:
        signal.signal(signal.SIGINT, previous)
    assert folder() == before


def test_damaged_weights_are_refused(save, capfd):
    Path("cut.safetensors").write_bytes(
        (Path(ctmar.__file__).parent / "networks/shipped/graphmar.safetensors").read_bytes()[:9000]
    )
    refused(capfd, "damaged", "scan.nii.gz", "out.nii", "--method", "graphmar", "--weights", "cut.safetensors")


def test_a_header_past_the_limit_is_refused_at_once(save, capfd):
    Path("huge.nhdr").write_text(
        "NRRD0004\ntype: short\ndimension: 3\nsizes: 4000 4000 9000\nendian: little\nencoding: raw\ndata file: x.raw\n"
    )
    Path("x.raw").touch()
    save("huge.nii")
    with open("huge.nii", "r+b") as file:
        file.seek(42)
        file.write(np.int16([4000, 4000, 9000]).tobytes())
    for name in ("huge.nhdr", "huge.nii"):
        refused(capfd, "past the limit", name, "out.nii")


def test_a_sagittal_file_on_another_scale_gives_the_axial_result(save, phantom, expected, capsys):
    sitk.WriteImage(sitk.DICOMOrient(save("in.nrrd", (phantom.corrupted + 1024).astype("u2")), "PIR"), "in.nrrd")
    for options in ([], ["--calibrate", "24", "1024"]):
        assert correct("in.nrrd", "out.nrrd", "--overwrite", *options) == 0
        printed = capsys.readouterr().out
        assert "calibrated" in printed and "metal in 4 of 5 slices" in printed
        axial = sitk.GetArrayFromImage(sitk.DICOMOrient(sitk.ReadImage("out.nrrd"), "LPS"))
        np.testing.assert_array_equal(axial, expected.corrected.clip(-1024) + 1024)
    assert correct("in.nrrd", "out.nrrd", "--overwrite", "--assume-hu") == 0
    assert "calibrated" not in capsys.readouterr().out


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_full_disk_leaves_no_output(suffix, save, monkeypatch, capsys):
    resource = pytest.importorskip("resource")
    write_image = job.write_image

    def write_with_little_room(*arguments):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        try:
            write_image(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(job, "write_image", write_with_little_room)
    assert correct("scan.nii.gz", f"out{suffix}") == 1
    assert "could not be written" in capsys.readouterr().err
    assert os.listdir() == ["scan.nii.gz"]


def test_a_misspelt_option_gets_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["correct", "in.nii", "out.nii", "--method", "magic"])
    (line,) = capsys.readouterr().err.splitlines()
    assert "magic" in line and "graphmar" in line


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "ctmar", "correct", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "--labels" in done.stdout and "ctmar.commands.cli" in loaded
    assert not loaded & {"torch", "numba", "scipy", "SimpleITK"}
