"""Closing the gaps that an unsure outline leaves in an implant, which would look like fractures."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

_LEAST_SHARE = 0.1
_WIDTH_PIXELS = 5  # Within this window, half of the highest share marks the edge of a gap's filling.
_SQUARE = np.ones((3, 3), bool)


def with_gaps_closed(share: np.ndarray, saturated: np.ndarray) -> np.ndarray:
    """The share, raised to a half where saturated pixels that may be metal join two outlined parts."""
    solid, unsure = share >= 0.5, saturated & (share >= _LEAST_SHARE) & (share < 0.5)
    if not unsure.any():
        return share
    unsure &= share >= ndimage.maximum_filter(share, _WIDTH_PIXELS) / 2
    return np.maximum(share, np.float32(0.5) * joining(unsure, solid))


def joining(candidates: np.ndarray, solid: np.ndarray) -> np.ndarray:
    """The pieces of `candidates` that touch two or more separate parts of `solid`."""
    (pieces, piece_count), (parts, part_count) = (ndimage.label(mask, _SQUARE) for mask in (candidates, solid))
    beside = sliding_window_view(np.pad(parts, 1), (3, 3))[candidates].reshape(-1, 9)
    contacts = np.unique((pieces[candidates, None].astype(np.int64) * (part_count + 1) + beside)[beside > 0])
    return (np.bincount(contacts // (part_count + 1), minlength=piece_count + 1) >= 2)[pieces]
