"""Small matrix products for CPU kernels. `matrix` may have any strides; `rows` and `out` are read in vectors."""

# mypy: disable-error-code="no-untyped-def"

import numpy as np

from ctmar.kernels.vectors import LANES, full, inlined, load, routine, spread, store


@routine
def _multiply(out, matrix, rows, start, stop, add):
    outputs, inputs = matrix.shape
    for x in range(start, stop, LANES):
        for m in range(0, outputs - 3, 4):
            a = b = c = d = full(0.0)
            if add:
                a, b, c, d = load(out, (m, x)), load(out, (m + 1, x)), load(out, (m + 2, x)), load(out, (m + 3, x))
            for k in range(inputs):
                value = load(rows, (k, x))
                a, b = a + spread(matrix, (m, k)) * value, b + spread(matrix, (m + 1, k)) * value
                c, d = c + spread(matrix, (m + 2, k)) * value, d + spread(matrix, (m + 3, k)) * value
            store(out, (m, x), a)
            store(out, (m + 1, x), b)
            store(out, (m + 2, x), c)
            store(out, (m + 3, x), d)
        for m in range(outputs // 4 * 4, outputs):
            a = load(out, (m, x)) if add else full(0.0)
            for k in range(inputs):
                a += spread(matrix, (m, k)) * load(rows, (k, x))
            store(out, (m, x), a)


@inlined
def multiply(out, matrix, rows, length, start=0):
    """out = matrix @ rows"""
    # Typed constants, because numba compiles a routine again for each literal.
    _multiply(out, matrix, rows, np.intp(start), np.intp(length), np.bool_(False))


@inlined
def add_product(out, matrix, rows, length):
    """out += matrix @ rows"""
    _multiply(out, matrix, rows, np.intp(0), length, np.bool_(True))
