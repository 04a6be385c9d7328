import dataclasses
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import ndimage, stats

import ctmar
from ctmar.engine import Engine
from ctmar.networks import weights
from ctmar.phantom import make_phantom
from ctmar.planes import Planes
from training.data.cases import Batch
from training.data.pool import CasePool
from training.evaluation import findings, quality
from training.fitting.optimisers import _orthogonalised
from training.fitting.recipe import read_recipe
from training.fitting.trainer import Trainer
from training.simulator import spectra
from training.simulator.anatomy import read_sources
from training.simulator.chance import Chance
from training.simulator.fan import Fan, Paths
from training.simulator.physics import Beam
from training.simulator.scenes import SCENES
from training.simulator.slices import Pair, simulate
from training_data import QUICK, SMALL, TINY_UNET


def test_fan_beam_round_trip_returns_the_image():
    image = ndimage.gaussian_filter(np.pad(np.full((14, 22), 100, np.float32), ((10, 40), (30, 12))), 2)
    fan = Fan(64, 240, 70.0, 0.8, start=0.3, shift=0.25)
    rays = fan.rays(torch.arange(240)[:, None], fan.positions[None])
    sinogram = Paths(torch.from_numpy(image)[None], 1.0, 180).along(*rays)[0]
    assert np.abs(fan.reconstruct(sinogram, (slice(None), slice(None))) - image).max() < 4
    assert sinogram[~fan.shadow(-15, 9, 22)].max() < 1


def test_attenuation_matches_published_values():
    # NIST, in cm2/g at 70 keV.
    assert spectra.at_reference("water") == pytest.approx(0.01929, rel=0.01)
    assert spectra.at_reference("bone") == pytest.approx(0.02570 * 1.92, rel=0.02)


def test_stored_spectra_are_those_of_the_libraries():
    stored, fresh = json.loads(spectra.TABLES.read_text()), spectra.compute_tables()
    for kind, table in fresh.items():
        np.testing.assert_allclose([stored[kind][name] for name in table], list(table.values()), rtol=0.01, atol=1e-5)


def test_the_water_correction_is_exact_for_water_and_falls_short_for_metal():
    beam = Beam(spectra.spectrum(120, 4, False))
    depths = beam.as_water(beam.transmit(["water", "titanium"], torch.tensor([[200.0, 0], [200, 10], [200, 20]])))
    assert float(depths[0]) == pytest.approx(200, abs=0.1)
    assert 0 < depths[2] - depths[1] < 0.9 * (depths[1] - depths[0])


@pytest.mark.parametrize("scene", SCENES)
def test_each_scene_is_seeded_and_holds_metal(clean, scene):
    settings = dataclasses.replace(SMALL, scenes={scene: 1}, faint=0)
    first, again = (simulate(read_sources(clean), settings, Chance(3)) for _ in range(2))
    np.testing.assert_array_equal(first.corrupted, again.corrupted)
    assert first.corrupted[first.metal].min() >= 1500
    assert 0.5 < np.abs(first.corrupted - first.clean)[~first.metal].mean() < 1000


def test_turned_crops_still_point_at_their_metal(cases):
    pool = CasePool(cases, 0.01, torch.device("cpu"))
    pool.fill()
    batch = Batch.of(pool.crops(pool.draw(np.random.default_rng(0), 24), 48))
    planes, checked = Planes.of(batch.stack), 0
    for metal, offsets in zip(planes.metal[:, 0].numpy(), planes.geometry.offsets.long().numpy()):
        nearest = np.indices(metal.shape) - offsets
        within = ((nearest >= 0) & (nearest < 48)).all(0)
        assert metal[tuple(nearest[:, within])].all()
        checked += within.sum()
    assert checked > 10_000


def test_a_small_pool_cycles_through_every_case_intact(cases):
    pool = CasePool(cases, 0.001, torch.device("cpu"))
    pool.fill()
    assert len(pool.held) < 6
    for _ in range(15):
        pool.refresh(1)
        for start, height, width, name in pool.held:
            np.testing.assert_array_equal(
                pool.pixels[start : start + height * width], np.load(cases / name).reshape(height * width, -1)
            )
    assert len(pool.seen) == 6


def test_muon_evens_out_singular_values():
    matrices = torch.randn(2, 20, 8, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -1, 8)
    values = torch.linalg.svdvals(_orthogonalised(matrices))
    assert values.min() > 0.6 and values.max() < 1.25


@pytest.mark.parametrize(("name", "changes"), [("graphmar", TINY_UNET), ("marmamba", ["optimiser.rate=1e-3"])])
def test_training_lowers_the_loss_and_exports_usable_weights(cases, tmp_path, name, changes):
    recipe = read_recipe(name, [*QUICK, *changes, "steps=24", "validations=8"])
    Trainer(recipe, cases, cases, tmp_path, "cpu").run()
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    losses = [event.value for event in EventAccumulator(str(tmp_path)).Reload().Scalars("validation/loss")]
    assert losses[-1] < losses[0]
    hu = make_phantom(size=64).corrupted[1]
    result = ctmar.correct(hu, weights=tmp_path / "best.safetensors", metal_threshold=2000)
    assert result.method == name and (result.corrected != hu).any()


@pytest.fixture
def one_thread(monkeypatch):
    """Here and in child processes, since sums over several threads round differently from process to process."""
    threads = torch.get_num_threads()
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_a_killed_run_resumes_to_the_same_weights(cases, tmp_path, one_thread):
    changes = [*QUICK, *TINY_UNET, "steps=40", "validations=8"]
    command = [
        sys.executable,
        "-m",
        "training",
        "train",
        "graphmar",
        "--device",
        "cpu",
        *(f"--set={c}" for c in changes),
    ]
    command += ["--cases", cases, "--validation", cases, "--out", tmp_path / "killed"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        while not (tmp_path / "killed/checkpoint.pt").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    recipe = read_recipe("graphmar", changes)
    resumed = Trainer(recipe, cases, cases, tmp_path / "killed", "cpu")
    assert 0 < resumed.standing.step < 40
    resumed.run()
    Trainer(recipe, cases, cases, tmp_path / "whole", "cpu").run()
    found, expected = (weights.load(tmp_path / run / "last.safetensors").state_dict() for run in ("killed", "whole"))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


def test_a_misspelt_setting_is_named():
    with pytest.raises(ctmar.MarError, match="stepz"):
        read_recipe("graphmar", ["stepz=3"])


def test_area_under_curve_matches_the_rank_statistic():
    random = np.random.default_rng(0)
    scores = random.integers(0, 12, 500) / 11
    positive = random.random(500) < scores
    expected = stats.mannwhitneyu(scores[positive], scores[~positive]).statistic / positive.sum() / (~positive).sum()
    assert quality.area_under_curve(scores, positive) == pytest.approx(expected)


def test_halved_lesions_and_invented_blobs_are_measured():
    flat, metal = np.zeros((80, 80)), np.zeros((80, 80), bool)
    metal[10, 40] = True
    lesion = 40.0 * (np.hypot(*(np.indices(flat.shape) - 40)) <= 4)
    pair = Pair(flat, flat, metal, np.ones_like(metal), 1.0)
    assert findings.survival(lesion, lesion / 2 + 7, flat, pair) == [pytest.approx((30, 0.5))]
    assert findings.invented_blobs(-lesion, pair) == 1
    assert findings.invented_blobs(lesion, dataclasses.replace(pair, corrupted=lesion)) == 0


def test_evaluation_sees_every_lesion_in_the_uncorrected_input(clean, tmp_path):
    table = quality.evaluate({"nmar": Engine("nmar")}, clean, 4, 0, SMALL, tmp_path / "sheet.png")
    row = next(line for line in table.splitlines() if "from 20 mm" in line)
    assert int(row.split("|")[2].split()[0]) == pytest.approx(100, abs=8)
    assert (tmp_path / "sheet.png").stat().st_size > 10_000
