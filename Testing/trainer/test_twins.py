import numpy as np
import pytest
import torch

from ctmar import MarError
from ctmar.networks.model import Model, ModelSpec, Prediction
from ctmar.planes import Planes
from training.data.examples import Batch
from training.data.pool import CasePool
from training.data.twins import twin_of
from training.fitting import losses
from training.fitting.recipe import read_recipe
from training.fitting.trainer import Trainer, train
from training.simulator.chance import Chance
from training.simulator.slices import Pair
from training_data import QUICK, TINY_UNET, streaked

CPU, PLAIN = torch.device("cpu"), ModelSpec("unet", "guided", {"widths": [4], "depths": [1]})


@pytest.mark.parametrize("seed", range(4))
def test_a_twin_has_the_same_artifacts_and_saturation(seed):
    corrupted, clean, metal = (image[:80] for image in streaked(96))
    corrupted[30:34] = 9000
    pair = Pair(corrupted.clip(-1024, 3071), clean, metal, np.ones_like(metal), 1.0)
    twin = twin_of(pair, Chance(seed))
    np.testing.assert_allclose(twin.corrupted - twin.clean, pair.corrupted - clean, atol=0.01)
    assert (np.abs(twin.clean - clean) > 15).sum() > 300
    assert (twin.corrupted[pair.corrupted == 3071] == 3071).all() and twin.corrupted.min() >= -1024


def test_a_batch_ends_with_the_twins_of_its_first_crops_also_after_the_ring_turns(cases):
    pool = CasePool(cases, Model(PLAIN), 0.003, CPU, twins=True)
    pool.fill()
    for _ in range(10):
        pool.refresh(1)
    assert len(pool.held) < len(pool.seen)
    batch = Batch.of(pool.crops(pool.with_twins(pool.draw(np.random.default_rng(0), 44)), 48))
    artifact = (Planes.of(batch.stack).hu - batch.clean) * (batch.weight > 0)
    assert len(artifact) == 52
    torch.testing.assert_close(artifact[44:], artifact[:8], atol=4, rtol=2e-3)
    assert (batch.clean[44:] - batch.clean[:8]).abs().amax((1, 2, 3)).median() > 20


@pytest.mark.parametrize("kept", [0, 0.6, 1, 1.3])
def test_the_response_loss_is_the_share_lost_whatever_the_artifact(kept):
    clean, artifact = torch.zeros(6, 1, 16, 16), 500 * torch.randn(16, 16, generator=torch.Generator().manual_seed(0))
    clean[5] = -80
    batch = Batch(None, clean, None, None, torch.ones_like(clean))
    loss = losses.response(Prediction(kept * clean + artifact, None), batch)
    assert loss.tolist() == pytest.approx([abs(1 - kept) * 80 / (80 + 20)], abs=1e-4)


def test_a_later_phase_can_add_the_response_loss(cases, tmp_path):
    later = "then=[{batch=5,loss={response=2,grain=0}}]"
    recipe = read_recipe("unet", [*QUICK, *TINY_UNET, "steps=2", "validations=1", later])
    assert recipe.phases()[1].loss == {"restoration": 1, "uncertainty": 0.5, "response": 2}
    train(recipe, cases, cases, tmp_path, "cpu")
    assert Trainer(recipe.phases()[1], cases, cases, tmp_path, "cpu").done == 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [("loss.response=1", "Raise batch"), ("then=[{loss={response=1}}]", "Raise batch"), ("then=[{loss={l2=1}}]", "l2")],
)
def test_a_loss_that_cannot_be_computed_is_refused_before_training(cases, tmp_path, line, cause):
    with pytest.raises(MarError, match=cause):
        train(read_recipe("unet", [*QUICK, *TINY_UNET, line]), cases, cases, tmp_path, "cpu")
    assert not any(tmp_path.iterdir())
