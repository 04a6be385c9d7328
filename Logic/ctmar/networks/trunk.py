"""The U-shaped trunk of MARMamba and of the networks that differ from it only in their block.

Attribute names are those of the authors' checkpoint.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Map = TypeVar("Map")
BlockFactory = Callable[[int, int], nn.Module]
"""From a width and a level (0 at full resolution, to 3), a block that maps (batch, height, width, channels)."""


class Stage(nn.Module):
    """Blocks in a row."""

    def __init__(self, blocks: list[nn.Module]) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*blocks)

    def forward(self, x: Tensor) -> Tensor:
        # One type and layout for every block keeps the residual sum exact and lets blocks share compiled code.
        x = x.permute(0, 2, 3, 1).to(next(self.parameters()).dtype).contiguous()
        return self.blocks(x).permute(0, 3, 1, 2)


class Unshuffle(nn.Module):
    """`nn.PixelUnshuffle(2)` that stays channels last on every device."""

    def forward(self, x: Tensor) -> Tensor:
        cells = x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
        return cells.permute(0, 2, 4, 1, 3, 5).flatten(3).permute(0, 3, 1, 2)


class Shuffle(nn.Module):
    """`nn.PixelShuffle(2)` that stays channels last on every device."""

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        cells = x.unflatten(1, (-1, 2, 2)).permute(0, 4, 2, 5, 3, 1)
        return cells.reshape(batch, 2 * height, 2 * width, channels // 4).permute(0, 3, 1, 2)


class Trunk(nn.Module):
    """Four levels of blocks, joined by convolutions and pixel shuffles."""

    def __init__(
        self, block: BlockFactory, in_channels: int = 1, out_channels: int = 1, residual: bool = True, width: int = 12
    ) -> None:
        super().__init__()
        self.residual = residual

        def stage(level: int, depth: int) -> Stage:
            return Stage([block(width << level, level) for _ in range(depth)])

        def down(level: int) -> nn.Sequential:
            return nn.Sequential(nn.Conv2d(width << level, (width << level) // 2, 3, padding=1), Unshuffle())

        def up(level: int) -> nn.Sequential:
            return nn.Sequential(nn.Conv2d(width << level, 2 * width << level, 3, padding=1), Shuffle())

        def fusion(level: int) -> nn.Sequential:
            return nn.Sequential(nn.Conv2d(2 * width << level, width << level, 1))

        self.embedder = nn.Conv2d(in_channels, width, 3, padding=1)
        self.down1_stage, self.down1 = stage(0, 1), down(0)
        self.down2_stage, self.down2 = stage(1, 2), down(1)
        self.down3_stage, self.down3 = stage(2, 2), down(2)
        self.down4_stage = stage(3, 4)
        self.up1, self.fusion2, self.up3_stage = up(3), fusion(2), stage(2, 2)
        self.up2, self.fusion3, self.up2_stage = up(2), fusion(1), stage(1, 2)
        self.up3, self.fusion4, self.up1_stage = up(1), fusion(0), stage(0, 1)
        self.refine_stage = stage(0, 1)
        self.unembedder = nn.Conv2d(width, out_channels, 3, padding=1)

        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                nn.init.xavier_uniform_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    @property
    def head(self) -> nn.Conv2d:
        """The last convolution."""
        return self.unembedder

    def compile_regions(self, **options: object) -> None:
        """Compile the blocks in place. Those of one level share a graph, so there are four for each input size."""
        for stage in self.children():
            if isinstance(stage, Stage):
                for block in stage.blocks:
                    block.compile(**{"dynamic": False, **options})

    def forward(self, x: Tensor, geometry: object = None) -> Tensor:
        """(batch, in_channels, height, width) to (batch, out_channels, height, width). `geometry` is not used."""
        height, width = x.shape[-2:]
        padded = F.pad(x, (0, -width % 8, 0, -height % 8)) if height % 8 or width % 8 else x
        y = self.layers(padded)[..., :height, :width]
        return y + x[:, :1] if self.residual else y

    def layers(self, x: Tensor) -> Tensor:
        """Everything between the padding and the cropping."""
        return self.wire(x.contiguous(memory_format=torch.channels_last), lambda module, y: module(y), _join)

    def wire(self, x: Map, run: Callable[[nn.Module, Map], Map], join: Callable[[Map, Map], Map]) -> Map:
        """The order of the layers, for any way to `run` one and to `join` two feature maps."""
        full = run(self.down1_stage, run(self.embedder, x))
        half = run(self.down2_stage, run(self.down1, full))
        quarter = run(self.down3_stage, run(self.down2, half))
        y = run(self.down4_stage, run(self.down3, quarter))
        y = run(self.up3_stage, run(self.fusion2, join(run(self.up1, y), quarter)))
        y = run(self.up2_stage, run(self.fusion3, join(run(self.up2, y), half)))
        y = run(self.up1_stage, run(self.fusion4, join(run(self.up3, y), full)))
        return run(self.unembedder, run(self.refine_stage, y))


def _join(upsampled: Tensor, skipped: Tensor) -> Tensor:
    return torch.cat((upsampled, skipped.to(upsampled.dtype)), 1)
