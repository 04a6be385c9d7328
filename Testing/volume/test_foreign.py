"""SimpleITK and nibabel images go in with their geometry, and come back as they were."""

from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

import ctmar
from ctmar.files import read_scan
from ctmar.phantom import make_phantom


@pytest.fixture(scope="module")
def hu():
    return make_phantom(size=128).corrupted[1:3, 8:-8]


@pytest.fixture(scope="module")
def expected(hu):
    return ctmar.correct(hu, (4, 2.5, 3), "li")


@pytest.fixture(params=["LPS", "PIR"])
def path(request, hu, tmp_path):
    image = sitk.GetImageFromArray(hu)
    image.SetSpacing((3, 2.5, 4))
    image.SetOrigin((-190, -160, 33))
    sitk.WriteImage(sitk.DICOMOrient(image, request.param), tmp_path / "in.nii")
    return tmp_path / "in.nii"


@pytest.mark.parametrize(("load", "save"), [(sitk.ReadImage, sitk.WriteImage), (nibabel.load, nibabel.save)])
def test_an_image_comes_back_in_its_kind_and_place(load, save, path, expected):
    result = ctmar.correct(load(path), method="li")
    for image, part in ((result.image(), "corrected"), (result.image(result.metal), "metal")):
        assert type(image) is type(load(path))
        save(image, path.with_name("out.nii"))
        axial = sitk.DICOMOrient(sitk.ReadImage(path.with_name("out.nii")), "LPS")
        np.testing.assert_array_equal(sitk.GetArrayFromImage(axial), getattr(expected, part))
        assert axial.GetOrigin() == pytest.approx((-190, -160, 33))
    np.testing.assert_array_equal(ctmar.find_metal(load(path)), result.metal)


@pytest.mark.parametrize("load", [sitk.ReadImage, nibabel.load, read_scan])
def test_the_result_knows_where_its_voxels_are(load, path, expected):
    result = ctmar.correct(load(path), method="li", slices=[])
    middle = result.lps_affine @ [*np.argwhere(result.metal).mean(axis=0), 1]
    wanted = np.argwhere(expected.metal).mean(axis=0)[::-1] * (3, 2.5, 4) + (-190, -160, 33)
    np.testing.assert_allclose(middle[:3], wanted)


def test_a_mask_may_come_from_another_library(path):
    mask = sitk.ReadImage(path) >= 2000
    result = ctmar.correct(nibabel.load(path), method="li", metal=mask, slices=[])
    np.testing.assert_array_equal(result.metal, sitk.GetArrayFromImage(mask).T)


def test_a_path_and_a_second_geometry_are_refused(path):
    with pytest.raises(ctmar.MarError, match="read_scan"):
        ctmar.correct(path)
    with pytest.raises(ctmar.MarError, match="Nifti1Image"):
        ctmar.correct(SimpleNamespace(affine=np.eye(4)))
    with pytest.raises(ctmar.MarError, match="own geometry"):
        ctmar.correct(sitk.ReadImage(path), (1, 1, 1))
