"""GraphMAR's artifact graph: each node is linked to those nearest in angle and in distance from the metal."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ctmar.kernels.graph import adjacency
from ctmar.kernels.graph.lines import Line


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

    lines = []
    if angular:
        lines.append(Line.of(angle.flatten(1), turn * 2**32 + squared, angular, 2 * math.pi))
    if radial:
        lines.append(Line.of(radius.flatten(1), squared * 2**22 + turn, radial))
    roots = functional.avg_pool2d(geometry.density, stride).sqrt().flatten()
    return ArtifactGraph(radius, angle, *adjacency(lines, roots))
