"""The compact U-Net that GraphMAR ships with."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from ctmar.networks.convolution import Conv3x3
from ctmar.networks.graphmoe import Backbone, Tap, untapped


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = Conv3x3(width, width), Conv3x3(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x, relu=True), add=x)


def _stage(width: int, depth: int) -> nn.Sequential:
    return nn.Sequential(*(Residual(width) for _ in range(depth)))


class CompactUNet(Backbone):
    """Works from half resolution down, where a CPU can afford wide layers. It has no norms, so crops train it."""

    def __init__(
        self,
        in_channels: int = 1,
        out_channels: int = 1,
        widths: Sequence[int] = (48, 80, 128, 160),
        depths: Sequence[int] = (1, 1, 2, 3),
    ) -> None:
        super().__init__()
        self.taps = {2 << level: width for level, width in enumerate(widths[:3])}
        self.multiple = 1 << len(widths)
        self.stem = nn.Conv2d(in_channels, widths[0], 4, 2, 1)
        self.downs = nn.ModuleList(nn.Conv2d(fine, coarse, 2, 2) for fine, coarse in pairwise(widths))
        self.encoder = nn.ModuleList(_stage(width, depth) for width, depth in zip(widths, depths))
        self.ups = nn.ModuleList(nn.ConvTranspose2d(coarse, fine, 2, 2) for fine, coarse in pairwise(widths))
        self.decoder = nn.ModuleList(_stage(width, 1) for width in widths[:-1])
        self.head = Conv3x3(widths[0], 4 * out_channels)

    def forward(self, x: Tensor, tap: Tap = untapped) -> Tensor:
        skips = []
        for level, (down, stage) in enumerate(zip([self.stem, *self.downs], self.encoder)):
            x = stage(down(x))
            if 2 << level in self.taps:
                x = tap(x, 2 << level)
            skips.append(x)
        for level in reversed(range(len(self.ups))):
            x = self.decoder[level](self.ups[level](x) + skips[level])
        return torch.pixel_shuffle(self.head(x), 2)
