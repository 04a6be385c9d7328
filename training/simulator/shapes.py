"""Cross-sections of hardware, as tests on positions in mm. `u` runs along a part and `v` across it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from training.simulator.chance import Chance

Outline = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Shape:
    radius: float
    """Everything lies within this distance of the origin."""
    inside: Outline
    """The share of each position that is filled."""

    def __or__(self, other: Shape) -> Shape:
        return Shape(max(self.radius, other.radius), lambda u, v: self.inside(u, v) | other.inside(u, v))

    def __sub__(self, other: Shape) -> Shape:
        return Shape(self.radius, lambda u, v: self.inside(u, v) & ~other.inside(u, v))

    def moved(self, along: float, across: float = 0.0) -> Shape:
        return Shape(self.radius + float(np.hypot(along, across)), lambda u, v: self.inside(u - along, v - across))


def oval(along: float, across: float, squareness: float = 2.0) -> Shape:
    """A superellipse with these half axes: an ellipse at 2, nearly a rectangle at 6."""
    radius = max(along, across) * (1 if squareness <= 2 else 1.42)
    return Shape(radius, lambda u, v: np.abs(u / along) ** squareness + np.abs(v / across) ** squareness <= 1)


def disc(radius: float) -> Shape:
    return oval(radius, radius)


def arc(radius: float, thickness: float, half_angle: float) -> Shape:
    return Shape(
        radius,
        lambda u, v: (
            (np.abs(np.hypot(u, v) - radius + thickness / 2) <= thickness / 2)
            & (np.abs(np.arctan2(v, u)) <= half_angle)
        ),
    )


def blob(radius: float, chance: Chance) -> Shape:
    orders = np.arange(2, 7)
    sizes, phases = chance.uniform(0, 0.5) * chance.random(5) / (orders - 1), chance.uniform(0, 2 * np.pi, 5)
    stretch = chance.scale(1, 2.5) ** 0.5
    turns = np.linspace(-np.pi, np.pi, 181)
    edge = radius * np.exp((sizes * np.cos(orders * turns[:, None] + phases)).sum(1))

    def inside(u: np.ndarray, v: np.ndarray) -> np.ndarray:
        u, v = u / stretch, v * stretch
        return np.hypot(u, v) <= np.interp(np.arctan2(v, u), turns, edge)

    return Shape(float(edge.max() * stretch), inside)


def screw(length: float, width: float, chance: Chance) -> Shape:
    """A threaded shaft that tapers to its tip at +u, sometimes cannulated."""
    pitch, depth = chance.uniform(1.5, 3), chance.uniform(0, 0.25)
    bore = 0.12 * width if chance.happens(0.2) else 0.0

    def inside(u: np.ndarray, v: np.ndarray) -> np.ndarray:
        thread = 1 - depth * (1 + np.sign(v) * np.sin(2 * np.pi * u / pitch))
        taper = np.sqrt(np.clip((length / 2 - u) / (1.5 * width), 0, 1))
        return (u >= -length / 2) & (np.abs(v) < width / 2 * thread * taper) & (np.abs(v) >= bore)

    return Shape(float(np.hypot(length, width) / 2), inside)


def slanted(length: float, width: float, chance: Chance) -> Shape:
    """A screw or pin that passes through the slice at a shallow angle, and so fades out towards both ends."""
    pitch, depth, steepness = chance.uniform(1.5, 3), chance.uniform(0, 0.2), chance.scale(1, 6)

    def inside(u: np.ndarray, v: np.ndarray) -> np.ndarray:
        thread = 1 + depth * (1 + np.sign(v) * np.sin(2 * np.pi * u / pitch))
        return np.clip(steepness * (1 - (2 * u / length) ** 2 - (2 * v * thread / width) ** 2), 0, 1)

    return Shape(max(length, width) / 2, inside)


def tulip(size: float, chance: Chance) -> Shape:
    """A pedicle screw's head, with or without the rod that fills its slot."""
    head = oval(size * chance.uniform(1, 1.3), size, chance.uniform(2, 5))
    return head if chance.happens(0.6) else head - oval(size, 0.45 * size, 4).moved(-0.8 * size)


def bar(length: float, width: float) -> Shape:
    return Shape(float(np.hypot(length, width) / 2), lambda u, v: (np.abs(u) <= length / 2) & (np.abs(v) <= width / 2))


def shell(along: float, across: float, wall: float, squareness: float = 2.0) -> Shape:
    return oval(along, across, squareness) - oval(max(along - wall, 0.1), max(across - wall, 0.1), squareness)


def wire(length: float, width: float, chance: Chance, taper: bool = False) -> Shape:
    """A gently winding line. With `taper` it narrows to both ends, as a vessel does that leaves the slice."""
    swing, rate, phase = length * chance.uniform(0, 0.15), chance.uniform(2, 7) / length, chance.uniform(0, 7)

    def inside(u: np.ndarray, v: np.ndarray) -> np.ndarray:
        slope = swing * rate * np.cos(rate * u + phase)
        half = width / 2 * (np.sqrt(np.clip(1 - (2 * u / length) ** 2, 0, 1)) if taper else 1)
        return (np.abs(u) <= length / 2) & (np.abs(v - swing * np.sin(rate * u + phase)) < half * np.hypot(1, slope))

    return Shape(float(np.hypot(length / 2, swing + width)), inside)


def thinned(shape: Shape, chance: Chance) -> Shape:
    """Filling less of the slice's thickness in some places than in others."""
    rate, phase, least = chance.uniform(2, 5) / shape.radius, chance.uniform(0, 7), chance.uniform(0.35, 0.7)
    return Shape(shape.radius, lambda u, v: shape.inside(u, v) * np.clip(0.6 + np.sin(rate * u + phase), least, 1))


def perforated(shape: Shape, chance: Chance) -> Shape:
    """A mesh, struts or a packed coil in place of solid metal."""
    rate, level = 2 * np.pi / chance.uniform(2, 6), chance.uniform(-0.5, 0.4)
    return Shape(shape.radius, lambda u, v: shape.inside(u, v) & (np.sin(rate * u) + np.sin(rate * v) > level))
