"""A whole MS-Mamba block, and its gradient, as a sequence of kernels."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ctmar.kernels.cpu import in_parallel
from ctmar.kernels.mamba.on_cpu import pointwise
from ctmar.kernels.mamba.on_cpu.branch import Branch, Trail, branch_gradient, run_branch
from ctmar.kernels.mamba.on_cpu.pooling import pool, pool_gradient
from ctmar.kernels.mamba.on_cpu.routes import Route
from ctmar.kernels.mamba.on_cpu.tiles import TILE, Affine
from ctmar.kernels.scan.chunks import CHUNK
from ctmar.kernels.vectors import LANES


class Weights(NamedTuple):
    open_mixer: pointwise.Opening
    branches: list[Branch]
    close_mixer: pointwise.Closing
    open_mlp: pointwise.Opening
    context: Affine
    close_mlp: pointwise.Closing


class Layout(NamedTuple):
    width: int
    third: int
    """The channels of one branch."""
    firsts: list[int]
    """The first channel that each branch reads."""
    routes: list[Route]


class Values(NamedTuple):
    """The images in a block, in order, and then each sample's `Trail` of each branch."""

    x: np.ndarray
    thirds: np.ndarray
    branches: np.ndarray
    mixed: np.ndarray
    features: np.ndarray
    active: np.ndarray
    scanned: np.ndarray
    states: np.ndarray

    def trail(self, sample: int, branch: int) -> Trail:
        return Trail(self.scanned[sample, branch], self.states[sample, branch])


def run(out: np.ndarray, x: np.ndarray, layout: Layout, weights: Weights) -> Values:
    """Fill `out`, and return what the gradient needs."""
    batch, _, pixels = x.shape
    thirds, mixed, features, active = (np.empty_like(x) for _ in range(4))
    branches = np.empty((batch, len(layout.routes) * layout.third, pixels), np.float32)
    values = Values(x, thirds, branches, mixed, features, active, *_trails(batch, layout, pixels))
    _forward(out, values, layout, weights)
    return values


def run_in_place(x: np.ndarray, spares: list[np.ndarray], layout: Layout, weights: Weights) -> None:
    """For one sample and no gradient, with two spare images."""
    first, second = spares
    branches = second[:, : len(layout.routes) * layout.third]
    _forward(x, Values(x, first, branches, x, first, second, *_trails(1, layout, 0)), layout, weights)


def _trails(batch: int, layout: Layout, pixels: int) -> tuple[np.ndarray, np.ndarray]:
    sequences, inner, chunks = (batch, len(layout.routes)), 2 * layout.third, max(pixels, TILE) // CHUNK + 1
    return np.empty((*sequences, inner, pixels), np.float32), np.empty((*sequences, chunks, inner, LANES), np.float32)


def _forward(out: np.ndarray, values: Values, layout: Layout, weights: Weights) -> None:
    batch, channels, pixels = out.shape
    tiles = batch * -(-pixels // TILE)

    def branches(first: int, last: int) -> None:
        for sample, branch in (divmod(job, len(layout.routes)) for job in range(first, last)):
            images = values.branches[sample, branch * layout.third :], values.thirds[sample, layout.firsts[branch] :]
            run_branch(*images, layout.routes[branch], weights.branches[branch], values.trail(sample, branch))

    in_parallel(pointwise.open_half, tiles, values.thirds, values.x, weights.open_mixer)
    in_parallel(branches, batch * len(layout.routes))
    in_parallel(pointwise.close_half, tiles, values.mixed, values.x, values.branches, weights.close_mixer)
    in_parallel(pointwise.open_half, tiles, values.features, values.mixed, weights.open_mlp)
    in_parallel(pool, batch * channels, values.active, values.features, layout.width, weights.context)
    in_parallel(pointwise.close_half, tiles, out, values.mixed, values.active, weights.close_mlp)


def gradient(
    d_x: np.ndarray, d_out: np.ndarray, values: Values, layout: Layout, weights: Weights, d_weights: Weights
) -> None:
    """Fill `d_x` and `d_weights`, which must be zero, on this thread alone."""
    d_mixed, d_branches = np.empty_like(d_x), np.empty_like(values.branches)
    pointwise.close_half_gradient(d_mixed, d_out, values.active, weights.close_mlp, d_weights.close_mlp)
    pool_gradient(d_mixed, values.features, layout.width, weights.context, d_weights.context)
    pointwise.open_half_gradient(d_mixed, values.mixed, d_out, weights.open_mlp, d_weights.open_mlp)
    pointwise.close_half_gradient(d_branches, d_mixed, values.branches, weights.close_mixer, d_weights.close_mixer)
    if d_branches.shape != d_x.shape:
        d_x.fill(0)  # No branch reads some of the channels.
    for branch, (first, route) in enumerate(zip(layout.firsts, layout.routes)):
        for sample in range(len(d_x)):
            images = d_x[sample, first:], d_branches[sample, branch * layout.third :], values.thirds[sample, first:]
            trail = values.trail(sample, branch)
            branch_gradient(*images, route, weights.branches[branch], d_weights.branches[branch], trail)
    pointwise.open_half_gradient(d_x, values.x, d_mixed, weights.open_mixer, d_weights.open_mixer)
