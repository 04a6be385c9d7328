import sys
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ctmar.kernels import gpu, scan
from ctmar.kernels.scan import on_torch, sample_inputs, selective_scan
from ctmar.kernels.scan.trust import disagreement


def loop(u, delta, rates, bc):
    """The recurrence as written, one step at a time in float64."""
    u, delta, rates, bc = (tensor.double() for tensor in (u, delta, rates, bc))
    b, c = bc.chunk(2, -1)
    state, outputs = 0, []
    for t in range(u.shape[2]):
        step = delta[:, :, t, :, None]
        state = (step * rates[:, None]).exp() * state + step * u[:, :, t, :, None] * b[:, :, t, None]
        outputs.append((state * c[:, :, t, None]).sum(-1))
    return torch.stack(outputs, 2)


def error(backend, inputs):
    return disagreement(lambda *tensors: selective_scan(*tensors, backend=backend), loop, inputs)


@pytest.mark.parametrize("backend", ["torch", "numba"])
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(groups=st.integers(1, 3), batch=st.integers(1, 2), length=st.integers(1, 300), channels=st.integers(1, 9))
def test_result_and_gradients_match_a_loop(backend, groups, batch, length, channels):
    assert error(backend, sample_inputs(groups, batch, length, channels)) < 2e-4


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_very_short_and_very_long_steps(backend, scale):
    u, delta, rates, bc = sample_inputs(1, 1, 270, 4)
    assert error(backend, [u, scale * delta, rates, bc]) < 2e-4


@pytest.mark.parametrize(("length", "states_at_once"), [(32, 1000), (37, 1000), (37, 200), (5, 1), (1, 1)])
def test_plain_torch_takes_longer_chunks_to_stay_within_its_memory(length, states_at_once, monkeypatch):
    monkeypatch.setattr(on_torch, "STATES_AT_ONCE", states_at_once)
    inputs = sample_inputs(2, 1, length, 2)
    assert error("torch", inputs) < 1e-5
    with torch.inference_mode():
        torch.testing.assert_close(on_torch.scan(*inputs), loop(*inputs).float())


def test_other_state_sizes_and_float64_fall_to_torch():
    inputs = sample_inputs(1, 2, 40, 3, states=5)
    assert error(None, inputs) < 1e-5
    inputs = [tensor.double() for tensor in sample_inputs(1, 1, 40, 2)]
    assert (selective_scan(*inputs) - loop(*inputs)).abs().max() < 1e-12


def test_mamba_ssm_gets_its_documented_layout(monkeypatch):
    def selective_scan_fn(u, delta, A, B, C):
        batch, channels, length = u.shape
        assert delta.shape == u.shape and A.shape == (channels, 16) and B.shape == C.shape == (batch, 3, 16, length)
        assert all(tensor.stride(-1) == 1 for tensor in (u, delta, B, C))
        B, C = (tensor.repeat_interleave(channels // 3, 1) for tensor in (B, C))
        state, outputs = 0, []
        for t in range(length):
            state = (delta[..., t, None] * A).exp() * state + (delta * u)[..., t, None] * B[..., t]
            outputs.append((state * C[..., t]).sum(-1))
        return torch.stack(outputs, -1)

    stand_in = types.SimpleNamespace(selective_scan_fn=selective_scan_fn)
    monkeypatch.setitem(sys.modules, "mamba_ssm.ops.selective_scan_interface", stand_in)
    assert error("mamba-ssm", sample_inputs(3, 2, 20, 4)) < 1e-5


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_a_wrong_kernel_gives_way_with_a_warning(monkeypatch, factor):
    pytest.importorskip("torch", "2.4")
    pytest.importorskip("triton")
    monkeypatch.setattr("ctmar.kernels.scan.on_triton.scan", lambda *tensors: factor * on_torch.scan(*tensors))
    monkeypatch.setattr(scan, "sample_inputs", lambda *_: sample_inputs(1, 1, 20, 8))
    monkeypatch.setattr(scan, "triton_passes", gpu.passes.__wrapped__)
    monkeypatch.setattr(scan, "find_spec", lambda name: None)
    with pytest.warns(UserWarning, match="triton scan is off by"):
        assert scan.best_backend(torch.device("cuda"), torch.float32, 8, 16) == "torch"
