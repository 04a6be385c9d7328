"""An approximation of DuDoNet++ (Lyu et al. 2020): two U-Nets whose sizes come near the GraphMAR paper's counts."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from ctmar.errors import MarError
from ctmar.filters import grow, pad_to_multiple
from ctmar.kernels.projection import bin_count, project, reconstruct
from ctmar.networks.comparisons.fbpconvnet import FBPConvNet
from ctmar.networks.graphmoe import Backbone, Tap, untapped

VIEWS_PER_PIXEL = 1.25  # 640 for 512 pixels, as in the paper.
WRAPPED_VIEWS = 16
PATH_UNIT = 64.0
"""Line integrals are divided by this many pixels, which brings a body's to about one."""


class DuDoNet(Backbone):
    """Takes the slice and its metal mask. Returns two changes to the slice: the final one, and the sinogram network's.

    Only the sinogram's change is reconstructed, so the round trip blurs nothing. GraphMoE joins the image network.
    """

    multiple = FBPConvNet.multiple

    def __init__(self, in_channels: int = 2, out_channels: int = 2, width: int = 64, sinogram_width: int = 48) -> None:
        super().__init__()
        if (in_channels, out_channels) != (2, 2):
            raise MarError('DuDoNet++ needs the slice and its metal mask. Set model.scaling = "dual".')
        self.sinogram, self.image = FBPConvNet(2, 1, sinogram_width), FBPConvNet(2, 1, width)
        self.taps = self.image.taps
        for parameter in self.sinogram.head.parameters():
            nn.init.zeros_(parameter)

    @property
    def head(self) -> nn.Conv2d:  # type: ignore[override]
        return self.image.head

    def tap_stage_starts(self) -> None:
        self.image.tap_stage_starts()
        self.taps = self.image.taps

    def forward(self, x: Tensor, tap: Tap = untapped, raw: Tensor | None = None) -> Tensor:
        """`raw` is a measured sinogram (B, 1, views, bins) as `project` lays it out. Without it, `x` is projected."""
        image, metal = x.split(1, 1)
        height, width = x.shape[2:]
        shape = (
            (round(VIEWS_PER_PIXEL * max(height, width)), bin_count(height, width)) if raw is None else raw.shape[2:]
        )
        rays = torch.ones(len(x), *shape, dtype=torch.bool, device=x.device)
        with torch.autocast(x.device.type, enabled=False):
            planes = torch.cat([image, metal, grow(metal > 0).float()], 1).contiguous()
            projected, path, trace = project(planes, rays).split(1, 1)
        change = self._mend(torch.cat([(projected if raw is None else raw) / PATH_UNIT, 4 * path / PATH_UNIT], 1))
        with torch.autocast(x.device.type, enabled=False):
            first = reconstruct(PATH_UNIT * change.float() * (trace > 0), height, width)
        return torch.cat([first + self.image(torch.cat([image + first, image], 1), tap), first], 1)

    def _mend(self, sinograms: Tensor) -> Tensor:
        views, bins = sinograms.shape[2:]
        # Half a turn later, the same rays come again in reverse order.
        wrapped = torch.cat(
            [sinograms[:, :, -WRAPPED_VIEWS:].flip(3), sinograms, sinograms[:, :, :WRAPPED_VIEWS].flip(3)], 2
        )
        padded = pad_to_multiple(functional.pad(wrapped, (0, -bins % self.multiple)), self.multiple)
        return self.sinogram(padded)[:, :, WRAPPED_VIEWS : WRAPPED_VIEWS + views, :bins]
