"""The part of a slice that is worth correcting: inside the field of view, and around the body."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

Box = tuple[slice, slice]

HIGHEST_PADDING_HU = -1000
_LOWEST_AIR_HU, _UNDER_AIR_HU, _DEEP_PADDING_HU = -1024, -1100, -1400
_LEAST_PIXELS = 8
_MARGIN = 16
_SIZE_STEP = 32  # Few distinct sizes, so that a GPU can batch slices.


def find_padding(hu: np.ndarray) -> np.ndarray:
    """The constant that a scanner writes outside its field of view, also after resampling has blurred it."""
    value = corners(hu).min()
    if value > HIGHEST_PADDING_HU:
        return np.zeros(hu.shape, bool)
    # Dark streaks saturate at the same value as padding of -1024 HU, but lie between other pixels.
    if value >= _LOWEST_AIR_HU:
        padding = _outside_span(hu != value) & _outside_span((hu != value).T).T
    else:
        padding = outside_field(hu == value)
    # What is left far below air must be at least a rim round the field, or it is only the ends of dark streaks.
    rim = sum(hu.shape) // 2
    if np.count_nonzero((hu < _DEEP_PADDING_HU) & ~padding) > rim:
        outside = outside_field(hu <= _LOWEST_AIR_HU)
        if np.count_nonzero(outside & (hu < _DEEP_PADDING_HU) & ~padding) > rim:
            padding |= outside & (hu < _UNDER_AIR_HU)
    return padding


def corners(hu: np.ndarray) -> np.ndarray:
    return hu[..., [0, 0, -1, -1], [0, -1, 0, -1]]


def outside_field(marked: np.ndarray) -> np.ndarray:
    """The marked pixels that a run of marked ones joins to the slice's edge, along their row or column."""
    return _outside_span(~marked) | _outside_span(~marked.T).T


def _outside_span(mask: np.ndarray) -> np.ndarray:
    """What lies before the first and after the last true pixel of each row."""
    columns = np.arange(mask.shape[1], dtype=np.int32)
    first = np.where(mask.any(1), mask.argmax(1), len(columns)).astype(np.int32)
    last = (len(columns) - 1 - mask[:, ::-1].argmax(1)).astype(np.int32)
    return (columns < first[:, None]) | (columns > last[:, None])


def bounds(mask: np.ndarray, margin: ArrayLike = 0) -> tuple[slice, ...]:
    """The box round a mask that is not empty, with a margin as far as the array reaches."""
    box: list[slice] = []
    for axis, extra in enumerate(np.broadcast_to(margin, mask.ndim)):
        filled = np.flatnonzero(mask[tuple(box)].any(axis=tuple(set(range(mask.ndim)) - {axis})))
        box.append(slice(max(0, int(filled[0] - extra)), min(mask.shape[axis], int(filled[-1] + 1 + extra))))
    return tuple(box)


def find_box(hu: np.ndarray, metal: np.ndarray) -> Box:
    """A box around the body and the metal, with a margin of air."""
    # The table's shell is thin, and the body is not.
    solid = hu > -600
    solid &= np.roll(solid, 3, 0) & np.roll(solid, -3, 0)
    spans = []
    for axis in (1, 0):
        filled = np.flatnonzero((np.count_nonzero(solid, axis) > _LEAST_PIXELS) | metal.any(axis))
        length = hu.shape[1 - axis]
        low, high = (filled[0], filled[-1] + 1) if len(filled) else (0, length)
        size = min(length, -(-(high - low + 2 * _MARGIN) // _SIZE_STEP) * _SIZE_STEP)
        start = int(np.clip((low + high - size) // 2, 0, length - size))
        spans.append(slice(start, start + int(size)))
    return spans[0], spans[1]


def feather(box: Box, shape: tuple[int, ...]) -> np.ndarray:
    """Weights that fade a correction out in the box's margin, where it does not meet the slice's edge."""
    fades = []
    for span, length in zip(box, shape):
        steps = np.arange(1, span.stop - span.start + 1, dtype=np.float32)
        rise = np.minimum(steps / (_MARGIN - 4), 1)
        fades.append(np.ones_like(rise) * (rise if span.start else 1) * (rise[::-1] if span.stop < length else 1))
    return np.outer(*fades)
