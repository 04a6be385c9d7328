"""ProCT (Ma et al. 2023) without its example pair and view prompt, as inferred from the GraphMAR paper's counts."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from ctmar.networks.comparisons.fourier import Spectral
from ctmar.networks.graphmoe import Backbone, Tap, untapped

WINDOW = 8
MOST_DROPPED = 0.1


class WindowAttention(nn.Module):
    """Attention within squares, with a learned bias for each offset."""

    offsets: Tensor

    def __init__(self, width: int, heads: int, shifted: bool) -> None:
        super().__init__()
        self.heads, self.margin = heads, shifted * WINDOW // 2
        self.query_key = nn.Conv2d(width, 2 * width, 1)
        self.position = nn.Sequential(nn.Linear(2, 256), nn.GELU(), nn.Linear(256, heads))
        cells = torch.cartesian_prod(*[torch.arange(float(WINDOW))] * 2)
        offsets = cells[:, None] - cells
        self.register_buffer("offsets", offsets.sign() * offsets.abs().log1p(), persistent=False)

    def forward(self, x: Tensor, values: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        margin = self.margin
        planes = functional.pad(torch.cat([self.query_key(x), values], 1), (margin,) * 4, mode="reflect")
        rows, columns = (size // WINDOW for size in planes.shape[2:])
        windows = planes.reshape(batch, 3, self.heads, -1, rows, WINDOW, columns, WINDOW)
        query, key, value = windows.permute(1, 0, 4, 6, 2, 5, 7, 3).flatten(5, 6).flatten(1, 3)
        bias = self.position(self.offsets).permute(2, 0, 1)
        # Written out: there are more windows in a batch than the fused kernels take.
        mixed = (query @ key.mT * query.shape[-1] ** -0.5 + bias).softmax(-1) @ value
        mixed = mixed.reshape(batch, rows, columns, self.heads, WINDOW, WINDOW, -1).permute(0, 3, 6, 1, 4, 2, 5)
        return mixed.reshape(batch, channels, *planes.shape[2:])[..., margin : margin + height, margin : margin + width]


class Block(nn.Module):
    """The sum of a local, a Fourier and, given heads, an attention mixer; then an MLP."""

    def __init__(self, width: int, ratio: int, heads: int, shifted: bool, dropped: float) -> None:
        super().__init__()
        self.dropped = dropped
        self.values, self.join = nn.Conv2d(width, width, 1), nn.Conv2d(width, width, 1)
        self.local = nn.Conv2d(width, width, 3, padding=1, padding_mode="reflect")
        self.spectral = Spectral(width, partial(nn.InstanceNorm2d, affine=True), bias=True)
        self.mlp = nn.Sequential(nn.Conv2d(width, ratio * width, 1), nn.GELU(), nn.Conv2d(ratio * width, width, 1))
        self.attention = WindowAttention(width, heads, shifted) if heads else None
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.xavier_normal_(layer.weight, 1.0 if name.endswith("query_key") else 0.25)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        if heads:
            self.norm = nn.GroupNorm(1, width)
            self.rescale, self.rebias = nn.Conv2d(1, width, 1), nn.Conv2d(1, width, 1)
            for restorer, start in ((self.rescale, 1.0), (self.rebias, 0.0)):
                nn.init.normal_(restorer.weight, std=0.02)
                nn.init.constant_(restorer.bias, start)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        if self.attention is None:
            mixed = self._mix(x)
        else:
            variance, mean = torch.var_mean(x.float(), (1, 2, 3), correction=0, keepdim=True)
            mixed = self._mix(self.norm(x)) * self.rescale(torch.sqrt(variance + 1e-5)) + self.rebias(mean)
        x = x + self._drop(mixed)
        return x + self._drop(self.mlp(x))

    def _mix(self, x: Tensor) -> Tensor:
        values = self.values(x)
        total = self.local(values) + self.spectral(values)
        return self.join(total if self.attention is None else total + self.attention(x, values))

    def _drop(self, path: Tensor) -> Tensor:
        return path * functional.dropout(path.new_ones(len(path), 1, 1, 1), self.dropped) if self.training else path


def _stage(width: int, depth: int, ratio: int, heads: int = 0, first_attending: int = 0) -> nn.Sequential:
    rise = MOST_DROPPED / max(1, depth - 1)
    return nn.Sequential(
        *(Block(width, ratio, heads * (at >= first_attending), at % 2 == 1, at * rise) for at in range(depth))
    )


class ProCT(Backbone):
    multiple = 4 * WINDOW

    def __init__(self, in_channels: int = 1, out_channels: int = 1, depths: Sequence[int] = (8, 8, 8, 4, 4)) -> None:
        super().__init__()
        widths = (24, 48, 96)
        self.taps = dict(zip((1, 2, 4), widths))
        stem = nn.Conv2d(in_channels, 24, 3, padding=1, padding_mode="reflect")
        self.downs = nn.ModuleList([stem, *(nn.Conv2d(fine, coarse, 2, 2) for fine, coarse in pairwise(widths))])
        self.encoder = nn.ModuleList(
            [_stage(24, depths[0], 2), _stage(48, depths[1], 4, 4, depths[1] // 2), _stage(96, depths[2], 4, 6)]
        )
        self.ups = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in (48, 24))
        self.fusions = nn.ModuleList(nn.Conv2d(2 * width, width, 1, bias=False) for width in (48, 24))
        self.decoder = nn.ModuleList([_stage(48, depths[3], 2), _stage(24, depths[4], 2)])
        self.head = nn.Conv2d(24, out_channels, 3, padding=1)  # At stride 1 this equals the original's transposed one.
        for layer in self.downs.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight).data.mul_(0.1)

    def forward(self, x: Tensor, tap: Tap = untapped) -> Tensor:
        skips = []
        for stride, down, stage in zip(self.taps, self.downs, self.encoder):
            x = stage(tap(down(x), stride))
            skips.append(x)
        for up, fusion, stage, skip in zip(self.ups, self.fusions, self.decoder, skips[-2::-1]):
            x = up(x)
            x = stage(x + fusion(torch.cat([x, skip], 1)))
        return self.head(x)
