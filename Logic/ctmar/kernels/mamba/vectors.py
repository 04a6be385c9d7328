"""Sixteen floats as one numba value, which LLVM maps to whatever vector registers the processor has.

Loads and stores take an array and a tuple of indices, run along the last axis, and check no bounds. numba's cache
does not notice edits to this file: delete `__pycache__` after making one.
"""

# mypy: disable-error-code="no-untyped-def"

import operator

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

LANES = 16
LOG2_E = 1.4426950408889634
_FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)

# Helpers of kernels. They allocate nothing, so they need not count references to the arrays they are lent.
routine = register_jitable(fastmath={"contract", "nsz"}, error_model="numpy", _nrt=False)
inlined = register_jitable(fastmath={"contract", "nsz"}, error_model="numpy", _nrt=False, forceinline=True)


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


def _address(context, builder, signature, arguments):
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    indices = cgutils.unpack_tuple(builder, arguments[1])
    indices = [context.cast(builder, index, kind, types.intp) for index, kind in zip(indices, signature.args[1])]
    return cgutils.get_item_pointer(context, builder, signature.args[0], array, indices)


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


@intrinsic
def store_sum(typing, array, index, value):
    """Store the sum of the lanes in one element."""

    def generate(context, builder, signature, arguments):
        total = arguments[2]
        for half in 8, 4, 2, 1:
            total = builder.fadd(total, _shuffle(builder, total, (lane ^ half for lane in range(LANES))))
        first = builder.extract_element(total, ir.IntType(32)(0))
        builder.store(first, _address(context, builder, signature, arguments))

    return types.none(array, index, value), generate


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
def gelu(x):
    """The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun."""
    size = absolute(x)
    t = 1.0 / (1.0 + 0.2316419 * size)
    series = t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    return maximum(0.0, x) - size * 0.3989422804 * series * exp2(x * x * (-0.5 * LOG2_E))
