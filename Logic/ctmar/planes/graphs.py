"""GraphMAR's artifact graph: each node is linked to those nearest in angle and in distance from the metal."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

SIGMA = 2.0


class Geometry(NamedTuple):
    """Where the metal is, at the image's resolution."""

    offsets: Tensor
    """(B, 2, H, W): rows and columns from the nearest metal pixel; zero in the metal."""
    density: Tensor
    """(B, 1, H, W): see `density_map`."""


class ArtifactGraph(NamedTuple):
    """The nodes of a batch of feature maps, in row-major order, and the rows of their normalised adjacency."""

    radius: Tensor
    """(B, h, w), in feature pixels."""
    angle: Tensor
    neighbours: Tensor
    """(B h w, K)"""
    weights: Tensor
    """(B h w, K). The matrix is symmetric; unused places hold zero."""

    def propagate(self, features: Tensor) -> Tensor:
        """Multiply (B h w, C) by the adjacency."""
        return _Propagate.apply(features, self.neighbours, self.weights)


class _Propagate(torch.autograd.Function):
    """The matrix is its own transpose, so the gradient is the same gather and needs no scatter."""

    @staticmethod
    def forward(context: Any, features: Tensor, neighbours: Tensor, weights: Tensor) -> Tensor:
        context.save_for_backward(neighbours, weights)
        return _gather_sum(features, neighbours, weights)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return _gather_sum(gradient, *context.saved_tensors), None, None


def _gather_sum(features: Tensor, neighbours: Tensor, weights: Tensor) -> Tensor:
    table = features.float().contiguous()
    return functional.embedding_bag(neighbours, table, per_sample_weights=weights, mode="sum").to(features.dtype)


def artifact_graph(geometry: Geometry, stride: int, angular: int = 12, radial: int = 4) -> ArtifactGraph:
    """The graph of the feature map whose cells are `stride` pixels wide, in n log n time."""
    offsets = geometry.offsets
    middle = stride // 2
    # A cell that holds any metal is metal, so that small implants survive at coarse scales.
    tissue = functional.avg_pool2d((offsets == 0).all(1, keepdim=True).float(), stride) == 0
    down, right = (offsets[..., middle::stride, middle::stride] * tissue + 0.0).double().unbind(1)
    squared = down * down + right * right
    radius = (squared.sqrt() / stride).float()
    # Whole-number angles tie exactly where directions are equal, on every device.
    turn = torch.round(torch.atan2(down, right) * (2**20 / math.pi)).long()
    angle = (turn * (math.pi / 2**20)).float()
    turn, squared = (turn + 2**20).flatten(1), squared.long().flatten(1)

    links = []
    if angular:
        links.append(_band(angle.flatten(1), turn * 2**32 + squared, angular, 2 * math.pi))
    if radial:
        links.append(_band(radius.flatten(1), squared * 2**22 + turn, radial, math.inf))
    neighbours, weights = (torch.cat(parts, 1) for parts in zip(*links))

    def of_neighbours(values: Tensor) -> Tensor:
        return values.flatten().index_select(0, neighbours.flatten()).view(neighbours.shape)

    root = functional.avg_pool2d(geometry.density, stride).sqrt().view(-1, 1)
    degree = root * (weights * of_neighbours(root)).sum(1, keepdim=True)
    scale = torch.where(degree > 0, root * degree.rsqrt(), 0.0)[:, 0]
    return ArtifactGraph(radius, angle, neighbours, of_neighbours(scale).mul_(weights).mul_(scale[:, None]))


def _band(values: Tensor, keys: Tensor, count: int, period: float) -> tuple[Tensor, Tensor]:
    """Each node's links to the `count` nodes nearest in value, plus the links that others make to it.

    In sorted order all of them lie within `count` places, so A + A' is a band. Ties go to the nearer place, then
    to the earlier one. Returns neighbours and weights, (B N, 2 count) each.
    """
    batch, nodes = values.shape
    order = keys.argsort(dim=1, stable=True)
    places = torch.arange(-count, nodes + count, device=values.device)
    laps = torch.div(places, nodes, rounding_mode="floor")
    around = order[:, places % nodes]
    line = values.gather(1, around) + laps * min(period, 1e6)
    window = torch.stack([line[:, lag : lag + nodes] for lag in range(2 * count + 1)])
    earlier, later = window[count] - window[:count].flip(0), window[count + 1 :] - window[count]

    # Merging two sorted lists: the k-th earlier node is taken if it beats the (count + 1 - k)-th later one.
    lags = torch.arange(1, count + 1, device=values.device)[:, None, None]
    rival = later.flip(0)
    taken = ((earlier < rival) | ((earlier == rival) & (2 * lags <= count + 1))).sum(0)[:, places % nodes]
    taken = torch.stack([taken[:, lag : lag + nodes] for lag in range(2 * count + 1)])
    backwards = (lags <= taken[count]).float() + (lags <= count - taken[:count].flip(0))
    forwards = (lags <= count - taken[count]).float() + (lags <= taken[count + 1 :])
    gaps = torch.cat([earlier, later]).clamp_max(20.0)
    weights = torch.cat([backwards, forwards]) * torch.exp(gaps * gaps / (-2 * SIGMA**2)) * (gaps < 20)

    around = (around + torch.arange(batch, device=values.device)[:, None] * nodes).int()
    shifts = [*range(count - 1, -1, -1), *range(count + 1, 2 * count + 1)]
    neighbours = torch.stack([around[:, lag : lag + nodes] for lag in shifts], -1).flatten(0, 1)
    rank = torch.empty(batch * nodes, dtype=torch.int64, device=values.device)
    rank.scatter_(0, around[:, count:-count].flatten().long(), torch.arange(batch * nodes, device=values.device))
    return neighbours.index_select(0, rank), weights.flatten(1).T.contiguous().index_select(0, rank)
