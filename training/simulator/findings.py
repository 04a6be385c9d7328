"""What a reader looks for beside an implant. The networks keep it only if they have seen it there."""

from __future__ import annotations

import numpy as np
from scipy import ndimage

from training.simulator import shapes
from training.simulator.anatomy import Anatomy, paint
from training.simulator.chance import Chance
from training.simulator.scenes import Implant

_KINDS = {"gas": 2, "calcification": 2.5, "fracture": 1, "gap": 0.4, "lesion": 9}


def add_findings(anatomy: Anatomy, metal: np.ndarray, chance: Chance, more_lesions: int = 0) -> None:
    """Gas, calcifications, fracture lines and lucent gaps within 10 mm of the metal, and faint lesions anywhere."""
    distance = ndimage.distance_transform_edt(~metal) * anatomy.pixel_mm
    body, (y, x) = anatomy.hu > -300, anatomy.grid()
    near = np.flatnonzero(body & (distance > 1) & (distance < 10))
    if not len(near):
        return
    anywhere = np.flatnonzero(body & (distance < chance.scale(15 + more_lesions, 150)))  # More need more room.
    share, values, faint = np.zeros((3, *metal.shape), np.float32)
    for number in range(more_lesions + int(chance.scale(3, 36))):
        kind = "lesion" if number < more_lesions else chance.pick(_KINDS)
        row, column = np.unravel_index(chance.choice(anywhere if kind == "lesion" else near), metal.shape)
        if kind == "fracture":
            shape = shapes.wire(chance.uniform(8, 35), chance.uniform(0.4, 1.6), chance)
        else:
            shape = shapes.blob(chance.scale(*{"lesion": (2.5, 9), "gap": (6, 20)}.get(kind, (0.8, 3.5))), chance)
        rows, columns = np.abs(y[:, 0] - y[row, 0]) <= shape.radius, np.abs(x[0] - x[0, column]) <= shape.radius
        box, centre = np.ix_(rows, columns), np.array([y[row, 0], x[0, column]])
        inside = Implant(shape, centre, chance.uniform(0, 7), "").share(y[rows], x[:, columns]) & body[box]
        if kind == "lesion":
            faint[box] += inside * chance.choice([-1, 1]) * chance.scale(20, 110)
            continue
        if kind in ("fracture", "gap"):
            inside &= (anatomy.hu[box] > 150) & (distance[box] < (chance.uniform(1, 3) if kind == "gap" else np.inf))
        hu = {"gas": chance.uniform(-1000, -700), "calcification": chance.uniform(250, 1100)}.get(kind, 40.0)
        share[box], values[box] = np.maximum(share[box], inside), np.where(inside, hu, values[box])
    paint(anatomy, share, values)
    anatomy.hu += ndimage.gaussian_filter(faint, 0.7)
