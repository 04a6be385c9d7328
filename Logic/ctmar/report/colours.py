"""Values as colours: arrays with a last axis of red, green and blue, from 0 to 1."""

from __future__ import annotations

import numpy as np
from PIL import Image

SOFT_HU, BONE_WINDOW_HU = (-260, 340), (-500, 1500)


def grey(hu: np.ndarray, window: tuple[float, float] = SOFT_HU) -> np.ndarray:
    return np.interp(hu, window, (0, 1))[..., np.newaxis].repeat(3, axis=-1)


def heat(share: np.ndarray, hu: np.ndarray) -> np.ndarray:
    """From black through red and yellow to white, over a dim copy of the anatomy."""
    return 0.75 * (3 * share[..., np.newaxis] - np.arange(3)).clip(0, 1) + 0.25 * grey(hu)


def signed(share: np.ndarray) -> np.ndarray:
    """From blue at -1 through black to orange at 1."""
    share = share.clip(-1, 1)[..., np.newaxis]
    return np.abs(share) * np.where(share > 0, (1, 0.6, 0.15), (0.25, 0.6, 1))


def as_image(colours: np.ndarray) -> Image.Image:
    return Image.fromarray(np.rint(255 * np.nan_to_num(colours).clip(0, 1)).astype(np.uint8))
