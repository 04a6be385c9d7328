"""Awkward arrays: orientation, scale, type and shape, and images that are not CT."""

import doctest
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import ctmar
from ctmar import api
from ctmar.commands.demo import error_hu
from ctmar.files import read_scan
from ctmar.phantom import Phantom, make_phantom
from ctmar.volume.calibration import find_scale

AXIAL = np.eye(3)[::-1]


@pytest.fixture(scope="module")
def phantom():
    return make_phantom(size=128)


@pytest.fixture(scope="module")
def hu(phantom):
    return phantom.corrupted[:, 8:-8]


@pytest.fixture(scope="module")
def expected(hu):
    return ctmar.correct(hu, (4, 2.5, 3), "li")


FLIPS = [(1, 1, 1), (-1, 1, -1), (1, -1, 1), (-1, -1, 1), (1, 1, -1), (-1, 1, 1)]
LAYOUTS = [(axes, steps, "li") for axes, steps in zip(permutations(range(3)), FLIPS[::-1])]


@pytest.mark.parametrize(("axes", "steps", "method"), [*LAYOUTS, ((2, 0, 1), (-1, -1, 1), "graphmar")])
def test_any_layout_gives_the_axial_result(axes, steps, method, hu):
    def stored(array):
        return np.ascontiguousarray(array.transpose(axes)[:: steps[0], :: steps[1], :: steps[2]])

    axial = ctmar.correct(hu, (4, 2.5, 3), method)
    turn = np.array([[1, 0, 0], [0, 0.96, -0.28], [0, 0.28, 0.96]])
    spacing, direction = np.take((4, 2.5, 3), axes), turn @ AXIAL[:, axes] * steps
    result = ctmar.correct(stored(hu), spacing, method, direction=direction)
    for part in ("corrected", "metal", "attention"):
        np.testing.assert_array_equal(getattr(result, part), stored(getattr(axial, part)), strict=True)
    np.testing.assert_array_equal(ctmar.find_metal(stored(hu), spacing, direction=direction), result.metal)
    assert ctmar.axial_axis(direction) == axes.index(0)


def test_chosen_slices_count_along_the_stored_axis(hu, expected, monkeypatch):
    monkeypatch.setattr(api, "_CHUNK_PIXELS", 1)
    stored, calls = hu[::-1].transpose(1, 2, 0), []
    direction = AXIAL[:, (1, 2, 0)] * (1, 1, -1)
    result = ctmar.correct(
        stored, (2.5, 3, 4), "li", direction=direction, slices=[4, 3], progress=lambda *call: calls.append(call)
    )
    np.testing.assert_array_equal(result.corrected.transpose(2, 0, 1)[::-1], [*expected.corrected[:2], *hu[2:]])
    assert result.metal.sum() == expected.metal.sum() and calls == [(0, 2), (1, 2), (2, 2)]


@pytest.mark.parametrize("dtype", ["i4", "i8", ">i2", "f2", "f4", ">f8", "u2", "u4", "u8"])
def test_any_dtype(dtype, hu, expected):
    offset = 1024 * (dtype[0] == "u")
    corrected = ctmar.correct((hu + offset).astype(dtype), (4, 2.5, 3), "li").corrected
    assert corrected.dtype == dtype
    np.testing.assert_allclose(corrected.astype(float) - offset, expected.corrected, atol=4 if dtype == "f2" else 0.51)


@pytest.mark.parametrize("padding", [-1024, -2000, -2048, -3024, -32768])
@pytest.mark.parametrize("offset", [0, 1024])
def test_padding_is_kept_and_changes_nothing(padding, offset, phantom):
    outside = np.hypot(*(np.indices((128, 128)) - 63.5)) > 64
    padded = np.where(outside, padding, phantom.corrupted + offset).astype(np.int16)
    corrected = ctmar.correct(padded, phantom.spacing, "li").corrected
    plain = ctmar.correct(np.where(outside, -1000, phantom.corrupted), phantom.spacing, "li").corrected
    assert (corrected[:, outside] == padding).all()
    assert np.abs(corrected - offset - plain)[:, ~outside].mean() < 1


@pytest.mark.parametrize("part", [np.s_[:, ::2, :], np.s_[:, :, ::2], "edge"])
def test_oblong_pixels_and_metal_at_the_edge(part):
    whole = make_phantom(size=192)
    if part == "edge":
        part = np.s_[:, 30:170, np.flatnonzero(whole.metal.any(axis=(0, 1)))[0] + 2 :]
    cut = Phantom(whole.clean[part], whole.corrupted[part], whole.metal[part], whole.spacing)
    spacing = np.multiply(whole.spacing, [span.step or 1 for span in part])
    assert error_hu(cut, ctmar.correct(cut.corrupted, spacing).corrected) < 0.8 * error_hu(cut, cut.corrupted)


def test_a_large_slice(phantom):
    large = np.kron(phantom.corrupted[1], np.ones((8, 8), np.int16))
    result = ctmar.correct(large, (0.4, 0.4), "li")
    assert result.corrected.shape == (1024, 1024) and (result.corrected != large).any()


@pytest.mark.parametrize(
    ("water", "per_hu"),
    [(1024, 1), (32768, 1), (0, 2), (0, 0.5), (400, 1.4), (1500, 1.3), (800, 0.6), (0.192, 0.000192)],
)
def test_other_scales_are_calibrated_and_returned(water, per_hu, phantom):
    values = water + per_hu * phantom.corrupted.astype(float)
    result = ctmar.correct(values, phantom.spacing, "nmar")
    plain = ctmar.correct(phantom.corrupted, phantom.spacing, "nmar")
    assert "calibrated" in result.notes[0] and plain.notes == ()
    assert result.scale.per_hu == pytest.approx(per_hu, rel=0.1)
    assert error_hu(phantom, (result.corrected - water) / per_hu) < 1.1 * error_hu(phantom, plain.corrected)
    untouched = result.metal | ~result.metal.any(axis=(1, 2), keepdims=True)
    np.testing.assert_array_equal(result.corrected[untouched], values[untouched])


def test_a_scan_without_air_is_refused_until_its_scale_is_given(phantom):
    crop = phantom.corrupted[:, 45:85, 25:103].clip(-500)
    with pytest.raises(ctmar.errors.UnknownScaleError, match="air and soft tissue"):
        ctmar.correct(crop + 1024, method="li")
    given = ctmar.correct(crop + 1024, method="li", calibrate=(24, 1024)).corrected
    np.testing.assert_array_equal(given - 1024, ctmar.correct(crop, method="li").corrected)


def not_ct(kind, phantom):
    random, hu = np.random.default_rng(0), phantom.clean
    tissue = np.digitize(hu, (-500, -40, 100, 600))

    def magnitude(levels, noise):
        signal = np.take(levels, tissue) * np.linspace(0.8, 1.2, hu.shape[-1])
        return np.hypot(signal + random.normal(0, noise, hu.shape), random.normal(0, noise, hu.shape))

    uptake = ndimage.gaussian_filter(np.take([0, 0.3, 1, 2, 12], tissue) * random.gamma(3, 1 / 3, hu.shape), (0, 1, 1))
    return {
        "T1": lambda: magnitude([0, 3200, 1100, 2400, 100], 60).astype(np.int16),
        "T2": lambda: magnitude([0, 700, 200, 500, 30], 15),
        "z-scored": lambda: (magnitude([0, 700, 200, 500, 30], 15) - 150) / 200,
        "PET": lambda: 5000 * uptake,
        "SUV": lambda: uptake,
        "8-bit": lambda: np.interp(hu, (-160, 240), (0, 255)).astype(np.uint8),
        "8-bit as int16": lambda: np.interp(hu, (-1000, 3000), (0, 255)).astype(np.int16),
        "windowed": lambda: np.interp(hu, (-160, 240), (0, 1)),
        "labels": lambda: np.kron(np.take([0, 1, 2, 17, 3000], tissue), np.ones((3, 3), int)),
        "mask": lambda: phantom.metal,
        "colour": lambda: np.stack([hu[0]] * 3, axis=-1),
        "4D": lambda: np.stack([hu, hu]),
        "NaN": lambda: np.where(phantom.metal, np.nan, hu),
        "infinite": lambda: np.where(hu < -900, -np.inf, hu),
        "complex": lambda: hu + 0j,
        "empty": lambda: hu[:0],
        "huge": lambda: np.broadcast_to(hu[0, 0, 0], (20000, 512, 512)),
    }[kind]()


CAUSES = {
    **dict.fromkeys(["T1", "T2", "z-scored", "PET", "SUV", "windowed"], "not HU"),
    **dict.fromkeys(["8-bit", "8-bit as int16"], "8-bit"),
    **{name: name for name in ("mask", "colour", "NaN", "infinite", "complex", "empty")},
    **{"labels": "label map", "4D": "has 4", "huge": "past the limit"},
}


@pytest.mark.parametrize("kind", CAUSES)
def test_what_is_not_ct_is_refused(kind, phantom):
    for call in (ctmar.correct, ctmar.find_metal):
        with pytest.raises(ctmar.MarError, match=CAUSES[kind]) as caught:
            call(not_ct(kind, phantom))
        assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {"spacing": (0, 1, 1)},
        {"spacing": (1, 1)},
        {"direction": np.ones((3, 3))},
        {"slices": [5]},
        {"calibrate": (5, 1)},
        {"calibrate": "yes"},
        {"metal_threshold": np.nan},
        {"metal": np.ones((2, 2))},
    ],
)
def test_bad_options_are_refused(options, hu):
    with pytest.raises(ctmar.MarError):
        ctmar.correct(hu, method="li", **options)


def test_a_sagittal_slice_is_refused(hu):
    with pytest.raises(ctmar.MarError, match="sagittal"):
        ctmar.correct(hu[1], direction=AXIAL[:, (2, 0, 1)])


def test_a_scan_clipped_below_metal_says_so(hu):
    result = ctmar.correct(hu.clip(None, 1000), method="li")
    assert "clipped at 1000" in result.notes[0] and result.notes[1] == api.NO_METAL
    np.testing.assert_array_equal(result.corrected, result.original)


def test_true_hu_is_left_alone_however_it_is_cropped(shared):
    random, data = np.random.default_rng(0), shared / "data"
    scans = [
        read_scan(path).voxels for path in sorted([*data.glob("real/*.gz"), *sorted(data.glob("clean/*/*.gz"))[::4]])
    ]
    for path in sorted(data.glob("paired/*.npz")):
        with np.load(path) as pair:
            scans += [pair[part][np.newaxis] for part in ("corrupted", "clean")]
    assert len(scans) > 80
    for scan in scans:
        assert find_scale(scan) == (find_scale(scan, False)[0], [])
        for size, least in ((16, 600), (40, -300), (64, 300), (128, -900)):
            plane = scan[random.integers(len(scan))]
            top, left = (random.choice(np.argwhere(plane >= min(least, plane.max()))) - size // 2).clip(0)
            assert find_scale(plane[np.newaxis, top : top + size, left : left + size])[0].is_hu


@pytest.mark.parametrize("dtype", ["i2", "u2", "i4", "f4"])
def test_blending_a_large_volume(dtype):
    random, shape = np.random.default_rng(0), (17, 512, 300)
    before, after = random.integers(0, 30000, (2, *shape)).astype(dtype)
    after[3], attention = before[3], random.random(shape, np.float32)
    wanted = np.where(attention > 0.5, after, 0.7 * before + 0.3 * after)
    assert np.abs(ctmar.blend(before, after, attention, 0.5, 0.3) - wanted).max() < 0.51


def test_the_model_is_loaded_once_and_threads_do_not_share_it(hu, monkeypatch):
    from ctmar.networks import weights

    first = ctmar.correct(hu[1]).corrected
    with monkeypatch.context() as patch:
        patch.delattr(weights, "load")
        np.testing.assert_array_equal(ctmar.correct(hu[1]).corrected, first)
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(ctmar.correct, [hu[1]] * 2):
            np.testing.assert_allclose(result.corrected, first, atol=1)


def test_the_examples_in_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (Path(__file__).parents[2] / "docs/python.md").read_text(encoding="utf-8").replace("```", "")
    outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(
        doctest.DocTestParser().get_doctest(text, {}, "python.md", None, 0)
    )
    assert outcome.attempted > 20 and not outcome.failed


def test_arrays_need_no_file_library():
    script = """
import sys
sys.modules.update(SimpleITK=None, pydicom=None)
import ctmar, ctmar.phantom
assert ctmar.correct(ctmar.phantom.make_phantom(size=128).corrupted[1], method="li").metal.any()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
