"""Finding the values of a scan that do not mean what they say: padding, NaN, and metal that wrapped round."""

from __future__ import annotations

import numpy as np

from ctmar.errors import MarError
from ctmar.volume.checks import NOT_FINITE
from ctmar.volume.field import HIGHEST_PADDING_HU, corners, outside_field
from ctmar.volume.scale import MAYBE_WRAPPED, RIM_OF_BONE, Scale, wrapped_metal


def find_flaws(volume: np.ndarray, declared: tuple[float, float] | None) -> tuple[Scale, np.ndarray]:
    """What `Scale.to_hu` must mend in axial (slices, rows, columns), and each slice's highest true value."""
    lows, peaks = volume.min(axis=(1, 2)).astype(float), volume.max(axis=(1, 2)).astype(float)
    with_nan = np.flatnonzero(np.isnan(peaks))
    for index in with_nan:
        _check_nan_is_outside(np.isnan(volume[index]))
        lows[index], peaks[index] = np.fmin.reduce(volume[index], None), np.fmax.reduce(volume[index], None)
    if np.isinf([lows, peaks]).any() or np.isnan(peaks).all():
        raise MarError(NOT_FINITE)
    padding = _padding(volume, declared, float(np.nanmin(lows)), float(np.nanmax(peaks)))
    if padding:
        for index in np.flatnonzero((peaks >= padding[0]) & (peaks <= padding[1])):
            peaks[index] = volume[index][volume[index] < padding[0]].max(initial=volume.dtype.type(lows[index]))
    suspects = np.flatnonzero((lows < MAYBE_WRAPPED) & (peaks >= RIM_OF_BONE))
    has_wrapped = any(wrapped_metal(volume[index]).any() for index in suspects)
    return Scale(padding=padding, has_nan=len(with_nan) > 0, has_wrapped=has_wrapped), peaks


def _check_nan_is_outside(missing: np.ndarray) -> None:
    outside = outside_field(missing)
    if not np.array_equal(outside, missing):
        from scipy import ndimage

        if not np.array_equal(ndimage.binary_propagation(outside, np.ones((3, 3)), missing), missing):
            raise MarError("The scan holds NaN inside its field of view. Replace them with numbers.")


def _padding(
    volume: np.ndarray, declared: tuple[float, float] | None, lowest: float, highest: float
) -> tuple[float, float] | None:
    if declared is None:
        # Conversion to another format loses the declaration. No patient is brightest in every corner.
        return (highest, highest) if lowest < highest and (corners(volume) == highest).all() else None
    low, high = declared
    # A value at or below air is found in each slice, and zero at the bottom of an offset scale is also its air.
    is_plain = low == high and (high <= HIGHEST_PADDING_HU or high == lowest == 0)
    return None if is_plain or high < lowest or low > highest else declared
