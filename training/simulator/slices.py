"""One simulated slice, from choosing its anatomy to the values that a scanner would store."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import ndimage

from ctmar.metal.rules import FAINT_HU, metal_in_slice
from ctmar.volume.field import Box, find_box
from training.simulator.anatomy import Anatomy, Source, draw_anatomy, pick_source
from training.simulator.chance import Chance
from training.simulator.physics import metal_effect
from training.simulator.scenes import SCENES, Implant
from training.simulator.settings import Settings


@dataclass(frozen=True)
class Pair:
    corrupted: np.ndarray
    clean: np.ndarray
    """What a correction should return outside `metal`."""
    metal: np.ndarray
    """As it is found in `corrupted`, which is all that is known in use."""
    field: np.ndarray
    pixel_mm: float
    box: Box = (slice(None), slice(None))
    """The part of the whole slice that the arrays hold."""
    scene: str = ""


IDEALISED: dict[str, Any] = {
    "metals": {"titanium": 1},
    "scenes": {"blobs": 6, "spine": 2, "dental": 2},
    "sizes": {320: 1, 416: 2, 512: 1},
    "small_field": 0.1,
    "shrunken": 0.6,
    "partial_volume": 0,
    "faint": 0,
    "kvp": {120: 1},
    "filter_mm": (2, 6),
    "photons": (5e6, 3e7),
    "scatter": (1e-6, 1e-4),
    "views": (500, 900),
    "source_distance": (1.8, 3),
    "bin_pixels": (0.8, 1.3),
    "scanner_tricks": 0,
}

Preparation = Callable[[Anatomy, np.ndarray], None]


def simulate(sources: list[Source], settings: Settings, chance: Chance, prepare: Preparation | None = None) -> Pair:
    """`prepare` may edit the anatomy, knowing where the implants are, before it is scanned."""
    if chance.happens(settings.idealised):
        settings = replace(settings, **IDEALISED)
    while True:
        scene = chance.pick(settings.scenes)
        anatomy = draw_anatomy(pick_source(sources, scene, chance), scene, settings, chance)
        implants = SCENES[scene](anatomy, chance)
        if chance.happens(settings.second_scene):
            implants += SCENES[chance.pick({"blobs": 1, "clips": 2, "skin": 1})](anatomy, chance)
        if settings.metals:
            implants = [replace(implant, material=chance.pick(settings.metals)) for implant in implants]
        reach = 0.62 * len(anatomy.hu) * anatomy.pixel_mm
        implants = [implant for implant in implants if np.hypot(*implant.centre) + implant.shape.radius < reach]
        solid, vessels = _footprints(anatomy, implants)
        if ((solid | vessels) & anatomy.field).any():
            if prepare:
                prepare(anatomy, solid | vessels)
            pair = _scan(anatomy, implants, solid, vessels, settings, chance)
            if pair.metal.any():
                return replace(pair, scene=scene)


def _footprints(anatomy: Anatomy, implants: list[Implant]) -> tuple[np.ndarray, np.ndarray]:
    """The pixels whose centres lie in metal, and in contrast agent."""
    y, x = anatomy.grid()
    solid, vessels = np.zeros((2, *anatomy.hu.shape), bool)
    for implant in implants:
        rows, columns = (np.abs(line.ravel() - at) <= implant.shape.radius for line, at in zip((y, x), implant.centre))
        footprint = vessels if implant.material == "iodine" else solid
        footprint[np.ix_(rows, columns)] |= implant.share(y[rows], x[:, columns]) > 0
    return solid, vessels


def _scan(
    anatomy: Anatomy,
    implants: list[Implant],
    solid: np.ndarray,
    vessels: np.ndarray,
    settings: Settings,
    chance: Chance,
) -> Pair:
    clean = np.where(anatomy.field, anatomy.hu, -1000).astype(np.float32)
    box = find_box(clean, solid | vessels)
    effect = metal_effect(anatomy, implants, box, settings, chance)
    if chance.happens(settings.faint):
        effect *= np.where(solid | vessels, 1, max(0.0, chance.uniform(-0.3, 0.4))).astype(np.float32)
    corrupted = np.where(anatomy.field, clean + effect, -1000)
    if chance.happens(settings.saturated):
        low = chance.pick({-1024: 3, -1000: 1})
        corrupted = corrupted.clip(low, chance.pick({3071: 6, 2976: 2, 4095: 1}))
        clean = np.maximum(clean, low)
    else:
        corrupted = corrupted.clip(chance.pick({-1000: 1, -1024: 1, -8000: 3}), 30000)
    corrupted = np.rint(corrupted)

    metal = metal_in_slice(corrupted)
    if not metal.any():  # In a volume, a neighbouring slice would lead to it.
        metal = ndimage.binary_dilation(solid) & (corrupted >= FAINT_HU)
    # Thin metal that stays under the threshold, and contrast agent, are findings: they must not be erased.
    missed = solid & ~ndimage.binary_dilation(metal, iterations=2)
    keep = np.clip(2 * ndimage.gaussian_filter((missed | vessels).astype(np.float32), 0.7), 0, 1)
    clean = clean + keep * np.maximum(corrupted - clean, 0)
    return Pair(corrupted[box], clean[box], metal[box], anatomy.field[box], anatomy.pixel_mm, box)
