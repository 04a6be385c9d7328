"""The MS-Mamba block, on (batch, height, width, channels). Attribute names are those of the authors' checkpoint."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctmar.kernels.mamba.layers import depthwise, linear, norm
from ctmar.kernels.scan import selective_scan

STATES = 16
TAPS = 4
BRANCHES = {"normal": "mamba_norm", "horizontal": "mamba_flip1", "vertical": "mamba_flip2"}
# The axes that each branch reverses. The released code reverses the channels in one and turns the image in another.
FLIPS: dict[str, dict[str, tuple[int, ...]]] = {
    "released": {"normal": (), "horizontal": (3,), "vertical": (1, 2)},
    "paper": {"normal": (), "horizontal": (2,), "vertical": (1,)},
}
POOLS = ("max", "average")


def pointwise(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """A 1×1 convolution, channels last."""
    bias = None if layer.bias is None else layer.bias[None]
    return linear(x[None], layer.weight.flatten(1)[None], bias).squeeze(0)


class Mamba(nn.Module):
    """The weights of one Mamba-1 layer. `FlipMamba` runs several side by side."""

    def __init__(self, width: int) -> None:
        super().__init__()
        inner, rank = 2 * width, math.ceil(width / 16)
        self.A_log = nn.Parameter(torch.arange(1.0, STATES + 1).log().repeat(inner, 1))
        self.D = nn.Parameter(torch.ones(inner))
        self.in_proj = nn.Linear(width, 2 * inner, bias=False)
        self.conv1d = nn.Conv1d(inner, inner, TAPS, groups=inner)
        self.x_proj = nn.Linear(inner, rank + 2 * STATES, bias=False)
        self.dt_proj = nn.Linear(rank, inner)
        self.out_proj = nn.Linear(inner, width, bias=False)

    @torch.no_grad()
    def spread_steps(self) -> None:
        """Start from steps spread log-uniformly over 0.001 to 0.1, as the Mamba library does: a long memory."""
        bound = self.dt_proj.in_features**-0.5
        self.dt_proj.weight.uniform_(-bound, bound)
        self.dt_proj.bias.uniform_(math.log(0.001), math.log(0.1)).exp_().expm1_().log_()


class FlipMamba(nn.Module):
    """The FMB: the product of Mamba layers that each scan a third of the channels in their own order."""

    def __init__(self, width: int, flips: str, branches: Sequence[str]) -> None:
        super().__init__()
        self.third = width // 3
        self.names = [BRANCHES[branch] for branch in branches]
        self.thirds = [list(BRANCHES).index(branch) for branch in branches]
        self.flips = [FLIPS[flips][branch] for branch in branches]
        self.proj_1 = nn.Conv2d(width, width, 1, bias=False)
        for name in self.names:
            self.add_module(name, nn.Sequential(Mamba(self.third), nn.LayerNorm(self.third)))
        self.proj_2 = nn.Conv2d(self.third, width, 1, bias=False)

    def stacked(self, name: str, layer: int = 0) -> Tensor:
        """One parameter of every branch's Mamba (layer 0) or norm (layer 1)."""
        return torch.stack([attrgetter(name)(getattr(self, branch)[layer]) for branch in self.names])

    def branches(self, x: Tensor) -> list[Tensor]:
        """Each branch's result, turned back to the image's orientation."""
        thirds = pointwise(self.proj_1, x).chunk(3, -1)
        sequences = torch.stack([_flip(thirds[third], axes) for third, axes in zip(self.thirds, self.flips)])
        y = F.gelu(norm(self._mamba(sequences.flatten(2, 3)), self.stacked("weight", 1), self.stacked("bias", 1)))
        return [_flip(branch, axes) for branch, axes in zip(y.view(sequences.shape).unbind(), self.flips)]

    def forward(self, x: Tensor) -> Tensor:
        first, *others = self.branches(x)
        for other in others:
            first = first * other
        return pointwise(self.proj_2, first)

    def _mamba(self, sequences: Tensor) -> Tensor:
        v, gate = linear(sequences, self.stacked("in_proj.weight")).chunk(2, -1)
        v = depthwise(v[:, :, None].contiguous(), self.stacked("conv1d.weight"), self.stacked("conv1d.bias"), TAPS - 1)
        u = F.silu(v.squeeze(2))
        x_proj, dt_proj = self.stacked("x_proj.weight"), self.stacked("dt_proj.weight")
        to_rank, to_bc = x_proj.split((dt_proj.shape[2], 2 * STATES), 1)
        to_step = (dt_proj[..., None] * to_rank[:, None]).sum(2)
        delta = F.softplus(linear(u, to_step, self.stacked("dt_proj.bias")))
        bc = linear(u, to_bc)
        if u.dtype != torch.float16:
            return self._scanned(u, delta, bc, gate)
        # From the scan to the next norm, values are products of up to five others, and can overflow float16.
        with torch.autocast(u.device.type, enabled=False):
            return self._scanned(u.float(), delta, bc, gate)

    def _scanned(self, u: Tensor, delta: Tensor, bc: Tensor, gate: Tensor) -> Tensor:
        y = selective_scan(u, delta.to(u.dtype), -self.stacked("A_log").exp(), bc)
        y = torch.addcmul(y, u, self.stacked("D")[:, None, None]) * F.silu(gate)
        return linear(y, self.stacked("out_proj.weight"))


def _flip(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return x.flip(axes) if axes else x


class PoolingFeedForward(nn.Module):
    """The AMFN: adds a gated blend of the maximum and the average around each pixel."""

    def __init__(self, width: int, pools: Sequence[str] = POOLS) -> None:
        super().__init__()
        self.pools = tuple(pools)
        self.fc1 = nn.Conv2d(width, width, 1)
        self.dwconv = nn.ModuleDict({"conv0": nn.Conv2d(width, width, 3, padding=1, groups=width)})
        self.fc2 = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        features = pointwise(self.fc1, x)
        taps, bias = self.dwconv["conv0"].parameters()
        context = depthwise(features[None], taps.transpose(0, 1), bias[None], 1).squeeze(0)
        return pointwise(self.fc2, F.gelu(features + (self._pooled(context) if self.pools else context)))

    def _pooled(self, x: Tensor) -> Tensor:
        image = x.permute(0, 3, 1, 2)
        pooled = [(F.max_pool2d if pool == "max" else F.avg_pool2d)(image, 3, 2, 1) for pool in sorted(self.pools)]
        blend = pooled[0]
        if len(pooled) == 2:
            average, maximum = pooled
            blend = average + torch.sigmoid(maximum + average) * (maximum - average)
        doubled = blend.permute(0, 2, 3, 1)[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1)
        return doubled.flatten(3, 4).flatten(1, 2)[:, : x.shape[1], : x.shape[2]]


class Block(nn.Module):
    """A mixer and a feed-forward layer, each added to the input after a norm and with a learned scale."""

    def __init__(self, width: int, attn: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.layer_scale_1 = nn.Parameter(torch.full((width,), 0.01))
        self.layer_scale_2 = nn.Parameter(torch.full((width,), 0.01))
        self.norm1, self.attn = nn.ModuleDict({"body": nn.LayerNorm(width)}), attn
        self.norm2, self.mlp = nn.ModuleDict({"body": nn.LayerNorm(width)}), mlp

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.layer_scale_1 * self.attn(_normalised(self.norm1["body"], x))
        return x + self.layer_scale_2 * self.mlp(_normalised(self.norm2["body"], x))


def _normalised(layer: Any, x: Tensor) -> Tensor:
    return norm(x[None], layer.weight[None], layer.bias[None]).squeeze(0)
