"""Sixteen floats as one numba value, which LLVM maps to whatever vector registers the processor has.

Loads and stores take an array and a tuple of indices, run along the last axis, and check no bounds.
"""

# mypy: disable-error-code="no-untyped-def"

import operator

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

LANES = 16
LOG2_E = 1.4426950408889634
_FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)
_WORD = ir.IntType(64)

# Helpers of kernels. They allocate nothing, so they need not count references to the arrays they are lent.
routine = register_jitable(fastmath={"contract", "nsz"}, error_model="numpy", _nrt=False)
inlined = register_jitable(fastmath={"contract", "nsz"}, error_model="numpy", _nrt=False, forceinline=True)
allocating = register_jitable(error_model="numpy")


@allocating
def zeros(rows, columns):
    """Zeros that start on a cache line, with at least a vector more before them and after them."""
    flat = np.zeros(rows * columns + 3 * LANES, np.float32)
    start = 2 * LANES - np.intp(flat.ctypes.data) // 4 % LANES
    return flat[start : start + rows * columns].reshape((rows, columns))


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("ctmar.Vector")


vector = Vector()


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager, numba_type):
        super().__init__(manager, numba_type, _FLOATS)


def _shuffle(builder, value, lanes):
    return builder.shuffle_vector(value, value, ir.Constant(_INTEGERS, list(lanes)))


def _as_vector(context, builder, value, numba_type):
    if isinstance(numba_type, Vector):
        return value
    scalar = context.cast(builder, value, numba_type, types.float32)
    return _shuffle(builder, builder.insert_element(_FLOATS(ir.Undefined), scalar, ir.IntType(32)(0)), [0] * LANES)


def _elementwise(build):
    """Code generation for `build(builder, *vectors)`; scalars are spread over the lanes."""

    def generate(context, builder, signature, arguments):
        return build(builder, *(_as_vector(context, builder, *pair) for pair in zip(arguments, signature.args)))

    return generate


def _llvm(builder, name, value):
    function_type = ir.FunctionType(_FLOATS, [_FLOATS])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.v16f32"), [value])


def _define(operations, instruction):
    generate = _elementwise(lambda builder, a, b: getattr(builder, instruction)(a, b))
    for operation in operations:
        type_callable(operation)(lambda context: lambda a, b: vector if vector in (a, b) else None)
        for pair in (Vector, Vector), (Vector, types.Float), (types.Float, Vector):
            lower_builtin(operation, *pair)(generate)


_define((operator.add, operator.iadd), "fadd")
_define((operator.sub, operator.isub), "fsub")
_define((operator.mul, operator.imul), "fmul")
_define((operator.truediv,), "fdiv")


def _address(context, builder, signature, arguments, place=0, rows_down=None):
    """Of the element that the array and indices at `place` among the arguments name."""
    array_type, index_types = signature.args[place : place + 2]
    array = context.make_array(array_type)(context, builder, arguments[place])
    indices = cgutils.unpack_tuple(builder, arguments[place + 1])
    indices = [context.cast(builder, index, kind, types.intp) for index, kind in zip(indices, index_types)]
    if rows_down is not None:
        indices[0] = builder.add(indices[0], rows_down)
    return cgutils.get_item_pointer(context, builder, array_type, array, indices)


def _exchange(builder, pair, half):
    """Two vectors with the first's lanes that have the bit `half` swapped for the second's that lack it."""
    lower = [(lane ^ half) + LANES if lane & half else lane for lane in range(LANES)]
    return [builder.shuffle_vector(*pair, _INTEGERS([lane ^ bit for lane in lower])) for bit in (0, half)]


@intrinsic
def load(typing, array, index):
    def generate(context, builder, *call):
        return builder.load(builder.bitcast(_address(context, builder, *call), _FLOATS.as_pointer()), align=4)

    return vector(array, index), generate


@intrinsic
def spread(typing, array, index):
    """One element in every lane."""

    def generate(context, builder, *call):
        return _as_vector(context, builder, builder.load(_address(context, builder, *call)), array.dtype)

    return vector(array, index), generate


@intrinsic
def store(typing, array, index, value):
    def generate(context, builder, signature, arguments):
        address = builder.bitcast(_address(context, builder, signature, arguments), _FLOATS.as_pointer())
        builder.store(_as_vector(context, builder, arguments[2], value), address, align=4)

    return types.none(array, index, value), generate


def _rows(context, builder, signature, arguments, count):
    steps = (builder.mul(arguments[2], _WORD(row)) for row in range(count))
    return [
        builder.bitcast(_address(context, builder, signature, arguments, 0, step), _FLOATS.as_pointer())
        for step in steps
    ]


@intrinsic
def six_rows(typing, array, index, step):
    """A tuple of vectors from every `step`-th row."""

    def generate(context, builder, signature, arguments):
        values = [builder.load(row, align=4) for row in _rows(context, builder, signature, arguments, 6)]
        return context.make_tuple(builder, signature.return_type, values)

    return types.UniTuple(vector, 6)(array, index, types.intp), generate


@intrinsic
def store_rows(typing, array, index, step, values):
    """Store a tuple of vectors in every `step`-th row."""

    def generate(context, builder, signature, arguments):
        rows = _rows(context, builder, signature, arguments, len(values))
        for row, value in zip(rows, cgutils.unpack_tuple(builder, arguments[3])):
            builder.store(value, row, align=4)

    return types.none(array, index, types.intp, values), generate


@intrinsic
def as_matrix(typing, array, index, height, width):
    """A view of what follows an element. It does not keep the array alive."""

    def generate(context, builder, signature, arguments):
        view, size = context.make_array(signature.return_type)(context, builder), _WORD(4)
        strides = builder.mul(arguments[3], size), size
        data = _address(context, builder, signature, arguments)
        context.populate_array(view, data=data, shape=arguments[2:], strides=strides, itemsize=size, meminfo=None)
        return view._getvalue()

    return types.float32[:, ::1](array, index, types.intp, types.intp), generate


@intrinsic
def store_whole(typing, array, index, value):
    """Store whole numbers in an array of 32-bit integers."""

    def generate(context, builder, signature, arguments):
        address = builder.bitcast(_address(context, builder, signature, arguments), _INTEGERS.as_pointer())
        builder.store(builder.fptosi(arguments[2], _INTEGERS), address, align=4)

    return types.none(array, index, value), generate


@intrinsic
def load_one(typing, array, index):
    return array.dtype(array, index), lambda context, builder, *call: builder.load(_address(context, builder, *call))


@intrinsic
def store_one(typing, array, index, value):
    def generate(context, builder, signature, arguments):
        builder.store(arguments[2], _address(context, builder, signature, arguments))

    return types.none(array, index, array.dtype), generate


@intrinsic
def transpose_square(typing, target, to, source, corner):
    """Copy 16 rows of one vector each, transposed."""

    def generate(context, builder, *call):
        def row(place, number):
            return builder.bitcast(_address(context, builder, *call, place, _WORD(number)), _FLOATS.as_pointer())

        rows = [builder.load(row(2, number), align=4) for number in range(LANES)]
        for half in 8, 4, 2, 1:
            for upper in (number for number in range(LANES) if not number & half):
                rows[upper], rows[upper + half] = _exchange(builder, (rows[upper], rows[upper + half]), half)
        for number, value in enumerate(rows):
            builder.store(value, row(0, number), align=4)

    return types.none(target, to, source, corner), generate


@intrinsic
def total(typing, value):
    """The sum of the lanes."""

    def generate(context, builder, signature, arguments):
        value = arguments[0]
        for half in 8, 4, 2, 1:
            value = builder.fadd(value, _shuffle(builder, value, (lane ^ half for lane in range(LANES))))
        return builder.extract_element(value, ir.IntType(32)(0))

    return types.float32(value), generate


@intrinsic
def row_totals(typing, array, first):
    """The sums of 16 rows of one vector each, as one vector. This takes half the operations of 16 totals."""

    def generate(context, builder, signature, arguments):
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        rows = builder.bitcast(array.data, _FLOATS.as_pointer())

        def folded(row, half):
            if half == LANES:
                return builder.load(builder.gep(rows, [builder.add(arguments[1], arguments[1].type(row))]), align=4)
            return builder.fadd(*_exchange(builder, (folded(row, 2 * half), folded(row + half, 2 * half)), half))

        return folded(0, 1)

    return vector(array, types.intp), generate


@intrinsic
def full(typing, value):
    return vector(value), _elementwise(lambda builder, x: x)


@intrinsic
def maximum(typing, a, b):
    """The larger, or b if it is not a number."""
    return vector(a, b), _elementwise(lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y))


@intrinsic
def minimum(typing, a, b):
    return vector(a, b), _elementwise(lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), x, y))


@intrinsic
def where_at_least(typing, a, b, value):
    """The value where a >= b, and zero elsewhere."""

    def build(builder, x, y, kept):
        return builder.select(builder.fcmp_ordered(">=", x, y), kept, _FLOATS(None))

    return vector(a, b, value), _elementwise(build)


@intrinsic
def lane_numbers(typing):
    return vector(), _elementwise(lambda builder: _FLOATS([float(lane) for lane in range(LANES)]))


@intrinsic
def absolute(typing, value):
    return vector(value), _elementwise(lambda builder, x: _llvm(builder, "fabs", x))


@intrinsic
def root(typing, value):
    return vector(value), _elementwise(lambda builder, x: _llvm(builder, "sqrt", x))


@intrinsic
def evens(typing, value):
    """Each even lane twice."""
    return vector(value), _elementwise(lambda builder, x: _shuffle(builder, x, (lane & ~1 for lane in range(LANES))))


@intrinsic
def lower_halves(typing, a, b):
    """The first eight lanes of each."""
    return vector(a, b), _elementwise(lambda builder, *pair: _exchange(builder, pair, 8)[0])


@intrinsic
def floor(typing, value):
    return vector(value), _elementwise(lambda builder, x: _llvm(builder, "floor", x))


@intrinsic
def reverse(typing, value):
    return vector(value), _elementwise(lambda builder, x: _shuffle(builder, x, reversed(range(LANES))))


@intrinsic
def swap_pairs(typing, value):
    return vector(value), _elementwise(lambda builder, x: _shuffle(builder, x, (lane ^ 1 for lane in range(LANES))))


@intrinsic
def _nearest(typing, value):
    return vector(value), _elementwise(lambda builder, x: _llvm(builder, "rint", x))


@intrinsic
def _times_power_of_two(typing, value, power):
    def build(builder, x, whole):
        exponent = builder.shl(builder.fptosi(whole, _INTEGERS), ir.Constant(_INTEGERS, [23] * LANES))
        return builder.bitcast(builder.add(builder.bitcast(x, _INTEGERS), exponent), _FLOATS)

    return vector(value, power), _elementwise(build)


@inlined
def exp2(x):
    """2 to a power below 127, within 3e-6 of its size. It stops at 2**-40, which keeps products from going denormal."""
    x = maximum(-40.0, x)
    whole = _nearest(x)
    f = x - whole
    return _times_power_of_two(1.0 + f * (0.693124189 + f * (0.240240988 + f * (0.055906468 + f * 0.009582856))), whole)


@inlined
def times_sigmoid(value, x):
    return value / (1.0 + exp2(minimum(40.0, x * -LOG2_E)))


@inlined
def softplus(x):
    small = exp2(absolute(x) * -LOG2_E)
    s = small / (2.0 + small)  # ln(1 + small) is 2 artanh(s)
    q = s * s
    return maximum(0.0, x) + s * (2.0 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9 + q * (2 / 11))))))


@inlined
def times_silu_slope(value, x):
    sigmoid = times_sigmoid(1.0, x)
    return value * sigmoid * (1.0 + x * (1.0 - sigmoid))


@inlined
def _normal(x):
    """The normal distribution's density, and its tail beyond |x| by formula 26.2.17 of Abramowitz and Stegun."""
    density, t = 0.3989422804 * exp2(x * x * (-0.5 * LOG2_E)), 1.0 / (1.0 + 0.2316419 * absolute(x))
    series = t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    return density, density * series


@inlined
def gelu(x):
    return maximum(0.0, x) - absolute(x) * _normal(x)[1]


@inlined
def gelu_slope(x):
    density, tail = _normal(x)
    return tail + where_at_least(x, 0.0, 1.0 - 2.0 * tail) + x * density
