"""An implant as a slice of some thickness cuts it, and the outline that a reader would draw around it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage

from training.simulator.anatomy import Anatomy
from training.simulator.chance import Chance
from training.simulator.fan import Paths
from training.simulator.scenes import Implant
from training.simulator.settings import Settings

_UPPER_SHARE = 0.6  # Over a half, so that where the halves differ the outline follows one of them.


@dataclass(frozen=True)
class Section:
    implant: Implant
    radius: float
    """Half the width of `halves`, in mm."""
    halves: np.ndarray
    """(2, cells, cells): how much of the slice's upper and lower half it fills."""

    def paths(self, pixel_mm: float) -> Paths:
        """Path lengths, in pixels, through the two halves."""
        cells = self.halves.shape[1]
        views, centre = int(np.clip(2.2 * cells, 90, 440)), self.implant.centre / pixel_mm
        return Paths(torch.from_numpy(self.halves), 2 * self.radius / cells / pixel_mm, views, tuple(centre))

    def outline(self, anatomy: Anatomy) -> np.ndarray:
        """Its share of each pixel. A wall or wire thinner than a pixel is raised to fill one, and so stays whole."""
        size, cells = len(anatomy.hu), self.halves.shape[1]
        cell_mm, edges = 2 * self.radius / cells, (np.arange(size + 1) - size / 2) * anatomy.pixel_mm
        spans, overlaps = [], []
        for at in self.implant.centre:
            first, last = np.searchsorted(edges, [at - self.radius, at + self.radius])
            spans.append(slice(max(first - 1, 0), min(last, size)))
            starts = at - self.radius + np.arange(cells) * cell_mm
            covered = (edges[spans[-1].start : spans[-1].stop + 1, None] - starts).clip(0, cell_mm)
            overlaps.append(np.diff(covered, axis=0) / anatomy.pixel_mm)
        share = overlaps[0] @ np.average(self.halves, 0, [_UPPER_SHARE, 1 - _UPPER_SHARE]) @ overlaps[1].T
        whole = np.zeros((size, size), np.float32)
        if share.any():
            crest = np.maximum(ndimage.maximum_filter(share, 3), 0.35 * share.max())
            # The power lifts a wire that two pixels share equally just over a half, and leaves solid metal alone.
            whole[tuple(spans)] = np.minimum(share / crest**1.1, 1)
        return whole


def cut(implant: Implant, anatomy: Anatomy, settings: Settings, chance: Chance) -> Section:
    partial = chance.happens(settings.partial_volume)
    shift = chance.normal(0, chance.scale(0.2, 1.0), 2) if partial else np.zeros(2)
    # Relative to the implant's size, a long part would shrink by centimetres.
    shrink = 1 + min(0.5, 2 / implant.shape.radius) * chance.random() if partial and chance.happens(0.4) else 1.0
    fill = chance.uniform(0.1, 1) if partial and chance.happens(0.3) else 1.0
    grazed = chance.uniform(0.25, 1) if partial and chance.happens(0.2) else 1.0
    radius = implant.shape.radius + float(np.hypot(*shift)) + anatomy.pixel_mm
    cells = int(np.clip(4 * radius / anatomy.pixel_mm, 24, 200))
    fine = ((np.arange(2 * cells, dtype=np.float32) + 0.5) / cells - 1) * np.float32(radius)
    y, x = fine[:, None], fine[None]
    top, left = map(float, implant.centre)
    upper = implant.share(top + y, left + x)
    lower = implant.share(top + float(shift[0]) + y * shrink, left + float(shift[1]) + x * shrink) if partial else upper
    halves = torch.from_numpy(np.stack([upper * grazed, lower * (fill * grazed)]).astype(np.float32))
    return Section(implant, radius, torch.nn.functional.avg_pool2d(halves, 2).numpy())
