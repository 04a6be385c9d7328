"""Values that do not mean what they say, and arrays whose first axis does not count the slices."""

import numpy as np
import pytest
from scipy import ndimage

import ctmar
from ctmar.phantom import make_phantom
from ctmar.volume.calibration import find_scale
from ctmar.volume.field import find_padding
from ctmar.volume.orientation import Placed, affine_of

OUTSIDE = np.hypot(*(np.indices((128, 128)) - 63.5)) > 64
SPACING = (5, 3, 3)


def correct(image, *geometry):
    return ctmar.correct(image, *geometry, method="li", metal_threshold=2500)


@pytest.fixture(scope="module")
def hu():
    return np.where(OUTSIDE, np.int16(-3024), make_phantom(size=128).corrupted[1:3])


@pytest.fixture(scope="module")
def expected(hu):
    return correct(hu, SPACING)


@pytest.mark.parametrize(
    ("low", "high", "is_declared"),
    [
        (30000, 30000, True),
        (30000, 30000, False),
        (0, 0, True),
        (3071, 3071, True),
        (-2000, -1500, True),
        (np.nan, np.nan, False),
    ],
)
def test_padding_at_any_value_is_kept_and_changes_nothing(low, high, is_declared, hu, expected):
    padding = np.linspace(low, high, 128)
    padded = np.where(OUTSIDE, padding if np.isnan(low) else padding.astype("i2"), hu)
    result = correct(Placed(padded, affine_of(SPACING), (low, high) if is_declared else None))
    np.testing.assert_allclose(result.corrected, np.where(OUTSIDE, padded, expected.corrected), atol=0.51)
    np.testing.assert_array_equal(result.metal, expected.metal)
    assert not result.notes and (result.scale.to_hu(result.corrected)[:, OUTSIDE] == -3024).all()


@pytest.mark.parametrize("order", [1, 3, 5])
@pytest.mark.parametrize(("offset", "size"), [(0, 1), (0, 0.6), (1024, 1)])
def test_resampled_padding_is_not_air(order, offset, size, hu):
    """With `size` under 1 the patient fills the field, and there is no air."""
    inside = np.hypot(*(np.indices((128, 128)) - 63.5)) < 64 * size
    padded = np.where(inside, hu[0], -3024) + offset
    moved = ndimage.affine_transform(padded, [0.37, 0.37], -3, (360, 360), order=order, cval=offset - 1024)
    scale, _ = find_scale(moved[np.newaxis])
    assert (scale.water, scale.per_hu) == (offset, 1)
    moved = moved - offset
    assert find_padding(moved)[moved < -2000].mean() > 0.99 and not find_padding(moved)[moved > -1000].any()


@pytest.mark.parametrize("value", [33000, 50000, 60000])
def test_wrapped_metal_is_metal(value, hu, expected):
    core = ndimage.binary_erosion(expected.metal, np.ones((1, 3, 3)))
    wrapped = np.where(core, np.int16(value - 2**16), hu)
    result = correct(wrapped, SPACING)
    assert core.any() and "wrapped" in result.notes[0]
    np.testing.assert_array_equal(result.metal, expected.metal)
    np.testing.assert_allclose(result.corrected, np.where(core, wrapped, expected.corrected), atol=1)


def test_a_dark_streak_and_deep_padding_are_not_wrapped_metal(hu):
    streaked = np.where(OUTSIDE, np.int16(-32768), hu)
    streaked[:, 60:63, 20:108] = -9000
    assert not find_scale(streaked)[0].has_wrapped


@pytest.mark.parametrize(("water", "per_hu"), [(300, 1.3), (220, 1.22), (-250, 0.75), (300, 1)])
def test_shifted_scales_are_calibrated(water, per_hu, hu):
    scale, _ = find_scale(np.rint(hu.clip(-1000) * per_hu + water))
    assert scale.water == pytest.approx(water, abs=60) and scale.per_hu == pytest.approx(per_hu, rel=0.07)


def test_tissue_far_from_water_does_not_pass_in_silence(hu):
    scale, (note,) = find_scale(np.rint(hu.clip(-1000) * 1.9 + 900))
    assert scale.is_hu and "taken as HU" in note


def test_an_array_in_nibabels_order_is_corrected_in_the_axial_plane(hu, expected):
    result = correct(hu.T, SPACING[::-1])
    np.testing.assert_array_equal(result.corrected.T, expected.corrected)
    assert "axis 2" in result.notes[0]


@pytest.mark.parametrize(("shape", "spacing"), [((128, 128, 9), None), ((9, 128, 128), (1, 1, 3))])
def test_an_unclear_order_is_refused(shape, spacing):
    with pytest.raises(ctmar.MarError, match="which axis"):
        ctmar.correct(np.zeros(shape), spacing)
