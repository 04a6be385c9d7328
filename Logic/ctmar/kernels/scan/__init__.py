"""Mamba's selective scan: one operation, with a gradient, on the fastest back end that is present."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from ctmar.kernels.cpu import has_kernels
from ctmar.kernels.gpu import passes, triton_passes
from ctmar.kernels.scan import on_mamba_ssm, on_torch
from ctmar.kernels.scan.trust import constant_when_compiled, require_agreement


def selective_scan(u: Tensor, delta: Tensor, rates: Tensor, bc: Tensor, backend: str | None = None) -> Tensor:
    """From a zero state, h = exp(delta·rates)·h + delta·u·B and y = Σ C·h, where the sum is over the states.

    `u`, `delta` and the result are (groups, batch, length, channels). `rates` is Mamba's negative matrix A, as
    (groups, channels, states), and sets the precision of the state. `bc` is B and then C along the last axis, as
    (groups, batch, length, 2·states). Groups are independent layers that share one launch.
    """
    backend = backend or best_backend(u.device, rates.dtype, *rates.shape[1:])
    if backend == "triton":
        from ctmar.kernels.scan import on_triton

        return on_triton.scan(u, delta, rates, bc)
    if backend == "numba":
        from ctmar.kernels.scan import on_cpu

        return on_cpu.scan(u, delta, rates, bc)
    if backend == "mamba-ssm":
        return on_mamba_ssm.scan(u, delta, rates, bc)
    if backend == "torch":
        return on_torch.scan(u, delta, rates, bc)
    raise ValueError(f"There is no scan back end named {backend!r}")


@constant_when_compiled
def best_backend(device: torch.device, dtype: torch.dtype, channels: int, states: int) -> str:
    """The fastest back end that takes such a scan and works on this device."""
    return next(working_backends(device, dtype, channels, states))


def working_backends(device: torch.device, dtype: torch.dtype, channels: int, states: int) -> Iterator[str]:
    """All of them, fastest first."""
    if dtype == torch.float32:
        if (channels * states).bit_count() == 1 and triton_passes(_check_triton, device):
            yield "triton"
        # mamba-ssm builds this module only when asked to.
        if device.type == "cuda" and find_spec("selective_scan_cuda") and passes(_check_mamba_ssm, device):
            yield "mamba-ssm"
        if has_kernels(device) and states == 16:
            yield "numba"
    yield "torch"


def sample_inputs(
    groups: int, batch: int, length: int, channels: int, device: torch.device | str = "cpu", states: int = 16
) -> list[Tensor]:
    """Seeded arguments for `selective_scan`, with memories from under one step to thousands."""
    seeded = torch.Generator(device).manual_seed(length)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=seeded, device=device)

    shape = (groups, batch, length)
    rates = -(2 * normal(groups, channels, states) - 1).exp()
    return [normal(*shape, channels), (normal(*shape, channels) - 2).exp(), rates, normal(*shape, 2 * states)]


def check(backend: str, device: torch.device) -> None:
    """Raise unless a back end agrees with plain torch."""
    inputs = sample_inputs(2, 2, 4200, 8, device)
    require_agreement(f"the {backend} scan", partial(selective_scan, backend=backend), on_torch.scan, inputs)


_check_triton, _check_mamba_ssm = partial(check, "triton"), partial(check, "mamba-ssm")
