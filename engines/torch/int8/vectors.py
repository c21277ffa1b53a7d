"""Small matrices that live in vector registers, as a type for Numba.

Arithmetic on them broadcasts as NumPy's does. Nothing is reordered, so a row's result never depends on the
rows beside it. The operations can be called only from compiled code.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

# Numba calls an intrinsic with types while it compiles, and with values nowhere, so mypy cannot follow them.
Value: TypeAlias = Any
Operation = Callable[..., Value]

ROWS, LANES = 6, 32  # the shape of a product: with its running total, it fills 24 of AVX-512's 32 registers


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM has this type, but llvmlite has no name for it."""

    def _to_string(self) -> str:
        return "bfloat"


F32, BF16, I32 = ir.FloatType(), _BFloat(), ir.IntType(32)

# Kernels allocate nothing, and counting references to their arrays would cost more than some of them do.
_KERNEL_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cpython_wrapper": True}
kernel: Callable[[Operation], Operation] = njit(**_KERNEL_OPTIONS)


class Vectors(types.Type):
    def __init__(self, dtype: Value, rows: int, lanes: int) -> None:
        self.dtype, self.rows, self.lanes = dtype, rows, lanes
        super().__init__(f"Vectors({dtype}, {rows}, {lanes})")


@register_model(Vectors)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Value, kind: Vectors) -> None:
        row = ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.lanes)
        super().__init__(manager, kind, ir.ArrayType(row, kind.rows))  # type: ignore[no-untyped-call]


def primitive(definition: Operation) -> Operation:
    """`definition` takes the arguments' types, and returns the result's type and what emits its code."""
    return intrinsic(prefer_literal=True)(definition)


def call(builder: Value, name: str, result: Value, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def pick_lanes(builder: Value, lanes: Value, first: Value, second: Value = None) -> Value:
    order = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
    return builder.shuffle_vector(first, second or first, order)


def by_row(result: Vectors, emit: Operation, *kinds: Value) -> Value:
    """Call `emit` for each row of the result, with that row of each argument. Numbers become float32."""

    def generate(context: Value, builder: Value, _: Value, arguments: Value) -> Value:
        def row_of(kind: Value, value: Value, row: int) -> Value:
            if isinstance(kind, Vectors):
                vector = builder.extract_value(value, row % kind.rows)
            else:
                number = context.cast(builder, value, kind, types.float32)
                vector = builder.insert_element(ir.VectorType(F32, 1)(None), number, I32(0))
            return pick_lanes(builder, [0] * result.lanes, vector) if vector.type.count == 1 else vector

        pairs = list(zip(kinds, arguments, strict=True))
        rows = [emit(builder, *(row_of(*pair, row) for pair in pairs)) for row in range(result.rows)]
        return cgutils.pack_array(builder, rows)

    return result(*kinds), generate


def _broadcast(*kinds: Value) -> Vectors:
    shaped = [kind for kind in kinds if isinstance(kind, Vectors)]
    return Vectors(shaped[0].dtype, max(kind.rows for kind in shaped), max(kind.lanes for kind in shaped))


def _binary(emit: Operation, *operators: Value) -> Operation:
    operation = primitive(lambda _, a, b: by_row(_broadcast(a, b), emit, a, b))

    def choose(a: Value, b: Value) -> Value:
        return (lambda a, b: operation(a, b)) if Vectors in (type(a), type(b)) else None

    for spelling in operators:
        overload(spelling, strict=False)(choose)
    return operation


_binary(lambda b, x, y: b.fadd(x, y), operator.add, operator.iadd)
_binary(lambda b, x, y: b.fsub(x, y), operator.sub)
_binary(lambda b, x, y: b.fmul(x, y), operator.mul)
_binary(lambda b, x, y: b.fdiv(x, y), operator.truediv)
maximum = _binary(lambda b, x, y: b.select(b.fcmp_ordered(">", y, x), y, x))  # a NaN in `x` comes through
minimum = _binary(lambda b, x, y: b.select(b.fcmp_ordered("<", y, x), y, x))


def llvm_math(name: str) -> Operation:
    return lambda b, x, *rest: call(b, f"llvm.{name}.v{x.type.count}f32", x.type, x, *rest)


absolute = primitive(lambda _, x: by_row(x, llvm_math("fabs"), x))
floor = primitive(lambda _, x: by_row(x, llvm_math("floor"), x))
nearest = primitive(lambda _, x: by_row(x, llvm_math("rint"), x))
multiply_add = primitive(lambda _, a, b, c: by_row(_broadcast(a, b, c), llvm_math("fmuladd"), a, b, c))


@primitive
def where_positive(_: Value, test: Value, yes: Value, no: Value) -> Value:
    def emit(builder: Value, test: Value, yes: Value, no: Value) -> Value:
        return builder.select(builder.fcmp_ordered(">", test, test.type(None)), yes, no)

    return by_row(_broadcast(test, yes, no), emit, test, yes, no)


@primitive
def filled(_: Value, value: Value, rows: Value, lanes: Value) -> Value:
    """A number, or a column of them, repeated to the given shape."""
    result = Vectors(getattr(value, "dtype", types.float32), rows.literal_value, lanes.literal_value)
    return by_row(result, lambda b, value, *_: value, value, rows, lanes)


@primitive
def as_float(_: Value, x: Value) -> Value:
    result = Vectors(types.float32, x.rows, x.lanes)
    return by_row(result, lambda b, x: b.sitofp(x, ir.VectorType(F32, x.type.count)), x)


@primitive
def power_of_two(_: Value, exponent: Value) -> Value:
    """For whole numbers up to 127. At -127 it gives zero."""

    def emit(builder: Value, x: Value) -> Value:
        integers = ir.VectorType(I32, x.type.count)
        biased = builder.add(builder.fptosi(x, integers), integers(127))
        return builder.bitcast(builder.shl(biased, integers(23)), x.type)

    return by_row(exponent, emit, exponent)


def _half(which: int) -> Operation:
    def define(_: Value, x: Value) -> Value:
        width = x.lanes // 2
        lanes = range(which * width, (which + 1) * width)
        return by_row(Vectors(x.dtype, x.rows, width), lambda b, x: pick_lanes(b, lanes, x), x)

    return primitive(define)


left_half, right_half = _half(0), _half(1)


@primitive
def hadamard(_: Value, x: Value) -> Value:
    """Each row times Sylvester's matrix of ones and minus ones."""

    def emit(builder: Value, row: Value) -> Value:
        lanes = range(x.lanes)
        for bit in (1 << n for n in range(x.lanes.bit_length() - 1)):
            signs = row.type([-1.0 if lane & bit else 1.0 for lane in lanes])
            row = llvm_math("fmuladd")(
                builder, row, signs, pick_lanes(builder, [lane ^ bit for lane in lanes], row)
            )
        return row

    return by_row(x, emit, x)


def _reduction(combine: Operation) -> Operation:
    def emit(builder: Value, x: Value) -> Value:
        while half := x.type.count // 2:
            x = combine(
                builder, pick_lanes(builder, range(half), x), pick_lanes(builder, range(half, 2 * half), x)
            )
        return x

    return primitive(lambda _, x: by_row(Vectors(x.dtype, x.rows, 1), emit, x))


row_sums = _reduction(lambda b, x, y: b.fadd(x, y))
row_maxima = _reduction(lambda b, x, y: b.select(b.fcmp_ordered(">", y, x), y, x))
square_root = primitive(lambda _, x: by_row(x, llvm_math("sqrt"), x))
