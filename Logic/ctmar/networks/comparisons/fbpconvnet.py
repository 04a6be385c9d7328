"""FBPConvNet as the GraphMAR paper counts it: the common U-Net with bilinear upsampling."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from ctmar.networks.graphmoe import Backbone, Tap, untapped


def normalised(convolution: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    return nn.Sequential(convolution, nn.BatchNorm2d(convolution.out_channels), nn.ReLU(True))


def _convolutions(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(normalised(nn.Conv2d(before, after, 3, padding=1)) for before, after in pairwise(widths)))


class FBPConvNet(Backbone):
    """The global residual is added by the scaling."""

    multiple = 16

    def __init__(self, in_channels: int = 1, out_channels: int = 1, width: int = 64) -> None:
        super().__init__()
        widths = [width, 2 * width, 4 * width, 8 * width, 8 * width]
        self.taps = {1 << level: widths[level] for level in (1, 2, 3)}
        self.stem = _convolutions(in_channels, width, width)
        self.downs = nn.ModuleList(_convolutions(fine, coarse, coarse) for fine, coarse in pairwise(widths))
        self.ups = nn.ModuleList(_convolutions(2 * skip, skip, max(width, skip // 2)) for skip in widths[3::-1])
        self.head = nn.Conv2d(width, out_channels, 1)

    def forward(self, x: Tensor, tap: Tap = untapped) -> Tensor:
        x, skips = self.stem(x), []
        for level, down in enumerate(self.downs, 1):
            skips.append(x)
            x = down(functional.max_pool2d(x, 2))
            if 1 << level in self.taps:
                x = tap(x, 1 << level)
        for up in self.ups:
            x = functional.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
            x = up(torch.cat([skips.pop(), x], 1))
        return self.head(x)
