"""The order in which a branch reads an image, and copying tiles along it."""

# mypy: disable-error-code="no-untyped-def"

import functools
from typing import NamedTuple

import numpy as np

from ctmar.kernels.mamba.on_cpu.tiles import TILE, whole_vectors
from ctmar.kernels.vectors import LANES, load, load_one, reverse, routine, store, store_one


class Route(NamedTuple):
    channels: np.ndarray
    pixels: np.ndarray
    """The pixel at each step."""
    directions: np.ndarray
    """For each vector of steps: 1 or -1 if its pixels lie side by side, ascending or descending, and otherwise 0."""


@functools.lru_cache(maxsize=12)
def route(channels: int, height: int, width: int, flips: tuple[int, ...]) -> Route:
    """`flips` are axes of (batch, height, width, channels)."""
    pixels = np.flip(np.arange(height * width, dtype=np.int32).reshape(1, height, width, 1), flips).flatten()
    moves = np.diff(np.pad(pixels, (0, -len(pixels) % LANES), "edge").reshape(-1, LANES))
    directions = (moves == 1).all(1).astype(np.int8) - (moves == -1).all(1)
    return Route(np.arange(channels)[:: -1 if 3 in flips else 1].copy(), pixels, directions)


@routine
def gather(rows, image, route, start, look_back):
    """Fetch a tile, with `look_back` earlier steps before each row, and return its length."""
    count = min(TILE, len(route.pixels) - start)
    for t in range(0, count, LANES):
        direction, pixel = load_one(route.directions, ((start + t) // LANES,)), load_one(route.pixels, (start + t,))
        for c in range(len(rows)):
            channel = load_one(route.channels, (c,))
            if direction > 0:
                store(rows, (c, t), load(image, (channel, pixel)))
            elif direction < 0:
                store(rows, (c, t), reverse(load(image, (channel, pixel + 1 - LANES))))
            else:
                store(rows, (c, t), 0.0)
                for step in range(t, min(t + LANES, count)):
                    store_one(rows, (c, step), load_one(image, (channel, load_one(route.pixels, (start + step,)))))
    for c in range(len(rows)):
        for t in range(-look_back, 0):
            store_one(rows, (c, t), image[route.channels[c], route.pixels[start + t]] if start else np.float32(0))
    return whole_vectors(count)


@routine
def scatter(image, route, start, rows):
    count = min(TILE, len(route.pixels) - start)
    for t in range(0, count, LANES):
        direction, pixel = load_one(route.directions, ((start + t) // LANES,)), load_one(route.pixels, (start + t,))
        for c in range(len(rows)):
            channel = load_one(route.channels, (c,))
            if direction > 0:
                store(image, (channel, pixel), load(rows, (c, t)))
            elif direction < 0:
                store(image, (channel, pixel + 1 - LANES), reverse(load(rows, (c, t))))
            else:
                for step in range(t, min(t + LANES, count)):
                    store_one(image, (channel, load_one(route.pixels, (start + step,))), load_one(rows, (c, step)))
