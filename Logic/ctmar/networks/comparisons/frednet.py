"""FredNet (Li et al. 2023). The skips and the equal halves are inferred from the GraphMAR paper's counts."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ctmar.networks.comparisons.fbpconvnet import normalised
from ctmar.networks.comparisons.fourier import Spectral
from ctmar.networks.graphmoe import Backbone, Tap, untapped


def _reflecting(before: int, after: int, size: int = 3, stride: int = 1, bias: bool = False) -> nn.Conv2d:
    return nn.Conv2d(before, after, size, stride, size // 2, bias=bias, padding_mode="reflect")


class FourierConvolution(nn.Module):
    """The first half of the channels is local, and the second global."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_local, self.to_global = _reflecting(width, width // 2), _reflecting(width // 2, width // 2)
        self.spectral = Spectral(width // 2, nn.BatchNorm2d, bias=False)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        near, far = x.chunk(2, 1)
        return self.norm(torch.cat([self.to_local(x), self.to_global(near) + self.spectral(far)], 1)).relu()


class FredNet(Backbone):
    multiple = 8

    def __init__(self, in_channels: int = 1, out_channels: int = 1, width: int = 64, depth: int = 9) -> None:
        super().__init__()
        self.taps = {2: 2 * width, 4: 4 * width}
        self.stem = normalised(_reflecting(in_channels, width, 7))
        self.downs = nn.ModuleList(normalised(_reflecting(fine, 2 * fine, stride=2)) for fine in (width, 2 * width))
        self.blocks = nn.ModuleList(
            nn.Sequential(FourierConvolution(4 * width), FourierConvolution(4 * width)) for _ in range(depth)
        )
        self.ups = nn.ModuleList(
            normalised(nn.ConvTranspose2d(4 * fine, fine, 3, 2, 1, output_padding=1)) for fine in (2 * width, width)
        )
        self.head = _reflecting(2 * width, out_channels, 7, bias=True)

    def forward(self, x: Tensor, tap: Tap = untapped) -> Tensor:
        skips = [self.stem(x)]
        for stride, down in zip(self.taps, self.downs):
            skips.append(tap(down(skips[-1]), stride))
        x = skips[-1]
        for block in self.blocks:
            x = x + block(x)
        for layer in (*self.ups, self.head):
            x = layer(torch.cat([x, skips.pop()], 1))
        return x
