"""Winograd's F(4×4, 3×3), as in Lavin and Gray 2016: 36 products for 16 pixels, where the direct way takes 144.

Images are (batch, height, width, channels), with channels in whole vectors. A tile is 4×4 pixels of the output. Tiles
and taps are transformed to 36 points, at each of which the convolution is one matrix product over the channels.
"""

# mypy: disable-error-code="no-untyped-def"

import numpy as np

from ctmar.kernels.cpu import kernel
from ctmar.kernels.matrices import add_product, multiply
from ctmar.kernels.vectors import (
    LANES,
    allocating,
    as_matrix,
    full,
    inlined,
    load,
    maximum,
    routine,
    six_rows,
    store,
    store_rows,
    zeros,
)

POINTS = 36
_TILES = 24
"""How many share one pass over the taps."""


@inlined
def _from_inputs(a, b, c, d, e, f):
    even, odd, near, far = e - 4.0 * c, d - 4.0 * b, e - c, d - b
    return 4.0 * a - 5.0 * c + e, even + odd, even - odd, near + 2.0 * far, near - 2.0 * far, 4.0 * b - 5.0 * d + f


@inlined
def _from_taps(a, b, c):
    ends, weighted = (a + c) * (-1 / 6), a * (1 / 24) + c * (1 / 6)
    return a * 0.25, ends - b * (1 / 6), ends + b * (1 / 6), weighted + b * (1 / 12), weighted - b * (1 / 12), c


@inlined
def _to_outputs(a, b, c, d, e, f):
    return a + (b + c) + (d + e), (b - c) + 2.0 * (d - e), (b + c) + 4.0 * (d + e), (b - c) + 8.0 * (d - e) + f


@inlined
def _from_outputs(a, b, c, d):
    """The transpose of `_to_outputs`."""
    even, odd = a + 4.0 * c, 2.0 * b + 8.0 * d
    return a, (a + c) + (b + d), (a + c) - (b + d), even + odd, even - odd, d


@inlined
def _to_taps(a, b, c, d, e, f):
    """The transpose of `_from_taps`."""
    near, far = (b + c) * (-1 / 6), d + e
    return a * 0.25 + near + far * (1 / 24), (c - b) * (1 / 6) + (d - e) * (1 / 12), near + far * (1 / 6) + f


@inlined
def _corner(image, tile):
    """A tile's sample, first row and first column."""
    down, across = (image.shape[1] + 3) // 4, (image.shape[2] + 3) // 4
    return tile // (down * across), tile // across % down * 4, tile % across * 4


@inlined
def _pixel(image, sample, y, x, channel):
    if 0 <= y < image.shape[1] and 0 <= x < image.shape[2]:
        return load(image, (sample, y, x, channel))
    return full(0.0)


@allocating
def _blank_points(channels):
    """(points, tiles × channels), with a gap that keeps the points in different sets of the cache."""
    return zeros(np.intp(POINTS), _TILES * channels + LANES)


@routine
def _transform_inputs(points, image, first, count, half):
    """A point's row becomes a matrix (tiles, channels)."""
    channels = image.shape[3]
    for tile in range(count):
        sample, top, x = _corner(image, first + tile)
        for c in range(0, channels, LANES):
            for i in range(6):
                y = top + i - 1
                a, b = _pixel(image, sample, y, x - 1, c), _pixel(image, sample, y, x, c)
                d, e = _pixel(image, sample, y, x + 1, c), _pixel(image, sample, y, x + 2, c)
                f, g = _pixel(image, sample, y, x + 3, c), _pixel(image, sample, y, x + 4, c)
                store_rows(half, (6 * i, 0), 1, _from_inputs(a, b, d, e, f, g))
            for j in range(6):
                store_rows(points, (j, tile * channels + c), 6, _from_inputs(*six_rows(half, (j, 0), 6)))


@kernel
def transform_taps(first, last, points, taps):
    """(3, 3, inputs, outputs) to (outputs / 16, points, inputs × 16 and a gap), shared out by the first axis."""
    half = zeros(np.intp(POINTS), np.intp(LANES))
    for group in range(first, last):
        target, c = points[group], group * LANES
        for k in range(taps.shape[2]):
            for i in range(3):
                row = _from_taps(load(taps, (i, 0, k, c)), load(taps, (i, 1, k, c)), load(taps, (i, 2, k, c)))
                store_rows(half, (6 * i, 0), 1, row)
            for j in range(6):
                column = _from_taps(load(half, (j, 0)), load(half, (6 + j, 0)), load(half, (12 + j, 0)))
                store_rows(target, (j, k * LANES), 6, column)


@inlined
def _store_pixel(out, at, value, added, floor):
    if at[2] < out.shape[2]:
        store(out, at, maximum(floor, value + load(added, at) if added.size else value))


@kernel
def convolve(first, last, out, image, taps, bias, added, floor):
    """out = max(floor, convolution + bias + added), shared out by tiles. `added` may be empty."""
    inputs = image.shape[3]
    points, products, half = (
        _blank_points(inputs),
        _blank_points(np.intp(LANES)),
        zeros(np.intp(POINTS), np.intp(LANES)),
    )
    for start in range(first, last, _TILES):
        count = min(_TILES, last - start)
        _transform_inputs(points, image, start, count, half)
        for c in range(0, out.shape[3], LANES):
            for point in range(POINTS):
                matrix, rows = (
                    as_matrix(points, (point, 0), count, inputs),
                    as_matrix(taps, (c // LANES, point, 0), inputs, LANES),
                )
                multiply(as_matrix(products, (point, 0), count, LANES), matrix, rows, LANES)
            offset = load(bias, (c,))
            for tile in range(count):
                sample, top, x = _corner(out, start + tile)
                for j in range(6):
                    store_rows(half, (j, 0), 6, _to_outputs(*six_rows(products, (j, tile * LANES), 6)))
                for y in range(top, min(top + 4, out.shape[1])):
                    row = _to_outputs(*six_rows(half, (6 * (y - top), 0), 1))
                    _store_pixel(out, (sample, y, x, c), row[0] + offset, added, floor)
                    _store_pixel(out, (sample, y, x + 1, c), row[1] + offset, added, floor)
                    _store_pixel(out, (sample, y, x + 2, c), row[2] + offset, added, floor)
                    _store_pixel(out, (sample, y, x + 3, c), row[3] + offset, added, floor)


@kernel
def taps_gradient(first, last, d_taps, d_bias, d_out, image, tiles):
    """Fill `d_taps` (3, 3, inputs, outputs) and add to `d_bias`, shared out by vectors of outputs."""
    inputs = image.shape[3]
    points, d_products, half = (
        _blank_points(inputs),
        _blank_points(np.intp(LANES)),
        zeros(np.intp(POINTS), np.intp(LANES)),
    )
    sums = zeros((last - first) * POINTS, (inputs + 1) * LANES)
    for start in range(0, tiles, _TILES):
        count = min(_TILES, tiles - start)
        _transform_inputs(points, image, start, count, half)
        for group in range(first, last):
            c = group * LANES
            for tile in range(count):
                sample, top, x = _corner(d_out, start + tile)
                for i in range(4):
                    a, b = _pixel(d_out, sample, top + i, x, c), _pixel(d_out, sample, top + i, x + 1, c)
                    d, e = _pixel(d_out, sample, top + i, x + 2, c), _pixel(d_out, sample, top + i, x + 3, c)
                    store_rows(half, (6 * i, 0), 1, _from_outputs(a, b, d, e))
                for j in range(6):
                    store_rows(d_products, (j, tile * LANES), 6, _from_outputs(*six_rows(half, (j, 0), 6)[:4]))
                store(d_bias, (c,), load(d_bias, (c,)) + load(d_products, (7, tile * LANES)))  # This point is the sum.
            for point in range(POINTS):
                matrix, rows = (
                    as_matrix(points, (point, 0), count, inputs).T,
                    as_matrix(d_products, (point, 0), count, LANES),
                )
                add_product(
                    as_matrix(sums, ((group - first) * POINTS + point, 0), inputs, LANES), matrix, rows, np.intp(LANES)
                )
    for group in range(first, last):
        for k in range(inputs):
            for j in range(6):
                store_rows(half, (j, 0), 6, _to_taps(*six_rows(sums, ((group - first) * POINTS + j, k * LANES), 6)))
            for i in range(3):
                row = _to_taps(*six_rows(half, (6 * i, 0), 1))
                for j in range(3):
                    store(d_taps, (i, j, k, group * LANES), row[j])
