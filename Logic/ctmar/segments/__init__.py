"""Metal and bone as labels (`bone.segment`) and as surfaces (`surfaces.surfaces`), and regions of interest.

This file holds only what a segment is called, so that it loads without scipy.
"""

from typing import NamedTuple

BONE_HU = 200.0
"""The default threshold for bone."""


class Segment(NamedTuple):
    value: int
    name: str
    colour: tuple[float, float, float]

    @property
    def model_name(self) -> str:
        return f"{self.name.lower()}.stl"


METAL = Segment(1, "Metal", (0.2, 0.6, 1.0))
BONE = Segment(2, "Bone", (0.95, 0.84, 0.57))
SEGMENTS = (METAL, BONE)
