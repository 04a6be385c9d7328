"""Teeth, which the clean scans hardly show, and dental work."""

from __future__ import annotations

import numpy as np

from training.simulator import shapes
from training.simulator.anatomy import Anatomy, paint
from training.simulator.chance import Chance
from training.simulator.scenes.placing import (
    DENTAL,
    Implant,
    midline_of,
)
from training.simulator.shapes import disc, oval


def teeth(anatomy: Anatomy, chance: Chance) -> list[Implant]:
    """The same arch with no dental work."""
    dental(anatomy, chance)
    return []


def dental(anatomy: Anatomy, chance: Chance) -> list[Implant]:
    """An arch of synthetic teeth with enamel, some of them filled, crowned, bridged or replaced."""
    y, x = anatomy.grid()
    middle = midline_of(anatomy)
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
    # Molars are treated most often, and side by side they give the streaks that saturate.
    odds = np.array([along for _, _, along, _ in places]) ** chance.uniform(0, 6)
    count = int(chance.uniform(4, 11) if chance.happens(0.45) else chance.scale(1, 5))
    treated = chance.choice(len(places), count, replace=False, p=odds / odds.sum())
    metal, dentine, enamel = chance.pick(DENTAL), chance.uniform(1100, 1800), chance.uniform(1800, 3300)
    crowns, values, implants = np.zeros_like(anatomy.hu), np.zeros_like(anatomy.hu), []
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
            crowns[box], values[box] = np.maximum(crowns[box], inside), np.where(inside, hu, values[box])
        if number in treated:
            crown = oval(along * 1.05, across * 1.05, squareness)
            work = {
                "filling": shapes.blob(along * chance.uniform(0.3, 0.7), chance).moved(*chance.normal(0, 0.7, 2)),
                "crown": shapes.shell(along * 1.05, across * 1.05, chance.uniform(0.4, 1.6), squareness),
                "solid": crown,
                "post": disc(chance.uniform(0.8, 2.4)),
            }[chance.pick({"post": 3, "solid": 1} if roots else {"filling": 4, "crown": 3, "solid": 3})]
            implants.append(Implant(work, centre, angle, metal if chance.happens(0.8) else chance.pick(DENTAL)))
    paint(anatomy, crowns, values)
    return implants
