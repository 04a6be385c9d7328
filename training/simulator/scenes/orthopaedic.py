"""Hardware in and on bone."""

from __future__ import annotations

import numpy as np

from training.simulator import shapes
from training.simulator.anatomy import Anatomy, paint
from training.simulator.chance import Chance
from training.simulator.scenes.placing import (
    ORTHOPAEDIC,
    Implant,
    direction,
    midline_of,
    near_bone,
    spot,
)
from training.simulator.shapes import disc, oval


def spine(anatomy: Anatomy, chance: Chance) -> list[Implant]:
    """Pedicle screws with their heads, rods, a cross-link or a cage."""
    near_midline = np.exp(-0.5 * ((anatomy.grid()[1] - midline_of(anatomy)) / 20) ** 2)
    vertebra = spot(anatomy, near_bone(anatomy, 20) * near_midline, chance)
    metal, size = chance.pick(ORTHOPAEDIC), chance.uniform(0.65, 1.15)
    rod_metal = metal if chance.happens(0.6) else chance.pick(ORTHOPAEDIC)
    level = chance.pick({"screws": 5, "rods": 3, "heads": 3.5})
    tips = level != "screws" and chance.happens(0.4)
    half_gap, back = chance.uniform(10, 26) * size, chance.uniform(5, 35) * size
    implants = []
    for side in (-1, 1) if chance.happens(0.85) else (chance.choice([-1, 1]),):
        head = vertebra + np.array([back, side * half_gap]) + chance.normal(0, 2, 2)
        angle = -np.pi / 2 - side * chance.uniform(0, 0.45)
        part = level if chance.happens(0.8) else "rods"
        if part == "screws":
            length = chance.uniform(15, 60) * size
            shape = shapes.screw(length, chance.uniform(4, 7.5) * size, chance)
            if chance.happens(0.7):
                shape = shape | shapes.tulip(6 * size, chance).moved(-length / 2 - 4 * size)
            if chance.happens(0.3):
                implants.append(Implant(disc(chance.uniform(2, 3.2)), head - direction(angle) * 4, angle, rod_metal))
            implants.append(Implant(shape, head + direction(angle) * (length / 2 + 4 * size), angle, metal))
        elif part == "heads":
            implants += _head_on_rod(head, angle, chance.uniform(4.5, 8) * size, metal, rod_metal, chance)
        else:
            radius = chance.uniform(1.7, 3.5)
            implants.append(Implant(oval(radius * chance.uniform(1, 1.4), radius), head, angle, rod_metal))
        if tips and part != "screws":
            tip = shapes.slanted(chance.uniform(10, 40) * size, chance.uniform(3, 7.5) * size, chance)
            implants.append(Implant(tip, head + direction(angle) * (tip.radius + chance.uniform(6, 40)), angle, metal))
    if chance.happens(0.12):
        link = oval(half_gap, chance.uniform(1.5, 3.5), 5)
        implants.append(Implant(link, vertebra + np.array([back, 0]), chance.normal(0, 0.08), metal))
    if chance.happens(0.15):
        radius = chance.uniform(6, 13)
        cage = shapes.shell(radius, 0.7 * radius, chance.uniform(0.8, 2.5), 3)
        cage = shapes.perforated(cage, chance) if chance.happens(0.4) else cage
        implants.append(Implant(cage, vertebra - np.array([10, 0]), chance.uniform(0, np.pi), "titanium"))
    return implants


def _head_on_rod(
    centre: np.ndarray, angle: float, size: float, metal: str, rod_metal: str, chance: Chance
) -> list[Implant]:
    """Parts that nearly touch and differ in brightness: a screw's head, the rod through it, and a hook's blade."""
    head, parts = shapes.tulip(size, chance), []
    if chance.happens(0.5):
        radius, back = size * chance.uniform(0.35, 0.55), size * chance.uniform(-0.4, 0.1)
        head = head - disc(radius + chance.uniform(0, 0.5)).moved(back)
        parts.append(Implant(disc(radius).moved(back), centre, angle, rod_metal))
    if chance.happens(0.35):
        length = size * chance.uniform(0.5, 1.3)
        blade = oval(length, size * chance.uniform(0.4, 1), 4).moved(size + 0.9 * length) - head
        # A hook is curved, so the slice may hold only a part of its thickness.
        blade = shapes.thinned(blade, chance) if chance.happens(0.5) else blade
        parts.append(Implant(blade, centre, angle, metal))
    return [Implant(head, centre, angle, metal), *parts]


def hip(anatomy: Anatomy, chance: Chance) -> list[Implant]:
    """A stem in its cortex, or a head in its cup, on one side or both."""
    midline = midline_of(anatomy)
    lateral = np.clip(np.abs(anatomy.grid()[1] - midline) / 70, 0.05, 1) ** 2
    first = spot(anatomy, near_bone(anatomy, 25) * lateral, chance)
    centres = [first]
    if abs(first[1] - midline) > 35 and chance.happens(0.5):
        centres.append(np.array([first[0], 2 * midline - first[1]]) + chance.normal(0, 5, 2))
    level = chance.pick({"stem": 4, "head": 5, "cup": 1})
    metal = chance.pick(ORTHOPAEDIC)
    cup_metal = metal if chance.happens(0.4) else "titanium"
    implants = []
    for centre in centres:
        angle = chance.uniform(0, 2 * np.pi)
        if level == "stem":
            across = chance.uniform(3.5, 9)
            along = across * chance.scale(1, 2.4)
            implants.append(Implant(oval(along, across, chance.uniform(2, 4)), centre, angle, metal))
            if chance.happens(0.6):
                _grow_cortex(anatomy, centre, angle, along, across, chance)
            continue
        radius = chance.uniform(8, 19)
        if level == "head":
            head = disc(radius) - disc(0.4 * radius).moved(0.2 * radius) if chance.happens(0.25) else disc(radius)
            if chance.happens(0.3):
                head = head | oval(18, 6, 4).moved(-radius - 8)
            implants.append(Implant(head, centre, angle, chance.pick(ORTHOPAEDIC | {"zirconia": 1.0})))
        if level == "cup" or chance.happens(0.7):
            outer, thickness = radius + chance.uniform(3, 13), chance.scale(1, 7)
            thickness = min(thickness, outer - radius - 1)
            opening = chance.uniform(1.3, 3.6)
            liner = Implant(shapes.arc(outer, outer, opening), centre, angle, "")
            paint(anatomy, liner.share(*anatomy.grid()), chance.uniform(-90, 30))
            implants.append(Implant(shapes.arc(outer, thickness, opening), centre, angle, cup_metal))
    return implants


def _grow_cortex(
    anatomy: Anatomy, centre: np.ndarray, angle: float, along: float, across: float, chance: Chance
) -> None:
    """Stems sit in a tube of dense bone, which few of the clean slices show."""
    gap, wall = chance.uniform(0, 5), chance.uniform(2, 8)
    inner = oval(along + gap * chance.random(), across + gap).moved(*chance.normal(0, 0.3 * gap + 0.01, 2))
    outer = oval(along + gap + wall * chance.uniform(0.6, 1.2), across + gap + wall).moved(*chance.normal(0, 0.7, 2))
    filling = chance.uniform(900, 1700) if chance.happens(0.25) else chance.uniform(-50, 500)  # Cement, or marrow.
    for shape, hu in ((outer, chance.uniform(800, 1900)), (inner, filling)):
        paint(anatomy, Implant(shape, centre, angle, "").share(*anatomy.grid()), hu)


def plate(anatomy: Anatomy, chance: Chance) -> list[Implant]:
    """A flat or curved plate, often with a screw through it."""
    centre, angle, metal = (
        spot(anatomy, near_bone(anatomy), chance),
        chance.uniform(0, 2 * np.pi),
        chance.pick(ORTHOPAEDIC),
    )
    radius = chance.uniform(10, 24)
    thickness = chance.uniform(1, 5.5)
    shape = shapes.arc(radius, thickness, chance.uniform(0.3, 0.9))
    if chance.happens(0.4):
        shape = oval(thickness / 2, chance.uniform(4, 13), 6).moved(radius - thickness / 2)
    if chance.happens(0.5):
        _grow_cortex(anatomy, centre, angle, 0.5 * (radius - thickness), 0.5 * (radius - thickness), chance)
    if chance.happens(0.5):
        length = chance.uniform(14, 2 * radius + 5)
        shape = shape | shapes.screw(length, chance.uniform(2.5, 5), chance).moved(radius - length / 2)
    return [Implant(shape, centre, angle, metal)]


def pins(anatomy: Anatomy, chance: Chance) -> list[Implant]:
    """Pins, nails and screws that lie in the slice: inside a bone, or reaching out to a fixator or a frame."""
    implants = []
    metal, width = chance.pick({"steel": 5.0, "titanium": 4.0, "cobalt-chrome": 1.0}), chance.scale(1.5, 9)
    outwards = chance.happens(0.55)
    tip, angle = spot(anatomy, near_bone(anatomy), chance), chance.uniform(0, 2 * np.pi)
    for number in range(chance.pick({1: 4, 2: 4, 3: 1, 4: 1})):
        if number and chance.happens(0.4):
            tip, angle = tip + direction(angle + np.pi / 2) * chance.uniform(8, 30), angle + chance.normal(0, 0.15)
        elif number:
            tip, angle = spot(anatomy, near_bone(anatomy), chance), chance.uniform(0, 2 * np.pi)
        if outwards and chance.happens(0.6):
            angle = float(np.arctan2(*-tip)) + chance.normal(0, 0.3)
        if number == 0 and chance.happens(0.3):
            marrow = chance.uniform(3, 10)
            _grow_cortex(
                anatomy, tip - direction(angle) * marrow, angle, marrow, marrow * chance.uniform(0.7, 1), chance
            )
        length = chance.uniform(30, 130)
        shape = shapes.screw(length, width, chance) if chance.happens(0.4) else shapes.bar(length, width)
        if chance.happens(0.12):
            length = chance.uniform(12, 60)
            shape = shapes.slanted(length, width, chance)
        material = metal if chance.happens(0.75) else chance.pick(ORTHOPAEDIC)
        implants.append(Implant(shape, tip - direction(angle) * length / 2, angle, material))
        if outwards and chance.happens(0.45):
            clamp = oval(chance.uniform(3, 9), chance.uniform(3, 9), chance.uniform(2, 5))
            implants.append(Implant(clamp, tip - direction(angle) * length, angle, chance.pick(ORTHOPAEDIC)))
    return implants


def knee(anatomy: Anatomy, chance: Chance) -> list[Implant]:
    """The shield and condyles of a femoral component, or a tibial keel, in cement."""
    centre, angle = spot(anatomy, near_bone(anatomy, 25), chance), chance.normal(-np.pi / 2, 0.5)
    half, thick = chance.uniform(18, 33), chance.uniform(2, 5)
    if chance.happens(0.6):
        condyle = oval(thick, 0.35 * half, 3)
        shape = shapes.arc(half, 1.5 * thick, chance.uniform(0.5, 1.0))
        shape = shape | condyle.moved(-0.8 * half, 0.65 * half) | condyle.moved(-0.8 * half, -0.65 * half)
    else:
        shape = disc(chance.uniform(4, 8)) | oval(0.5 * thick, 0.8 * half, 4)
    if chance.happens(0.5):
        cement = Implant(shapes.blob(0.5 * half, chance), centre, angle, "")
        paint(anatomy, cement.share(*anatomy.grid()), chance.uniform(700, 1800))
    return [Implant(shape, centre, angle, chance.pick({"cobalt-chrome": 3.0, "titanium": 1.0}))]
