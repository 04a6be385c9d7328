"""Series whose headers are incomplete, rounded or invalid: never mixed, invented or dropped."""

from datetime import datetime, timezone
from pathlib import Path

import numpy as np
import pytest
from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

import ctmar
from commands import correct, refused, voxels
from ctmar.errors import GapError
from ctmar.files import read_scan
from ctmar.files.dicom_export import export_series, write_result
from ctmar.files.dicom_series import find_series, read_headers
from ctmar.files.regrid import Grid
from dicom_samples import item, load, make_series, save, store, validator_errors, values

HU = np.random.default_rng(0).integers(-100, 100, (6, 12, 16)).astype("i2")
OUTSIDE = np.hypot(*(np.indices((12, 16)) - np.reshape((5.5, 7.5), (2, 1, 1)))) > 8

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def spoil(image, **texts):
    """Write values that pydicom would refuse."""
    for keyword, text in texts.items():
        setattr(image, keyword, None)
        data = text.encode("latin-1").ljust(len(text) + len(text) % 2)
        image._dict[Tag(keyword)] = RawDataElement(Tag(keyword), image[keyword].VR, len(data), data, 0, False, True)
    image.set_original_encoding(False, True, image._character_set)


def exported(source="in"):
    scan = read_scan(source)
    export_series(scan.voxels, scan.spacing_zyx, scan.direction_zyx, scan.origin, scan.sources, "out")
    return load("out")


@pytest.mark.parametrize("series_uid", ["", "1.2.3"])
@pytest.mark.parametrize("differs", ["PatientID", "PatientName", "StudyInstanceUID", "FrameOfReferenceUID"])
def test_a_shared_series_uid_joins_nothing(differs, series_uid):
    images = make_series(HU, SeriesInstanceUID=series_uid)
    for image in images[3:]:
        setattr(image, differs, "1.9")
    paths = save(images, "in")
    assert {series.files for series in find_series(read_headers(paths))} == {tuple(paths[:3]), tuple(paths[3:])}


def test_a_frame_of_reference_for_each_file_splits_nothing():
    images = make_series(HU)
    for image in images:
        image.FrameOfReferenceUID = uid.generate_uid()
    save(images, "in")
    np.testing.assert_array_equal(read_scan("in").voxels, HU)


@pytest.mark.parametrize(
    ("heights", "slices"),
    [
        ([0, 4, 8, 24, 28, 32], 9),
        ([0, 1, 2, 22, 42, 62], 21),
        ([0, 4, 8, 28, 32, 36], None),
        ([0, 4, 8, 12, 16, 400], None),
        ([0, 4, 200, 400, 404, 408], None),
    ],
)
def test_a_few_slices_are_filled_in_but_not_a_gap(heights, slices):
    save(make_series(HU, heights), "in")
    if slices:
        assert Grid(read_scan("in"), shear=True).shape[0] == slices
        return
    with pytest.raises(GapError, match="DICOM"):
        Grid(read_scan("in"), shear=True)
    assert [image.ImagePositionPatient[2] + 50 for image in exported()] == heights


@pytest.mark.parametrize("end", [0, -1])
def test_rounding_is_tolerated(end):
    images = make_series(HU, tilt=0.2, PixelSpacing=[0.976562, 0.976562])
    images[end].update({"PixelSpacing": [0.98, 0.98], "ImageOrientationPatient": [1, 0, 0, 0, 0.98, -0.2]})
    save(images, "in")
    scan = read_scan("in")
    assert len(scan.voxels) == 6 and scan.spacing_zyx == pytest.approx((4, 0.976562, 0.976562)) and not scan.notes


def test_what_is_left_out_is_named_but_not_in_the_report(capsys):
    images = make_series(HU)
    images[0].PixelSpacing = [2, 2]
    del images[4].ImagePositionPatient
    paths = save(images, "in")
    paths[5].write_bytes(b"")
    assert correct("in", "out.nrrd", "--report", "out.html") == 0
    printed, page = capsys.readouterr().out, Path("out.html").read_text(encoding="utf-8")
    assert len(voxels("out.nrrd")) == 3 and "left out: 3" in page
    assert all(str(paths[index]) in printed and str(paths[index]) not in page for index in (0, 4, 5))


@pytest.mark.parametrize("kind", ["none", "same", "zeros", "located", "frames"])
def test_slices_without_positions_of_their_own(kind):
    images = make_series(HU, [0] * 6, SpacingBetweenSlices=0.3)
    for index, image in enumerate(images):
        image.InstanceNumber = 10 * index
        if kind == "none":
            del image.ImagePositionPatient, image.ImageOrientationPatient
        if kind == "zeros":
            image.ImagePositionPatient, image.ImageOrientationPatient = [0] * 3, [0] * 6
        if kind == "located":
            image.SliceLocation, image.InstanceNumber, image.SpacingBetweenSlices = round(0.3 * index, 1), 1, None
    if kind == "frames":
        images[0].update({"NumberOfFrames": 6, "PixelData": b"".join(image.PixelData for image in images)})
    save(images[:1] if kind == "frames" else images, "in")
    scan = read_scan("in")
    np.testing.assert_array_equal(scan.voxels, HU)
    assert scan.spacing_zyx == pytest.approx((0.3, 2.5, 3)) and "no positions" in scan.notes[0]
    assert np.diff([image.ImagePositionPatient[2] for image in exported()]) == pytest.approx([0.3] * 5)


def test_slices_that_cannot_be_placed_are_refused(capfd):
    images = make_series(HU, [0] * 6)
    for index, image in enumerate(images):
        image.InstanceNumber = image.AcquisitionNumber = index
    save(images, "over time")
    refused(capfd, "4D", "over time", "out.nii")
    for image in images:
        del image.ImagePositionPatient, image.InstanceNumber
    save(images, "unordered")
    refused(capfd, "no positions", "unordered", "out.nii")


def test_summaries_are_skipped_and_lookalikes_are_not():
    images = make_series(HU, ImageType=["ORIGINAL", "PRIMARY", "AXIAL", "LOW DOSE", "SCOUTLESS", "HIP PROT"])
    summary = make_series(HU[:1], SOPClassUID=uid.SecondaryCaptureImageStorage, SeriesNumber=5)
    pages = make_series(HU[:3], [0] * 3, SOPClassUID=uid.SecondaryCaptureImageStorage, SeriesNumber=6)
    for index, page in enumerate(pages):
        page.InstanceNumber = index
    unscaled = make_series(HU[:1], SOPClassUID=uid.SecondaryCaptureImageStorage, PixelSpacing=[0, 0])
    save([*images, *summary, *pages, *unscaled], "in")
    np.testing.assert_array_equal(read_scan("in").voxels, HU)


def test_invalid_values_are_read_where_plain_and_never_passed_on():
    images = make_series(HU, SpecificCharacterSet=None)
    for index, image in enumerate(images):
        spoil(image, PixelSpacing="2,5\\3,0", ImagePositionPatient=f"-190\\-160,5\\{index},5", RescaleSlope="1,0")
        spoil(image, SeriesNumber="two", AcquisitionNumber="n/a", SliceThickness="thin", KVP="120kV", Exposure="12.0")
        spoil(image, WindowCenter="40,5", WindowWidth="400", SliceLocation="1.23456789012345678", PatientWeight="?")
        spoil(image, StudyDate="2020-01-02", StudyTime="12:30:00", PatientBirthDate="unknown", PatientAge="45")
        spoil(image, PatientSex="Male", BodyPartExamined="hip", StudyID="x" * 30, StudyInstanceUID="1.02.abc")
        spoil(image, InstitutionName="A\\B", TimezoneOffsetFromUTC="CET", PatientName="Zoë", ImageType="a\\b\\c\\é")
    save(images, "in")
    assert read_scan("in").spacing_zyx == (1, 2.5, 3) and read_scan("in").origin == (-190, -160.5, 0.5)
    last = exported()[-1]
    assert (last.WindowCenter, last.Exposure, last.StudyDate, last.StudyTime) == (40.5, 12, "20200102", "123000")
    assert (last.KVP, last.PatientSex, last.PatientBirthDate, last.PatientName) == (None, "", "", "Zoë")
    assert "PatientAge" not in last and "TimezoneOffsetFromUTC" not in last
    assert validator_errors("out") == []


def test_an_unreadable_rescale_is_not_guessed(capfd):
    images = make_series(HU)
    spoil(images[2], RescaleIntercept="none")
    refused(capfd, f"{save(images, 'in')[2]} is an incomplete", "in", "out.nii")


def test_the_export_says_what_it_is():
    energy = [item(MonoenergeticEnergyEquivalent=70.0)]
    mapping = item(RealWorldValueSlope=1.0, RealWorldValueIntercept=-1024.0, LUTLabel="HU")
    tags = {"MultienergyCTAcquisition": "YES", "MultienergyCTCharacteristicsSequence": energy}
    tags |= {"ImageType": ["ORIGINAL", "PRIMARY", "AXIAL", "VMI"], "RealWorldValueMappingSequence": [mapping]}
    name = "Pelvis 0.6 Qr40 Monoenergetic Plus 70 keV"
    images = make_series(HU, SeriesDescription=name, TimezoneOffsetFromUTC="-0930", **tags)
    for image in images:
        image.add_new("PixelPaddingValue", "US", 0)
        image.add_new("PixelPaddingRangeLimit", "US", 10)
    save(images, "in")
    scan = read_scan("in")
    made = ctmar.Result(HU, HU, HU > 999, HU * 0, "graphmar", "", "own (sha256 0123abcd)", "cpu", network="FBPConvNet")
    write_result(Path("out"), made, scan)
    last = load("out")[-1]
    assert last.SeriesDescription == f"FBPConvNet, research: {name}"
    assert "FBPConvNet" in last.DerivationDescription and "sha256 0123abcd" in last.DerivationDescription
    assert last.ImageType[3] == "VMI" and last.MultienergyCTCharacteristicsSequence[0] == energy[0]
    assert last.RealWorldValueMappingSequence[0].RealWorldValueIntercept == last.RescaleIntercept == 0
    assert (last.PixelPaddingValue, last.PixelPaddingRangeLimit) == (-1024, -1014)
    written = datetime.strptime(last.SeriesDate + last.SeriesTime + last.TimezoneOffsetFromUTC, "%Y%m%d%H%M%S%z")
    assert abs(written - datetime.now(timezone.utc)).total_seconds() < 600


def test_declared_padding_reaches_the_correction_and_is_not_blended():
    hu = np.where(OUTSIDE, 4000 + HU, HU)
    images = make_series(hu, [0, 4, 8, 12, 16, 20], tilt=0.3)
    for image, plane in zip(images, hu):
        store(image, plane, 1, 0, signed=True)
        image.add_new("PixelPaddingValue", "SS", 4100)
        image.add_new("PixelPaddingRangeLimit", "SS", 3900)
    save(images, "in")
    scan = read_scan("in")
    assert not ctmar.find_metal(scan, metal_threshold=2000).any()
    upright = Grid(scan, shear=False).place(scan.voxels)
    assert ((upright <= 100) | (upright >= 3900)).all()


def test_nan_is_exported_as_padding():
    export_series(np.where(OUTSIDE, np.nan, HU), (2, 1, 1), np.eye(3)[::-1], (0, 0, 0), [], "out")
    np.testing.assert_array_equal(values(load("out")), np.where(OUTSIDE, load("out")[0].PixelPaddingValue, HU))
