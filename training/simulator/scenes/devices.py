"""Devices in soft tissue and on the skin, and shapes of no particular kind."""

from __future__ import annotations

import numpy as np

from training.simulator import shapes
from training.simulator.anatomy import Anatomy, paint
from training.simulator.chance import Chance
from training.simulator.scenes.placing import (
    ORTHOPAEDIC,
    SMALL_PARTS,
    Implant,
    direction,
    near_bone,
    near_skin,
    spot,
)
from training.simulator.shapes import disc, oval


def blobs(anatomy: Anatomy, chance: Chance) -> list[Implant]:
    """Shapes of no particular kind, so that the networks do not rely on knowing the hardware."""
    weights = near_bone(anatomy) if chance.happens(0.6) else (anatomy.hu > -300).astype(np.float32)
    metal, largest = chance.pick(ORTHOPAEDIC | {"titanium": 7.0, "amalgam": 0.6, "gold": 0.4}), chance.scale(2.5, 17)
    implants: list[Implant] = []
    for _ in range(chance.pick({1: 3, 2: 4, 3: 2, 4: 1, 6: 0.7})):
        radius = largest * chance.scale(0.3 if chance.happens(0.5) else 0.9, 1)
        kind = chance.pick({"blob": 4, "disc": 3, "screw": 1.5, "ring": 0.7})
        shape = {
            "blob": shapes.blob(radius, chance),
            "disc": oval(radius, radius * chance.uniform(0.7, 1)),
            "screw": shapes.screw(chance.uniform(15, 70), chance.uniform(3, 11), chance),
            "ring": disc(radius) - disc(radius * chance.uniform(0.3, 0.8)),
        }[kind]
        beside = implants and chance.happens(0.4)
        centre = implants[0].centre + chance.normal(0, 20, 2) if beside else spot(anatomy, weights, chance)
        implants.append(Implant(shape, centre, chance.uniform(0, 2 * np.pi), metal))
    return implants


def clips(anatomy: Anatomy, chance: Chance) -> list[Implant]:
    """Clips, seeds, electrodes, coils, and leads that cross the slice."""
    centre, metal = spot(anatomy, (anatomy.hu > -300).astype(np.float32), chance), chance.pick(SMALL_PARTS)
    spread = chance.scale(4, 40)
    implants = []
    for number in range(int(chance.scale(1, 9))):
        across = chance.scale(0.3, 2.2)
        shape = oval(across * (chance.scale(1, 5) if chance.happens(0.6) else 1), across, chance.uniform(2, 6))
        if chance.happens(0.06):
            shape = shapes.perforated(shapes.blob(chance.uniform(2, 6), chance), chance)
        implants.append(
            Implant(shape, centre + chance.normal(0, spread, 2) * (number > 0), chance.uniform(0, 7), metal)
        )
    return implants


def skin(anatomy: Anatomy, chance: Chance) -> list[Implant]:
    """Pacemakers under the skin; jewellery, zips and electrodes on or beyond it."""
    places = near_skin(anatomy)
    implants = []
    for _ in range(chance.pick({1: 3, 2: 2, 4: 1})):
        radius = chance.scale(1.5, 14)
        shape = (
            oval(radius, radius * chance.uniform(0.25, 1), 3) if chance.happens(0.6) else shapes.blob(radius, chance)
        )
        if radius > 5 and chance.happens(0.5):
            shape = shape - oval(0.7 * radius, 0.3 * radius, 3).moved(0, 0.15 * radius)
        centre = spot(anatomy, places, chance)
        implants.append(Implant(shape, centre, chance.uniform(0, 7), chance.pick(ORTHOPAEDIC | {"gold": 0.7})))
    return implants


def wires(anatomy: Anatomy, chance: Chance) -> list[Implant]:
    """Leads, catheters, sternal and cerclage loops and stents, lying in the slice."""
    metal, implants = chance.pick({"steel": 5.0, "titanium": 2.5, "cobalt-chrome": 1.5, "platinum": 0.7}), []
    for _ in range(chance.pick({1: 5, 2: 3, 3: 1})):
        width, kind = chance.scale(0.4, 2.4), chance.pick({"lead": 4, "loop": 4, "stent": 1})
        if kind == "lead":
            shape = shapes.wire(chance.uniform(15, 110), width, chance)
        elif kind == "loop":
            along = chance.uniform(7, 20)
            shape = shapes.shell(along, along * chance.uniform(0.3, 1), width, chance.uniform(2, 4))
            shape = shape - disc(along * chance.random()).moved(along) if chance.happens(0.35) else shape
        else:
            radius = chance.scale(2.5, 16)
            shape = shapes.perforated(shapes.shell(radius * chance.uniform(1, 1.5), radius, min(width, 0.9)), chance)
        places = near_bone(anatomy) if kind == "loop" else (anatomy.hu > -300).astype(np.float32)
        implants.append(Implant(shape, spot(anatomy, places, chance), chance.uniform(0, 7), metal))
    return implants


def port(anatomy: Anatomy, chance: Chance) -> list[Implant]:
    """A thin metal wall around a reservoir or a device, often with a flange, a second wall or a catheter."""
    along = chance.uniform(7, 22)
    across, squareness = along * chance.uniform(0.3, 0.9), chance.uniform(2, 7)
    wall = min(chance.scale(0.4, 3), 0.6 * across)
    centre, angle = spot(anatomy, near_skin(anatomy), chance), chance.uniform(0, 7)
    inside = Implant(oval(along, across, squareness), centre, angle, "")
    paint(anatomy, inside.share(*anatomy.grid()), chance.uniform(-50, 300) if chance.happens(0.8) else 900)
    shape = shapes.shell(along, across, wall, squareness)
    if chance.happens(0.35):
        shape = shape | shapes.bar(2 * along + chance.uniform(0, 10), chance.uniform(0.6, 2.5)).moved(0, across - wall)
    if chance.happens(0.3):
        for side in (-1, 1):
            rib = oval(chance.uniform(0.4, 2.5), 0.9 * across, 5)
            shape = shape | rib.moved(side * along * chance.uniform(0.45, 0.8))
    if chance.happens(0.2):
        shape = shape - oval(0.5 * along, 0.5 * across, 5).moved(0, -across)
    if chance.happens(0.25):
        length = chance.uniform(8, 35)
        shape = shape | shapes.wire(length, chance.uniform(0.7, 2), chance).moved(along + length / 2)
    return [Implant(shape, centre, angle, chance.pick({"titanium": 4.0, "steel": 1.0}))]


def outside(anatomy: Anatomy, chance: Chance) -> list[Implant]:
    """Metal on or past the edge of the field of view."""
    radius = chance.scale(2, 14)
    distance = len(anatomy.hu) * anatomy.pixel_mm * chance.uniform(0.47, 0.7)
    shape = oval(radius * chance.scale(1, 2.5), radius, chance.uniform(2, 4))
    return [Implant(shape, direction(chance.uniform(0, 7)) * distance, chance.uniform(0, 7), chance.pick(ORTHOPAEDIC))]
