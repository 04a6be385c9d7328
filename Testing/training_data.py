"""Tiny inputs for the tests of `training`. The `clean` and `cases` fixtures are made from them."""

import numpy as np
from scipy import ndimage

from ctmar.phantom import make_phantom
from training.simulator.settings import Settings

SMALL = Settings(sizes={128: 1}, pixel_mm=(1.0, 3.0), idealised=0, scenes={"blobs": 2, "spine": 1})
QUICK = ["crop=32", "batch=2", "pool_gigabytes=0.01", "validation_crops=4", "minutes=60"]
TINY_UNET = ["model.settings={widths=[8,8,8],depths=[1,1,1]}"]


def metal_free():
    """A volume, and its spacing."""
    phantom = make_phantom(size=128)
    hu = np.where(ndimage.binary_dilation(phantom.metal, np.ones((1, 5, 5))), 300, phantom.clean).clip(None, 1800)
    return hu, phantom.spacing


def streaked(size=64, metal_pixels=20, seed=0):
    """A corrupted slice, the clean one and the metal: a noisy disc with a bone, two implants and stripes."""
    rows, columns = np.indices((size, size)) - size // 2
    clean = np.where(np.hypot(rows, columns) < 0.45 * size, 30.0, -1000.0)
    clean[np.hypot(rows - size // 4, columns) < size // 12] = 700
    clean = np.maximum(clean + np.random.default_rng(seed).normal(0, 10, clean.shape), -1000)
    nearest = np.argsort(np.hypot(rows + size // 5, np.abs(columns) - size // 6), axis=None, kind="stable")
    metal = np.isin(np.arange(size * size), nearest[:metal_pixels]).reshape(size, size)
    corrupted = np.where(metal, 9000, clean + 120 * np.sin(rows + 0.3 * columns))
    return corrupted.astype(np.float32), clean.astype(np.float32), metal
