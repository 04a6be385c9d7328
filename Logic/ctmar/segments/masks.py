"""Filters and morphology with sizes in voxels. Shifted whole-array operations are many times faster than scipy's."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

Box = tuple[slice, ...]
_MOST_WORKERS = 4


def bounds(mask: np.ndarray, margin: ArrayLike = 0) -> Box:
    """The box round a mask that is not empty, with a margin as far as the array reaches."""
    box: list[slice] = []
    for axis, extra in enumerate(np.broadcast_to(margin, mask.ndim)):
        filled = np.flatnonzero(mask[tuple(box)].any(axis=tuple(set(range(mask.ndim)) - {axis})))
        box.append(slice(max(0, int(filled[0] - extra)), min(mask.shape[axis], int(filled[-1] + 1 + extra))))
    return tuple(box)


def _spread(source: np.ndarray, target: np.ndarray, axis: int, combine: Callable) -> None:
    """Combine each voxel of `target` with its two neighbours along an axis of `source`."""
    early, late = ((slice(None),) * axis + (span,) for span in (slice(-1), slice(1, None)))
    combine(target[early], source[late], out=target[early])
    combine(target[late], source[early], out=target[late])


def _spread_bits(source: np.ndarray, target: np.ndarray, axis: int) -> None:
    """The same for a mask with 64 voxels of a row in each word."""
    if axis < source.ndim - 1:
        return _spread(source, target, axis, np.bitwise_or)
    one, rest = np.uint64(1), np.uint64(63)
    target |= source << one
    target |= source >> one
    target[..., 1:] |= source[..., :-1] >> rest
    target[..., :-1] |= source[..., 1:] << rest


def _sweep(image: np.ndarray, radii: ArrayLike, spread: Callable) -> np.ndarray:
    steps = np.broadcast_to(np.rint(radii).astype(int), image.ndim).tolist()
    most = max(steps)
    for turn in range(most):
        source, image = image, image.copy()
        axes = [axis for axis, count in enumerate(steps) if (turn + 1) * count // most > turn * count // most]
        for axis in axes:
            # Crosses alone add up to a diamond, and boxes to a box. One box in three is nearly round.
            spread(image.copy() if axis != axes[0] and turn % 3 == 1 else source, image, axis)
    return image


def grow(image: np.ndarray, radii: ArrayLike) -> np.ndarray:
    """The highest value within a near-ellipsoid, in a mask or an image of integers."""
    if image.dtype != bool:
        return _sweep(image, radii, partial(_spread, combine=np.maximum))
    length = image.shape[-1]
    packed = np.zeros((*image.shape[:-1], -(-length // 64) * 8), np.uint8)
    packed[..., : -(-length // 8)] = np.packbits(image, -1, "little")
    packed = _sweep(packed.view("<u8"), radii, _spread_bits).view(np.uint8)
    return np.unpackbits(packed, -1, length, "little").view(bool)


def shrink(image: np.ndarray, radii: ArrayLike) -> np.ndarray:
    """The lowest value likewise. Nothing comes in from beyond the array's edge."""
    inverse = grow(~image, radii)
    return np.invert(inverse, out=inverse)


def closed(image: np.ndarray, radii: ArrayLike) -> np.ndarray:
    return shrink(grow(image, radii), radii)


def opened(image: np.ndarray, radii: ArrayLike) -> np.ndarray:
    return grow(shrink(image, radii), radii)


def blur(image: np.ndarray, deviations: ArrayLike) -> np.ndarray:
    """A near-Gaussian blur of float values, from three-tap passes."""
    for axis, deviation in enumerate(np.broadcast_to(deviations, image.ndim)):
        passes = int(np.ceil(2 * deviation**2 - 0.1))
        for _ in range(passes):
            tap = min(0.25, float(deviation**2 / passes / 2))
            sides, image = image * tap, image * (1 - 2 * tap)
            _spread(sides, image, axis, np.add)
            for end in (0, -1):
                image[(slice(None),) * axis + (end,)] += sides[(slice(None),) * axis + (end,)]
    return image


def each_slice(work: Callable[[int], None], count: int) -> None:
    """Slices run side by side. One at a time, they also keep the work in the cache."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_WORKERS)) as pool:
        list(pool.map(work, range(count)))


def blur_volume(volume: np.ndarray, deviations: np.ndarray, above: float | None = None) -> np.ndarray:
    """A blurred copy in the same dtype. For a mask, it is where the blur comes out `above` a share."""
    reach = int(2 * deviations[0] + 0.6)
    taps = np.exp(-0.5 * (np.arange(-reach, reach + 1) / deviations[0]) ** 2).astype(np.float32)
    taps /= taps.sum()
    blurred = np.empty(volume.shape, volume.dtype)

    def work(index: int) -> None:
        others = np.arange(index - reach, index + reach + 1).clip(0, len(volume) - 1)
        plane = blur(np.einsum("k,kyx->yx", taps, volume[others].astype(np.float32)), deviations[1:])
        blurred[index] = plane if above is None else plane > above

    each_slice(work, len(volume))
    return blurred


def parts_holding(mask: np.ndarray, seeds: np.ndarray, least: float, least_share: float = 0.0) -> np.ndarray:
    """The connected parts of a mask in which at least so many voxels, and such a share of them, are `seeds`."""
    numbers = ndimage.label(mask)[0][mask]
    seeded = np.bincount(numbers, seeds[mask])
    kept = np.zeros_like(mask)
    kept[mask] = (seeded >= np.maximum(least, least_share * np.bincount(numbers)))[numbers]
    return kept


def holes(mask: np.ndarray) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """The indices of the voxels that a mask encloses, and for each the number of its hole, from 0."""
    free = np.ones(np.add(mask.shape, 2), bool)
    np.logical_not(mask, out=free[(slice(1, -1),) * mask.ndim])
    parts, _ = ndimage.label(free)
    inside = np.flatnonzero(parts > 1)  # The first part starts in the border.
    return tuple(index - 1 for index in np.unravel_index(inside, parts.shape)), parts.ravel()[inside] - 2
