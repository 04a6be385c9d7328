import operator
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import ctmar
from ctmar.kernels.projection import bin_count, project
from ctmar.networks import ARCHITECTURES, weights
from ctmar.networks.comparisons.dudonet import PATH_UNIT, DuDoNet
from ctmar.networks.comparisons.fourier import Spectral
from ctmar.networks.comparisons.proct import WindowAttention
from ctmar.networks.comparisons.transformers import ChannelAttention, PooledAttention
from ctmar.networks.model import Model, ModelSpec
from ctmar.planes import Planes, describe
from training.__main__ import main
from training.evaluation import analysis
from training.fitting.recipe import RECIPES, read_recipe
from training.fitting.trainer import train
from training_data import QUICK, streaked

NAMES = sorted(path.stem for path in RECIPES.glob("*.toml"))
TRAINED_ELSEWHERE = {
    name + stages for name in ("graphmar", "marmamba", "outline", "first-pass") for stages in ("", "-shipped")
}
NARROW = {
    "unet": "{widths=[8,8,8],depths=[1,1,1]}",
    "fbpconvnet": "{width=4}",
    "frednet": "{width=4,depth=2}",
    "proct": "{depths=[1,2,2,1,1]}",
    "dudonet": "{width=4,sinogram_width=4}",
}
BRIEF = [*QUICK, "steps=3", "validations=1", "validation_crops=2", "then=[]", "loss.lpips=0"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_models_lists_every_network_with_the_papers_counts(capsys):
    with torch.device("meta"):
        main(["models"])
    counts = {name: int(n.replace(",", "")) for name, n in map(str.split, capsys.readouterr().out.splitlines())}
    published = {"fbpconvnet": 17_266_241, "frednet": 9_685_377, "proct": 2_479_905, "marmamba-paper": 594_835}
    published |= {"marvit": 566_371, "marpvt": 617_311, "marformer": 668_311 - 13_650}
    assert {name: counts[name] for name in published} == published
    assert counts["fbpconvnet-graphmoe"] - counts["fbpconvnet"] == 1_180_816  # The paper's text, summed by hand.
    assert {read_recipe(name).model.architecture for name in counts} == set(ARCHITECTURES)


@pytest.mark.parametrize("name", sorted(set(NAMES) - TRAINED_ELSEWHERE))
def test_each_recipe_trains_exports_and_corrects(cases, tmp_path, name):
    narrow = NARROW.get(read_recipe(name).model.architecture, "{}")
    recipe = read_recipe(name, [*BRIEF, f"model.settings={narrow}"])
    train(recipe, cases, cases, tmp_path, "cpu")
    hu, _, metal = streaked(50)
    result = ctmar.correct(hu.clip(-1024, 3071), weights=tmp_path / "last.safetensors", metal=metal)
    assert np.abs(result.corrected - result.original)[~metal & (result.original > -500)].max() > 1e-3
    assert (result.attention_name == "predicted artifact") == ("attention" in recipe.loss)


def test_networks_that_do_not_ship_are_not_loaded_at_start_up():
    script = "import sys, ctmar.networks.weights as w; [w.load(w.shipped(m)) for m in ('graphmar', 'marmamba')]"
    loaded = subprocess.check_output([sys.executable, "-c", script + "; print(*sys.modules)"], text=True).split()
    assert "ctmar.networks.unet" in loaded
    assert not {"fbpconvnet", "frednet", "proct", "dudonet", "transformers"} & {name.split(".")[-1] for name in loaded}


@pytest.mark.parametrize("architecture", ["fbpconvnet", "frednet", "proct", "dudonet"])
def test_fresh_graphmoe_leaves_its_backbone_as_it_is_also_in_mixed_precision(architecture):
    spec = read_recipe(f"{architecture}-graphmoe", [f"model.settings={NARROW[architecture]}"]).model
    model, (hu, _, metal) = Model(spec).eval(), streaked(32)
    stack = describe(torch.from_numpy(hu)[None, None], metal[None], guided=False)
    planes = Planes.of(stack)
    with torch.no_grad():
        alone = model.scaling.decode(planes, model.network.backbone(model.scaling.encode(planes)))[:, :1]
        torch.testing.assert_close(model(stack).hu, alone, atol=0.05, rtol=1e-4)
        assert (model(stack, torch.bfloat16).hu - alone).abs().mean() < 0.05 * (alone - planes.hu).abs().mean()


@pytest.mark.parametrize("architecture", ["fbpconvnet", "dudonet"])
def test_the_recipes_put_graphmoe_at_the_start_of_each_encoder_stage(architecture):
    model = Model(read_recipe(f"{architecture}-graphmoe", [f"model.settings={NARROW[architecture]}"]).model).eval()
    encoder, enhanced, entering = getattr(model.network.backbone, "image", model.network.backbone).downs, [], []
    for mixture, stage in zip(model.network.mixtures.values(), encoder):
        mixture.register_forward_hook(lambda module, inputs, outputs: enhanced.append(outputs[0]))
        stage.register_forward_pre_hook(lambda module, inputs: entering.append(inputs[0]))
    hu, _, metal = streaked(32)
    model(describe(torch.from_numpy(hu)[None, None], metal[None], guided=False))
    assert [features.shape[1:] for features in enhanced] == [(4, 16, 16), (8, 8, 8), (16, 4, 4)]
    assert all(map(operator.is_, enhanced, entering))


def test_the_spectral_path_matches_numpys_transform():
    layer, x = Spectral(4, lambda width: torch.nn.Identity(), bias=False), torch.randn(1, 4, 6, 9)
    with torch.no_grad():
        narrow = layer.narrow(x)
        parts = np.fft.rfft2(narrow[0].double().numpy(), norm="ortho")[..., None].view(float)
        mixed = np.einsum("opcq,chwq->ohwp", layer.mix[0].weight.reshape(2, 2, 2, 2).numpy(), parts).clip(0)
        back = np.fft.irfft2(mixed[..., 0] + 1j * mixed[..., 1], (6, 9), norm="ortho")
        torch.testing.assert_close(layer(x), layer.widen(narrow + torch.from_numpy(back).float()))


@pytest.mark.parametrize(("shifted", "corner"), [(False, (8, 16)), (True, (4, 12))])
def test_a_window_attends_as_torchs_attention_does(shifted, corner):
    layer, (x, values) = WindowAttention(6, 2, shifted), torch.randn(2, 2, 6, 16, 24)
    window = (..., slice(corner[0], corner[0] + 8), slice(corner[1], corner[1] + 8))
    parts = (part[window].reshape(2, 2, 3, 64).mT for part in (*layer.query_key(x).chunk(2, 1), values))
    expected = functional.scaled_dot_product_attention(*parts, layer.position(layer.offsets).permute(2, 0, 1))
    torch.testing.assert_close(layer(x, values)[window], expected.mT.reshape(2, 6, 8, 8))


def test_marvit_attends_across_channels_and_marpvt_to_a_grid():
    x, vit, pvt = torch.randn(1, 12, 14, 21), ChannelAttention(12, 4), PooledAttention(12, 4)
    query, key, value = vit.inputs(x).reshape(3, 4, 3, -1)
    unit = [rows / rows.norm(dim=2, keepdim=True) for rows in (query, key)]
    expected = functional.scaled_dot_product_attention(*unit, value, scale=3**-0.5)
    torch.testing.assert_close(vit(x), vit.join(expected.reshape(x.shape)))

    cells = functional.gelu(pvt.norm(pvt.cells(functional.avg_pool2d(x, (2, 3))).movedim(1, 3))).movedim(3, 1)
    query, (key, value) = pvt.query(x).reshape(4, 3, -1).mT, pvt.key_value(cells).reshape(2, 4, 3, 49).mT
    expected = (query / query.norm(dim=2, keepdim=True) @ key.mT / 3**0.5).softmax(2) @ value
    torch.testing.assert_close(pvt(x), pvt.join(expected.mT.reshape(x.shape)))


def test_dudonet_reconstructs_its_sinograms_change_and_learns_through_it():
    class RemoveMetal(torch.nn.Module):
        def forward(self, sinograms):
            return -sinograms[:, 1:] / 4

    network, metal = DuDoNet(width=4, sinogram_width=4).eval(), torch.zeros(1, 1, 48, 48)
    metal[..., 10:20, 26:38] = 1
    x = torch.cat([torch.rand(1, 1, 48, 48), metal], 1)
    network(x)[:, 0].square().mean().backward()
    assert network.sinogram.head.weight.grad.abs().max() > 0

    seen = []
    network.sinogram = RemoveMetal()
    network.sinogram.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0][:, :1] * PATH_UNIT))
    assert (network(x)[:, 1:] + metal).abs().mean() < 0.02
    raw = project(x[:, :1], torch.ones(1, 60, bin_count(48, 48), dtype=torch.bool))
    network(x, raw=2 * raw)
    torch.testing.assert_close(seen[1], 2 * seen[0])


@pytest.mark.parametrize(
    ("edges", "reaches"), [({}, True), ({"radial": 0}, True), ({"angular": 0, "radial": 0}, False)]
)
def test_only_edges_carry_a_router_beyond_its_own_pixel(edges, reaches):
    network = Model(ModelSpec("fbpconvnet", "window", {"width": 4}, edges)).network
    metal = streaked(32)[2] & (np.arange(32) < 16)
    graph = network.graphs(Planes.of(describe(torch.zeros(1, 1, 32, 32), metal[None], False)).geometry)[2]
    features = torch.randn(1, 8, 16, 16, requires_grad=True)
    network.mixtures["2"](features, graph)[1][0, 0, 11, 11].backward()
    assert (features.grad.abs().sum(1).count_nonzero() > 1) == reaches


def test_the_documented_network_plugs_in_from_its_own_package(cases, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/own-network.md").read_text(encoding="utf-8")
    (tmp_path / "my_networks.py").write_text(re.findall(r"```python\n(.*?)```", page, re.S)[0])
    (tmp_path / "mine.toml").write_text(re.findall(r"```toml\n(.*?)```", page, re.S)[1])
    with pytest.raises(ctmar.MarError, match="Install the package"):
        Model(read_recipe(str(tmp_path / "mine.toml")).model)
    installed = tmp_path / "my_networks-1.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: my-networks\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[ctmar.networks]\nmine = my_networks:MyNetwork\n")
    monkeypatch.syspath_prepend(tmp_path)
    train(read_recipe(str(tmp_path / "mine.toml"), BRIEF), cases, cases, tmp_path / "run", "cpu")
    hu = streaked()[0].clip(-1024, 3071)
    assert (ctmar.correct(hu, weights=tmp_path / "run/best.safetensors").corrected != hu).any()
    scope = {"hu": hu, "metal": hu > 3000}
    exec(re.findall(r"```python\n(.*?)```", page, re.S)[1], scope)
    assert scope["attention"].shape == (1, 1, 16, 16)


@pytest.mark.parametrize("degrees", [0, 30, 90, 135])
def test_directional_energy_peaks_across_stripes(degrees):
    down, right = np.indices((64, 80))
    stripes = np.sin(2 * np.pi * 0.2 * (right * np.cos(np.radians(degrees)) + down * np.sin(np.radians(degrees))))
    assert analysis.directional_energy(stripes[None]).argmax() * 180 / analysis.DIRECTIONS == degrees


def test_analysis_draws_routing_maps_and_branches(tmp_path):
    hu, _, metal = streaked(50)
    maps, attention = analysis.routing_maps(weights.load(weights.shipped("graphmar")), hu, metal)
    assert attention.shape == hu.shape and maps[2].shape == (3, 25, 25)
    np.testing.assert_allclose(maps[8].sum(0), 1, rtol=1e-5)
    np.savez(tmp_path / "scan.npz", hu=hu[None], spacing=(1, 1, 1))
    for method in ("graphmar", "marmamba"):
        main(["analyse", method, str(tmp_path / "scan.npz"), str(tmp_path / f"{method}.png")])
        assert (tmp_path / f"{method}.png").stat().st_size > 10_000
