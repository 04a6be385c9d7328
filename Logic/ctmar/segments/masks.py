"""Filters and morphology with sizes in voxels. Shifted whole-array operations are many times faster than scipy's."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

Box = tuple[slice, ...]
_SLAB_SLICES = 8
_MOST_WORKERS = 4


def binned(volume: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """The float32 means of blocks. Those at the far edges may be cut short."""
    depth, *block = factors.tolist()
    planes = (volume[start : start + depth].mean(axis=0, dtype=np.float32) for start in range(0, len(volume), depth))
    return np.stack([np.asarray(Image.fromarray(plane).reduce((block[1], block[0]))) for plane in planes])


def repeated(volume: np.ndarray, factors: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Each voxel as a block, as far as `shape` reaches."""
    for axis in (2, 1, 0):
        volume = volume.repeat(factors[axis], axis)
    return volume[tuple(map(slice, shape))]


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


def _pack(mask: np.ndarray) -> np.ndarray:
    length = mask.shape[-1]
    packed = np.zeros((*mask.shape[:-1], -(-length // 64) * 8), np.uint8)
    packed[..., : -(-length // 8)] = np.packbits(mask, -1, "little")
    return packed.view("<u8")


def _morph(image: np.ndarray, radii: ArrayLike, *growing: bool) -> np.ndarray:
    """Grow and shrink a mask or an image of integers in turn. Nothing comes in from beyond the array's edge."""
    if not np.rint(radii).any():
        return image.copy()
    if image.dtype != bool:
        for grows in growing:
            image = _sweep(image, radii, partial(_spread, combine=np.maximum if grows else np.minimum))
        return image
    length = image.shape[-1]
    packed, row = _pack(image), _pack(np.ones(length, bool))
    for grows in growing:
        packed = _sweep(packed, radii, _spread_bits) if grows else ~_sweep(~packed & row, radii, _spread_bits)
        packed &= row
    return np.unpackbits(packed.view(np.uint8), -1, length, "little").view(bool)


def grow(image: np.ndarray, radii: ArrayLike) -> np.ndarray:
    """The highest value within a near-ellipsoid."""
    return _morph(image, radii, True)


def shrink(image: np.ndarray, radii: ArrayLike) -> np.ndarray:
    return _morph(image, radii, False)


def closed(image: np.ndarray, radii: ArrayLike) -> np.ndarray:
    return _morph(image, radii, True, False)


def opened(image: np.ndarray, radii: ArrayLike) -> np.ndarray:
    return _morph(image, radii, False, True)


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


def each_slab(work: Callable[[slice], None], count: int) -> None:
    """The same for a few slices at a time, where one is too little work for a call."""
    slabs = [slice(start, start + _SLAB_SLICES) for start in range(0, count, _SLAB_SLICES)]
    each_slice(lambda index: work(slabs[index]), len(slabs))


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
