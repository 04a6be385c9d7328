import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import ctmar
from ctmar.engine import Engine
from ctmar.networks import weights
from ctmar.networks.model import Model, ModelSpec, Prediction
from ctmar.phantom import make_phantom
from ctmar.planes import Planes
from training.__main__ import main
from training.data.cases import read_case
from training.data.examples import Batch, example_of
from training.data.pool import CasePool
from training.fitting import losses
from training.fitting.optimisers import Muon, _orthogonalised
from training.fitting.recipe import read_recipe
from training.fitting.trainer import Trainer, is_finished, new_model, train
from training_data import QUICK, TINY_UNET, streaked

CPU, PLAIN = torch.device("cpu"), ModelSpec("unet", "guided", {"widths": [4], "depths": [1]})
RELEASED = Path(__file__).with_name("released")


def test_turned_crops_still_point_at_their_metal(cases):
    pool = CasePool(cases, Model(PLAIN), 0.01, CPU)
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
    pool = CasePool(cases, Model(PLAIN), 0.001, CPU)
    pool.fill()
    assert len(pool.held) < 5
    for _ in range(15):
        pool.refresh(1)
        for start, height, width, name in pool.held:
            np.testing.assert_array_equal(
                pool.pixels[start : start + height * width],
                example_of(read_case(cases / name), pool.model, CPU).flatten(0, 1),
            )
    assert len(pool.seen | pool.useless) == 6


def test_muon_evens_out_singular_values():
    matrices = torch.randn(2, 20, 8, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -1, 8)
    values = torch.linalg.svdvals(_orthogonalised(matrices))
    assert values.min() > 0.6 and values.max() < 1.25


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("graphmar", TINY_UNET),
        ("marmamba", ["optimiser.rate=1e-3"]),
        ("marmamba", ["optimiser.name=soap", "optimiser.rate=1e-3"]),
    ],
)
def test_training_lowers_the_loss_and_exports_usable_weights(cases, tmp_path, name, changes):
    recipe = read_recipe(name, [*QUICK, *changes, "steps=24", "validations=8"])
    Trainer(recipe, cases, cases, tmp_path, "cpu").run()
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    losses = [event.value for event in EventAccumulator(str(tmp_path)).Reload().Scalars("validation/loss")]
    assert losses[-1] < losses[0]
    hu = make_phantom(size=64).corrupted[1]
    result = ctmar.correct(hu, weights=tmp_path / "best.safetensors", metal_threshold=2000)
    assert result.method == name and (result.corrected != hu).any()


def test_a_run_that_stops_early_is_exported_with_its_schedule_unfinished(cases, tmp_path):
    recipe = read_recipe("unet", [*QUICK, *TINY_UNET, "steps=10", "stop=6", "validations=1", "optimiser.decay=1"])
    trainer = Trainer(recipe, cases, cases, tmp_path, "cpu")
    trainer.run()
    assert (trainer.standing.step, float(trainer.step.rate)) == (6, pytest.approx(recipe.optimiser.rate / 2))
    assert is_finished(recipe, tmp_path) and (tmp_path / "last.safetensors").exists()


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


@pytest.mark.parametrize(
    "line",
    ["stepz=3", "steps='many'", "seed=-1", "optimiser.rate=-1e-3", "optimiser.clip=true", "compile=3", "crop=1.5"],
)
def test_a_wrong_setting_is_named(line):
    with pytest.raises(ctmar.MarError, match=line.split("=")[0]):
        read_recipe("graphmar", [line])


def test_overrides_add_to_the_default_loss_and_need_no_quotes(tmp_path):
    (tmp_path / "own.toml").write_text('steps = 1\ncrop = 8\nbatch = 1\nmodel.architecture = "unet"\n')
    recipe = read_recipe(str(tmp_path / "own.toml"), ["loss.l1=2", "precision=float32", "compile=true"])
    assert (recipe.loss, recipe.precision, recipe.compile) == ({"restoration": 1, "l1": 2}, "float32", True)


def test_ctrl_c_and_a_negative_seed_give_no_traceback(monkeypatch):
    with pytest.raises(SystemExit, match="2"):
        main(["simulate", "clean", "cases", "--seed=-1"])
    monkeypatch.setattr("training.data.cases.simulate_folder", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(SystemExit, match="130"):
        main(["simulate", "clean", "cases"])


def test_the_first_pass_trains_and_is_not_taken_for_a_whole_method(cases, tmp_path):
    train(read_recipe("first-pass", [*QUICK, *TINY_UNET, "steps=3", "validations=1"]), cases, cases, tmp_path, "cpu")
    assert weights.load(tmp_path / "last.safetensors").network.head.weight.any()
    with pytest.raises(ctmar.MarError, match="helper network"):
        Engine("graphmar", tmp_path / "last.safetensors")


def test_the_outline_network_learns(cases, tmp_path):
    trainer = Trainer(read_recipe("outline", [*QUICK, *TINY_UNET, "steps=60", "validations=1"]), cases, cases, tmp_path)
    batch = Batch.of(torch.cat(trainer.validation).float())
    before = losses.outline(trainer.model(batch.stack), batch).mean()
    trainer.run()
    assert losses.outline(trainer.model(batch.stack), batch).mean() < 0.7 * before


def test_the_uncertainty_loss_is_least_at_the_mean_error():
    error = 30 * torch.randn(1, 1, 40, 40, generator=torch.Generator().manual_seed(0))
    batch, best = Batch(None, 0 * error, None, None, torch.ones_like(error)), error.abs().mean()
    low, right, high = (
        losses.uncertainty(Prediction(error, None, best * k + 0 * error), batch) for k in (0.8, 1, 1.25)
    )
    assert right < min(low, high)


def test_weights_with_fewer_channels_start_a_wider_model_that_computes_the_same(tmp_path):
    donor = Model(read_recipe("unet", [*TINY_UNET, "model.scaling=guided"]).model)
    weights.save(donor, tmp_path / "donor.safetensors")
    wider, x = new_model(read_recipe("unet", TINY_UNET), tmp_path / "donor.safetensors"), torch.randn(1, 15, 16, 16)
    expected = weights.load(tmp_path / "donor.safetensors").network(x[:, :12])
    torch.testing.assert_close(wider.network(x), torch.cat([expected, torch.zeros(1, 2, 16, 16)], 1))


def test_a_case_of_the_first_release_opens_whole():
    pair, (corrupted, clean, metal) = read_case(RELEASED / "cases/00000000.npy"), streaked(32)
    np.testing.assert_array_equal(pair.metal, metal)
    assert pair.field.sum() == 32 * 32 - 1  # The darkest corner counts as padding.
    for found, written in ((pair.corrupted, corrupted), (pair.clean, clean)):
        np.testing.assert_allclose(found[pair.field], written[pair.field], rtol=1e-3, atol=0.01)


def test_a_checkpoint_of_the_first_release_goes_on_with_its_own_recipe(tmp_path):
    shutil.copy(RELEASED / "checkpoint.pt", tmp_path)
    for _ in range(2):
        train(read_recipe("graphmar"), RELEASED / "cases", RELEASED / "cases", tmp_path, "cpu")
    state = torch.load(tmp_path / "checkpoint.pt")
    assert state["standing"]["step"] == int(state["optimisers"][0]["state"][0]["step"]) == 4
    assert weights.load(tmp_path / "last.safetensors").spec.scaling == "guided"


def test_a_run_that_moves_to_another_device_takes_that_devices_optimiser_flags(cases, tmp_path):
    recipe = read_recipe("unet", [*QUICK, *TINY_UNET, "steps=2", "validations=1"])
    train(recipe, cases, cases, tmp_path, "cpu")
    state = torch.load(tmp_path / "checkpoint.pt")
    state["optimisers"][0]["param_groups"][0] |= {"capturable": True, "fused": True}  # As a GPU leaves them.
    state["standing"] |= {"step": 1, "validations": 0}
    torch.save(state, tmp_path / "checkpoint.pt")
    train(recipe, cases, cases, tmp_path, "cpu")
    adam = torch.load(tmp_path / "checkpoint.pt")["optimisers"][0]
    assert (adam["param_groups"][0]["capturable"], int(adam["state"][0]["step"])) == (False, 3)


def test_muon_slows_only_the_wide_layers():
    layers = [torch.nn.Parameter(torch.zeros(width, width)) for width in (4, 16)]
    for layer in layers:
        layer.grad = torch.eye(len(layer))
    Muon([[layer] for layer in layers], torch.tensor(1.0), 0, narrow=4).step()
    assert [layer.detach().square().mean().sqrt().item() for layer in layers] == pytest.approx([0.2, 0.2 / 8], rel=0.35)


def test_reviving_opens_dead_units_and_keeps_the_output(cases, tmp_path):
    recipe = read_recipe("unet", [*QUICK, *TINY_UNET, "revive=true"])
    donor = Model(recipe.model)
    with torch.no_grad():
        for name, bias in donor.named_parameters():
            if name.endswith("first.bias"):
                bias.copy_(torch.tensor([-100.0] * 3 + [100.0] * 5))
    weights.save(donor, tmp_path / "dead.safetensors")
    donor = weights.load(tmp_path / "dead.safetensors")
    trainer = Trainer(recipe, cases, cases, tmp_path, "cpu", tmp_path / "dead.safetensors")

    opened, stack = [], Batch.of(trainer.validation[0].float()).stack
    trainer.model.network.encoder[0][0].first.register_forward_hook(lambda *call: opened.append(call[2] > 0))
    torch.testing.assert_close(trainer.model(stack).hu, donor(stack).hu, atol=0.5, rtol=1e-3)
    assert opened[0].any(3).any(2).any(0).all()
