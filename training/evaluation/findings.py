"""Does a correction erase faint findings, or invent them?"""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from scipy import ndimage
from scipy.signal import fftconvolve

from training.simulator.anatomy import Anatomy
from training.simulator.chance import Chance
from training.simulator.slices import Pair

LESION_MM = 8.0
LESION_HU = 40.0
DISTANCE_BINS_MM = (5, 10, 20, 40, 80, 1000)


@dataclass
class Lesions:
    """Adds discs of +-40 HU to soft tissue, at all distances from the metal, as `simulate`'s preparation."""

    chance: Chance
    image: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.float32))

    def __call__(self, anatomy: Anatomy, implants: np.ndarray) -> None:
        pixel = anatomy.pixel_mm
        distance = ndimage.distance_transform_edt(~implants) * pixel
        free = _soft_tissue(anatomy.hu, anatomy.field, pixel)
        self.image = np.zeros_like(anatomy.hu)
        y, x = np.indices(free.shape)
        for near, far in pairwise(DISTANCE_BINS_MM):
            places = free & (distance >= near) & (distance < far)
            if places.any():
                row, column = np.unravel_index(self.chance.index(places), places.shape)
                radius = np.hypot(y - row, x - column) * pixel
                self.image += self.chance.choice([-LESION_HU, LESION_HU]) * (radius <= LESION_MM / 2)
                free &= radius > 3 * LESION_MM
        anatomy.hu += self.image


def _soft_tissue(hu: np.ndarray, allowed: np.ndarray, pixel: float) -> np.ndarray:
    """Where a lesion would lie wholly in soft tissue."""
    soft = (np.abs(ndimage.gaussian_filter(hu, 1.5) - 25) < 175) & allowed
    return ndimage.distance_transform_edt(np.pad(soft, 1))[1:-1, 1:-1] * pixel > 0.75 * LESION_MM


def _disc_and_ring(pixel: float) -> tuple[np.ndarray, np.ndarray]:
    reach = int(np.ceil(LESION_MM / pixel))
    radius = np.hypot(*(np.indices((2 * reach + 1,) * 2) - reach)) * pixel
    return radius <= LESION_MM / 2, (radius > LESION_MM / 2) & (radius <= LESION_MM)


def contrast(image: np.ndarray, pixel: float) -> np.ndarray:
    """At each pixel, the mean of a lesion-sized disc less that of the ring around it."""
    disc, ring = _disc_and_ring(pixel)
    return fftconvolve(image, disc / disc.sum() - ring / ring.sum(), "same")


def survival(
    lesions: np.ndarray, with_them: np.ndarray, without_them: np.ndarray, pair: Pair
) -> list[tuple[float, float]]:
    """Each lesion's distance from the metal in mm, and the share of its contrast that the correction passes on."""
    distance = ndimage.distance_transform_edt(~pair.metal) * pair.pixel_mm
    found, true = (contrast(image, pair.pixel_mm) for image in (with_them - without_them, lesions))
    parts, count = ndimage.label(lesions != 0)
    centres = [
        tuple(np.rint(centre).astype(int)) for centre in ndimage.center_of_mass(parts > 0, parts, range(1, count + 1))
    ]
    return [(float(distance[centre]), float(found[centre] / true[centre])) for centre in centres]


def invented_blobs(output: np.ndarray, pair: Pair) -> int:
    """Places in soft tissue with a lesion's contrast in the output, where neither truth nor input has half of it."""
    found, true, given = (
        contrast(np.where(pair.metal, pair.clean, image), pair.pixel_mm)
        for image in (output, pair.clean, pair.corrupted)
    )
    soft = _soft_tissue(pair.clean, pair.field & ~pair.metal, pair.pixel_mm)
    count = 0
    for sign in (1, -1):
        strong = sign * found >= 0.8 * LESION_HU
        count += ndimage.label(soft & strong & (sign * true < LESION_HU / 2) & (sign * given < LESION_HU / 2))[1]
    return count


def small_findings(pair: Pair) -> np.ndarray:
    """What to add to a slice for a 4 mm gas bubble and a calcification, 4 to 8 mm from the metal."""
    gap = ndimage.distance_transform_edt(~pair.metal) * pair.pixel_mm
    visible = ndimage.maximum_filter(np.abs(pair.corrupted - 400), 5) < 900
    places = np.argwhere((gap > 4) & (gap < 8) & visible & (pair.clean > -200))
    spots, grid = np.zeros_like(pair.corrupted), np.indices(gap.shape)
    for place, contrast_hu in zip(places[[len(places) // 5, 4 * len(places) // 5]] if len(places) else (), (-900, 500)):
        spots[np.hypot(*(grid - place[:, None, None])) * pair.pixel_mm <= 2] = contrast_hu
    return np.maximum(pair.corrupted + spots, np.minimum(pair.corrupted, -1000)) - pair.corrupted


def lost(spots: np.ndarray, kept: np.ndarray) -> float:
    """The percentage of the spots' contrast by which a correction's response differs."""
    sides = [side for side in (spots > 0, spots < 0) if side.any()]
    return float(np.mean([100 * abs(1 - kept[side].sum() / spots[side].sum()) for side in sides]))


def grain_rows(output: np.ndarray, pair: Pair) -> dict[str, float]:
    """The finest detail of soft tissue that lay under a band, against the truth's."""
    band = np.abs(ndimage.gaussian_filter(pair.corrupted - pair.clean, 2)) > 100
    region = band & _soft_tissue(pair.clean, pair.field & ~pair.metal, pair.pixel_mm)
    if region.sum() < 200:
        return {}
    found, true = (np.median(np.abs(hu - ndimage.gaussian_filter(hu, 1))[region]) for hu in (output, pair.clean))
    return {"Grain under bands, % of the truth's": float(100 * min(found / max(true, 0.1), 3))}
