"""A case's twin has the same artifacts and more findings. Between the two, a correction should differ by just those."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from training.simulator.anatomy import Anatomy
from training.simulator.chance import Chance
from training.simulator.findings import add_findings
from training.simulator.slices import Pair

CROPS_PER_TWIN = 5  # A batch ends with the twins of its first crops, one for this many.
_MORE_LESIONS = 24
_PIXEL_MM = (0.4, 1.0)  # Stored cases have no pixel size.


def twin_of(pair: Pair, chance: Chance) -> Pair:
    pixel_mm = chance.uniform(*_PIXEL_MM)
    anatomy = Anatomy(pair.clean.copy(), pixel_mm, pair.clean, pixel_mm, pair.field)
    add_findings(anatomy, pair.metal, chance, _MORE_LESIONS)
    added = np.where(pair.field & ~pair.metal, anatomy.hu - pair.clean, 0)
    # Where the file saturates, a finding cannot be seen, and so cannot be kept.
    low, high = pair.corrupted.min(), pair.corrupted.max()
    seen = np.where(
        (pair.corrupted > low) & (pair.corrupted < high), (pair.corrupted + added).clip(low, high), pair.corrupted
    )
    return replace(pair, corrupted=seen, clean=pair.clean + (seen - pair.corrupted))
