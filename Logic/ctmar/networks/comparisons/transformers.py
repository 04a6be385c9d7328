"""The transformers that the MARMamba paper compares with, as its authors built them."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from ctmar.networks.trunk import Shuffle, Stage, Trunk, Unshuffle

# For each block in turn. The released code gives the fifth stage 4 heads, where the paper says 6.
HEADS = (4, 6, 6, 6, 6, 8, 8, 8, 8, 4, 4, 6, 6, 6, 4)
POOLED_GRID = 7


def _depthwise(width: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(width, width, 3, stride, 1, groups=width)


def _spread(before: int, after: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(before, after, 1), _depthwise(after))


def _by_head(x: Tensor, heads: int) -> Tensor:
    """(batch, heads, channels, pixels)"""
    return x.flatten(2).unflatten(1, (heads, -1))


class Block(nn.Module):
    """Two layers on (batch, channels, height, width), each added to a channels-last input after a norm."""

    def __init__(self, width: int, attention: nn.Module, feed_forward: nn.Module) -> None:
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.layers = nn.ModuleList([attention, feed_forward])

    def forward(self, x: Tensor) -> Tensor:
        for norm, layer in zip(self.norms, self.layers):
            x = x + layer(norm(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return x


class AverageFeedForward(nn.Module):
    """MARMamba's feed-forward layer with an average that gates itself, and no maximum."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.local, self.last = nn.Conv2d(width, width, 1), _depthwise(width), nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        pooled = functional.silu(functional.avg_pool2d(self.local(x), 3, 2, 1))
        return self.last(functional.gelu(x + functional.interpolate(pooled, x.shape[2:])))


class ChannelAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.inputs, self.join = heads, _spread(width, 3 * width), nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (_by_head(part, self.heads) for part in self.inputs(x).chunk(3, 1))
        scores = functional.normalize(query, dim=3) @ functional.normalize(key, dim=3).mT
        return self.join(((scores * query.shape[2] ** -0.5).softmax(3) @ value).reshape(x.shape))


class PooledAttention(nn.Module):
    """Each pixel attends to the cells of a coarse grid."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.query, self.join = heads, _spread(width, width), nn.Conv2d(width, width, 1)
        self.cells, self.norm = nn.Conv2d(width, width, 1), nn.LayerNorm(width)
        self.key_value = _spread(width, 2 * width)

    def forward(self, x: Tensor) -> Tensor:
        query = functional.normalize(_by_head(self.query(x), self.heads), dim=2)
        cells = self.cells(functional.adaptive_avg_pool2d(x, POOLED_GRID))
        cells = functional.gelu(self.norm(cells.permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        key, value = (_by_head(part, self.heads) for part in self.key_value(cells).chunk(2, 1))
        query, key, value = (part.mT.contiguous() for part in (query, key, value))
        mixed = functional.scaled_dot_product_attention(query, key, value)
        return self.join(mixed.mT.reshape(x.shape))


def _blocks(attention: Callable[[int, int], nn.Module]) -> Callable[[int, int], nn.Module]:
    heads = iter(HEADS)
    return lambda width, level: Block(width, attention(width, next(heads)), AverageFeedForward(width))


class MARViT(Trunk):
    def __init__(self, in_channels: int = 1, out_channels: int = 1, residual: bool = True) -> None:
        super().__init__(_blocks(ChannelAttention), in_channels, out_channels, residual)


class MARPVT(Trunk):
    def __init__(self, in_channels: int = 1, out_channels: int = 1, residual: bool = True) -> None:
        super().__init__(_blocks(PooledAttention), in_channels, out_channels, residual)


class ReducedAttention(nn.Module):
    """Channel attention whose scores come from half the resolution, over half as many keys as queries."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.query = nn.Sequential(_depthwise(width, 2), nn.Conv2d(width, width, 1))
        self.key = nn.Sequential(_depthwise(width, 2), nn.Conv2d(width, width // 2, 1))
        self.value, self.join = _spread(width, width // 2), nn.Conv2d(width, width, 1)
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (_by_head(layer(x), len(self.temperature)) for layer in (self.query, self.key, self.value))
        with torch.autocast(x.device.type, enabled=False):  # Sums over all pixels overflow half precision.
            shares = (query.float() @ key.float().mT * self.temperature).softmax(3)
        return self.join((shares @ value).reshape(x.shape))


class MARformer(nn.Module):
    """The MARMamba authors' version of Shi et al. 2023, less the 13,650 parameters that it declares and never uses."""

    multiple = 8

    def __init__(self, in_channels: int = 1, out_channels: int = 1, residual: bool = True) -> None:
        super().__init__()
        self.residual, widths = residual, (12, 24, 48)
        self.stem, self.head = nn.Conv2d(in_channels, 12, 3, padding=1), nn.Conv2d(12, out_channels, 3, padding=1)
        self.encoder, self.decoder = (nn.ModuleList(map(self._stage, range(3))) for _ in range(2))
        self.bottom = self._stage(3)
        self.downs = nn.ModuleList(nn.Sequential(nn.Conv2d(w, w // 2, 3, padding=1), Unshuffle()) for w in widths)
        self.ups = nn.ModuleList(nn.Sequential(nn.Conv2d(2 * w, 4 * w, 3, padding=1), Shuffle()) for w in widths)
        self.fusions = nn.ModuleList(nn.Conv2d(2 * w, w, 1) for w in widths)

    @staticmethod
    def _stage(level: int) -> Stage:
        width, wide = 12 << level, 24 << level

        def block() -> Block:
            layers = nn.Conv2d(width, wide, 1), nn.GELU(), _depthwise(wide), nn.GELU(), nn.Conv2d(wide, width, 1)
            return Block(width, ReducedAttention(width, 1 << level), nn.Sequential(*layers))

        return Stage([block() for _ in range(level + 1)])

    def forward(self, x: Tensor) -> Tensor:
        y, skips = self.stem(x), []
        for stage, down in zip(self.encoder, self.downs):
            skips.append(stage(y))
            y = down(y)  # As released, the upper stages feed only their skips.
        y = self.bottom(y)
        for level in (2, 1, 0):
            y = self.decoder[level](self.fusions[level](torch.cat([self.ups[level](y), skips[level]], 1)))
        return self.head(y) + x[:, :1] if self.residual else self.head(y)
