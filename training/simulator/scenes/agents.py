"""Contrast agents: as bright as metal in places, but anatomy that must stay."""

from __future__ import annotations

import numpy as np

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
    phases, depth = chance.uniform(0, 7, 4).astype(np.float32), chance.uniform(0.05, 0.28)
    softness, fading = chance.uniform(0.05, 0.45), chance.uniform(0, 1.1) / shape.radius
    rates, pinch = 1 / chance.uniform(1.5, 9, 2).astype(np.float32), chance.uniform(0, 0.45)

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
    """Veins of undiluted contrast, cut across or along."""
    centre = spot(anatomy, (np.abs(anatomy.hu) < 150).astype(np.float32), chance)
    implants = []
    for number in range(chance.pick({1: 1, 2: 1, 4: 1, 6: 0.5})):
        radius = chance.scale(2.5, 10) if number == 0 else chance.scale(0.8, 6)
        vein = shapes.blob(radius, chance)
        if chance.happens(0.6):
            length = chance.uniform(15, 80)
            vein = shapes.wire(length, 1.5 * radius, chance, taper=True)
            if chance.happens(0.4):
                vein = vein | shapes.wire(0.7 * length, radius, chance, taper=True).moved(0, 1.2 * radius)
        peak = chance.uniform(0.6, 1.35) if number == 0 else chance.uniform(0.3, 1.2)
        place = centre + chance.normal(0, chance.scale(5, 40), 2) * (number > 0)
        implants.append(Implant(_uneven(vein, peak, chance), place, chance.uniform(0, 7), "iodine"))
    return implants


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
