"""Where implants go and what they look like, one kind of scene at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from training.simulator import shapes
from training.simulator.anatomy import Anatomy, paint
from training.simulator.chance import Chance
from training.simulator.shapes import Shape, disc, oval

ORTHOPAEDIC = {"titanium": 5.0, "steel": 2.5, "cobalt-chrome": 2.5}
DENTAL = {"amalgam": 3.0, "gold": 1.5, "cobalt-chrome": 2.0, "titanium": 2.5, "zirconia": 1.0}
SMALL_PARTS = {"titanium": 3.0, "steel": 3.0, "gold": 1.0, "tantalum": 1.0}


@dataclass(frozen=True)
class Implant:
    shape: Shape
    centre: np.ndarray
    """y and x, in mm from the slice's centre."""
    angle: float
    material: str

    def share(self, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """How much of each position it fills."""
        y, x = y - np.float32(self.centre[0]), x - np.float32(self.centre[1])
        cos, sin = np.float32(np.cos(self.angle)), np.float32(np.sin(self.angle))
        return self.shape.inside(x * cos + y * sin, y * cos - x * sin)


def _spot(anatomy: Anatomy, weights: np.ndarray, chance: Chance) -> np.ndarray:
    y, x = anatomy.grid()
    central = np.hypot(y, x) < 0.44 * len(anatomy.hu) * anatomy.pixel_mm
    row, column = np.unravel_index(chance.index((weights + 1e-9) * central), central.shape)
    return np.array([y[row, 0], x[0, column]]) + chance.uniform(-0.5, 0.5, 2) * anatomy.pixel_mm


def _bone(anatomy: Anatomy, extent_mm: float = 6.0) -> np.ndarray:
    """High in and beside thick bone, and above zero everywhere in the body."""
    size = max(1, round(extent_mm / anatomy.pixel_mm))
    return ndimage.uniform_filter((anatomy.hu > 200).astype(np.float32), size) ** 2 + 1e-3 * (anatomy.hu > -200)


def _midline(anatomy: Anatomy) -> float:
    weights = (anatomy.hu > -500).sum(0) + 1e-6
    return float(np.average(anatomy.grid()[1][0], weights=weights))


def _direction(angle: float) -> np.ndarray:
    return np.array([np.sin(angle), np.cos(angle)])


def spine(anatomy: Anatomy, chance: Chance) -> list[Implant]:
    """Pedicle screws with their heads, rods, a cross-link or a cage."""
    near_midline = np.exp(-0.5 * ((anatomy.grid()[1] - _midline(anatomy)) / 20) ** 2)
    vertebra = _spot(anatomy, _bone(anatomy, 20) * near_midline, chance)
    metal, size = chance.pick(ORTHOPAEDIC), chance.uniform(0.65, 1.15)
    rod_metal = metal if chance.happens(0.6) else chance.pick(ORTHOPAEDIC)
    level = chance.pick({"screws": 5, "rods": 3, "heads": 2})
    half_gap, back = chance.uniform(10, 26) * size, chance.uniform(5, 35) * size
    implants = []
    for side in (-1, 1) if chance.happens(0.85) else (chance.choice([-1, 1]),):
        head = vertebra + np.array([back, side * half_gap]) + chance.normal(0, 2, 2)
        angle = -np.pi / 2 - side * chance.uniform(0, 0.45)
        part = level if chance.happens(0.8) else "rods"
        if part == "screws":
            length = chance.uniform(15, 50) * size
            shape = shapes.screw(length, chance.uniform(4, 7.5) * size, chance)
            if chance.happens(0.7):
                shape = shape | shapes.tulip(6 * size, chance).moved(-length / 2 - 4 * size)
            implants.append(Implant(shape, head + _direction(angle) * (length / 2 + 4 * size), angle, metal))
        elif part == "heads":
            implants.append(Implant(shapes.tulip(chance.uniform(4.5, 8) * size, chance), head, angle, metal))
        else:
            radius = chance.uniform(1.7, 3.5)
            implants.append(Implant(oval(radius * chance.uniform(1, 1.4), radius), head, angle, rod_metal))
    if chance.happens(0.12):
        link = oval(half_gap, chance.uniform(1.5, 3.5), 5)
        implants.append(Implant(link, vertebra + np.array([back, 0]), chance.normal(0, 0.08), metal))
    if chance.happens(0.12):
        radius = chance.uniform(6, 13)
        cage = oval(radius, 0.7 * radius, 3) - oval(radius - 2, 0.7 * radius - 2, 3)
        implants.append(Implant(cage, vertebra - np.array([10, 0]), chance.uniform(0, np.pi), "titanium"))
    return implants


def hip(anatomy: Anatomy, chance: Chance) -> list[Implant]:
    """A stem in its cortex, or a head in its cup, on one side or both."""
    midline = _midline(anatomy)
    lateral = np.clip(np.abs(anatomy.grid()[1] - midline) / 70, 0.05, 1) ** 2
    first = _spot(anatomy, _bone(anatomy, 25) * lateral, chance)
    centres = [first]
    if abs(first[1] - midline) > 35 and chance.happens(0.5):
        centres.append(np.array([first[0], 2 * midline - first[1]]) + chance.normal(0, 5, 2))
    level = chance.pick({"stem": 5, "head": 4, "cup": 1})
    metal = chance.pick(ORTHOPAEDIC)
    implants = []
    for centre in centres:
        angle = chance.uniform(0, 2 * np.pi)
        if level == "stem":
            across = chance.uniform(3.5, 9)
            along = across * chance.scale(1, 2.4)
            implants.append(Implant(oval(along, across, chance.uniform(2, 4)), centre, angle, metal))
            if chance.happens(0.5):
                _grow_cortex(anatomy, centre, angle, along, across, chance)
            continue
        radius = chance.uniform(8, 19)
        if level == "head":
            head = disc(radius) - disc(0.4 * radius).moved(0.2 * radius) if chance.happens(0.25) else disc(radius)
            if chance.happens(0.3):
                head = head | oval(18, 6, 4).moved(-radius - 8)
            implants.append(Implant(head, centre, angle, chance.pick(ORTHOPAEDIC | {"zirconia": 1.0})))
        if level == "cup" or chance.happens(0.7):
            outer, thickness = radius + chance.uniform(6, 12), chance.uniform(2, 5)
            opening = chance.uniform(1.3, 3.6)
            liner = Implant(shapes.arc(outer, outer, opening), centre, angle, "")
            paint(anatomy, liner.share(*anatomy.grid()), chance.uniform(-90, 30))
            implants.append(Implant(shapes.arc(outer, thickness, opening), centre, angle, metal))
    return implants


def _grow_cortex(
    anatomy: Anatomy, centre: np.ndarray, angle: float, along: float, across: float, chance: Chance
) -> None:
    """Stems sit in a tube of dense bone, which few of the clean slices show."""
    gap, wall = chance.uniform(0, 5), chance.uniform(2, 8)
    inner = oval(along + gap * chance.random(), across + gap).moved(*chance.normal(0, 0.3 * gap + 0.01, 2))
    outer = oval(along + gap + wall * chance.uniform(0.6, 1.2), across + gap + wall).moved(*chance.normal(0, 0.7, 2))
    for shape, hu in ((outer, chance.uniform(800, 1900)), (inner, chance.uniform(-50, 500))):
        paint(anatomy, Implant(shape, centre, angle, "").share(*anatomy.grid()), hu)


def dental(anatomy: Anatomy, chance: Chance) -> list[Implant]:
    """An arch of synthetic teeth with enamel, some of them filled, crowned, bridged or replaced."""
    y, x = anatomy.grid()
    middle = _midline(anatomy)
    tissue = (anatomy.hu > -300)[:, np.abs(x[0] - middle) < 15].mean(1) > 0.7
    front = float(y[tissue.argmax(), 0]) + chance.uniform(8, 22)
    size, width, depth = chance.uniform(0.85, 1.2), chance.uniform(21, 30), chance.uniform(40, 55)
    turns = np.linspace(-1.5, 1.5, 400)
    curve = np.stack([front + depth * size * (1 - np.cos(turns)), middle + width * size * np.sin(turns)], 1)
    travelled = np.concatenate([[0], np.cumsum(np.hypot(*np.diff(curve, axis=0).T))])
    off_arch = np.full(anatomy.hu.shape, np.inf, np.float32)
    for point in curve[::8].astype(np.float32):
        np.minimum(off_arch, (y - point[0]) ** 2 + (x - point[1]) ** 2, out=off_arch)
    mouth = Implant(oval(width * size, depth * size), np.array([front + depth * size, middle]), 0, "").share(y, x)
    paint(anatomy, (mouth & (y < front + depth * size * 1.1)) | (off_arch < 11**2), chance.uniform(30, 80))
    if chance.happens(0.4):
        pocket = Implant(
            shapes.blob(chance.uniform(3, 11), chance), curve[chance.integers(400)] + chance.normal(0, 8, 2), 0, ""
        )
        paint(anatomy, pocket.share(y, x), -1000)
    roots = chance.happens(0.35)
    if roots:
        paint(anatomy, off_arch < (6.5 * size) ** 2, chance.uniform(900, 1600))
        paint(anatomy, off_arch < (5 * size) ** 2, chance.uniform(250, 700))

    places = []
    for side in (-1, 1):
        along = 0.0
        for length, breadth in ((6.5, 5.5), (6, 5.5), (7.5, 7.5), (7, 8.5), (7, 9), (10.5, 10.5), (10, 10.5)):
            index = min(398, np.searchsorted(travelled, travelled[-1] / 2 + side * (along + length / 2) * size))
            along += length
            step = curve[index + 1] - curve[index]
            places.append((curve[index], float(np.arctan2(*step)), length * size / 2, breadth * size / 2))
    treated = chance.choice(len(places), min(10, int(chance.scale(1, 11))), replace=False)
    metal, dentine, enamel = chance.pick(DENTAL), chance.uniform(1100, 1800), chance.uniform(1800, 3000)
    teeth, values, implants = np.zeros_like(anatomy.hu), np.zeros_like(anatomy.hu), []
    for number, (centre, angle, along, across) in enumerate(places):
        if number not in treated and chance.happens(0.08):
            continue
        fill, squareness = chance.uniform(0.6, 0.8) if roots else chance.uniform(0.85, 1.03), chance.uniform(2, 3)
        along, across = along * fill, across * fill
        layers = (
            (1.0, dentine if roots else enamel),
            (chance.uniform(0.4, 0.8), dentine),
            (chance.uniform(0.01, 0.3), 300),
        )
        rows, columns = np.abs(y[:, 0] - centre[0]) < 10, np.abs(x[0] - centre[1]) < 10
        box = np.ix_(rows, columns)
        for scale, hu in layers:
            inside = Implant(oval(along * scale, across * scale, squareness), centre, angle, "").share(
                y[rows], x[:, columns]
            )
            teeth[box], values[box] = np.maximum(teeth[box], inside), np.where(inside, hu, values[box])
        if number in treated:
            crown = oval(along * 1.05, across * 1.05, squareness)
            work = {
                "filling": shapes.blob(along * chance.uniform(0.3, 0.7), chance).moved(*chance.normal(0, 0.7, 2)),
                "crown": crown - oval(along * 0.7, across * 0.7, squareness),
                "solid": crown,
                "post": disc(chance.uniform(0.8, 2.4)),
            }[chance.pick({"post": 3, "solid": 1} if roots else {"filling": 4, "crown": 2, "solid": 3})]
            implants.append(Implant(work, centre, angle, metal if chance.happens(0.8) else chance.pick(DENTAL)))
    paint(anatomy, teeth, values)
    return implants


def blobs(anatomy: Anatomy, chance: Chance) -> list[Implant]:
    """Shapes of no particular kind, so that the networks do not rely on knowing the hardware."""
    weights = _bone(anatomy) if chance.happens(0.6) else (anatomy.hu > -300).astype(np.float32)
    metal, largest = chance.pick(ORTHOPAEDIC | {"titanium": 7.0, "amalgam": 0.5}), chance.scale(2.5, 17)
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
        centre = implants[0].centre + chance.normal(0, 20, 2) if beside else _spot(anatomy, weights, chance)
        implants.append(Implant(shape, centre, chance.uniform(0, 2 * np.pi), metal))
    return implants


def plate(anatomy: Anatomy, chance: Chance) -> list[Implant]:
    """A curved plate, often with a screw through it."""
    centre, angle, metal = (
        _spot(anatomy, _bone(anatomy), chance),
        chance.uniform(0, 2 * np.pi),
        chance.pick(ORTHOPAEDIC),
    )
    radius = chance.uniform(10, 24)
    shape = shapes.arc(radius, chance.uniform(1.5, 5), chance.uniform(0.3, 0.9))
    if chance.happens(0.6):
        length = chance.uniform(14, 2 * radius + 5)
        shape = shape | shapes.screw(length, chance.uniform(2.5, 5), chance).moved(radius - length / 2)
    return [Implant(shape, centre, angle, metal)]


def clips(anatomy: Anatomy, chance: Chance) -> list[Implant]:
    """Clips, wires, leads and seeds."""
    centre, metal = _spot(anatomy, (anatomy.hu > -300).astype(np.float32), chance), chance.pick(SMALL_PARTS)
    spread = chance.scale(4, 40)
    implants = []
    for number in range(int(chance.scale(1, 9))):
        across = chance.scale(0.4, 2.2)
        shape = oval(across * chance.scale(1, 5), across, chance.uniform(2, 6))
        if chance.happens(0.15):
            shape = shapes.arc(chance.uniform(5, 16), chance.uniform(0.7, 1.5), chance.uniform(0.5, 3.2))
        implants.append(
            Implant(shape, centre + chance.normal(0, spread, 2) * (number > 0), chance.uniform(0, 7), metal)
        )
    return implants


def skin(anatomy: Anatomy, chance: Chance) -> list[Implant]:
    """Ports and pacemakers under the skin; jewellery, zips and electrodes on or beyond it."""
    nearby = ndimage.uniform_filter((anatomy.hu > -500).astype(np.float32), round(40 / anatomy.pixel_mm))
    implants = []
    for _ in range(chance.pick({1: 3, 2: 2, 4: 1})):
        radius = chance.scale(1.5, 14)
        shape = (
            oval(radius, radius * chance.uniform(0.25, 1), 3) if chance.happens(0.6) else shapes.blob(radius, chance)
        )
        if radius > 5 and chance.happens(0.5):
            shape = shape - oval(0.7 * radius, 0.3 * radius, 3).moved(0, 0.15 * radius)
        centre = _spot(anatomy, ((nearby > 0.05) & (nearby < 0.75)).astype(np.float32), chance)
        implants.append(Implant(shape, centre, chance.uniform(0, 7), chance.pick(ORTHOPAEDIC | {"gold": 0.7})))
    return implants


def iodine(anatomy: Anatomy, chance: Chance) -> list[Implant]:
    """Veins of undiluted contrast: as bright as metal in places, but anatomy that must stay."""
    centre = _spot(anatomy, (np.abs(anatomy.hu) < 150).astype(np.float32), chance)
    implants = []
    for number in range(chance.pick({1: 1, 2: 1, 4: 1})):
        radius = chance.scale(4, 11) if number == 0 else chance.scale(1.5, 9)
        vein = shapes.blob(radius, chance) | oval(radius * chance.uniform(1, 4), 0.6 * radius)
        peak, layering = (1.0 if number == 0 else chance.uniform(0.2, 1)), chance.normal(0, 0.7, 2) / radius

        def mixed(
            u: np.ndarray, v: np.ndarray, vein: Shape = vein, peak: float = peak, slope: np.ndarray = layering
        ) -> np.ndarray:
            return vein.inside(u, v) * peak * np.clip(0.8 + slope[0] * u / 2 + slope[1] * v, 0.15, 1)

        place = centre + chance.normal(0, 25, 2) * (number > 0)
        implants.append(Implant(Shape(vein.radius, mixed), place, chance.uniform(0, 7), "iodine"))
    return implants


SCENES: dict[str, Callable[[Anatomy, Chance], list[Implant]]] = {
    scene.__name__: scene for scene in (spine, hip, dental, blobs, plate, clips, skin, iodine)
}
