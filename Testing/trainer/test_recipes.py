import dataclasses
import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import special, stats

from ctmar import MarError
from ctmar.networks.model import Model, ModelSpec, Prediction
from ctmar.planes import Planes
from training.data.datasets import Sample
from training.data.examples import Batch, example_of
from training.fitting import losses, perceptual
from training.fitting.recipe import read_recipe
from training.fitting.trainer import Trainer, new_model, train
from training.simulator import physics
from training.simulator.anatomy import read_sources
from training.simulator.chance import Chance
from training.simulator.settings import PRESETS
from training.simulator.slices import simulate
from training_data import QUICK, TINY_UNET, streaked

ABLATIONS = re.findall(
    r"`([a-z-]+) (--set [^`]+)`", (Path(__file__).parents[2] / "docs/papers.md").read_text(encoding="utf-8")
)


@pytest.fixture(scope="module")
def batch():
    case = example_of(Sample("case", *streaked(32)).pair, Model(ModelSpec("unet", graphmoe={})), torch.device("cpu"))
    return Batch.of(case.permute(2, 0, 1)[None].float())


@pytest.fixture(autouse=True)
def forget_lpips():
    yield
    perceptual.lpips_network.cache_clear()


@pytest.mark.parametrize(("name", "line"), ABLATIONS)
def test_each_documented_ablation_changes_the_recipe_and_trains(batch, name, line):
    small = ["model.settings.width=4"] * name.startswith("fbpconvnet")
    recipe = read_recipe(name, [*small, *shlex.split(line)[1::2]])
    assert recipe != read_recipe(name, small)
    model = new_model(recipe)
    terms = {term: weight for term, weight in recipe.loss.items() if term != "lpips"} or {"l1": 1}
    losses.total_loss(terms, model(batch.stack), batch).backward()
    assert 0 < model.network.head.weight.grad.abs().sum() < np.inf


def test_the_four_recipes_of_our_comparison_differ_only_in_graphmoe_and_guidance():
    full = read_recipe("graphmar")
    for name in ("unet", "graphmar-unguided", "unet-unguided"):
        recipe = read_recipe(name)
        assert dataclasses.replace(recipe, model=full.model, loss=full.loss) == full
        assert recipe.model.scaling == ("unguided" if "unguided" in name else "remended")
        assert (recipe.model.graphmoe is None) == name.startswith("unet") == ("attention" not in recipe.loss)


def test_the_papers_schedules_are_torchs():
    schedulers = torch.optim.lr_scheduler
    for name, length, steps, scheduler in (
        ("fbpconvnet-graphmoe", 90, 90, lambda adam: schedulers.StepLR(adam, 30, 0.5)),
        ("marmamba-paper", 100_000, 2500, lambda adam: schedulers.CosineAnnealingLR(adam, 1000, 1e-8)),
    ):
        settings = read_recipe(name).optimiser
        adam = torch.optim.Adam([torch.zeros(1)], settings.rate)
        schedule = scheduler(adam)
        for step in range(steps):
            assert settings.rate_at(step / length, step) == pytest.approx(schedule.get_last_lr()[0], rel=1e-6)
            adam.step()
            schedule.step()
    phases = [(phase.steps, phase.crop, phase.batch) for phase in read_recipe("marvit").phases()]
    assert phases == [(100_000, 256, 8), (200_000, 336, 4), (20_000, 416, 2)]


def test_the_papers_losses_match_scipys_and_count_the_metal(batch):
    prediction = Prediction(Planes.of(batch.stack).hu, torch.rand(1, 1, 32, 32))
    counted = ((batch.weight > 0) | (prediction.hu > 5000)).numpy()
    error = (prediction.hu - batch.clean).numpy()[counted]
    assert float(losses.l1(prediction, batch)) == pytest.approx(np.abs(error).mean() / 4096, rel=1e-4)
    expected = special.pseudo_huber(0.03, error * 0.192e-3).mean() / 0.03
    assert float(losses.pseudo_huber(prediction, batch)) == pytest.approx(expected, rel=1e-4)
    density = Planes.of(batch.stack).geometry.density
    target, predicted = (image.reshape(8, 4, 8, 4).mean((1, 3)).ravel() for image in (density, prediction.attention))
    expected = stats.entropy(target, (predicted - predicted.min()) / np.ptp(predicted.numpy()) + 1e-6)
    assert float(losses.alignment_kl(prediction, batch)) == pytest.approx(expected, rel=1e-2)
    assert float(losses.alignment_kl(Prediction(prediction.hu, 3 * density + 1), batch)) < 1e-3


def test_without_its_pretrained_network_lpips_stops_the_run(cases, tmp_path, monkeypatch):
    def unreachable(**options):
        raise OSError("no route")

    for library in (None, SimpleNamespace(LPIPS=unreachable)):
        monkeypatch.setitem(sys.modules, "lpips", library)
        with pytest.raises(MarError, match="LPIPS needs a pretrained VGG-16"):
            train(read_recipe("marmamba-paper", QUICK), cases, cases, tmp_path / "run", "cpu")
    assert not (tmp_path / "run").exists()


def test_the_lpips_term_hands_attenuation_to_the_library(batch, monkeypatch):
    """A stand-in: this checks the wiring, not the library."""

    class Distance(torch.nn.Module):
        def __init__(self, net, verbose):
            super().__init__()
            assert net == "vgg"

        def forward(self, first, second):
            assert first.shape[1] == 3 and float(second[0, 0, 16, 16]) == pytest.approx(0.198, abs=0.01)
            return (first - second).amax((1, 2, 3), keepdim=True)

    monkeypatch.setitem(sys.modules, "lpips", SimpleNamespace(LPIPS=Distance))
    loss = losses.total_loss({"lpips": 0.2}, Prediction(batch.clean.clone().requires_grad_() + 500, None), batch)
    assert loss.item() == pytest.approx(0.2 * 0.096, rel=1e-4) and loss.requires_grad


def test_phases_pass_on_their_weights_and_a_finished_one_is_not_rerun(cases, tmp_path):
    recipe = read_recipe(
        "unet",
        [*QUICK, *TINY_UNET, "steps=3", "validations=1", "then=[{steps=2,crop=48,batch=1,precision='bfloat16'}]"],
    )
    train(recipe, cases, cases, tmp_path, "cpu")
    first, second = (torch.load(folder / "checkpoint.pt") for folder in (tmp_path / "phase-1", tmp_path))
    assert [int(state["optimisers"][0]["state"][0]["step"]) for state in (first, second)] == [3, 2]
    fresh = Trainer(recipe.phases()[1], cases, cases, tmp_path / "other", "cpu", earlier_phase=tmp_path / "phase-1")
    torch.testing.assert_close(fresh.model.state_dict(), first["model"])

    written = (tmp_path / "phase-1/checkpoint.pt").stat().st_mtime_ns
    (tmp_path / "checkpoint.pt").unlink()
    train(recipe, cases, cases, tmp_path, "cpu")
    assert (tmp_path / "phase-1/checkpoint.pt").stat().st_mtime_ns == written
    torch.testing.assert_close(torch.load(tmp_path / "checkpoint.pt")["model"], second["model"])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("loss.l2=1", "l2"),
        ("loss.l1=0", "no term"),
        ("loss.intermediate=1", "DuDoNet"),
        ("optimiser.name='sgd'", "sgd"),
        ("optimiser.schedule='step'", "halving"),
        ("model.graphmoe.strides=[16]", "strides"),
        ("model.graphmoe.router='none'", "router"),
        ("model.graphmoe.expert=2", "expert"),
        ("model.architecture='dudonet'", "dual"),
        ("then=[{crops=3}]", "crops"),
        ("steps=0", "steps"),
    ],
)
def test_a_bad_setting_is_named_before_any_case_is_read(tmp_path, change, named):
    with pytest.raises(MarError, match=named), torch.device("meta"):
        train(read_recipe("fbpconvnet", [change]), tmp_path, tmp_path, tmp_path, "cpu")


def test_a_phase_changes_only_the_optimiser_settings_that_it_names():
    changes = ["optimiser.decay=0.5", "then=[{optimiser={rate=1e-5}}, {steps=7}]"]
    first, second, third = (phase.optimiser for phase in read_recipe("unet", changes).phases())
    assert (second.rate, second.decay) == (1e-5, 0.5)
    assert third == first != second


def test_no_phase_keeps_a_term_for_an_output_that_the_model_lacks():
    terms = ["loss.attention=1", "loss.uncertainty=1", "then=[{loss={attention=1,uncertainty=1}}]"]
    assert [set(phase.loss) for phase in read_recipe("fbpconvnet", terms).phases()] == [{"l1"}, {"l1"}]


def test_a_base_is_found_beside_its_recipe_and_may_not_loop(tmp_path):
    (tmp_path / "a.toml").write_text('base = "b.toml"\nbatch = 3')
    (tmp_path / "b.toml").write_text('base = "proct"\nbatch = 5\ncrop = 64')
    assert read_recipe(str(tmp_path / "a.toml")) == read_recipe("proct", ["batch=3", "crop=64"])
    (tmp_path / "b.toml").write_text('base = "a.toml"')
    with pytest.raises(MarError, match="leads back"):
        read_recipe(str(tmp_path / "a.toml"))


@pytest.mark.parametrize(("preset", "size", "pixel_mm"), [("syndeeplesion", 416, 0.369), ("ddmar", 512, 0.8)])
def test_presets_scan_in_the_papers_geometry(clean, monkeypatch, preset, size, pixel_mm):
    fans, original = [], physics.Fan
    monkeypatch.setattr(physics, "Fan", lambda *geometry: fans.append(original(*geometry)) or fans[-1])
    pair = simulate(read_sources(clean), PRESETS[preset], Chance(0))
    assert (fans[0].size, fans[0].views, round(fans[0].source)) == (size, 640, 1075)
    assert pair.pixel_mm * PRESETS[preset].body_scale[0] == pytest.approx(pixel_mm, abs=1e-3)
    assert pair.corrupted.max() > 4096
