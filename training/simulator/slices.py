"""One simulated slice, from choosing its anatomy to the values that a scanner would store."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import ndimage

from ctmar.volume.field import Box, find_box
from training.simulator import storing
from training.simulator.anatomy import Anatomy, Source, draw_anatomy, pick_source
from training.simulator.chance import Chance
from training.simulator.findings import add_findings
from training.simulator.masks import rough_mask, thin_parts
from training.simulator.physics import metal_effect
from training.simulator.scenes import SCENES, WITHOUT_METAL, Implant
from training.simulator.sections import Section, cut
from training.simulator.settings import Settings

VISIBLE_HU = 1400  # An implant that stays under this cannot be told from bone.
BRIGHT_HU = (1900, 2900)  # A slice without metal is worth having only if something in it looks like metal.


@dataclass(frozen=True)
class Pair:
    corrupted: np.ndarray
    clean: np.ndarray
    """What a correction should return outside `metal`."""
    metal: np.ndarray
    """As it might be found in `corrupted`, which is all that is known in use. It may be empty."""
    field: np.ndarray
    pixel_mm: float
    box: Box = (slice(None), slice(None))
    """The part of the whole slice that the arrays hold."""
    scene: str = ""
    outline: np.ndarray | None = None
    """The implants' true share of each pixel, where that is known."""
    agent: np.ndarray | None = None
    """Contrast agent, and metal too faint to be told from bone."""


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
    "cone_beam": 0,
    "reworked": 0,
}
_SECOND_SCENES = {"blobs": 1, "clips": 2, "skin": 1, "wires": 1, "iodine": 1.2, "outside": 0.6}

Preparation = Callable[[Anatomy, np.ndarray], None]


def simulate(sources: list[Source], settings: Settings, chance: Chance, prepare: Preparation | None = None) -> Pair:
    """`prepare` may edit the anatomy, knowing where the implants are, before it is scanned."""
    if chance.happens(settings.idealised):
        settings = replace(settings, **IDEALISED)
    scene = chance.pick(settings.scenes)
    with_metal = SCENES[scene] not in WITHOUT_METAL
    while True:
        cone_beam = chance.happens(settings.cone_beam * {"dental": 2.5, "teeth": 7, "bare": 7}.get(scene, 0.5))
        anatomy = draw_anatomy(pick_source(sources, scene, chance), scene, settings, chance, cone_beam)
        implants = _place(anatomy, scene, with_metal, settings, chance)
        sections = [cut(implant, anatomy, settings, chance) for implant in implants]
        outlines = [section.outline(anatomy) * anatomy.field for section in sections]
        footprint = sum(outlines, np.zeros_like(anatomy.hu)) >= 0.5
        if with_metal and not footprint.any():
            continue
        if with_metal and chance.happens(settings.findings):
            add_findings(anatomy, footprint, chance)
        _vary_scale(anatomy, cone_beam, not implants, settings, chance)
        if prepare and footprint.any():
            prepare(anatomy, footprint)
        pair = _scan(anatomy, sections, outlines, settings, chance)
        if pair.metal.any() if with_metal else pair.corrupted.max() >= chance.uniform(*BRIGHT_HU):
            return replace(pair, scene=scene)


def _place(anatomy: Anatomy, scene: str, with_metal: bool, settings: Settings, chance: Chance) -> list[Implant]:
    implants = SCENES[scene](anatomy, chance)
    if with_metal and chance.happens(settings.second_scene):
        implants += SCENES[chance.pick(_SECOND_SCENES)](anatomy, chance)
    if settings.metals:
        implants = [replace(one, material=chance.pick(settings.metals)) if one.is_metal else one for one in implants]
    reach = 0.85 * len(anatomy.hu) * anatomy.pixel_mm
    return [implant for implant in implants if np.hypot(*implant.centre) + implant.shape.radius < reach]


def _vary_scale(anatomy: Anatomy, cone_beam: bool, empty: bool, settings: Settings, chance: Chance) -> None:
    """Make bone and rims as bright as metal: now and then, and always in a slice that holds nothing else."""
    if cone_beam:
        storing.brighten_bone(anatomy, chance.uniform(2200, 5000))
        storing.shade(anatomy, chance)
    elif empty:
        storing.brighten_bone(anatomy, chance.uniform(1400, 2700))
    if chance.happens(settings.augment * (0.2 if empty else 0.02)):
        storing.truncate(anatomy, chance)


def _scan(
    anatomy: Anatomy, sections: list[Section], outlines: list[np.ndarray], settings: Settings, chance: Chance
) -> Pair:
    clean = np.where(anatomy.field, anatomy.hu, -1000).astype(np.float32)
    footprint = sum(outlines, np.zeros_like(clean)) >= 0.5
    box = find_box(clean, footprint)
    effect = metal_effect(anatomy, sections, settings, chance) if sections else np.zeros_like(clean)
    if chance.happens(settings.faint):
        effect *= np.where(footprint, 1, max(0.0, chance.uniform(-0.3, 0.4))).astype(np.float32)
        if chance.happens(0.4) and all(section.implant.is_metal for section in sections):
            # As another program leaves it, which corrects a scan and pastes the metal back.
            effect = np.where(footprint, np.float32(chance.scale(3000, 12000)) - clean, effect)
    images, field = np.stack([clean[box] + effect[box], clean[box]]), anatomy.field[box]
    if chance.happens(settings.scanner_tricks * (0.04 if sections else 0.5)):
        images = storing.sharpen(images, chance)
    corrupted, clean = np.where(field, storing.store(images, settings, chance), np.float32(-1000))
    corrupted = np.rint(corrupted)

    outline, agent = np.zeros_like(clean), np.zeros_like(field)
    for section, share in zip(sections, outlines):
        if section.implant.is_metal and (corrupted[share[box] >= 0.5] >= VISIBLE_HU).any():
            outline = np.minimum(outline + share[box], 1)
        else:
            agent |= share[box] > 0.1
    metal = outline >= 0.5
    if metal.any() and chance.happens(settings.rough_masks):
        metal = rough_mask(corrupted, outline, chance)
    elif agent.any() and chance.happens(0.2 * settings.rough_masks):
        metal = corrupted >= 2500
    clean = _with_missed(clean, corrupted, outline >= 0.5, agent, metal)
    return Pair(corrupted, clean, metal, field, anatomy.pixel_mm, box, "", outline, agent)


def _with_missed(
    clean: np.ndarray, corrupted: np.ndarray, true: np.ndarray, agent: np.ndarray, mask: np.ndarray
) -> np.ndarray:
    """Contrast agent, and metal that the mask misses, are findings: they must not be erased."""
    missed = agent | (true & ~ndimage.binary_dilation(mask, iterations=2))
    keep = np.clip(2 * ndimage.gaussian_filter(missed.astype(np.float32), 0.7), 0, 1)
    keep[thin_parts(true) & ~mask] = 1
    return clean + keep * np.maximum(corrupted - clean, 0)
