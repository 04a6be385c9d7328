"""Connected parts, found from the runs along each row.

A skeleton has a hundred times fewer runs than its box has voxels, so this needs far less time and memory than an
image of labels does.
"""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

import numpy as np

from ctmar.components import components

Where = tuple[np.ndarray, ...]


class Touching(Enum):
    """Which voxels are neighbours. The values are the steps to the later rows that hold some, as (slices, rows)."""

    IN_SLICE = ((0, 1),)
    BY_FACE = ((0, 1), (1, 0))
    BY_CORNER = ((0, 1), (1, -1), (1, 0), (1, 1))


class _Runs(NamedTuple):
    starts: np.ndarray
    """Flat indices into `shape`."""
    lengths: np.ndarray
    parts: np.ndarray
    shape: tuple[int, ...]
    """The mask's, with a border of one voxel."""

    def voxels(self, chosen: np.ndarray | slice = slice(None)) -> tuple[Where, np.ndarray]:
        lengths = self.lengths[chosen]
        *rows, first = (index - 1 for index in np.unravel_index(self.starts[chosen], self.shape))
        columns = np.arange(lengths.sum()) + (first + lengths - lengths.cumsum()).repeat(lengths)
        return (*(index.repeat(lengths) for index in rows), columns), self.parts[chosen].repeat(lengths)


def _runs(mask: np.ndarray, touching: Touching, inverse: bool = False) -> _Runs:
    """Those of the mask or, with `inverse`, of the rest, whose first run lies in the border."""
    padded = np.zeros(np.add(mask.shape, 2), bool)
    padded[1:-1, 1:-1, 1:-1] = mask
    flat = padded.ravel()
    edges = np.flatnonzero(flat[1:] != flat[:-1]) + 1
    starts, stops = (np.r_[0, edges, flat.size] if inverse else edges).reshape(-1, 2).T.copy()
    links, slack = [], touching is Touching.BY_CORNER
    for shift in np.dot(touching.value, padded.strides[:2]):
        # The runs that each one overlaps when it is moved to a later row.
        first = np.searchsorted(stops, starts + shift - slack, "right")
        counts = np.searchsorted(starts, stops + shift + slack) - first
        others = np.arange(counts.sum()) + (first + counts - counts.cumsum()).repeat(counts)
        links.append((np.arange(len(starts)).repeat(counts), others))
    return _Runs(starts, stops - starts, components(np.hstack(links), len(starts)), padded.shape)


def parts_of(mask: np.ndarray, touching: Touching) -> tuple[Where, np.ndarray]:
    """The indices of a mask's voxels, in storage order, and for each the number of its part, from 0."""
    return _runs(mask, touching).voxels()


def holes(mask: np.ndarray, touching: Touching) -> tuple[Where, np.ndarray]:
    """The indices of the voxels that a mask encloses, and for each the number of its hole, from 0."""
    runs = _runs(mask, touching, inverse=True)
    where, parts = runs.voxels(runs.parts > 0)
    return where, parts - 1


def keep_parts(mask: np.ndarray, seeds: np.ndarray, least: float, least_share: float = 0.0) -> None:
    """Remove all but the parts in which at least so many voxels, and such a share of them, are `seeds`."""
    runs = _runs(mask, Touching.BY_FACE)
    seeded = np.bincount(runs.parts.repeat(runs.lengths), seeds[mask])
    is_small = seeded < np.maximum(least, least_share * np.bincount(runs.parts, runs.lengths))
    mask[runs.voxels(is_small[runs.parts])[0]] = False
