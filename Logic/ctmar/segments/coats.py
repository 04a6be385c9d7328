"""What is bright next to an implant without being bone: its blurred edge, and a sleeve on a rod."""

from __future__ import annotations

import numpy as np
from scipy import ndimage

from ctmar.segments.masks import blur, closed, grow
from ctmar.volume.field import bounds

_EDGE_MM = 0.8
_SLEEVE_HU = (400.0, 1500.0)  # Plastic with barium in it. Teeth and compact bone are brighter.
_SLEEVE_WALL_MM = (2.0, 7.0)
_RAY_MM = np.arange(1.5, 10, 0.5)
_THICKEST_ROD_MM2 = 100.0
_BARE_ROD_MM, _BARE_WITHIN_MM = 9.0, 40.0


def hide_metal(hu: np.ndarray, metal: np.ndarray, pixel: np.ndarray) -> None:
    """In one slice, darken the metal and its edge to the values further out. Bone that reaches the metal still does."""
    radii = np.maximum(1, np.rint(_EDGE_MM / pixel))
    box = bounds(metal, 4 * radii)
    hidden = grow(metal[box], radii)
    weight = (~hidden).astype(np.float32)
    around = blur(hu[box] * weight, 1.5 * radii) / (blur(weight, 1.5 * radii) + 1e-6)
    np.minimum(hu[box], around, out=hu[box], where=hidden)


def find_sleeves(hu: np.ndarray, metal: np.ndarray, voxel: np.ndarray, bone_hu: float) -> np.ndarray:
    """Free-standing rings of even thickness round a rod that crosses the slices and is bare a little further on.

    A bone round a nail is such a ring too, but the nail is never bare.
    """
    sleeves = np.zeros(metal.shape, bool)
    if metal.any():
        box = bounds(metal, 2 * _SLEEVE_WALL_MM[1] / voxel)
        _mark_sleeves(sleeves[box], hu[box], metal[box], voxel, bone_hu)
    return sleeves


def _mark_sleeves(sleeves: np.ndarray, hu: np.ndarray, metal: np.ndarray, voxel: np.ndarray, bone_hu: float) -> None:
    bare, rings = np.zeros_like(metal), []
    for index in np.flatnonzero(metal.any(axis=(1, 2))):
        parts, _ = ndimage.label(metal[index])
        margins = np.ceil(2 * _SLEEVE_WALL_MM[1] / voxel[1:]).astype(int)
        for number, spans in enumerate(ndimage.find_objects(parts), 1):
            if np.prod([span.stop - span.start for span in spans] * voxel[1:]) > _THICKEST_ROD_MM2:
                continue
            box = tuple(slice(max(0, span.start - extra), span.stop + extra) for span, extra in zip(spans, margins))
            rod = parts[box] == number
            rays = _rays(hu[index][box], rod, voxel[1:])
            if np.mean(rays.max(axis=1) < bone_hu) > 0.25:
                bare[index][box] |= rod
            elif wall := _wall_mm(rays):
                rings.append((index, box, rod, ndimage.distance_transform_edt(~rod, voxel[1:]) <= wall))
    reach = round(_BARE_WITHIN_MM / voxel[0])
    for index, (rows, columns), rod, ring in rings:
        along = bare[max(0, index - reach) : index + reach + 1, rows, columns] & grow(rod, 3 / voxel[1:])
        if np.count_nonzero(along.any(axis=(1, 2))) * voxel[0] >= _BARE_ROD_MM:
            sleeves[index, rows, columns] |= ring
    sleeves |= closed(sleeves, (max(1, 2 / voxel[0]), 0, 0))  # Slices in which a streak hid the ring.


def _rays(hu: np.ndarray, rod: np.ndarray, pixel: np.ndarray) -> np.ndarray:
    """The values at `_RAY_MM` from the rod's surface, in each of 24 directions."""
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)[:, None]
    radius = np.sqrt(np.count_nonzero(rod) * pixel.prod() / np.pi) + _RAY_MM
    y, x = np.argwhere(rod).mean(axis=0)
    points = y + radius * np.sin(angles) / pixel[0], x + radius * np.cos(angles) / pixel[1]
    return ndimage.map_coordinates(hu, points, np.float32, order=1, mode="nearest")


def _wall_mm(rays: np.ndarray) -> float:
    """The thickness of the even ring that the rays cross, or 0."""
    level = np.median(rays[:, :3])
    ends = _RAY_MM[np.argmax(np.pad(rays[:, :-1] < level / 2, ((0, 0), (0, 1)), constant_values=True), axis=1)]
    wall = float(np.median(ends))
    is_even = np.mean(np.abs(ends - wall) <= 1) >= 0.5 and np.mean(ends < wall - 1.5) < 0.25
    is_sleeve = is_even and _SLEEVE_HU[0] < level < _SLEEVE_HU[1] and _SLEEVE_WALL_MM[0] <= wall <= _SLEEVE_WALL_MM[1]
    return wall if is_sleeve else 0.0
