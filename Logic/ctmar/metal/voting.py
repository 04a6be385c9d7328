"""Deciding which dense objects are metal. An object is judged whole and with its neighbours, so it cannot flicker."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from ctmar.metal.bodies import objects_in, overlap, suspects
from ctmar.metal.gaps import joining
from ctmar.metal.outline import Sighting
from ctmar.volume.field import Box

_REACH_MM = 5.0
_MOST_NEIGHBOURS = 4
_LOCAL_PIXELS = 9
_SURE_EVIDENCE = 0.9  # Nine in ten simulated implants have this much.
_SQUARE = np.ones((3, 3), bool)


def agreed(seen: dict[int, list[Sighting]], slice_mm: float) -> Iterator[tuple[int, Box, np.ndarray]]:
    """Each box's share of metal, with the objects that lose their vote taken out."""
    reach = min(int(_REACH_MM / slice_mm), _MOST_NEIGHBOURS)
    suspected = suspects(seen, linked=reach > 0)
    for index, sightings in seen.items():
        nearby = [other for near in range(index - reach, index + reach + 1) for other in seen.get(near, ())]
        for sighting, suspect in zip(sightings, suspected[index]):
            if (solid := sighting.share >= 0.5).any() and (kept := _elected(sighting, suspect, nearby)).any():
                edge = ndimage.binary_dilation(kept, _SQUARE) & ~solid
                yield index, sighting.box, sighting.share.astype(np.float32) * (kept | edge)


def _elected(sighting: Sighting, suspect: np.ndarray, nearby: list[Sighting]) -> np.ndarray:
    labels = objects_in(sighting)
    solid = labels > 0
    tally = np.zeros((2, *solid.shape), np.float32)
    for other in nearby:
        if parts := overlap(sighting.box, other.box):
            voters = other.share[parts[1]] >= 0.5
            tally[0][parts[0]] += voters * other.evidence[parts[1]]
            tally[1][parts[0]] += voters
    votes, voters = (plane[solid] for plane in ndimage.uniform_filter(tally, (0, _LOCAL_PIXELS, _LOCAL_PIXELS)))
    objects = labels[solid] - 1
    whole, local = np.bincount(objects, votes) / np.bincount(objects, voters), votes / voters
    # The local half lets a catheter part from the vein of contrast agent that it touches.
    kept, mostly_metal = np.zeros_like(solid), np.zeros_like(solid)
    kept[solid], mostly_metal[solid] = whole[objects] + local > 0, whole[objects] > 0
    # Of a suspect body only what is surely metal stays, such as a port whose catheter ends in the vein.
    kept[solid] &= ~suspect[objects] | (local > _SURE_EVIDENCE)
    # It must not cut an implant in two, though.
    return kept | joining(doubted, kept) if (doubted := mostly_metal & ~kept).any() else kept
