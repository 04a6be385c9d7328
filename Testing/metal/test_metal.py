import numpy as np
import pytest
import SimpleITK as sitk

from ctmar.metal.rules import find_metal
from ctmar.volume.field import find_padding

SPACING = (2.0, 0.7, 0.7)


def tissue(slices=1):
    return np.full((slices, 40, 40), 40, np.int16)


@pytest.mark.parametrize("top", [2976, 3071, 15000])
def test_an_implant_is_found_on_any_scale_without_its_streak_tips(top):
    hu = tissue()
    hu[0, 10:16, 10:16] = top
    hu[0, 12, 16:26] = min(top, 3071)
    hu[0, 30, 5:9] = 2700
    metal = find_metal(hu, SPACING)[0]
    assert metal[10:16, 10:16].all()
    assert not metal[:, 17:].any() and not metal[30].any()


def test_a_thin_wire_is_metal():
    hu = tissue()
    hu[0, 20, 5:30] = 3071
    assert find_metal(hu, SPACING).sum() == 25


def test_enamel_and_dense_bone_are_not_metal():
    hu = tissue(2)
    hu[:, 10:22, 10:22] = 2750
    assert not find_metal(hu, SPACING).any()
    hu[0, 14:17, 14:17] = 3071
    metal = find_metal(hu, SPACING)
    assert metal[0, 14:17, 14:17].all() and not metal[0, 10].any() and not metal[1].any()


def test_an_implant_is_followed_into_partial_volume_slices():
    hu = tissue(5)
    hu[:4, 10:15, 10:15] = np.array([1900, 3071, 2400, 2000])[:, None, None]
    hu[2, 30:35, 30:35] = 2400
    assert find_metal(hu, SPACING).sum(axis=(1, 2)).tolist() == [25, 25, 25, 25, 0]


def test_a_threshold_is_taken_as_given():
    hu = np.random.default_rng(0).integers(0, 3000, (2, 9, 9))
    np.testing.assert_array_equal(find_metal(hu, SPACING, 1800), hu >= 1800)


@pytest.mark.parametrize("value", [-1024, -2000, -3024, -32768])
def test_padding_is_told_from_a_dark_streak_of_the_same_value(value):
    outside = np.hypot(*(np.indices((40, 40)) - 19.5)) > 20
    hu = np.where(outside, value, tissue()[0])
    hu[18:20, 10:30] = value
    np.testing.assert_array_equal(find_padding(hu), outside)


def test_real_rods_are_found_in_every_slice(shared):
    hu = sitk.GetArrayFromImage(sitk.ReadImage(shared / "data/real/spine_rods.nii.gz"))
    metal = find_metal(hu, (3, 1, 1))
    assert metal.any(axis=(1, 2)).all() and metal[hu == hu.max()].mean() > 0.97
