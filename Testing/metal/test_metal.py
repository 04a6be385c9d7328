import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given, settings, strategies
from scipy import ndimage

from ctmar import find_metal
from ctmar.metal.bodies import objects_in, suspects
from ctmar.metal.gaps import with_gaps_closed
from ctmar.metal.outline import Sighting
from ctmar.metal.proposals import boxes_around, proposed_slices
from ctmar.metal.trace import edge_share, trace_of
from ctmar.metal.voting import agreed
from ctmar.metal.walls import with_walls
from ctmar.phantom import make_phantom
from ctmar.volume.field import find_padding


@pytest.fixture(scope="module")
def phantom():
    return make_phantom(size=256)


def mismatch(found, true):
    return (found ^ true).sum() / (found.sum() + true.sum())


def tissue(slices=1):
    return np.full((slices, 40, 40), 40, np.int16)


@pytest.mark.parametrize("top", [2000, 2500, 2976])
def test_implants_are_found_wherever_the_scan_saturates(phantom, top):
    assert mismatch(find_metal(phantom.corrupted.clip(None, top), phantom.spacing), phantom.metal) < 0.1


def test_a_mirrored_scan_has_the_mirrored_outline(phantom):
    def mirrored(volume):
        return volume[:, ::-1, ::-1].swapaxes(1, 2)

    found = find_metal(phantom.corrupted, phantom.spacing)
    assert mismatch(find_metal(mirrored(phantom.corrupted), phantom.spacing), mirrored(found)) < 1e-3


def test_implants_are_found_after_smoothing_hides_the_saturation(phantom):
    smoothed = ndimage.gaussian_filter(phantom.corrupted, (0, 0.8, 0.8))
    assert mismatch(find_metal(smoothed, phantom.spacing), phantom.metal) < 0.1


def test_bone_as_bright_as_metal_is_mostly_told_from_it(phantom):
    bone = phantom.clean[2].astype(float)
    hu = np.where(bone > 100, 100 + (bone - 100) * 3000 / np.sort(bone, None)[-40], bone).clip(None, 3071)
    assert find_metal(hu).sum() < 0.25 * (hu >= 1900).sum()


def test_a_threshold_is_taken_as_given(phantom):
    np.testing.assert_array_equal(find_metal(phantom.corrupted, metal_threshold=900), phantom.corrupted >= 900)


def test_a_scan_with_nothing_bright_does_not_load_torch():
    code = "import ctmar, numpy, sys; ctmar.find_metal(numpy.eye(40) * 1500, calibrate=False)"
    code += "; exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_dense_bone_is_proposed_only_where_nothing_is_much_brighter():
    assert proposed_slices(np.array([1800, 2000, 2600, 3071])) == [2, 3]
    assert proposed_slices(np.array([1800, 2000, 1950])) == [1, 2]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(strategies.lists(strategies.tuples(strategies.integers(0, 299), strategies.integers(0, 410)), max_size=8))
def test_boxes_hold_every_place_with_a_margin_and_do_not_overlap(points):
    places, covered = np.zeros((300, 411), bool), np.zeros((300, 411), int)
    for point in points:
        places[point] = True
    for box in boxes_around(places):
        covered[box] += 1
    assert covered.max() <= 1 and covered[ndimage.maximum_filter(places, 61)].all()


@pytest.mark.parametrize(
    ("middle", "others", "slice_mm", "kept"), [(-0.6, 0.9, 2, 1), (0.6, -0.9, 2, 0), (0.6, -0.9, 9, 1)]
)
def test_neighbouring_slices_outvote_one_that_differs(middle, others, slice_mm, kept):
    def sighting(evidence, left):
        share = np.zeros((20, 20))
        share[8:12, 15 - left : 18 - left] = 1
        return [Sighting((slice(0, 20), slice(left, left + 20)), share, np.full((20, 20), evidence))]

    seen = {0: sighting(others, 0), 1: sighting(middle, 6), 2: sighting(others, 10)}
    assert sum(share.sum() for index, _, share in agreed(seen, slice_mm) if index == 1) == 12 * kept


def column(evidences):
    share = np.zeros((20, 60))
    share[8:12, 5:55] = 1
    box = slice(0, 20), slice(0, 60)
    return {index: [Sighting(box, share, np.zeros((20, 60)) + one)] for index, one in enumerate(evidences)}


@pytest.mark.parametrize(
    ("evidences", "kept"),
    [([0.3] * 2, [0, 1]), ([0.3] * 3, []), ([0.6] * 3, [0, 1, 2]), ([0.8] * 3 + [-0.8] * 4, [])],
)
def test_a_long_body_with_little_evidence_is_no_implant(evidences, kept):
    assert [index for index, _, _ in agreed(column(evidences), 2)] == kept


def test_sure_metal_stays_in_a_suspect_body():
    kept = {index: share for index, _, share in agreed(column([np.where(np.arange(60) < 20, 1, 0.1)] * 4), 2)}
    assert all(kept[index][8:12, 5:16].all() and not kept[index][:, 20:].any() for index in range(4))


@pytest.mark.parametrize("seed", range(8))
def test_bodies_are_the_connected_parts_of_the_volume(seed):
    random = np.random.default_rng(seed)
    solid = ndimage.gaussian_filter(random.normal(size=(12, 30, 40)), (0.8, 1.5, 1.5)) > 0.1
    solid[5] = solid[:, :, 18:22] = solid[:, :3] = False
    evidence = random.uniform(0, 1, solid.shape)
    boxes = {
        index: [(slice(top, 30), slice(0, split)), (slice(0, 30), slice(split, 40))]
        for index, top, split in zip(range(12), random.integers(0, 4, 12), random.integers(18, 23, 12))
        if index != 5
    }
    seen = {z: [Sighting(box, solid[z][box] * 1.0, evidence[z][box]) for box in boxes[z]] for z in boxes}
    found = np.zeros_like(solid)
    for index, flags in suspects(seen).items():
        for sighting, flag in zip(seen[index], flags):
            found[index][sighting.box] = np.append(False, flag)[objects_in(sighting)]

    cross = np.pad([[1]], 1)
    bodies, count = ndimage.label(solid, [cross, np.ones((3, 3)), cross])
    expected = np.zeros_like(solid)
    for body in (bodies == label for label in range(1, count + 1)):
        parts, _ = ndimage.label(body, [0 * cross, np.ones((3, 3)), 0 * cross])
        weak = ndimage.mean(evidence, parts, parts[body]) < 0.5
        expected |= body & (weak.mean() > 0.5) & (body.any((1, 2)).sum() >= 3)
    assert expected.any()
    np.testing.assert_array_equal(found, expected)


def test_a_doubted_wall_is_kept_but_not_bloom_a_streak_or_a_crest_elsewhere():
    hu, share = tissue()[0].astype(np.float32), np.zeros((40, 40), np.float32)
    hu[5:17, 5:17], share[5:17, 5:17], share[7:15, 7:15] = 3071, 0.3, 1
    share[8:14, 15:17] = 1
    hu[10, 17:30], share[10, 17:30] = 2400, 0.2
    hu[13, 17:30], share[13, 17:30] = 2400, 0.03
    hu[30, 5:30], share[30, 5:30] = 2400, 0.2
    added = (with_walls(share, hu) >= 0.5) & (share < 0.5)
    assert added[10, 17:30].all() and not added[11:, 17:].any() and not added[30].any() and not added[8:14, 5:7].any()


def test_a_saturated_gap_in_a_pin_is_closed_but_not_a_true_gap_a_streak_or_a_spike():
    share, saturated = np.zeros((40, 40), np.float32), np.ones((40, 40), bool)
    for row, between in ((4, 0.3), (16, 0.3), (28, 0.04)):
        share[row - 1 : row + 4, 2:38], share[row : row + 3, 2:38] = 0.12 * (between > 0.1), between
        share[row : row + 3, 2:12] = share[row : row + 3, 22:30] = 0.6
    saturated[12:24, 16] = False
    expected = share >= 0.5
    expected[4:7, 12:22] = True
    np.testing.assert_array_equal(with_gaps_closed(share, saturated) >= 0.5, expected)


def test_a_doubted_stretch_is_voted_out_at_an_implants_end_but_not_from_its_middle():
    share, evidence = np.zeros((2, 9, 120), np.float32)
    share[3:6], evidence[3:6] = 1, 1
    evidence[:, 40:58] = evidence[:, 102:] = -1
    ((_, _, kept),) = agreed({0: [Sighting((slice(0, 9), slice(0, 120)), share, evidence)]}, 1.0)
    assert kept[4, :100].all() and not kept[:, 108:].any()


def test_the_trace_takes_bloom_and_the_start_of_a_streak_but_not_bone():
    hu = tissue()[0]
    hu[8:17, 3:12], hu[12, 12:], hu[17:25, 3:12], hu[30:, 30:] = 3071, 3071, 1900, 3071
    implant = np.zeros(hu.shape, bool)
    implant[10:15, 5:10] = True
    expected = hu == 3071
    expected[:, 20:] = False
    np.testing.assert_array_equal(trace_of(hu, implant), expected)


def test_only_pixels_that_touch_an_implant_keep_some_of_their_brightness():
    implant = np.hypot(*(np.indices((15, 15)) - 7)) < 4
    share = edge_share(torch.from_numpy(implant)[None, None])[0, 0].numpy()
    np.testing.assert_array_equal(share > 0, ndimage.binary_dilation(implant))
    assert share[~implant].max() < 0.9


@pytest.mark.parametrize("value", [-1024, -2000, -3024, -32768])
def test_padding_is_told_from_a_dark_streak_of_the_same_value(value):
    outside = np.hypot(*(np.indices((40, 40)) - 19.5)) > 20
    hu = np.where(outside, value, tissue()[0])
    hu[18:20, 10:30] = value
    np.testing.assert_array_equal(find_padding(hu), outside)


def test_real_rods_are_found_in_every_slice(shared):
    hu = sitk.GetArrayFromImage(sitk.ReadImage(shared / "data/real/spine_rods.nii.gz"))
    assert find_metal(hu, (3, 1, 1)).any(axis=(1, 2)).all()
