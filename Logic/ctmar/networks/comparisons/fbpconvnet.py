"""FBPConvNet as the GraphMAR paper counts it: the common U-Net with bilinear upsampling."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from ctmar.networks.convolution import Conv3x3
from ctmar.networks.graphmoe import Backbone, Tap, untapped


def normalised(convolution: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    return nn.Sequential(convolution, nn.BatchNorm2d(convolution.out_channels), nn.ReLU(True))


def _convolutions(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(normalised(Conv3x3(before, after)) for before, after in pairwise(widths)))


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
        self.widths, self.taps_inputs = widths, False

    def tap_stage_starts(self) -> None:
        self.taps, self.taps_inputs = {1 << level: self.widths[level - 1] for level in (1, 2, 3)}, True

    def forward(self, x: Tensor, tap: Tap = untapped) -> Tensor:
        x, skips = self.stem(x), []
        for level, down in enumerate(self.downs, 1):
            skips.append(x)
            x, offer = functional.max_pool2d(x, 2), tap if 1 << level in self.taps else untapped
            x = down(offer(x, 1 << level)) if self.taps_inputs else offer(down(x), 1 << level)
        for up in self.ups:
            x = functional.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
            x = up(torch.cat([skips.pop(), x], 1))
        return self.head(x)
