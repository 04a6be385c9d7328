"""What every method promises."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import ctmar
from ctmar.doubt import doubt_notes
from ctmar.engine import Engine
from ctmar.phantom import make_phantom
from ctmar.volume.axial import AxialScan, place


@pytest.fixture(scope="module")
def phantom():
    return make_phantom(size=192)


@pytest.fixture(scope="module", params=ctmar.METHODS)
def result(request, phantom):
    hu = phantom.corrupted.copy()
    hu[:, np.hypot(*(np.indices(hu.shape[1:]) - 95.5)) > 96] = -3024
    hu[0] = hu[0].clip(None, 1400)
    hu.flags.writeable = False
    return ctmar.correct(hu, phantom.spacing, request.param)


def test_metal_padding_and_clean_slices_keep_their_values(result):
    kept = result.metal | (result.original == -3024) | ~result.metal.any(axis=(1, 2), keepdims=True)
    assert kept[0].all() and result.metal.any()
    np.testing.assert_array_equal(result.corrected[kept], result.original[kept])
    assert not result.attention[0].any()


def test_only_the_networks_state_an_uncertainty_and_only_where_they_work(result):
    if result.method in ("li", "nmar"):
        assert result.uncertainty is None
        return
    assert result.uncertainty.dtype == np.float32 and result.uncertainty[1:].max() > 20
    assert not result.uncertainty[0].any() and not result.uncertainty[result.metal].any()


def test_the_share_of_metal_agrees_with_the_mask_that_find_metal_gives(result, phantom):
    np.testing.assert_array_equal(result.metal, result.metal_share >= 128)
    np.testing.assert_array_equal(result.metal, ctmar.find_metal(result.original, phantom.spacing))


@pytest.mark.parametrize(("upwards", "named"), [(1, "slices 0 to 1, 4 "), (-1, "slices 1, 4 to 5 ")])
def test_doubtful_slices_are_named_as_the_input_counts_them(upwards, named):
    uncertainty = np.zeros((6, 40, 40), np.float32)
    uncertainty[::upwards][[0, 1, 4], :15, :15], uncertainty[2, :5, :5], uncertainty[3] = 150, 900, 90
    direction = np.eye(3)[::-1] * [upwards, 1, 1]
    volume = AxialScan(place(0 * uncertainty, (1, 2, 2), direction, None), False, False)
    assert named in doubt_notes(uncertainty, volume, np.arange(6))[0]
    assert doubt_notes(uncertainty / 2, volume, np.arange(6)) == []


def test_a_batch_that_overflows_half_precision_is_redone(phantom, monkeypatch):
    engine, scan = Engine("li", device="cpu"), (phantom.corrupted[1:2], phantom.metal[1:2])
    expected, predict = engine.correct(*scan).corrected, engine._predict

    def overflowing(hu, masks, precision):
        return predict(hu * (np.inf if precision == torch.float16 else 1), masks, precision)

    engine.precision = torch.float16
    monkeypatch.setattr(engine, "_predict", overflowing)
    np.testing.assert_array_equal(engine.correct(*scan).corrected, expected)


def test_blending_follows_the_attention(result):
    np.testing.assert_array_equal(result.blend(), result.corrected)
    strong = result.attention > 0.3
    assert strong.any() and result.attention.min() >= 0 and result.attention.max() <= 1
    expected = np.where(strong, result.corrected, 0.25 * result.corrected + 0.75 * result.original)
    np.testing.assert_allclose(result.blend(0.3, 0.25), expected, atol=0.51)


def test_labels_have_fixed_levels(result):
    expected = np.where(result.metal, 3, np.digitize(result.attention, np.float32([0.15, 0.5])))
    np.testing.assert_array_equal(result.labels, expected)


@pytest.mark.parametrize("method", ctmar.METHODS)
@pytest.mark.parametrize(("shape", "dtype"), [((37, 90), np.int16), ((2, 51, 33), np.float64), ((1, 9, 11), np.int32)])
def test_any_size_keeps_its_shape_and_dtype(method, shape, dtype):
    hu = np.random.default_rng(0).normal(20, 15, shape).astype(dtype)
    hu[..., -3:, -3:] = 3071
    result = ctmar.correct(hu, method=method, metal_threshold=2500)
    assert result.corrected.dtype == dtype
    assert result.corrected.shape == result.metal.shape == result.attention.shape == shape
    assert result.metal.sum() == 9 * hu.size // (shape[-1] * shape[-2])
    assert np.isfinite(result.corrected).all() and (result.corrected != hu).any()


@pytest.mark.parametrize("method", ["graphmar", "nmar"])
def test_a_slice_alone_gives_what_it_gives_in_its_volume(method, phantom):
    whole = ctmar.correct(phantom.corrupted, phantom.spacing, method)
    alone = ctmar.correct(phantom.corrupted[1], phantom.spacing, method, metal=whole.metal[1])
    np.testing.assert_allclose(alone.corrected, whole.corrected[1], atol=1)


def test_progress_counts_slices_and_can_stop_the_run(phantom):
    calls, threads = [], torch.get_num_threads()

    def stop(done, total):
        calls.append((done, total))
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ctmar.correct(phantom.corrupted, phantom.spacing, "li", metal=phantom.metal, progress=stop)
    total = phantom.metal.any(axis=(1, 2)).sum()
    assert calls == [(0, total), (1, total)]
    assert torch.get_num_threads() == threads


def test_running_out_of_gpu_memory_halves_the_batch_then_moves_to_the_cpu():
    engine, tried = Engine("li", device="cpu"), []
    engine.device = torch.device("cuda")

    def work(batch):
        tried.append((engine.device.type, len(batch)))
        if engine.device.type == "cuda":
            raise torch.cuda.OutOfMemoryError if len(batch) > 2 else RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED")
        return len(batch)

    assert sum(engine._on_gpu([(index, (slice(0, 64), slice(0, 64))) for index in range(4)], work)) == 4
    assert tried == [("cuda", 4), ("cuda", 2), ("cuda", 1), *[("cpu", 1)] * 4]
    assert "out of memory" in engine.notes[0]


def test_importing_the_package_does_not_load_torch():
    subprocess.run([sys.executable, "-c", "import ctmar, sys; sys.exit('torch' in sys.modules)"], check=True)
