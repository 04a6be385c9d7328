import copy

import pytest
import torch
import torch.nn.functional as F

from ctmar import MarError
from ctmar.kernels.cpu import plain_torch
from ctmar.networks.mamba_block import FlipMamba, pointwise
from ctmar.networks.marmamba import MARMamba
from ctmar.networks.trunk import Shuffle, Unshuffle


def scrambled(**settings):
    """A network in which every parameter matters, unlike a fresh one."""
    torch.manual_seed(0)
    network = MARMamba(**settings)
    for name, parameter in network.named_parameters():
        if parameter.ndim == 1 or "A_log" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return network


def size(network):
    return sum(parameter.numel() for parameter in network.parameters())


def test_sizes_are_the_papers():
    assert size(MARMamba()) == 594_835
    assert round(size(MARMamba(branches=["normal"])), -4) == 470_000
    assert round(size(MARMamba(branches=["normal", "horizontal"])), -4) == 530_000


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((16, 16), [0.18703, 0.16041, 0.19292, 0.18957, 0.15593]),
        ((20, 27), [0.18703, 0.15660, 0.18731, 0.18729, 0.24008]),
    ],
)
def test_the_authors_weights_give_the_authors_values(shared, fused, shape, expected):
    stored = torch.load(shared / "data/reference/MARMamba_ckpt", map_location="cpu", weights_only=True)
    network = MARMamba()
    network.load_state_dict({name.removeprefix("module."): tensor for name, tensor in stored.items()})
    network.fused = fused
    i, j = torch.meshgrid(torch.arange(shape[0]), torch.arange(shape[1]), indexing="ij")
    attenuation = 0.192 + 0.01 * ((3 * i + 5 * j) % 7 - 3)
    with torch.no_grad():
        y = network(2 * attenuation[None, None] - 1)[0, 0]
    assert torch.stack([y.mean(), y[0, 0], y[5, 9], y[9, 5], y[-1, -1]]).tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((1, 1, 1, 1), {}),
        ((1, 1, 21, 150), {}),
        ((1, 1, 32, 128), {"flips": "paper", "step_init": "mamba"}),
        ((2, 12, 40, 17), {"in_channels": 12, "out_channels": 5, "residual": False}),
        ((1, 1, 24, 24), {"branches": ["vertical", "normal"]}),
        ((1, 1, 24, 24), {"pools": ["max"]}),
        ((1, 1, 24, 24), {"pools": []}),
    ],
)
def test_inference_matches_plain_float64(shape, settings):
    network = scrambled(**settings).to(memory_format=torch.channels_last)
    x = torch.randn(shape)
    before, weights = x.clone(), copy.deepcopy(network.state_dict())
    with torch.inference_mode():
        found, expected = network(x), copy.deepcopy(network).double()(x.double())
    assert found.shape == (shape[0], network.head.out_channels, *shape[2:])
    assert (found - expected).abs().max() < 1e-4 * expected.abs().max()
    assert torch.equal(x, before)
    assert all(torch.equal(tensor, weights[name]) for name, tensor in network.state_dict().items())


@pytest.mark.parametrize(
    ("shape", "settings"),
    [((3, 2, 16, 40), {"in_channels": 2}), ((1, 1, 16, 9), {"flips": "paper", "branches": ["vertical", "horizontal"]})],
)
def test_fused_gradients_match_plain_float64(shape, settings):
    network, x = scrambled(**settings), torch.randn(shape)

    def gradients(network, x):
        y = network(x.requires_grad_())
        return torch.autograd.grad(y, [x, *network.parameters()], torch.arange(y.numel()).sin().view(y.shape).to(y))

    for found, expected in zip(gradients(network, x), gradients(copy.deepcopy(network).double(), x.detach().double())):
        assert (found - expected).abs().max() < 1e-3 * expected.abs().max()


def test_threads_do_not_change_the_result():
    network, x, threads = scrambled(), torch.randn(1, 1, 40, 24), torch.get_num_threads()
    results = []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            with torch.no_grad():
                results.append(network(x))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("flips", "branch", "first_pixel"),
    [
        ("released", "horizontal", (0, 0)),
        ("released", "vertical", (2, 3)),
        ("paper", "normal", (0, 0)),
        ("paper", "horizontal", (0, 3)),
        ("paper", "vertical", (2, 0)),
    ],
)
def test_a_scan_starts_in_its_own_corner(flips, branch, first_pixel):
    torch.manual_seed(0)
    x = torch.randn(1, 3, 4, 12, requires_grad=True)
    FlipMamba(12, flips, [branch])(x)[0][first_pixel].sum().backward()
    assert (x.grad[0].abs().sum(-1) > 1e-12).nonzero().tolist() == [list(first_pixel)]


def test_every_parameter_learns_under_autocast():
    network = scrambled()
    network.fused = False
    with torch.autocast("cpu", torch.bfloat16):
        y = network(torch.randn(1, 1, 16, 16))
    y.square().mean().backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in network.parameters())


def test_half_precision_holds_scans_far_beyond_its_range():
    torch.manual_seed(0)
    mixer, x = FlipMamba(12, "released", ["normal"]), torch.randn(1, 8, 8, 12)
    mixer.mamba_norm[0].in_proj.weight.data *= 300
    with torch.no_grad(), plain_torch():
        expected = mixer(x)
        assert mixer._mamba(pointwise(mixer.proj_1, x)[..., :4].reshape(1, 1, 64, 4)).abs().max() > 1e6
        with torch.autocast("cpu", torch.float16):
            assert (mixer(x) - expected).norm() < 0.02 * expected.norm()


def test_a_zero_head_leaves_the_first_channel():
    network, x = MARMamba(in_channels=3), torch.randn(1, 3, 9, 10)
    torch.nn.init.zeros_(network.head.weight)
    assert torch.equal(network(x), x[:, :1])


def test_first_steps():
    def steps(**settings):
        return F.softplus(MARMamba(**settings).down4_stage.blocks[0].attn.stacked("dt_proj.bias")).detach()

    assert torch.allclose(steps(), torch.tensor(2.0).log())
    spread = steps(step_init="mamba")
    assert 0.00099 < spread.min() < 0.002 and 0.05 < spread.max() < 0.101


def test_shuffles_are_torchs():
    x = torch.randn(2, 8, 4, 6)
    assert torch.equal(Shuffle()(x), F.pixel_shuffle(x, 2))
    assert torch.equal(Unshuffle()(x), F.pixel_unshuffle(x, 2))


@pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="this torch cannot hide kernels from its compiler")
def test_blocks_compile_to_four_whole_graphs():
    graphs = []
    network, x = scrambled(), torch.randn(1, 1, 16, 16)
    network.fused = False
    expected = network(x)
    network.compile_regions(backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    assert torch.allclose(network(x), expected, atol=1e-5)
    assert len(graphs) == 4


@pytest.mark.parametrize(
    "settings", [{"flips": "diagonal"}, {"branches": []}, {"pools": ["max", "max"]}, {"step_init": "zero"}]
)
def test_unknown_settings_are_refused(settings):
    with pytest.raises(MarError, match=next(iter(settings))):
        MARMamba(**settings)
