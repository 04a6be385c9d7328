"""How a scan's values relate to HU, and which of them do not mean what they say."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ctmar.volume.field import outside_field

SATURATED_HU = 3071
PADDING_HU = -3024
HIGHEST_HU = 2**15 - 1
AIR_TO_WATER_HU = 1000
LOWEST_TISSUE_HU = -1024

MAYBE_WRAPPED = -4000
"""Metal past 32,767 that is stored in 16 signed bits comes out below this, and so does a very dark streak."""
_SURELY_WRAPPED = -12000
RIM_OF_BONE, _RIM_OF_METAL = 500, 2500


@dataclass(frozen=True)
class Scale:
    water: float = 0.0
    per_hu: float = 1.0
    ceiling: float | None = None
    """The value at which the scanner saturated, if it did."""
    padding: tuple[float, float] | None = None
    """The lowest and highest value of padding that could not otherwise be told from the patient."""
    has_nan: bool = False
    has_wrapped: bool = False

    @property
    def is_hu(self) -> bool:
        return self.water == 0 and self.per_hu == 1

    @property
    def needs_mending(self) -> bool:
        return self.padding is not None or self.has_nan or self.has_wrapped

    def to_hu(self, values: np.ndarray) -> np.ndarray:
        """`values` themselves if they are plain HU. Otherwise a copy, in whole HU if they are on another scale.

        In the copy, padding and NaN lie far below air, and metal that wrapped round is bright again.
        """
        if self.is_hu and not self.needs_mending:
            return values
        is_exact = self.is_hu and values.dtype.kind == "f"
        hu = np.empty_like(values, np.promote_types(values.dtype, np.float32) if is_exact else np.int16)
        # Planes that are whole in memory convert fastest, but mending looks at a slice's shapes.
        axis = 0 if self.needs_mending else int(np.abs(values.strides).argmax())
        planes = (array[np.newaxis] if array.ndim == 2 else np.moveaxis(array, axis, 0) for array in (values, hu))
        for plane, target in zip(*planes):
            scaled = plane.astype(hu.dtype if is_exact else np.float64 if not self.is_hu else np.float32)
            if not self.is_hu:
                scaled = np.rint((scaled - self.water) / self.per_hu)
            if self.ceiling is not None:
                # Metal is known by its saturation, which an estimated scale may put a little too low.
                np.maximum(scaled, SATURATED_HU, out=scaled, where=plane >= self.ceiling)
            if self.has_wrapped and plane.min() < MAYBE_WRAPPED:
                scaled[wrapped_metal(plane)] = HIGHEST_HU
            if self.padding or self.has_nan:
                np.copyto(scaled, PADDING_HU, where=self._is_padding(plane))
            target[...] = scaled if is_exact else scaled.clip(-HIGHEST_HU - 1, HIGHEST_HU)
        return hu

    def _is_padding(self, plane: np.ndarray) -> np.ndarray:
        if self.padding is None:
            return np.isnan(plane)
        low, high = self.padding
        marked = (plane >= low) & (plane <= high)
        # Tissue or metal may have the same value, but does not reach the edge of the slice.
        could_be_patient = (high - self.water) / self.per_hu > LOWEST_TISSUE_HU
        marked = outside_field(marked) if could_be_patient else marked
        return marked | np.isnan(plane) if self.has_nan else marked


def wrapped_metal(plane: np.ndarray) -> np.ndarray:
    """Islands far below air, in the middle of what is bright."""
    low = plane < MAYBE_WRAPPED
    low &= ~outside_field(low)
    if not low.any():
        return low
    from scipy import ndimage

    # The very densest metal comes round to just below zero.
    parts, _ = ndimage.label(ndimage.binary_fill_holes(low) & (plane < 0), np.ones((3, 3)))
    wrapped = np.zeros_like(low)
    for number, spans in enumerate(ndimage.find_objects(parts), 1):
        box = tuple(slice(max(0, span.start - 1), span.stop + 1) for span in spans)
        part, values = parts[box] == number, plane[box]
        rim = values[ndimage.binary_dilation(part) & ~part]
        if np.median(rim) >= (RIM_OF_BONE if values[part].min() < _SURELY_WRAPPED else _RIM_OF_METAL):
            wrapped[box] |= part
    return wrapped
