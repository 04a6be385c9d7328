"""The selective scan on mamba-ssm's CUDA kernel."""

from __future__ import annotations

from torch import Tensor


def scan(u: Tensor, delta: Tensor, rates: Tensor, bc: Tensor) -> Tensor:
    """See `selective_scan`. The groups become runs of channels, each with its own B and C."""
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

    def time_last(values: Tensor) -> Tensor:
        return values.to(u.dtype).permute(1, 0, 3, 2).contiguous()

    b, c = (time_last(half) for half in bc.chunk(2, -1))
    y = selective_scan_fn(time_last(u).flatten(1, 2), time_last(delta).flatten(1, 2), rates.flatten(0, 1), b, c)
    return y.unflatten(1, (len(u), -1)).permute(1, 0, 3, 2)
