"""The middle of the feed-forward layer, channel by channel: GELU of the features plus their pooled context.

A plane is a copy of one channel with a row above, two below and at least a vector after each row. Vectors hold
each 3×3 window of stride 2 in the lane of its centre, an even one.
"""

# mypy: disable-error-code="no-untyped-def"

import numpy as np

from ctmar.kernels.cpu import kernel
from ctmar.kernels.mamba.on_cpu.tiles import copy_row, whole_vectors
from ctmar.kernels.vectors import (
    LANES,
    allocating,
    evens,
    full,
    gelu,
    gelu_slope,
    inlined,
    lane_numbers,
    load,
    maximum,
    routine,
    spread,
    store,
    swap_pairs,
    times_sigmoid,
    total,
    where_at_least,
    zeros,
)

_OUTSIDE = -1e30
"""The context beyond the image, which no maximum picks and which averages take as zero."""


@allocating
def _plane(height, width):
    return zeros(height + 3, whole_vectors(width) + LANES)


@allocating
def _context_plane(height, width):
    plane = _plane(height, width)
    for x in range(-LANES, plane.size, LANES):
        store(plane, (0, x), _OUTSIDE)
    return plane


@routine
def _fetch(plane, channel, width):
    for y in range(len(plane) - 3):
        copy_row(plane[y + 1], np.intp(0), channel, y * width, width)


@inlined
def _around(plane, taps, y, x, direction):
    """A 3×3 convolution if `direction` is 1, and its transpose if it is -1."""
    result = full(0.0)
    for i in range(3):
        row = y + direction * (i - 1)
        line = spread(taps, (3 * i,)) * load(plane, (row, x - direction))
        line += spread(taps, (3 * i + 1,)) * load(plane, (row, x))
        result += line + spread(taps, (3 * i + 2,)) * load(plane, (row, x + direction))
    return result


@routine
def _convolve(context, features, conv, c, width):
    taps = conv.weight[c]
    for y in range(1, len(features) - 2):
        for x in range(0, width, LANES):
            store(context, (y, x), _around(features, taps, y, x, 1) + spread(conv.bias, (c,)))
        store(context, (y, width), _OUTSIDE)


@inlined
def _window(context, y, x):
    """The mean and the maximum."""
    summed, largest = full(0.0), full(_OUTSIDE)
    for i in range(-1, 2):
        for j in range(-1, 2):
            value = load(context, (y + i, x + j))
            summed, largest = summed + where_at_least(value, _OUTSIDE / 2, value), maximum(largest, value)
    # Windows beyond the image are given a maximum that keeps what follows finite.
    return evens(summed * (1 / 9)), evens(where_at_least(largest, _OUTSIDE / 2, largest))


@kernel
def pool(first, last, out, image, width, conv):
    """Work is shared out by the channels of all samples."""
    channels, height = image.shape[1], image.shape[2] // width
    features, context, rows = _plane(height, width), _context_plane(height, width), _plane(np.intp(0), width)
    for job in range(first, last):
        sample, c = job // channels, job % channels
        _fetch(features, image[sample, c], width)
        _convolve(context, features, conv, c, width)
        for y in range(1, height + 1, 2):
            for x in range(0, width, LANES):
                mean, largest = _window(context, y, x)
                store(rows, (2, x), mean + times_sigmoid(largest - mean, largest + mean))
            for i in range(min(2, height + 1 - y)):
                for x in range(0, width, LANES):
                    store(rows, (0, x), gelu(load(features, (y + i, x)) + load(rows, (2, x))))
                copy_row(out[sample, c], (y + i - 1) * width, rows[0], np.intp(0), width)


@routine
def _window_gradient(d_context, d, context, features, width):
    """Turn `d` into the gradient before the GELU, and spread that of each window over its context."""
    is_centre = where_at_least(evens(lane_numbers()), lane_numbers(), 1.0)
    for y in range(1, len(features) - 2, 2):
        for x in range(0, width, LANES):
            mean, largest = _window(context, y, x)
            gate, gap = times_sigmoid(1.0, largest + mean), largest - mean
            d_pooled = full(0.0)
            for row in range(y, y + 2):
                d_sum = load(d, (row, x)) * gelu_slope(load(features, (row, x)) + mean + gate * gap)
                store(d, (row, x), d_sum)
                d_pooled += d_sum
            d_pooled = (d_pooled + swap_pairs(d_pooled)) * is_centre
            d_gate = d_pooled * gap * gate * (1.0 - gate)
            d_each, d_largest = (d_pooled * (1.0 - gate) + d_gate) * (1 / 9), d_pooled * gate + d_gate
            for row in range(y - 1, y + 2):
                # Of equal values the first takes the maximum's gradient, as in torch.
                left = where_at_least(load(context, (row, x - 1)), largest, d_largest)
                centre = where_at_least(load(context, (row, x)), largest, d_largest - left)
                right = where_at_least(load(context, (row, x + 1)), largest, d_largest - left - centre)
                d_largest = d_largest - left - centre - right
                own = load(d_context, (0, row, x)) + d_each + centre + swap_pairs(d_each + right)
                store(d_context, (0, row, x), own)
                store(d_context, (1, row, x), load(d_context, (1, row, x)) + d_each + left)


@kernel
def pool_gradient(d_out, image, width, conv, d_conv):
    """Turn `d_out` into the image's gradient."""
    batch, channels, height = image.shape[0], image.shape[1], image.shape[2] // width
    features, context, d = _plane(height, width), _context_plane(height, width), _plane(height, width)
    # What windows owe the pixel to their left is gathered apart, since overlapping stores are slow.
    parts = _plane(2 * height + 3, width).reshape((2, *features.shape))
    d_context, row = _plane(height, width), _plane(np.intp(0), width)[0]
    for sample in range(batch):
        for c in range(channels):
            _fetch(features, image[sample, c], width)
            _fetch(d, d_out[sample, c], width)
            _convolve(context, features, conv, c, width)
            for x in range(0, parts.size, LANES):
                store(parts, (0, 0, x), 0.0)
            _window_gradient(parts, d, context, features, width)
            d_bias = full(0.0)
            for y in range(1, height + 1):
                for x in range(0, width, LANES):
                    joined = load(parts, (0, y, x)) + load(parts, (1, y, x + 1))
                    joined = where_at_least(load(context, (y, x)), _OUTSIDE / 2, joined)
                    store(d_context, (y, x), joined)
                    d_bias += joined
            d_conv.bias[c] += total(d_bias)
            for i in range(3):
                left = centre = right = full(0.0)
                for y in range(1, height + 1):
                    for x in range(0, width, LANES):
                        d_here = load(d_context, (y, x))
                        left += d_here * load(features, (y + i - 1, x - 1))
                        centre += d_here * load(features, (y + i - 1, x))
                        right += d_here * load(features, (y + i - 1, x + 1))
                d_conv.weight[c, 3 * i] += total(left)
                d_conv.weight[c, 3 * i + 1] += total(centre)
                d_conv.weight[c, 3 * i + 2] += total(right)
            taps = conv.weight[c]
            for y in range(1, height + 1):
                for x in range(0, width, LANES):
                    store(row, (x,), load(d, (y, x)) + _around(d_context, taps, y, x, -1))
                copy_row(d_out[sample, c], (y - 1) * width, row, np.intp(0), width)
