"""Solid bone and the metal, as labels. The steps work on axial slices in HU, with voxel sizes in mm."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from ctmar.segments import BONE, BONE_HU, METAL, check_threshold
from ctmar.segments.coats import find_sleeves, hide_metal
from ctmar.segments.marrow import SPONGY_HU, between, fill_cavities, fill_marrow, fill_plated_shafts, find_canals
from ctmar.segments.masks import (
    binned,
    blur,
    blur_volume,
    closed,
    each_slab,
    each_slice,
    grow,
    opened,
    repeated,
    shrink,
)
from ctmar.segments.parts import Touching, holes, keep_parts
from ctmar.segments.tunnels import cut_threads, plug_tunnels
from ctmar.volume.checks import checked_spacing
from ctmar.volume.field import bounds
from ctmar.volume.orientation import Orientation
from ctmar.volume.scale import Scale

_NOISE_BLUR_MM, _MARROW_BLUR_MM, _OUTLINE_BLUR_MM = 0.7, 1.2, 1.0
_OUTLINE_SHARE = 0.45  # Just under half, which would wear thin bone away.
_HU_RANGE = (-200, 3000)  # Left at -1000, air would eat into the bone beside it when blurred.
_FAINT_CORTEX, _RIDGE, _SPONGY = 0.5, 0.2, 0.4
"""As shares of the threshold: the least value of thin cortex, its least rise over its sides, and that of marrow."""
_OWN_SHARE = 0.4  # Below this share of the brightest value nearby, a voxel only has that neighbour's blur.
_COMPACT_HU = 1400
_CORTEX_MM = 2.0
_MARROW_REACH_MM = np.array([3.0, 5.0, 5.0])  # Less across slices, to stay out of the discs.
_SHAFT_MM = 50.0
_FORAMEN_MM = 4.0
_LEAST_CORTEX_MM3 = 30.0
_SPECK_MM3, _SPECK_SHARE = (50.0, 1000.0), 0.005
"""A piece is a speck if its dense bone is under this share of all, within these limits."""
_LEAST_DENSE = 0.05  # Of a piece, under the skin. A table that touches the patient has less.
_FINEST_MM = 0.65  # Smaller voxels are merged up to this size, since the blurs would hide what they add.
_BODY_GRID_MM = 3.0
_SKIN_HU, _FLESH_HU = -400, 150


def segment(
    values: np.ndarray,
    metal: np.ndarray,
    spacing: Sequence[float],
    direction: ArrayLike | None = None,
    *,
    bone_threshold: float = BONE_HU,
    scale: Scale | None = None,
) -> np.ndarray:
    """1 for metal and 2 for bone, as uint8 in the shape of `values`, which are left untouched.

    Args:
        values: The corrected scan.
        metal: Where the implants are.
        spacing, direction: As for `ctmar.correct`.
        bone_threshold: In HU, whatever the scale of `values`. Cortex and marrow that continue such bone may be fainter.
        scale: How `values` relate to HU, if they are not HU.
    """
    check_threshold(bone_threshold)
    orientation = Orientation.of(direction)
    voxel = np.array(orientation.arrange(checked_spacing(spacing, values.ndim)))
    hu, metal = (scale or Scale()).to_hu(orientation.view(values)), np.asarray(metal, bool)
    labels = np.zeros(values.shape, np.uint8)
    np.multiply(
        _bone(hu, orientation.view(metal), voxel, bone_threshold), np.uint8(BONE.value), out=orientation.view(labels)
    )
    labels[metal] = METAL.value
    return labels


def _bone(hu: np.ndarray, metal: np.ndarray, voxel: np.ndarray, threshold: float) -> np.ndarray:
    factors = np.clip(_FINEST_MM // voxel, 1, hu.shape).astype(int)
    if factors.max() > 1:
        rough = _bone(binned(hu, factors), binned(metal, factors) > 0, voxel * factors, threshold)
        return blur_volume(repeated(rough, factors, hu.shape), factors / 2, above=0.5)
    bone = np.zeros(hu.shape, bool)
    seeds = _under_the_skin(hu, voxel)
    seeds &= hu > threshold
    if seeds.any():
        box = bounds(seeds, 2 * _MARROW_REACH_MM / voxel)
        bone[box] = _solid_bone(hu[box], metal[box], seeds[box], voxel, threshold)
    return bone


def _under_the_skin(hu: np.ndarray, voxel: np.ndarray) -> np.ndarray:
    """Roughly, the inside of the patient, or all of a dry specimen. A table is thin, or else small and not flesh."""
    strides = np.maximum(1, np.rint(_BODY_GRID_MM / voxel)).astype(int)
    coarse = hu[tuple(slice(None, None, stride) for stride in strides)]
    thick = opened(coarse > _SKIN_HU, (0, 1, 1))
    parts, count = ndimage.label(thick)
    sizes = np.bincount(parts[thick], minlength=count + 1)
    soft = np.bincount(parts[thick & (coarse < _FLESH_HU)], minlength=count + 1)
    has_skin, is_kept = soft > 0.7 * sizes, (soft > 0.4 * sizes) | (sizes > 0.2 * sizes.max())
    flesh = has_skin[parts]
    flesh[holes(flesh, Touching.IN_SLICE)[0]] = True  # The lungs.
    inside = shrink(flesh, (0, 1, 1)) | grow((is_kept & ~has_skin)[parts], (0, 1, 1))
    return repeated(inside, strides, hu.shape)


def _solid_bone(
    hu: np.ndarray, metal: np.ndarray, seeds: np.ndarray, voxel: np.ndarray, threshold: float
) -> np.ndarray:
    """`seeds` are the bright voxels that lie deep enough to be bone."""
    implant = metal | find_sleeves(hu, metal, voxel, threshold)
    smooth = _smoothed(hu, implant, voxel)
    dense = smooth > threshold
    bone, spongy, soft, clefts = _tissues(smooth, voxel, threshold)
    voxels_per_mm3 = min(1.0, len(hu) * voxel[0] / 10) / voxel.prod()  # A thin scan holds only a little of each bone.
    seeds = seeds & dense

    keep_parts(bone, seeds, _LEAST_CORTEX_MM3 * voxels_per_mm3)
    canals = find_canals(bone, soft, smooth, metal, voxel) & ~dense
    bone |= closed(bone, _MARROW_REACH_MM / voxel) & spongy
    # A cleft beside spongy bone is the rim of the marrow. Between two plates of cortex it is a joint.
    rim = _CORTEX_MM / voxel * (0, 1, 1)
    bone |= clefts & closed(bone, rim) & grow(opened(bone & ~dense, (0, 1, 1)), rim)
    bone &= ~canals
    unfilled = ~bone

    def fill(slab: slice) -> None:
        fill_marrow(bone[slab], smooth[slab], canals[slab], voxel[1:], threshold)
        if metal[slab].any():
            near = bounds(metal[slab], _SHAFT_MM / voxel)
            fill_plated_shafts(bone[slab][near], metal[slab][near], voxel[1:])

    each_slab(fill, len(bone))
    # Marrow carries on through slices whose cortex has too wide a gap.
    bone |= between(bone & unfilled, spongy & ~(dense | canals))
    del spongy, unfilled

    bone = blur_volume(bone, _OUTLINE_BLUR_MM / voxel, above=_OUTLINE_SHARE) & (bone | ~clefts)
    bone &= ~implant
    plug_tunnels(bone, ~(implant | canals | opened(soft, _FORAMEN_MM / 2 / voxel * (0, 1, 1))), voxel)
    cut_threads(bone, ~dense, voxel)
    fill_cavities(bone, smooth, voxel)
    bone &= ~implant
    speck = np.clip(_SPECK_SHARE * np.count_nonzero(bone) * voxel.prod(), *_SPECK_MM3)
    keep_parts(bone, seeds, speck * voxels_per_mm3, _LEAST_DENSE)
    return bone


def _smoothed(hu: np.ndarray, implant: np.ndarray, voxel: np.ndarray) -> np.ndarray:
    """The scan as int16, with less noise and as if the implant were not there."""
    plain = np.empty(hu.shape, np.int16)

    def work(index: int) -> None:
        values = hu[index].astype(np.float32).clip(*_HU_RANGE)
        if implant[index].any():
            hide_metal(values, implant[index], voxel[1:])
        plain[index] = values

    each_slice(work, len(hu))
    return blur_volume(plain, _NOISE_BLUR_MM / voxel)


def _tissues(hu: np.ndarray, voxel: np.ndarray, threshold: float) -> tuple[np.ndarray, ...]:
    """What may be cortex, what may be marrow, soft tissue, and what is dark beside thick cortex, as a joint is."""
    cortex, spongy, soft, clefts = (np.empty(hu.shape, bool) for _ in range(4))
    radii, depth = _CORTEX_MM / voxel[1:], int(_CORTEX_MM / voxel[0])

    def work(index: int) -> None:
        plane = hu[index]
        nearby = np.maximum(grow(plane, radii), hu[max(0, index - depth) : index + depth + 1].max(axis=0))
        is_own = plane > np.float32(_OWN_SHARE) * np.minimum(nearby, _COMPACT_HU)
        is_ridge = (plane - opened(plane, radii) > int(_RIDGE * threshold)) & (plane > int(_FAINT_CORTEX * threshold))
        cortex[index] = is_own & (is_ridge | (plane > int(threshold)))
        wide = blur(plane.astype(np.float32), _MARROW_BLUR_MM / voxel[1:])
        spongy[index] = is_own & (wide > _SPONGY * threshold)
        soft[index] = wide < SPONGY_HU
        clefts[index] = ~is_own & (nearby > int(threshold / _OWN_SHARE))

    each_slice(work, len(hu))
    return cortex, spongy, soft, clefts
