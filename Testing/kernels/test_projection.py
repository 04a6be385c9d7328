import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage.transform import iradon, radon

from ctmar.kernels import projection
from ctmar.kernels.projection import backproject, bin_count, directions, on_torch, project, reconstruct

SIZE, VIEWS = 65, 96
# scikit-image's rows run upwards, so its angles turn the other way.
DEGREES = -np.arange(VIEWS) * 180 / VIEWS


@pytest.fixture
def image():
    texture = ndimage.gaussian_filter(np.random.default_rng(0).random((SIZE, SIZE)), 2)
    return ndimage.gaussian_filter(texture * (np.hypot(*(np.indices(texture.shape) - 30)) < 20), 1, truncate=3)


def sinogram_of(image):
    rays = torch.ones(1, VIEWS, bin_count(SIZE, SIZE), dtype=torch.bool)
    return project(torch.from_numpy(image).float()[None, None], rays)


def middle(sinogram):
    margin = (sinogram.shape[-1] - SIZE) // 2
    return sinogram[0, 0, :, margin:-margin].numpy().T


def test_projection_matches_scikit_image(image):
    expected = radon(image, DEGREES)
    assert np.abs(middle(sinogram_of(image)) - expected).max() < 0.01 * expected.max()


def test_reconstruction_matches_scikit_image_and_the_image(image):
    sinogram = sinogram_of(image)
    found = reconstruct(sinogram, SIZE, SIZE)[0, 0].numpy()
    inside = np.hypot(*(np.indices(image.shape) - SIZE // 2)) < 30
    assert np.abs(found - iradon(middle(sinogram), DEGREES))[inside].max() < 1e-4
    assert np.abs(found - image).max() < 0.03


@pytest.mark.parametrize(("height", "width", "channels"), [(13, 18, 1), (20, 9, 5), (1, 7, 2), (2, 2, 4), (67, 32, 3)])
def test_compiled_kernels_match_plain_torch(height, width, channels, monkeypatch):
    monkeypatch.setattr(on_torch, "NUMBERS_AT_ONCE", 3000)
    torch.manual_seed(height)
    images, rays = torch.rand(2, channels, height, width), torch.rand(2, 16 + channels, bin_count(height, width)) < 0.6
    views = directions(16 + channels, images.device)
    sinograms = project(images, rays)
    torch.testing.assert_close(sinograms, on_torch.project(images, rays, views), atol=1e-4, rtol=1e-4)
    expected = on_torch.backproject(sinograms, height, width, views) / len(views)
    torch.testing.assert_close(backproject(sinograms, height, width), expected, atol=1e-4, rtol=1e-4)


def test_plain_torch_takes_no_rays():
    rays = torch.zeros(1, 4, bin_count(3, 3), dtype=torch.bool)
    assert not on_torch.project(torch.ones(1, 1, 3, 3), rays, directions(4, rays.device)).any()


def test_every_view_holds_the_whole_mass(image):
    np.testing.assert_allclose(sinogram_of(image)[0, 0].sum(1), image.sum(), rtol=2e-3)


def test_reconstruction_has_a_gradient():
    torch.manual_seed(0)
    sinograms, probe = torch.rand(2, 1, 1, 6, bin_count(5, 7))
    reconstruct(sinograms.requires_grad_(), 5, 7).sum().backward()
    assert float((sinograms.grad * probe).sum()) == pytest.approx(float(reconstruct(probe, 5, 7).sum()), abs=1e-4)


def test_triton_kernels_match_plain_torch_in_the_interpreter():
    pytest.importorskip("triton", "3.3")
    script = f"import torch, {projection.__name__} as p; p.check_triton(torch.device('cpu'))"
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.parametrize("name", ["project_kernel", "backproject_kernel"])
def test_triton_kernels_compile_for_hopper(name):
    triton = pytest.importorskip("triton", "3.3")
    from ctmar.kernels.projection import on_triton

    kernel = getattr(on_triton, name)
    types = dict.fromkeys(["images", "transposed", "directions", "sinograms"], "*fp32") | {
        "rays": "*u1",
        "BLOCK": "constexpr",
    }
    source = triton.compiler.ASTSource(kernel, {arg: types.get(arg, "i32") for arg in kernel.arg_names}, {"BLOCK": 128})
    assert triton.compile(source, target=triton.backends.compiler.GPUTarget("cuda", 90, 32)).asm["cubin"]


def test_tables_cached_by_a_correction_can_be_trained_through():
    directions.cache_clear()
    projection._ramp.cache_clear()
    sinograms = torch.ones(1, 1, 7, bin_count(9, 9))
    with torch.inference_mode():
        reconstruct(sinograms, 9, 9)
    assert not directions(7, sinograms.device).is_inference()
    total = reconstruct(sinograms.requires_grad_(), 9, 9).sum()
    total.backward()
    assert sinograms.grad.sum().item() == pytest.approx(total.item(), abs=1e-3)  # It is linear.
