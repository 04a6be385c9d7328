"""An implant, and where in a slice one may go."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from training.simulator.anatomy import Anatomy
from training.simulator.chance import Chance
from training.simulator.shapes import Shape

ORTHOPAEDIC = {"titanium": 5.0, "steel": 2.5, "cobalt-chrome": 2.5}
DENTAL = {"amalgam": 3.0, "gold": 1.5, "cobalt-chrome": 2.0, "titanium": 2.5, "zirconia": 1.0}
SMALL_PARTS = {"titanium": 3.0, "steel": 3.0, "gold": 1.0, "tantalum": 0.5, "platinum": 1.0}
AGENTS = ("iodine", "barium")


@dataclass(frozen=True)
class Implant:
    shape: Shape
    centre: np.ndarray
    """y and x, in mm from the slice's centre."""
    angle: float
    material: str

    @property
    def is_metal(self) -> bool:
        return self.material not in AGENTS

    def share(self, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """How much of each position it fills."""
        y, x = y - np.float32(self.centre[0]), x - np.float32(self.centre[1])
        cos, sin = np.float32(np.cos(self.angle)), np.float32(np.sin(self.angle))
        return self.shape.inside(x * cos + y * sin, y * cos - x * sin)


def spot(anatomy: Anatomy, weights: np.ndarray, chance: Chance) -> np.ndarray:
    y, x = anatomy.grid()
    central = np.hypot(y, x) < 0.44 * len(anatomy.hu) * anatomy.pixel_mm
    row, column = np.unravel_index(chance.index((weights + 1e-9) * central), central.shape)
    return np.array([y[row, 0], x[0, column]]) + chance.uniform(-0.5, 0.5, 2) * anatomy.pixel_mm


def near_bone(anatomy: Anatomy, extent_mm: float = 6.0) -> np.ndarray:
    """High in and beside thick bone, and above zero everywhere in the body."""
    size = max(1, round(extent_mm / anatomy.pixel_mm))
    return ndimage.uniform_filter((anatomy.hu > 200).astype(np.float32), size) ** 2 + 1e-3 * (anatomy.hu > -200)


def midline_of(anatomy: Anatomy) -> float:
    weights = (anatomy.hu > -500).sum(0) + 1e-6
    return float(np.average(anatomy.grid()[1][0], weights=weights))


def direction(angle: float) -> np.ndarray:
    return np.array([np.sin(angle), np.cos(angle)])


def near_skin(anatomy: Anatomy) -> np.ndarray:
    nearby = ndimage.uniform_filter((anatomy.hu > -500).astype(np.float32), round(40 / anatomy.pixel_mm))
    return ((nearby > 0.05) & (nearby < 0.8)).astype(np.float32)
