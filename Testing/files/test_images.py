"""NIfTI, NRRD and MetaImage files as they really come. ITK and nibabel are the oracles."""

import bz2
import gzip
import os
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from ctmar import MarError
from ctmar.files import read_scan, streams
from ctmar.files.images import SUFFIXES, files_of, write_image
from ctmar.files.regrid import Grid

VOXELS = np.random.default_rng(0).integers(-1000, 2000, (3, 20, 30)).astype("i2")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(streams, "_CHUNK_BYTES", 1000)


def oblique(voxels=VOXELS):
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing((0.7, 0.9, 2.5))
    image.SetOrigin((-19.5, 17.25, 33))
    image.SetDirection(sitk.VersorTransform((0, 0.6, 0.8), 0.2).GetMatrix())
    return image


def assert_same(scan, image):
    np.testing.assert_array_equal(scan.voxels.squeeze(), sitk.GetArrayFromImage(image).squeeze(), strict=True)
    count = image.GetDimension()
    for index in np.r_[np.zeros((1, 3)), 10 * np.eye(3)[:count]]:
        point = image.TransformContinuousIndexToPhysicalPoint(index[:count].tolist())
        assert (scan.lps_affine @ [*index[::-1], 1])[:count] == pytest.approx(point, abs=1e-4)


def copy(source, target):
    scan = read_scan(source)
    grid = Grid(scan, shear=".nii" not in target)
    write_image(Path(target), grid.place(scan.voxels), grid.target)
    return target


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_type_is_read_and_written_as_itk_does(suffix):
    for number, dtype in enumerate(["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8"]):
        image = oblique((VOXELS % 100).astype(dtype))
        for one in (image, image[:, :, 0], sitk.Flip(image, (True, False, False))):
            sitk.WriteImage(one, f"in{suffix}", number % 2 == 0)
            assert_same(read_scan(f"in{suffix}"), sitk.ReadImage(f"in{suffix}"))
            assert_same(read_scan(f"in{suffix}"), sitk.ReadImage(copy(f"in{suffix}", f"out{suffix}")))


NRRD = "NRRD0005\n# comment\ntype: signed short int\ndimension: 3\nsizes: 30 20 3\n"
RAS = "space: RAS\nspace directions: (1,0,0) (0,0, 2) (0,3,0)\nspace origin: (4,5,6)\n"
META = "NDims = 3\nDimSize = 30 20 3\nElementType = MET_SHORT\nPosition = 4 5 6\nElementSpacing = 1 2 3\n"
RAW, TEXT = VOXELS.tobytes(), " ".join(map(str, VOXELS.flat)).encode() + b"\n"


@pytest.mark.parametrize(
    ("suffix", "header", "data"),
    [
        (".nrrd", NRRD + RAS + "endian: big\nencoding: raw\nkey:=a: b\n\n", VOXELS.byteswap().tobytes()),
        (".nrrd", NRRD + "spacings: 1 2 3\nencoding: ascii\n\n", TEXT),
        (".nrrd", NRRD + RAS + "endian: little\nencoding: hex\n\n", RAW.hex().encode()),
        (".nrrd", NRRD + RAS + "endian: little\nencoding: gz\nbyte skip: 3\n\n", gzip.compress(b"abc" + RAW)),
        (".nrrd", NRRD + RAS + "endian: little\nencoding: raw\nline skip: 1\n\n", b"abc\n" + RAW),
        (".nhdr", NRRD + RAS + "endian: little\nencoding: raw\nbyte skip: -1\ndata file: padded.raw\n", b""),
        (".nhdr", NRRD + RAS + "endian: little\nencoding: raw\ndata file: s%02d.raw 2 0 -1\n", b""),
        (".nhdr", NRRD + RAS + "endian: little\nencoding: raw\ndata file: LIST\ns01.raw\ns00.raw\ns02.raw\n", b""),
        (".mha", META + "BinaryData = True\nElementByteOrderMSB = True\nElementDataFile = LOCAL\n", RAW),
        (".mha", META + "BinaryData = False\nElementDataFile = LOCAL\n", TEXT),
        (".mhd", META + "HeaderSize = -1\nElementDataFile = padded.raw\n", b""),
        (".mhd", META.replace("\n", "\r\n") + "HeaderSize = 5\r\nElementDataFile = padded.raw\r\n", b""),
        (".mhd", META + "ElementDataFile = s%02d.raw 0 2 1\n", b""),
        (".mhd", META + "ElementDataFile = LIST\ns01.raw\ns00.raw\ns02.raw\n", b""),
    ],
    ids=lambda value: value if value in SUFFIXES else "",
)
def test_headers_from_other_writers(suffix, header, data):
    Path("padded.raw").write_bytes(b"12345" + RAW)
    for index, plane in enumerate(VOXELS):
        Path(f"s{index:02}.raw").write_bytes(plane.tobytes())
    Path(f"in{suffix}").write_bytes(header.encode() + data)
    assert_same(read_scan(f"in{suffix}"), sitk.ReadImage(f"in{suffix}"))


def test_other_spellings_of_one_volume():
    sitk.WriteImage(oblique(), "plain.nii")
    plain = nibabel.load("plain.nii")
    nibabel.save(nibabel.Nifti2Image(VOXELS.T, plain.affine), "two.nii.gz")
    nibabel.save(nibabel.Nifti2Pair(VOXELS.T, plain.affine), "pair.img")
    nibabel.save(nibabel.Nifti1Image(VOXELS.T, plain.affine, plain.header.as_byteswapped()), "swapped.nii")
    metres = nibabel.Nifti1Image(VOXELS.T, np.diag([1e-3, 1e-3, 1e-3, 1]) @ plain.affine)
    metres.header.set_xyzt_units("meter")
    nibabel.save(metres, "metres.nii")
    Path("unpacked.nii.gz").write_bytes(Path("plain.nii").read_bytes())
    Path("packed.nii").write_bytes(gzip.compress(Path("plain.nii").read_bytes()))
    for suffix in (".nii", ".nrrd", ".mha"):
        sitk.WriteImage(sitk.JoinSeries([oblique()]), f"frame{suffix}")
    for name in os.listdir():
        assert_same(read_scan(name), oblique())
    nibabel.save(nibabel.AnalyzeImage(VOXELS.T, plain.affine), "analyze.img")
    Path("bzip.nrrd").write_bytes(f"{NRRD}endian: little\nencoding: bz2\n\n".encode() + bz2.compress(RAW))
    for name in ("analyze.hdr", "bzip.nrrd"):
        np.testing.assert_array_equal(read_scan(name).voxels, VOXELS)


def test_a_nifti_scale_factor_is_applied():
    image = nibabel.Nifti1Image(VOXELS.T, np.eye(4))
    image.header.set_slope_inter(0.5, -24)
    nibabel.save(image, "in.nii")
    assert_same(read_scan("in.nii"), sitk.ReadImage("in.nii"))
    np.testing.assert_array_equal(nibabel.load(copy("in.nii", "out.nii")).get_fdata().T, VOXELS / 2 - 24)


@pytest.mark.parametrize(("qform_code", "sform_code"), [(1, 2), (1, 1), (1, 4), (0, 2), (1, 0), (0, 0)])
@pytest.mark.parametrize("shear", [0, 0.6])
def test_both_affines_and_their_codes_are_kept(qform_code, sform_code, shear):
    sitk.WriteImage(oblique(), "plain.nii")
    image = nibabel.load("plain.nii")
    moved = image.affine + np.outer([40, -25, 60, 0], [0, 0, 0, 1]) + np.outer([0, shear, 0, 0], [0, 0, 1, 0])
    image.set_qform(image.affine, qform_code)
    image.set_sform(moved, sform_code)
    image.header["descrip"] = "Jane Roe"
    nibabel.save(image, "in.nii")
    before, after = nibabel.load("in.nii").header, nibabel.load(copy("in.nii", "out.nii.gz")).header
    for form in ("get_qform", "get_sform"):
        np.testing.assert_equal(getattr(after, form)(coded=True), getattr(before, form)(coded=True))
    assert after["descrip"] == b"" and after.get_data_shape() == (30, 20, 3)
    if not shear:  # In another format it lies where ITK shows the input.
        assert_same(read_scan(copy("in.nii", "out.nrrd")), sitk.ReadImage("in.nii"))


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha"])
def test_damage_anywhere_in_a_compressed_stream_is_found(suffix):
    path = Path(f"in{suffix}")
    sitk.WriteImage(oblique(), path, True)
    whole = path.read_bytes()
    half = len(whole) // 2
    flipped = [whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :] for at in range(half, len(whole) - 16, 97)]
    for damaged in (whole[:half].ljust(len(whole), b"\0"), whole[:-2], *flipped):
        path.write_bytes(damaged)
        with pytest.raises(MarError, match="damaged"):
            read_scan(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "stem", ["50%s of 5%d 1 2 1", "Hüfte 髋", os.fsdecode(b"caf\xe9")], ids=["%", "UTF-8", "Latin-1"]
)
def test_any_name_is_written_and_read(stem, suffix):
    sitk.WriteImage(oblique(), "in.nrrd")
    assert_same(read_scan(copy("in.nrrd", stem + suffix)), oblique())
    assert set(Path().iterdir()) == {Path("in.nrrd"), *files_of(Path(stem + suffix))}


@pytest.mark.parametrize("suffix", [".hdr", ".nhdr", ".mhd"])
def test_a_missing_data_file_is_named(suffix):
    sitk.WriteImage(oblique(), f"in{suffix}")
    (data := files_of(Path(f"in{suffix}"))[1]).unlink()
    with pytest.raises(MarError, match=f"without {data}"):
        read_scan(f"in{suffix}")


@pytest.mark.parametrize("suffix", [".nii", ".nrrd", ".mha"])
def test_a_garbled_header_gives_an_error_of_ours_or_an_image(suffix):
    sitk.WriteImage(oblique(), f"in{suffix}")
    whole, random, refused = Path(f"in{suffix}").read_bytes(), np.random.default_rng(0), 0
    for _ in range(150):
        garbled = np.frombuffer(whole, "u1").copy()
        garbled[random.integers(340, size=3)] = random.integers(256, size=3)
        Path(f"in{suffix}").write_bytes(garbled.tobytes())
        try:
            assert np.isfinite(read_scan(f"in{suffix}").lps_affine).all()
        except MarError:
            refused += 1
    assert refused
