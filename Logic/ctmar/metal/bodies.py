"""Following dense objects through the slices. A vein of contrast agent may look like metal in some, but not in most."""

from __future__ import annotations

import numpy as np
from scipy import ndimage

from ctmar.components import components
from ctmar.metal.outline import Sighting
from ctmar.volume.field import Box

# Of the implants in simulated slices, about 1% have less evidence than this, against half of the look-alikes.
_LEAST_EVIDENCE = 0.5
_LEAST_SLICES = 3  # With fewer, an implant that is hard to see gets the benefit of the doubt.
_SQUARE = np.ones((3, 3), bool)


def objects_in(sighting: Sighting) -> np.ndarray:
    """Labels from 1, and 0 between the objects."""
    return ndimage.label(sighting.share >= 0.5, _SQUARE)[0]


def overlap(first: Box, second: Box) -> list[Box] | None:
    """The part that two boxes share, as seen from each."""
    (top, bottom), (left, right) = ((max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second))
    if top >= bottom or left >= right:
        return None
    return [
        (slice(top - y.start, bottom - y.start), slice(left - x.start, right - x.start)) for y, x in (first, second)
    ]


def suspects(seen: dict[int, list[Sighting]], linked: bool = True) -> dict[int, list[np.ndarray]]:
    """For each sighting, which of its objects belong to a body of which most looks too little like metal.

    Objects that overlap in neighbouring slices form a body, if the slices are close enough to be `linked`.
    """
    numbers: dict[int, list[slice]] = {}
    totals, links, count = [np.zeros((3, 0))], [np.zeros((2, 0), int)], 0
    before: list[tuple[Box, np.ndarray, int]] = []
    for index in sorted(seen):
        if not linked or index - 1 not in seen:
            before = []
        here, numbers[index] = [], []
        for sighting in seen[index]:
            labels = objects_in(sighting)
            objects, evidence = labels[labels > 0] - 1, sighting.evidence[labels > 0]
            areas = np.bincount(objects)
            totals.append(np.stack([areas, np.bincount(objects, evidence), np.full(len(areas), index)]))
            for box, others, first in before:
                if parts := overlap(sighting.box, box):
                    pairs = np.stack([labels[parts[0]], others[parts[1]]])
                    links.append(np.unique(pairs[:, pairs.all(0)], axis=1) + np.array([[count], [first]]) - 1)
            here.append((sighting.box, labels, count))
            numbers[index].append(slice(count, count + len(areas)))
            count += len(areas)
        before = here
    suspect = _in_weak_bodies(np.hstack(totals), np.hstack(links))
    return {index: [suspect[span] for span in spans] for index, spans in numbers.items()}


def _in_weak_bodies(totals: np.ndarray, links: np.ndarray) -> np.ndarray:
    areas, evidence, slices = totals
    bodies = components(links, len(areas))
    lengths = np.bincount(np.unique(np.stack([bodies, slices.astype(int)]), axis=1)[0])
    weak = 2 * np.bincount(bodies, areas * (evidence < _LEAST_EVIDENCE * areas)) > np.bincount(bodies, areas)
    return (weak & (lengths >= _LEAST_SLICES))[bodies]
