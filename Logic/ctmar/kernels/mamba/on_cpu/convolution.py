"""The trunk's convolutions, for inference. Most are too narrow for torch's own kernels to fill a vector."""

# mypy: disable-error-code="no-untyped-def"

import numpy as np

from ctmar.kernels.cpu import kernel
from ctmar.kernels.mamba.on_cpu.tiles import TILE, copy_row, tile, whole_vectors
from ctmar.kernels.matrices import multiply
from ctmar.kernels.vectors import LANES, load, spread, store, store_one

STEP = TILE - 2
"""The pixels that a tile gives. It also holds the one before them and the one after."""


@kernel
def convolve(first, last, out, image, width, layer):
    """One sample, shared out by steps. The weight is (columns × outputs, rows × inputs), for a size of 1 or 3.

    Each column of taps is one matrix product, and the three are shifted as they are added.
    """
    inputs, pixels = image.shape
    size = layer.weight.shape[1] // inputs
    rows, columns, result = tile(size * inputs), tile(len(layer.weight)), tile(np.intp(3))
    for start in range(first * STEP, last * STEP, STEP):
        count = min(STEP, pixels - start)
        for row in range(size):
            origin = start - 1 + (row - size // 2) * width
            low, high = max(0, -origin), min(count + 2, pixels - origin)
            for c in range(inputs):
                if high - low < TILE:
                    for x in range(0, TILE, LANES):
                        store(rows, (row * inputs + c, x), 0.0)
                copy_row(rows[row * inputs + c], low, image[c], origin + low, high - low)
        multiply(columns, layer.weight, rows, whole_vectors(count + 2))
        # Rows 1 and 2 of the result say which pixels have a neighbour to the left, and to the right.
        for x in range(0, count, LANES):
            store(result, (1, x), 1.0)
            store(result, (2, x), 1.0)
        for x in range(-start % width, count + 1, width):
            store_one(result, (1, x), np.float32(0))
            store_one(result, (2, x - 1), np.float32(0))
        for c in range(len(out)):
            for x in range(0, count, LANES):
                value = spread(layer.bias, (c,)) + load(columns, (size // 2 * len(out) + c, x + 1))
                if size == 3:
                    value += load(columns, (c, x)) * load(result, (1, x))
                    value += load(columns, (2 * len(out) + c, x + 2)) * load(result, (2, x))
                store(result, (0, x), value)
            copy_row(out[c], start, result[0], np.intp(0), count)
