"""Contrast agents: as bright as metal in places, but anatomy that must stay."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import ndimage

from training.simulator import shapes
from training.simulator.anatomy import Anatomy
from training.simulator.chance import Chance
from training.simulator.scenes.placing import (
    Implant,
    spot,
)
from training.simulator.shapes import Shape


def _uneven(shape: Shape, peak: float, chance: Chance) -> Shape:
    """Agent mixes with blood, settles, and fills a vessel only partly: it is never as even as metal."""
    waves = chance.normal(0, 1 / chance.scale(2, 9), (4, 2)).astype(np.float32)
    phases, depth = chance.uniform(0, 7, 4).astype(np.float32), chance.uniform(0.03, 0.28)
    softness, fading = chance.uniform(0.02, 0.35), chance.uniform(0, 1.1) / shape.radius
    rates, pinch = 1 / chance.uniform(1.5, 9, 2).astype(np.float32), chance.uniform(0, 0.35)

    def inside(u: np.ndarray, v: np.ndarray) -> np.ndarray:
        # Valves and neighbours pinch a vessel, each wall in its own way.
        side = np.sign(v)
        v = v * (1 + pinch * (1 + np.sin(rates[0] * u + side * phases[0]) * np.sin(rates[1] * u + side * phases[1])))
        mixing = sum(np.sin(along * u + across * v + phase) for (along, across), phase in zip(waves, phases))
        # A round vessel is thinner, through the slice, towards its wall.
        layers = sum(shape.inside(u, v * scale) * np.float32(1 / 3) for scale in (1, 1 + softness, 1 + 3 * softness))
        leaving = np.clip(1 - (fading * u) ** 2, 0, 1)
        return layers * leaving * peak * np.clip(0.8 + depth * mixing, 0.1, 1.1)

    return Shape(shape.radius, inside)


def iodine(anatomy: Anatomy, chance: Chance) -> list[Implant]:
    """Veins of undiluted contrast, cut across or along. Unlike a screw, they keep out of bone."""
    soft = (np.abs(anatomy.hu) < 170).astype(np.float32)
    places, implants = soft * ndimage.uniform_filter(soft, round(12 / anatomy.pixel_mm)) ** 4, []
    y, x = anatomy.grid()
    for number in range(chance.pick({1: 1, 2: 1, 4: 1, 6: 0.5})):
        radius = chance.scale(2.5, 10) if number == 0 else chance.scale(0.8, 6)
        vein = _along_vein(radius, chance) if chance.happens(0.6) else _across_vein(radius, chance)
        peak = chance.uniform(0.6, 1.5) if number == 0 else chance.uniform(0.3, 1.3)
        centre = spot(anatomy, places, chance)
        if number == 0:
            places = places * (1e-4 + np.exp(-np.hypot(y - centre[0], x - centre[1]) / chance.scale(5, 30)))
        turned = [Implant(vein, centre, angle, "iodine") for angle in chance.uniform(0, 7, 5)]
        best = max(turned, key=lambda one: np.sum(one.share(y[::3], x[:, ::3]) * soft[::3, ::3]))
        implants.append(replace(best, shape=_uneven(vein, peak, chance)))
    return implants


def _across_vein(radius: float, chance: Chance) -> Shape:
    """Blood without agent, from another vein, may leave only a crescent."""
    vein = shapes.blob(radius, chance)
    return vein - shapes.blob(0.7 * radius, chance).moved(0.5 * radius) if chance.happens(0.3) else vein


def _along_vein(radius: float, chance: Chance) -> Shape:
    """With the smaller veins that run beside it and join it."""
    length = chance.uniform(20, 100)
    vein = shapes.wire(length, 1.5 * radius, chance, taper=True)
    for _ in range(chance.pick({0: 3, 1: 3, 2: 2, 3: 1})):
        branch = shapes.wire(length * chance.uniform(0.3, 0.8), radius * chance.uniform(0.5, 1.3), chance, taper=True)
        aside = chance.choice([-1, 1]) * radius * chance.uniform(0.9, 2.6)
        vein = vein | branch.moved(length * chance.uniform(-0.4, 0.4), aside)
    return vein


def barium(anatomy: Anatomy, chance: Chance) -> list[Implant]:
    """Loops of bowel that still hold barium."""
    soft = (np.abs(anatomy.hu) < 150).astype(np.float32)
    loops = [shapes.blob(chance.scale(4, 18), chance) for _ in range(chance.pick({1: 1, 2: 1, 4: 1}))]
    return [
        Implant(_uneven(loop, chance.uniform(0.4, 1), chance), spot(anatomy, soft, chance), 0, "barium")
        for loop in loops
    ]


def bare(anatomy: Anatomy, chance: Chance) -> list[Implant]:
    """Nothing but the anatomy."""
    return []
