"""The bone segment, on drawn shapes whose right answer is known."""

import numpy as np
import pytest
from scipy import ndimage
from skimage.measure import euler_number

import ctmar
from ctmar.segments import masks, tunnels
from ctmar.segments.bone import segment
from ctmar.segments.parts import Touching, holes, parts_of
from ctmar.volume.scale import Scale

SPACING = (2.0, 0.8, 0.8)
Z, Y, X = np.meshgrid(2.0 * np.arange(-10, 10), *[0.8 * np.arange(-60, 60)] * 2, indexing="ij")
NOTHING = np.zeros(Z.shape, bool)


def disc(radius, y=0, x=0):
    return np.hypot(Y - y, X - x) < radius


def scan(*layers, flesh=True):
    """Later layers of (mask, HU) lie over earlier ones. It is blurred and noisy, as a scanner leaves it."""
    hu = np.where(disc(42) & flesh, 40.0, -1000.0)
    for mask, value in layers:
        hu[mask] = value
    noise = np.random.default_rng(0).normal(0, 25, hu.shape)
    return np.rint(ndimage.gaussian_filter(hu, (0.2, 0.6, 0.6)) + noise).astype(np.int16)


def bone_of(hu, metal=NOTHING, **options):
    labels = segment(hu, metal, SPACING, **options)
    np.testing.assert_array_equal(labels == 1, metal)
    return labels == 2


def dice(one, other):
    return 2 * (one & other).sum() / (one.sum() + other.sum())


@pytest.mark.parametrize("marrow", [-90, 30, 150])
@pytest.mark.parametrize("flesh", [True, False])
def test_a_shaft_is_solid_and_has_its_true_size(marrow, flesh):
    nutrient_canal = (np.abs(Y) < 1) & (np.abs(Z) < 2) & (X > 0) & disc(14)
    hu = scan((disc(14), 1300), (disc(9) | nutrient_canal, marrow), flesh=flesh)
    bone = bone_of(hu)
    assert dice(bone, disc(14)) > 0.97 and bone[disc(11)].all() and euler_number(bone, 1) == 1


def test_a_faint_vertebra_is_solid_and_its_canal_stays_open_through_a_streak():
    body, arch, canal = disc(17, -12), disc(13, 14) | (np.abs(X) < 3) & (Y > 20) & (Y < 38), disc(8, 13)
    thin_spot = disc(17, -12) & (X > 14) & (np.abs(Z) < 5)
    hu = scan((arch, 600), (body, 350), (disc(15.5, -12) | thin_spot, 110), (canal, 20), (canal & (np.abs(Z) < 3), 120))
    bone = bone_of(hu)
    assert bone[disc(14, -12)].all() and not bone[disc(4, 13)].any()
    assert dice(bone, (body | arch) & ~canal) > 0.93 and euler_number(bone, 1) == 0


def test_a_canal_stays_open_along_an_implant_that_makes_it_as_bright_as_the_marrow():
    body, arch, canal, along = disc(17, -12), disc(13, 14), disc(8, 13), np.abs(Z) < 11
    rod = disc(3, 13, 15) & along
    hu = scan((arch, 600), (body, 350), (disc(15, -12), 120), (canal, 20), (canal & along, 120), (rod, 3071))
    bone = bone_of(hu, rod)
    assert bone[disc(14, -12)].all() and not bone[disc(4, 13)].any()


@pytest.mark.parametrize("gap", [np.abs(X + 0.4) < 1.3, (Z > -1) & (Z < 3)])
def test_a_joint_space_stays_open(gap):
    block = (np.abs(X) < 25) & (np.abs(Y) < 15)
    cortex = block & (ndimage.binary_dilation(gap | ~block, np.ones((3, 5, 5))))
    bone = bone_of(scan((block, 250), (cortex, 900), (block & gap, 70)))
    assert ndimage.label(bone)[1] == 2 and dice(bone, block & ~gap) > 0.93


@pytest.mark.parametrize(("radius", "inside"), [(36, 35), (14, -1000)])
def test_a_brain_and_a_sinus_are_not_marrow(radius, inside):
    hollow = disc(radius - 4) & (np.abs(Z) < 12 if inside < 0 else True)
    assert not bone_of(scan((disc(radius), 1100), (hollow, inside)))[disc(radius - 6) & (np.abs(Z) < 9)].any()


def test_no_specks_and_no_table():
    speck, rail, shell = disc(1.7, 25) & (np.abs(Z) < 2), disc(6, -42, -42), (Y > 41) & (Y < 44)
    bone = bone_of(scan((disc(10), 900), (speck, 900), (rail, 900), (shell, 700)))
    assert ndimage.label(bone)[1] == 1 and dice(bone, disc(10)) > 0.95


def test_metal_has_no_coat_but_bone_reaches_it():
    in_flesh, in_bone = disc(3, 0, 25), disc(3, 0, -15)
    bone = bone_of(scan((disc(12, 0, -15), 500), (in_flesh | in_bone, 9000)), in_flesh | in_bone)
    assert not bone[disc(9, 0, 25)].any() and bone[disc(10, 0, -15) & ~in_bone].all()


def test_a_plated_shaft_is_solid_and_a_loop_of_wire_is_not():
    plate, loop = disc(17, 0, -18) & ~disc(8, 0, -18) & (np.abs(Y) < 7) & (X > -18), disc(9, 0, 25) & ~disc(7, 0, 25)
    bone = bone_of(scan((disc(13, 0, -18), 1200), (disc(9, 0, -18), 20), (plate | loop, 3071)), plate | loop)
    assert bone[disc(7, 0, -18)].all() and not bone[X > 0].any()


@pytest.mark.parametrize("ring_hu", [900, 1350])
def test_a_sleeve_on_a_rod_is_not_bone_and_a_thin_bone_round_a_nail_is(ring_hu):
    rod, nail = disc(3, 0, 20), disc(3, 0, -20)
    hu = scan((disc(7, 0, 20) & (Z > 0) | disc(7, 0, -20), ring_hu), (rod | nail, 3071))
    bone = bone_of(hu, rod | nail)
    assert not bone[X > 0].any() and dice(bone, disc(7, 0, -20) & ~nail) > 0.93


def test_a_finger_keeps_its_bone():
    bone = bone_of(scan((disc(25, 0, -15) | disc(7, 1, 31), 40), (disc(3.5, 1, 31), 900), flesh=False))
    assert dice(bone, disc(3.5, 1, 31)) > 0.85


def test_very_small_voxels_give_the_same_bone():
    hu = scan((disc(14), 1300), (disc(9), 30))[:2, 35:85, 35:85].repeat(5, 0).repeat(4, 1).repeat(4, 2)[:, 1:, 1:]
    labels = segment(hu, hu > 9999, (0.2, 0.2, 0.2))
    assert dice(labels[4] == 2, np.hypot(*np.indices(hu.shape[1:]) - 100.5) < 70) > 0.97


def test_layout_scale_and_threshold():
    hu = scan((disc(10, 15), 1000), (disc(10, -15), 260))[:4]
    nothing = NOTHING[:4]
    before, bone = hu.copy(), bone_of(hu, nothing)
    assert bone[2, 41, 60] and not bone_of(hu, nothing, bone_threshold=400)[2, 41, 60]
    np.testing.assert_array_equal(bone_of(2.0 * hu + 500, nothing, scale=Scale(500, 2)), bone)
    turned = hu.transpose(2, 0, 1)[::-1]
    labels = segment(turned, turned > 9999, (0.8, 2, 0.8), np.eye(3)[::-1][:, (2, 0, 1)] * (-1, 1, 1))
    np.testing.assert_array_equal(labels == 2, bone.transpose(2, 0, 1)[::-1])
    np.testing.assert_array_equal(hu, before)
    assert dice(bone_of(hu[0], nothing[0]), bone[0]) > 0.97 and not bone_of(scan()[:2], nothing[:2]).any()
    with pytest.raises(ctmar.MarError, match="bone threshold"):
        bone_of(hu, nothing, bone_threshold=np.nan)


@pytest.mark.parametrize("seed", range(4))
def test_patches_are_judged_as_scikit_image_counts_their_euler_number(seed):
    random = np.random.default_rng(seed).random((9, 9, 9))
    base, patches = random < 0.55, random > 0.94
    parts, count = ndimage.label(patches, np.ones((3, 3, 3)))
    changes = np.array([euler_number(base | (parts == n), 1) - euler_number(base, 1) for n in range(count + 1)])
    for sign in (1, -1):
        expected = patches & (sign * changes > 0)[parts]
        np.testing.assert_array_equal(tunnels._patches(base, patches, sign), expected.nonzero())


@pytest.mark.parametrize("touching", Touching)
@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.9, 1])
def test_parts_and_holes_agree_with_scipy(touching, share):
    mask = np.random.default_rng(0).random((7, 10, 13)) < share
    structure = ndimage.generate_binary_structure(3, 3 if touching is Touching.BY_CORNER else 1)
    structure[::2] &= touching is not Touching.IN_SLICE
    for find, voxels in ((parts_of, mask), (holes, ndimage.binary_fill_holes(mask, structure) & ~mask)):
        where, numbers = find(mask, touching)
        expected = ndimage.label(voxels, structure)[0][voxels]
        np.testing.assert_array_equal([*where, numbers + 1], [*voxels.nonzero(), expected])


def test_filters_agree_with_scipy():
    point = np.zeros((9, 15, 15), bool)
    point[4, 7, 7] = True
    ball = masks.grow(point, (2, 5, 5))
    distance = ndimage.distance_transform_edt(~point, (1 / 2, 1 / 5, 1 / 5))
    assert ball[distance <= 1].all() and not ball[distance > 1.4].any()
    random = np.random.default_rng(0)
    mask, grey = random.random((7, 12, 140)) < 0.004, random.integers(-999, 999, (7, 12, 30), np.int16)
    np.testing.assert_array_equal(masks.grow(mask, (2, 5, 5)), ndimage.binary_dilation(mask, ball))
    expected = ndimage.minimum_filter(grey, footprint=ball, mode="constant", cval=999)
    np.testing.assert_array_equal(masks.shrink(grey, (2, 5, 5)), expected)
    deviations = np.array([0.8, 1.5, 1.5])
    blurred = masks.blur_volume(point.astype(np.float32), deviations)
    np.testing.assert_allclose(blurred, ndimage.gaussian_filter(point.astype(float), deviations), atol=0.003)
