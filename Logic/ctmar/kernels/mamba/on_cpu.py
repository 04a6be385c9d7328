"""MARMamba's layers for inference on a CPU, fused so that a row of pixels passes through many while it is in cache.

An image is (height + 2, channels, stride). A row is thus a matrix with pixels along the vector lanes, and one
compiled kernel serves every width. The first and last rows are zero. The stride exceeds the width by at least one
vector; the spare columns hold anything finite, but must be zero before a convolution reads them.

A layer is one matrix (inputs + 1, outputs), with its bias as the last row and a multiple of 4 outputs.
"""

# mypy: disable-error-code="no-untyped-def"

import numpy as np

from ctmar.kernels.cpu import kernel
from ctmar.kernels.mamba.vectors import (
    LANES,
    evens,
    full,
    gelu,
    inlined,
    load,
    maximum,
    root,
    routine,
    softplus,
    spread,
    store,
    times_sigmoid,
)
from ctmar.kernels.scan.on_cpu import CHUNK, advance

_LOWEST = -3e38


@routine
def _multiply(out, layer, rows, width, taps, add):
    """Pass `rows` through a layer, into `out` or onto it. With 3 taps, the layer also sees each pixel's neighbours."""
    inputs = (len(layer) - 1) // taps
    for x in range(0, width, LANES):
        for m in range(0, layer.shape[1], 4):
            k = taps * inputs
            a, b = spread(layer, (k, m)), spread(layer, (k, m + 1))
            c, d = spread(layer, (k, m + 2)), spread(layer, (k, m + 3))
            if add:
                a, b = a + load(out, (m, x)), b + load(out, (m + 1, x))
                c, d = c + load(out, (m + 2, x)), d + load(out, (m + 3, x))
            for tap in range(taps):
                for row in range(inputs):
                    k, value = tap * inputs + row, load(rows, (row, x + tap - taps // 2))
                    a, b = a + spread(layer, (k, m)) * value, b + spread(layer, (k, m + 1)) * value
                    c, d = c + spread(layer, (k, m + 2)) * value, d + spread(layer, (k, m + 3)) * value
            store(out, (m, x), a)
            store(out, (m + 1, x), b)
            store(out, (m + 2, x), c)
            store(out, (m + 3, x), d)


@inlined
def _apply(out, layer, rows, width, add):
    # Typed constants, because numba compiles a routine again for each literal.
    _multiply(out, layer, rows, np.intp(width), np.intp(1), np.bool_(add))


@routine
def _standardise(out, rows, width):
    share = 1.0 / len(rows)
    for x in range(0, width, LANES):
        mean, variance = full(0.0), full(0.0)
        for c in range(len(rows)):
            mean += load(rows, (c, x))
        mean *= share
        for c in range(len(rows)):
            centred = load(rows, (c, x)) - mean
            variance += centred * centred
        scale = 1.0 / root(variance * share + 1e-5)
        for c in range(len(rows)):
            store(out, (c, x), (load(rows, (c, x)) - mean) * scale)


@routine
def _mirror(rows, width):
    for c in range(len(rows)):
        for x in range(width // 2):
            left, right = np.uintp(x), np.uintp(width - 1 - x)
            rows[c, left], rows[c, right] = rows[c, right], rows[c, left]


@kernel
def convolve(start, stop, out, image, layer, width, size):
    """A convolution of size 1 or 3. The layer's inputs are ordered by column, row and channel."""
    channels = image.shape[1]
    rows = image.reshape(-1, image.shape[2])
    for y in range(start + 1, stop + 1):
        _multiply(out[y], layer, rows[(y - size // 2) * channels :], width, size, np.bool_(False))


@kernel
def open_block(start, stop, thirds, image, proj_1, width, scratch):
    """The first norm and projection."""
    for y in range(start + 1, stop + 1):
        _standardise(scratch, image[y], width)
        _apply(thirds[y], proj_1, scratch, width, False)


@kernel
def mamba(thirds, first, upwards, leftwards, width, layers, conv, rates, skip, norm, scratch, bc, state, decays):
    """One branch, in place on its channels from `first`: the Mamba layer, its norm and GELU."""
    in_proj, to_rank, dt_proj, to_bc, out_proj = layers
    inner, height = len(rates), len(thirds) - 2
    # The spare columns just before each row of `projected` keep the steps that the convolution looks back on.
    projected, u, delta = scratch[1 : 2 * inner + 1], scratch[2 * inner + 1 : 3 * inner + 2], scratch[3 * inner + 2 :]
    ranks, y = delta[inner:], delta[inner:]
    for row in range(height):
        rows = thirds[height - row if upwards else row + 1, first : first + inner // 2]
        if leftwards:
            _mirror(rows, width)
        _apply(projected, in_proj, rows, width, False)
        for e in range(inner):
            for x in range(0, width, LANES):
                total = spread(conv, (e, 4))
                for tap in range(4):
                    total += spread(conv, (e, tap)) * load(projected, (e, x + tap - 3))
                store(u, (e, x), times_sigmoid(total, total))
            store(projected, (e, -LANES), load(projected, (e, width - LANES)))
        _apply(ranks, to_rank, u, width, False)
        _apply(delta, dt_proj, ranks, width, False)
        for e in range(inner):
            for x in range(0, width, LANES):
                store(delta, (e, x), softplus(load(delta, (e, x))))
        # With the roles swapped (u's last row is a zero bias), B and C come out step by step, as the scan reads them.
        _apply(bc, u, to_bc, 2 * LANES, False)
        for x in range(0, width, CHUNK):
            advance(state, rates, u, delta, bc, y, x, min(x + CHUNK, width), decays)
        for e in range(inner):
            for x in range(0, width, LANES):
                gate = load(projected, (inner + e, x))
                value = load(y, (e, x)) + spread(skip, (e,)) * load(u, (e, x))
                store(y, (e, x), times_sigmoid(value * gate, gate))
        _apply(rows, out_proj, y, width, False)
        _standardise(rows, rows, width)
        for c in range(len(rows)):
            for x in range(0, width, LANES):
                store(rows, (c, x), gelu(load(rows, (c, x)) * spread(norm, (0, c)) + spread(norm, (1, c))))
        if leftwards:
            _mirror(rows, width)


@kernel
def join_branches(start, stop, thirds, image, firsts, proj_2, fc1, width, scratch):
    """Add the branches' product to the image, then overwrite `thirds` with the feed-forward layer's features."""
    for y in range(start + 1, stop + 1):
        for c in range(len(proj_2) - 1):
            for x in range(0, width, LANES):
                product = full(1.0)
                for first in firsts:
                    product *= load(thirds, (y, first + c, x))
                store(scratch, (c, x), product)
        _apply(image[y], proj_2, scratch, width, True)
        _standardise(scratch, image[y], width)
        _apply(thirds[y], fc1, scratch, width, False)
        for c in range(len(scratch)):
            store(thirds, (y, c, width), 0.0)


@kernel
def close_block(start, stop, features, image, conv, fc2, width, scratch):
    """The rest of the feed-forward layer, for pairs of rows, which share their pooled values."""
    height, channels = len(image) - 2, image.shape[1]
    pooled, active, columns = scratch[:channels], scratch[channels:], scratch[2 * channels :]
    columns[1, -1] = _LOWEST  # the pixel before the maxima in row 2; that before the sums in row 1 stays zero
    for pair in range(start, stop):
        top = 2 * pair + 1
        for c in range(channels):
            for x in range(0, width, LANES):
                total, largest = full(0.0), full(_LOWEST)
                for y in range(max(top - 1, 1), min(top + 1, height) + 1):
                    value = spread(conv, (c, 9))
                    for i in range(3):
                        line = spread(conv, (c, 3 * i)) * load(features, (y + i - 1, c, x - 1))
                        line += spread(conv, (c, 3 * i + 1)) * load(features, (y + i - 1, c, x))
                        value += line + spread(conv, (c, 3 * i + 2)) * load(features, (y + i - 1, c, x + 1))
                    total, largest = total + value, maximum(largest, value)
                store(columns, (1, x), total)
                store(columns, (2, x), largest)
            columns[1, width], columns[2, width] = 0.0, _LOWEST
            for x in range(0, width, LANES):
                mean = (load(columns, (1, x - 1)) + load(columns, (1, x)) + load(columns, (1, x + 1))) * (1 / 9)
                largest = maximum(load(columns, (2, x - 1)), load(columns, (2, x)))
                largest = maximum(largest, load(columns, (2, x + 1)))
                store(pooled, (c, x), evens(mean + times_sigmoid(largest - mean, largest + mean)))
        for y in range(top, min(top + 1, height) + 1):
            for c in range(channels):
                for x in range(0, width, LANES):
                    store(active, (c, x), gelu(load(features, (y, c, x)) + load(pooled, (c, x))))
            _apply(image[y], fc2, active, width, True)
