"""Telling marrow from real openings. Either is a hole in the cortex, and their values overlap."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from ctmar.segments.masks import closed, each_slab, grow, opened
from ctmar.segments.parts import Touching, Where, holes, parts_of
from ctmar.volume.field import bounds

SPONGY_HU = 70.0
"""Above muscle, nerve and fluid."""
_FATTY_HU, _GAS_HU = -10.0, -170.0
_CORTEX_GAP_MM = 4.0
_WIDEST_MM2 = 4000.0  # The tibial plateau. Wider holes hold organs.
_THIN_WALLED_SHARE = 0.15  # Joint spaces, orbits and sacral foramina take up less of their section.
_LARGEST_CAVITY_MM3, _LARGEST_AIR_CELL_MM3 = 200_000.0, 1000.0
_SHAFT_WALL_MM, _SHAFT_RADIUS_MM = 12.0, 20.0
_CANAL_MM = (6.0, 24.0)
_LONGEST_PLUG_MM = 12.0
_GLOW_MM, _GLOW_HU = 20.0, 170


def fill_marrow(bone: np.ndarray, hu: np.ndarray, canal: np.ndarray, pixel: np.ndarray, bone_hu: float) -> None:
    """Fill the holes of axial slices that are spongy or lie in a shaft, even if their cortex has small gaps."""
    # A joint space is as bright as spongy bone, but too narrow to outlast the sealing.
    for seal_mm, sure_hu in ((_CORTEX_GAP_MM / 2, SPONGY_HU), (0.0, bone_hu)):
        radii = (0, *(seal_mm / pixel))
        wall = grow(bone, radii)
        where, hole = holes(wall, Touching.IN_SLICE)
        if not len(hole):
            continue
        count, values = np.bincount(hole), np.where(canal[where], np.minimum(hu[where], SPONGY_HU), hu[where])
        is_marrow, is_spongy, is_fatty, is_gas = (
            np.bincount(hole, votes) > count / 2
            for votes in (values > sure_hu, values > SPONGY_HU, values < _FATTY_HU, values < _GAS_HU)
        )
        if not is_marrow.all():
            wall[where] = True
            is_shaft, share = _sections(wall, where, hole, pixel, seal_mm)
            is_marrow |= is_shaft | (is_spongy | is_fatty) & (share > _THIN_WALLED_SHARE)
        marrow = np.zeros_like(bone)
        marrow[where] = (is_marrow & ~is_gas & (count * pixel.prod() < _WIDEST_MM2))[hole]
        bone |= grow(marrow, np.add(radii, (0, 1, 1))) if seal_mm else marrow


def fill_plated_shafts(bone: np.ndarray, implant: np.ndarray, pixel: np.ndarray) -> None:
    """Fill the shafts of axial slices in which a plate or a pin takes the place of some cortex."""
    radii = (0, *(_CORTEX_GAP_MM / 2 / pixel))
    where, hole = holes(grow(bone | implant, radii), Touching.IN_SLICE)
    if len(hole):
        by_bone, by_implant = (
            np.bincount(hole, grow(side, np.add(radii, (0, 1, 1)))[where]) for side in (bone, implant)
        )
        filled, marrow = grow(bone, radii), np.zeros_like(bone)
        filled[where] = True
        is_shaft, _ = _sections(filled, where, hole, pixel, _CORTEX_GAP_MM / 2)
        marrow[where] = (is_shaft & (by_bone > by_implant) & (by_implant > 0))[hole]
        bone |= grow(marrow, np.add(radii, (0, 1, 1)))


def between(ends: np.ndarray, through: np.ndarray, drift: ArrayLike = 0) -> np.ndarray:
    """What runs unbroken from `ends` below to `ends` above, moving sideways by at most `drift` pixels a slice."""
    rising, falling = ends.copy(), ends.copy()
    for index in range(1, len(ends)):
        rising[index] |= grow(rising[index - 1], drift) & through[index]
        falling[-1 - index] |= grow(falling[-index], drift) & through[-1 - index]
    return rising & falling


def _sections(
    filled: np.ndarray, where: Where, hole: np.ndarray, pixel: np.ndarray, seal_mm: float
) -> tuple[np.ndarray, np.ndarray]:
    """For each hole, whether its section of bone is only a wall round it, and its share of that section.

    The spinal canal has more than a wall: a body on one side, and processes on the others.
    """
    everywhere, section = parts_of(filled, Touching.IN_SLICE)
    sample = np.empty(hole.max() + 1, int)
    sample[hole] = np.ravel_multi_index(where, filled.shape)
    owner = section[np.searchsorted(np.flatnonzero(filled), sample)]
    area, y, x, radius = (part[owner] for part in _ellipses(everywhere, section, pixel))
    hole_area, hole_y, hole_x, hole_radius = _ellipses(where, hole, pixel)
    thickest_wall = radius - hole_radius + np.hypot(hole_y - y, hole_x - x) - 2 * seal_mm
    return (thickest_wall < _SHAFT_WALL_MM) & (radius - seal_mm < _SHAFT_RADIUS_MM), hole_area / area


def _ellipses(where: Where, number: np.ndarray, pixel: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each numbered region's count of pixels, and the centre and long radius in mm of the ellipse that fits it."""
    count, down, across = np.bincount(number), where[1] * pixel[0], where[2] * pixel[1]
    y, x, yy, xx, xy = (
        np.bincount(number, values) / count for values in (down, across, down**2, across**2, down * across)
    )
    yy, xx, xy = yy - y**2, xx - x**2, xy - x * y
    return count, y, x, np.sqrt(2 * np.abs(yy + xx + np.hypot(yy - xx, 2 * xy)))


def find_canals(bone: np.ndarray, soft: np.ndarray, hu: np.ndarray, metal: np.ndarray, voxel: np.ndarray) -> np.ndarray:
    """Where a wide passage of soft tissue between bones carries on through slices in which it is not soft.

    Faint streaks and slanting walls make a few slices of the spinal canal as bright as marrow. The glow that remains
    beside an implant does so for as long as the implant runs.
    """
    flat = np.array([0, 1, 1]) / voxel
    radii, passage, glowing = _CANAL_MM[0] / 2 * flat, np.empty_like(bone), np.zeros_like(bone)

    def work(slab: slice) -> None:
        enclosed = closed(bone[slab], _CANAL_MM[1] / 2 * flat)
        passage[slab] = opened(soft[slab] & enclosed, radii)
        if metal[slab].any():
            near = bounds(metal[slab], _GLOW_MM * flat + 1)
            faint = (hu[slab][near] < _GLOW_HU) & ~bone[slab][near] & enclosed[near]
            glowing[slab][near] = opened(faint & grow(metal[slab][near], _GLOW_MM * flat), radii)

    each_slab(work, len(bone))
    if metal.any():
        box = bounds(metal, _GLOW_MM / voxel)
        passage[box] = between(passage[box], glowing[box], voxel[0] / voxel[1:])
    return closed(grow(passage, flat), (_LONGEST_PLUG_MM / 2 / voxel[0], 0, 0))


def fill_cavities(bone: np.ndarray, hu: np.ndarray, voxel: np.ndarray) -> None:
    """Fill what bone encloses on all sides, except a sinus or a brain."""
    where, hole = holes(bone, Touching.BY_FACE)
    count = np.bincount(hole)
    is_gas = np.bincount(hole, hu[where] < _GAS_HU) > count / 3
    bone[where] = (count * voxel.prod() < np.where(is_gas, _LARGEST_AIR_CELL_MM3, _LARGEST_CAVITY_MM3))[hole]
