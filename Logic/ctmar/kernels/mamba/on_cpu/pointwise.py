"""The layers that open and close each half of a block. Work is shared out by tiles, and for gradients not at all."""

# mypy: disable-error-code="no-untyped-def"

from typing import NamedTuple

import numpy as np

from ctmar.kernels.cpu import kernel
from ctmar.kernels.mamba.on_cpu.tiles import (
    TILE,
    Affine,
    add_outer,
    add_sums,
    fetch,
    fill,
    normalise,
    normalise_gradient,
    put,
    tile,
    tiles_in,
)
from ctmar.kernels.matrices import add_product, multiply
from ctmar.kernels.vectors import LANES, load, routine, spread, store


class Opening(NamedTuple):
    norm: Affine
    layer: Affine


class Closing(NamedTuple):
    layer: Affine
    scale: np.ndarray


@kernel
def open_half(first, last, out, image, weights):
    """out = layer(norm(image))"""
    _, channels, pixels = image.shape
    standard, normed, result = tile(channels + 1), tile(channels), tile(channels)
    for job in range(first, last):
        sample, start = job // tiles_in(pixels), job % tiles_in(pixels) * TILE
        length = fetch(standard[:channels], image[sample], start)
        normalise(normed, standard, weights.norm, length)
        fill(result, weights.layer.bias, length)
        add_product(result, weights.layer.weight, normed, length)
        put(out[sample], start, result)


@kernel
def open_half_gradient(d_out, image, d_skipped, weights, d_weights):
    """Turn `d_out` into the image's gradient, with `d_skipped` from the residual connection added."""
    batch, channels, pixels = image.shape
    standard, normed, d_result, d = tile(channels + 1), tile(channels), tile(channels), tile(channels)
    for sample in range(batch):
        for start in range(0, pixels, TILE):
            length = fetch(standard[:channels], image[sample], start)
            normalise(normed, standard, weights.norm, length)
            fetch(d_result, d_out[sample], start)
            add_outer(d_weights.layer.weight, d_result, normed, length)
            add_sums(d_weights.layer.bias, d_result, length)
            multiply(d, weights.layer.weight.T, d_result, length)
            normalise_gradient(d, standard, weights.norm, d_weights.norm, length)
            fetch(d_result, d_skipped[sample], start)
            for c in range(channels):
                for x in range(0, length, LANES):
                    store(d, (c, x), load(d, (c, x)) + load(d_result, (c, x)))
            put(d_out[sample], start, d)


@routine
def _product(out, first, factors, skipped, length):
    """`first` times each group of as many channels in `factors`, except the group that starts at `skipped`."""
    for c in range(len(out)):
        for x in range(0, length, LANES):
            store(out, (c, x), load(first, (c, x)))
        for group in range(0, len(factors), len(out)):
            if group != skipped:
                for x in range(0, length, LANES):
                    store(out, (c, x), load(out, (c, x)) * load(factors, (group + c, x)))


@kernel
def close_half(first, last, out, image, factors, weights):
    """out = image + scale · layer(the product of the factors), which are groups of channels. `out` may be `image`."""
    channels, inputs = weights.layer.weight.shape
    pixels = image.shape[2]
    groups, product, change, result = tile(factors.shape[1]), tile(inputs), tile(channels), tile(channels)
    for job in range(first, last):
        sample, start = job // tiles_in(pixels), job % tiles_in(pixels) * TILE
        length = fetch(groups, factors[sample], start)
        _product(product, groups, groups, np.intp(0), length)
        fill(change, weights.layer.bias, length)
        add_product(change, weights.layer.weight, product, length)
        fetch(result, image[sample], start)
        for c in range(channels):
            for x in range(0, length, LANES):
                store(result, (c, x), load(result, (c, x)) + spread(weights.scale, (c,)) * load(change, (c, x)))
        put(out[sample], start, result)


@kernel
def close_half_gradient(d_factors, d_out, factors, weights, d_weights):
    layer, scale = weights
    channels, inputs = layer.weight.shape
    groups, product, d_product, d_result = tile(factors.shape[1]), tile(inputs), tile(inputs), tile(channels)
    # Gradients as if the scale were one give those of both the layer and the scale, without the layer's output.
    d_weight, d_bias = d_weights.layer
    for sample in range(len(factors)):
        for start in range(0, factors.shape[2], TILE):
            length = fetch(groups, factors[sample], start)
            _product(product, groups, groups, np.intp(0), length)
            fetch(d_result, d_out[sample], start)
            add_outer(d_weight, d_result, product, length)
            add_sums(d_bias, d_result, length)
            for c in range(channels):
                for x in range(0, length, LANES):
                    store(d_result, (c, x), load(d_result, (c, x)) * spread(scale, (c,)))
            multiply(d_product, layer.weight.T, d_result, length)
            for group in range(0, len(groups), inputs):
                _product(product, d_product, groups, group, length)
                put(d_factors[sample, group:], start, product)
    for c in range(channels):
        d_weights.scale[c] = d_bias[c] * layer.bias[c]
        d_bias[c] *= scale[c]
        for k in range(inputs):
            d_weights.scale[c] += d_weight[c, k] * layer.weight[c, k]
            d_weight[c, k] *= scale[c]
