"""The built-in phantom and the demo that corrects it."""

import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from skimage.transform import radon

from ctmar.commands import demo
from ctmar.commands.cli import main
from ctmar.phantom import _project, _reconstruct, make_phantom

SIZE = 192


@pytest.fixture(scope="module")
def phantom():
    return make_phantom(size=SIZE)


@pytest.fixture
def small_demo(phantom, monkeypatch):
    monkeypatch.setattr(demo, "make_phantom", lambda: phantom)


def test_the_seed_decides_everything(phantom):
    np.testing.assert_array_equal(make_phantom(0, SIZE).corrupted, phantom.corrupted)
    assert (make_phantom(1, SIZE).corrupted != phantom.corrupted).mean() > 0.5


def test_it_is_a_twelve_bit_scan_of_a_body(phantom):
    assert phantom.clean.dtype == phantom.corrupted.dtype == np.int16
    assert (phantom.corrupted.min(), phantom.corrupted.max()) == (-1024, 3071)
    assert (phantom.corrupted[phantom.metal] == 3071).mean() > 0.9
    assert phantom.clean[~phantom.metal].max() < 1500
    for hu in phantom.clean:
        air, _, fat, _, muscle, _, bone = np.histogram(hu, [-1024, -900, -130, -70, 20, 80, 300, 1500])[0] / hu.size
        assert air > 0.4 and fat > 0.05 and muscle > 0.05 and bone > 0.002
    assert 300 < (phantom.clean[0] > -500).any(axis=0).sum() * phantom.spacing[2] < 360


def test_only_slices_with_metal_have_streaks(phantom):
    has_metal = phantom.metal.any(axis=(1, 2))
    assert has_metal.tolist() == [True, True, False, True, True]
    np.testing.assert_array_equal((phantom.corrupted != phantom.clean).any(axis=(1, 2)), has_metal)


def test_a_dark_band_joins_the_two_stems(phantom):
    row = round(phantom.metal[0].nonzero()[0].mean())
    error = (phantom.corrupted[0] - phantom.clean[0])[:, SIZE // 3 : -SIZE // 3]
    assert error[row - 1 : row + 2].mean() < -80
    assert abs(error[row + 25 : row + 35].mean()) < 20


def test_its_projector_agrees_with_scikit_image_and_is_inverted():
    y, x = np.indices((65, 65))
    image = np.exp(-((x - 40) ** 2 / 50 + (y - 25) ** 2 / 120))
    angles = np.linspace(0, np.pi, 96, endpoint=False)
    sinogram = _project(image, 2.0, angles, 101)
    expected = 2.0 * radon(np.pad(image, 18), -np.degrees(angles)).T
    assert np.linalg.norm(sinogram - expected) < 0.03 * np.linalg.norm(expected)
    np.testing.assert_allclose(_reconstruct(sinogram[np.newaxis], 2.0, angles, 65)[0], image, atol=0.04)


def test_it_needs_only_what_slicer_bundles():
    script = (
        "import sys; from ctmar.phantom import make_phantom; make_phantom(size=64); "
        "print(*{'torch', 'numba', 'skimage'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_the_error_is_an_rmse_within_the_body(phantom):
    assert demo.error_hu(phantom, phantom.clean + 7) == pytest.approx(7)
    elsewhere = phantom.clean.copy()
    elsewhere[phantom.metal] = elsewhere[2] = elsewhere[:, :10] = 500
    assert demo.error_hu(phantom, elsewhere) == 0


@pytest.mark.parametrize(
    ("options", "titles"), [([], ["GraphMAR", "MARMamba"]), (["--method", "nmar"], ["NMAR"])], ids=["networks", "nmar"]
)
def test_the_demo_lowers_the_error_and_draws_it(options, titles, small_demo, tmp_path, capsys):
    assert main(["demo", str(tmp_path / "demo.png"), *options]) == 0
    errors = {name: float(hu) for name, hu in re.findall(r"^(\w+) +([\d.]+) HU", capsys.readouterr().out, re.M)}
    before = errors.pop("Before")
    assert list(errors) == titles
    assert max(errors.values()) < before
    with Image.open(tmp_path / "demo.png") as picture:
        assert picture.width == SIZE * (2 + 2 * len(titles))


def test_the_demo_keeps_an_existing_picture(tmp_path):
    picture = tmp_path / "demo.png"
    picture.write_bytes(b"mine")
    assert main(["demo", str(picture)]) == 1
    assert picture.read_bytes() == b"mine"
