"""A tile is (channels, STRIDE): up to TILE pixels of an image, and a spare vector after each row.

Routines take the number of pixels rounded up to whole vectors. Fetching fills the excess with zeros, so gradients are
zero there and add nothing to those of weights.
"""

# mypy: disable-error-code="no-untyped-def"

from typing import NamedTuple

import numpy as np

from ctmar.kernels.scan.chunks import CHUNK
from ctmar.kernels.vectors import (
    LANES,
    allocating,
    full,
    inlined,
    load,
    load_one,
    root,
    routine,
    spread,
    store,
    store_one,
    total,
    zeros,
)

TILE = 4 * CHUNK
STRIDE = TILE + LANES


class Affine(NamedTuple):
    """The weight and bias of a norm, a linear layer or a depthwise convolution."""

    weight: np.ndarray
    bias: np.ndarray


@allocating
def tile(channels):
    return zeros(channels, STRIDE)


@inlined
def whole_vectors(count):
    return (count + LANES - 1) // LANES * LANES


@inlined
def tiles_in(pixels):
    return (pixels + TILE - 1) // TILE


@inlined
def copy_row(target, to, source, start, count):
    """Copy `count` values between rows, touching none beyond them."""
    for x in range(0, count - LANES, LANES):
        store(target, (to + x,), load(source, (start + x,)))
    if count >= LANES:
        store(target, (to + count - LANES,), load(source, (start + count - LANES,)))
    else:
        for x in range(count):
            store_one(target, (to + x,), load_one(source, (start + x,)))


@routine
def fetch(rows, image, start):
    """Copy a tile from an image's first channels, and return its length."""
    count = min(TILE, image.shape[1] - start)
    for c in range(len(rows)):
        store(rows, (c, whole_vectors(count) - LANES), 0.0)
        copy_row(rows[c], np.intp(0), image[c], start, count)
    return whole_vectors(count)


@routine
def put(image, start, rows):
    for c in range(len(rows)):
        copy_row(image[c], start, rows[c], np.intp(0), min(TILE, image.shape[1] - start))


@routine
def fill(rows, values, length):
    """Set each row to its value."""
    for c in range(len(rows)):
        for x in range(0, length, LANES):
            store(rows, (c, x), spread(values, (c,)))


@routine
def add_outer(d_matrix, d_out, rows, length):
    """d_matrix += d_out @ rows.T"""
    outputs, inputs = d_matrix.shape
    for m in range(0, outputs, 2):
        n = min(m + 1, outputs - 1)
        for k in range(0, inputs, 2):
            j = min(k + 1, inputs - 1)
            a = b = c = d = full(0.0)
            for x in range(0, length, LANES):
                upper, lower = load(d_out, (m, x)), load(d_out, (n, x))
                left, right = load(rows, (k, x)), load(rows, (j, x))
                a, b, c, d = a + upper * left, b + upper * right, c + lower * left, d + lower * right
            # At an odd edge two places are the same, and get the same value twice.
            first, second = load_one(d_matrix, (m, k)) + total(a), load_one(d_matrix, (m, j)) + total(b)
            third, fourth = load_one(d_matrix, (n, k)) + total(c), load_one(d_matrix, (n, j)) + total(d)
            store_one(d_matrix, (m, k), first)
            store_one(d_matrix, (m, j), second)
            store_one(d_matrix, (n, k), third)
            store_one(d_matrix, (n, j), fourth)


@routine
def add_sums(d_bias, d_out, length):
    for c in range(len(d_bias)):
        summed = full(0.0)
        for x in range(0, length, LANES):
            summed += load(d_out, (c, x))
        d_bias[c] += total(summed)


@routine
def normalise(out, rows, norm, length):
    """A layer norm over the channels. For the gradient, `rows` become standardised, and their last one the scale."""
    channels = len(norm.weight)
    share = 1.0 / channels
    for x in range(0, length, LANES):
        mean = variance = full(0.0)
        for c in range(channels):
            mean += load(rows, (c, x))
        mean *= share
        for c in range(channels):
            centred = load(rows, (c, x)) - mean
            variance += centred * centred
        scale = 1.0 / root(variance * share + 1e-5)
        store(rows, (channels, x), scale)
        for c in range(channels):
            standard = (load(rows, (c, x)) - mean) * scale
            store(rows, (c, x), standard)
            store(out, (c, x), standard * spread(norm.weight, (c,)) + spread(norm.bias, (c,)))


@routine
def normalise_gradient(d, rows, norm, d_norm, length):
    """Turn `d` from the gradient of a norm's output into that of its input. `rows` are as `normalise` left them."""
    channels = len(norm.weight)
    add_sums(d_norm.bias, d, length)
    for c in range(channels):
        summed = full(0.0)
        for x in range(0, length, LANES):
            summed += load(d, (c, x)) * load(rows, (c, x))
        d_norm.weight[c] += total(summed)
    for x in range(0, length, LANES):
        mean = along = full(0.0)
        for c in range(channels):
            d_standard = load(d, (c, x)) * spread(norm.weight, (c,))
            mean, along = mean + d_standard, along + d_standard * load(rows, (c, x))
        mean, along = mean * (1.0 / channels), along * (1.0 / channels)
        for c in range(channels):
            d_standard = load(d, (c, x)) * spread(norm.weight, (c,))
            store(d, (c, x), (d_standard - mean - along * load(rows, (c, x))) * load(rows, (channels, x)))
