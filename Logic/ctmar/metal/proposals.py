"""Places that are bright enough to hold metal. A threshold cannot say more than that."""

from __future__ import annotations

import numpy as np
from scipy import ndimage

from ctmar.volume.field import Box

PROPOSED_HU = 1900  # Just under the lowest value at which scanners saturate.
FAINT_HU = 1200  # Beside an implant that has been found, metal may be as faint as this.
_SURE_TO_LOOK_HU = 2500
_CELL = 16
_MARGIN_CELLS = 2


def proposed_slices(peaks: np.ndarray) -> list[int]:
    """Cortical bone often passes `PROPOSED_HU`, so that is enough only in a scan with nothing much brighter."""
    level = np.clip(0.95 * float(peaks.max()), PROPOSED_HU, _SURE_TO_LOOK_HU)
    return np.flatnonzero(peaks >= level).tolist()


def boxes_around(places: np.ndarray) -> list[Box]:
    """Boxes that hold every true pixel of a slice with a margin. They do not overlap."""
    cells = np.zeros([-(-length // _CELL) for length in places.shape], bool)
    rows, columns = np.divmod(np.flatnonzero(places), places.shape[1])
    cells[rows // _CELL, columns // _CELL] = True
    cells = ndimage.maximum_filter(cells, 2 * _MARGIN_CELLS + 1)
    while True:
        boxes, covered = ndimage.find_objects(ndimage.label(cells)[0]), np.count_nonzero(cells)
        for box in boxes:
            cells[box] = True
        if np.count_nonzero(cells) == covered:
            return [(_pixels(y, places.shape[0]), _pixels(x, places.shape[1])) for y, x in boxes]


def _pixels(cells: slice, length: int) -> slice:
    return slice(cells.start * _CELL, min(cells.stop * _CELL, length))
