"""The pieces of metal in a scan, and the slices that are most worth a look."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

WORST_SLICES = 4


@dataclass(frozen=True)
class Implant:
    """A connected piece of metal, in the voxels of the axial view."""

    box: tuple[slice, ...]
    voxels: int
    inside: tuple[int, ...]
    """One of its voxels, on its thickest slice."""


def find_implants(metal: np.ndarray) -> list[Implant]:
    """The largest first."""
    implants = []
    for (run,) in ndimage.find_objects(ndimage.label(metal.any(axis=(1, 2)))[0]):
        (plane,) = ndimage.find_objects(metal[run].any(axis=0).view(np.uint8))
        region = (run, *plane)
        parts, _ = ndimage.label(metal[region], np.ones((3, 3, 3)))
        for number, local in enumerate(ndimage.find_objects(parts), 1):
            own = parts[local] == number
            thickest = int(np.count_nonzero(own, axis=(1, 2)).argmax())
            points = np.argwhere(own[thickest])
            middle = points[np.abs(points - points.mean(axis=0)).sum(axis=1).argmin()]
            box = tuple(slice(a.start + b.start, a.start + b.stop) for a, b in zip(region, local))
            inside = tuple(int(span.start + step) for span, step in zip(box, (thickest, *middle)))
            implants.append(Implant(box, int(np.count_nonzero(own)), inside))
    return sorted(implants, key=lambda implant: -implant.voxels)


def worst_slices(metal: np.ndarray, *layers: np.ndarray) -> list[int]:
    """Those with the most of each layer in turn, passing over near neighbours while there are others."""
    left = np.flatnonzero(metal.any(axis=(1, 2))).tolist()
    totals = [{index: float(layer[index][~metal[index]].sum()) for index in left} for layer in layers]
    chosen: list[int] = []
    while left and len(chosen) < WORST_SLICES:
        total = totals[len(chosen) % len(layers)]
        chosen.append(max(left, key=lambda i: (all(abs(i - other) > 2 for other in chosen), total[i])))
        left.remove(chosen[-1])
    return chosen
