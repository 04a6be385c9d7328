"""Deciding which dense objects are metal. An object is judged whole and with its neighbours, so it cannot flicker."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from ctmar.metal.gaps import joining
from ctmar.metal.outline import Sighting
from ctmar.volume.field import Box

_REACH_MM = 5.0
_MOST_NEIGHBOURS = 4
_LOCAL_PIXELS = 9
_SQUARE = np.ones((3, 3), bool)


def agreed(seen: dict[int, list[Sighting]], slice_mm: float) -> Iterator[tuple[int, Box, np.ndarray]]:
    """Each box's share of metal, with the objects that lose their vote taken out."""
    reach = min(int(_REACH_MM / slice_mm), _MOST_NEIGHBOURS)
    for index, sightings in seen.items():
        nearby = [other for near in range(index - reach, index + reach + 1) for other in seen.get(near, ())]
        for sighting in sightings:
            if (solid := sighting.share >= 0.5).any() and (kept := _elected(solid, sighting.box, nearby)).any():
                edge = ndimage.binary_dilation(kept, _SQUARE) & ~solid
                yield index, sighting.box, sighting.share.astype(np.float32) * (kept | edge)


def _elected(solid: np.ndarray, box: Box, nearby: list[Sighting]) -> np.ndarray:
    tally = np.zeros((2, *solid.shape), np.float32)
    for other in nearby:
        if parts := _overlap(box, other.box):
            voters = other.share[parts[1]] >= 0.5
            tally[0][parts[0]] += voters * other.evidence[parts[1]]
            tally[1][parts[0]] += voters
    votes, voters = (plane[solid] for plane in ndimage.uniform_filter(tally, (0, _LOCAL_PIXELS, _LOCAL_PIXELS)))
    objects = ndimage.label(solid, _SQUARE)[0][solid] - 1
    whole = np.bincount(objects, votes) / np.bincount(objects, voters)
    # The local half lets a catheter part from the vein of contrast agent that it touches.
    kept, mostly_metal = np.zeros_like(solid), np.zeros_like(solid)
    kept[solid], mostly_metal[solid] = whole[objects] + votes / voters > 0, whole[objects] > 0
    # It must not cut an implant in two, though.
    return kept | joining(doubted, kept) if (doubted := mostly_metal & ~kept).any() else kept


def _overlap(first: Box, second: Box) -> list[Box] | None:
    """The part that two boxes share, as seen from each."""
    (top, bottom), (left, right) = ((max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second))
    if top >= bottom or left >= right:
        return None
    return [
        (slice(top - y.start, bottom - y.start), slice(left - x.start, right - x.start)) for y, x in (first, second)
    ]
