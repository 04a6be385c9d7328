"""What a correction returns, and what can be made from it without running it again."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ctmar.calibration import Scale
from ctmar.errors import MarError

FULL_ATTENTION_HU = 200.0
MILD_HU, SEVERE_HU = 30.0, 100.0
MILD, SEVERE, METAL = 1, 2, 3


def cast_like(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert to `dtype`, rounding and saturating where a plain cast would truncate or wrap."""
    if np.issubdtype(dtype, np.integer):
        limits = np.iinfo(dtype)
        values = np.rint(values).clip(limits.min, limits.max)
    return values.astype(dtype)


def blend(
    original: np.ndarray, corrected: np.ndarray, attention: np.ndarray, threshold: float = 0.5, tau: float = 1.0
) -> np.ndarray:
    """The full correction where attention exceeds `threshold`, and the share `tau` of it elsewhere."""
    if not (0 <= threshold <= 1 and 0 <= tau <= 1):
        raise MarError(f"The threshold ({threshold}) and tau ({tau}) must lie between 0 and 1.")
    blended = corrected.copy()
    if tau < 1:
        for before, after, size in zip(*(np.atleast_3d(part) for part in (original, blended, attention))):
            partial = (size <= threshold) & (before != after)
            start = before[partial].astype(np.float64)
            after[partial] = cast_like(start + tau * (after[partial] - start), after.dtype)
    return blended


@dataclass(frozen=True)
class Result:
    """A corrected scan. Every array has the input's shape."""

    original: np.ndarray
    """The input itself, not a copy."""
    corrected: np.ndarray
    """The full correction, in the input's dtype."""
    metal: np.ndarray
    attention: np.ndarray
    """Local size of the artifact: 0 is none and 1 is 200 HU or more."""
    method: str
    attention_name: str
    """What the attention is: "predicted artifact" or "size of the correction"."""
    weights: str | None
    """File name and digest of the weights, or None for a classical method."""
    device: str
    notes: tuple[str, ...] = ()
    """Things the user should be told, such as that no metal was found."""
    scale: Scale = field(default_factory=Scale)
    """How the values of `original` and `corrected` relate to HU."""

    def blend(self, threshold: float = 0.5, tau: float = 1.0) -> np.ndarray:
        """The full correction where attention exceeds `threshold`, and the share `tau` of it elsewhere."""
        return blend(self.original, self.corrected, self.attention, threshold, tau)

    @property
    def labels(self) -> np.ndarray:
        """1 for mild artifact (from 30 HU), 2 for severe (from 100 HU) and 3 for metal."""
        labels = (self.attention >= MILD_HU / FULL_ATTENTION_HU).view(np.uint8)
        labels[self.attention >= SEVERE_HU / FULL_ATTENTION_HU] = SEVERE
        labels[self.metal] = METAL
        return labels
