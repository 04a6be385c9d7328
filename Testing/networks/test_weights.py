import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import ctmar
from ctmar.networks import weights
from ctmar.networks.model import Model, ModelSpec
from ctmar.planes import describe
from ctmar.volume.field import find_padding

SMALL = ModelSpec("unet", settings={"widths": [8, 8], "depths": [1, 1]}, graphmoe={"experts": 2})


def test_a_saved_model_carries_its_architecture(tmp_path):
    model = Model(SMALL)
    weights.save(model, tmp_path / "small.safetensors")
    loaded = weights.load(tmp_path / "small.safetensors")
    assert loaded.spec == SMALL
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["graphmar", "marmamba", "fbpconvnet-graphmoe", "dudonet-graphmoe"])
def test_weights_written_by_release_0_1_give_the_output_they_gave_then(name, tmp_path):
    """The files hold short repeating patterns, so that they pack into a few kilobytes."""
    with zipfile.ZipFile(Path(__file__).with_name("weights-0.1.zip")) as archive:
        model = weights.load(archive.extract(f"{name}.safetensors", tmp_path))
        then = np.load(archive.extract("outputs.npz", tmp_path))
    with torch.no_grad():
        stack = describe(
            torch.from_numpy(then["hu"])[None, None], then["metal"][None], model.scaling.guidance == "classical"
        )
        prediction = model(stack)
    assert np.abs(then[name] - then["hu"])[~then["metal"]].std() > 5
    np.testing.assert_allclose(prediction.hu[0, 0], then[name], atol=0.05)
    if model.uses_graphs:
        np.testing.assert_allclose(prediction.attention[0, 0], then[f"{name} attention"], atol=1e-3)


def test_a_newer_format_is_refused(tmp_path):
    path = tmp_path / "new.safetensors"
    safetensors.torch.save_file({}, path, {"ctmar": json.dumps({"format_version": weights.FORMAT_VERSION + 1})})
    with pytest.raises(ctmar.MarError, match="newer"):
        weights.load(path)


@pytest.mark.parametrize("name", ["cut.safetensors", "cut.pt"])
def test_a_truncated_file_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(weights.shipped("marmamba").read_bytes()[:100_000])
    with pytest.raises(ctmar.MarError, match="damaged"):
        weights.load(tmp_path / name)


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"module.embedder.weight": MakesFolder()}, tmp_path / "checkpoint")
    with pytest.raises(ctmar.MarError):
        weights.load(tmp_path / "checkpoint")
    assert not (tmp_path / "made").exists()


def test_the_authors_checkpoint_corrects_a_saturated_slice(shared):
    case = np.load(shared / "data/paired/syndeeplesion_16_02_299_m02.npz")
    hu = case["corrupted"].clip(-1024, 3071)
    result = ctmar.correct(hu, weights=shared / "data/reference/MARMamba_ckpt")
    tissue = (case["clean"] > -500) & ~result.metal
    assert result.method == "marmamba"
    assert np.abs(result.corrected - case["clean"])[tissue].mean() < 0.6 * np.abs(hu - case["clean"])[tissue].mean()


def test_weights_of_release_0_1_take_a_users_mask_as_it_is(tmp_path):
    with zipfile.ZipFile(Path(__file__).with_name("weights-0.1.zip")) as archive:
        path = archive.extract("graphmar.safetensors", tmp_path)
        then = np.load(archive.extract("outputs.npz", tmp_path))
    hu, metal = then["hu"], then["metal"]
    result = ctmar.correct(hu, metal=metal, weights=path, calibrate=False)
    expected = np.where(metal | find_padding(hu), hu, np.maximum(then["graphmar"], np.minimum(hu, -1000)))
    np.testing.assert_allclose(result.corrected, expected, atol=0.05)
    assert result.uncertainty is None
