"""Metal and bone as labels (`bone.segment`) and as surfaces (`surfaces.surfaces`), and regions of interest.

This file holds only names and defaults, so that it loads without scipy.
"""

from typing import NamedTuple

from ctmar.errors import MarError

BONE_HU = 200.0
"""The default threshold for bone."""
_HIGHEST_THRESHOLD_HU = 3000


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
UNCERTAIN = Segment(3, "Uncertain", (0.9, 0.25, 0.2))
"""It overlaps the others, so only DICOM SEG holds it."""


def check_threshold(bone_threshold: float) -> None:
    if not 0 < bone_threshold < _HIGHEST_THRESHOLD_HU:
        raise MarError(f"The bone threshold is {bone_threshold:g} HU. Give one between 0 and {_HIGHEST_THRESHOLD_HU}.")
