"""Small matrices that live in vector registers, as a type for Numba.

Arithmetic on them broadcasts as NumPy's does. Nothing is reordered, so a row's result never depends on the
rows beside it. The functions here can be called only from compiled code, and check no bounds.
"""

import functools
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
NATIVE_LANES = 16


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


def _pick(builder: Value, lanes: Value, first: Value, second: Value = None) -> Value:
    order = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
    return builder.shuffle_vector(first, second or first, order)


def _by_row(result: Vectors, emit: Operation, *kinds: Value) -> Value:
    """Call `emit` for each row of the result, with that row of each argument. Numbers become float32."""

    def generate(context: Value, builder: Value, _: Value, arguments: Value) -> Value:
        def row_of(kind: Value, value: Value, row: int) -> Value:
            if isinstance(kind, Vectors):
                vector = builder.extract_value(value, row % kind.rows)
            else:
                number = context.cast(builder, value, kind, types.float32)
                vector = builder.insert_element(ir.VectorType(F32, 1)(None), number, I32(0))
            return _pick(builder, [0] * result.lanes, vector) if vector.type.count == 1 else vector

        pairs = list(zip(kinds, arguments, strict=True))
        rows = [emit(builder, *(row_of(*pair, row) for pair in pairs)) for row in range(result.rows)]
        return cgutils.pack_array(builder, rows)

    return result(*kinds), generate


def _broadcast(*kinds: Value) -> Vectors:
    shaped = [kind for kind in kinds if isinstance(kind, Vectors)]
    return Vectors(shaped[0].dtype, max(kind.rows for kind in shaped), max(kind.lanes for kind in shaped))


def _binary(emit: Operation, *operators: Value) -> Operation:
    operation = primitive(lambda _, a, b: _by_row(_broadcast(a, b), emit, a, b))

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


def _math(name: str) -> Operation:
    return lambda b, x, *rest: call(b, f"llvm.{name}.v{x.type.count}f32", x.type, x, *rest)


absolute = primitive(lambda _, x: _by_row(x, _math("fabs"), x))
floor = primitive(lambda _, x: _by_row(x, _math("floor"), x))
nearest = primitive(lambda _, x: _by_row(x, _math("rint"), x))
multiply_add = primitive(lambda _, a, b, c: _by_row(_broadcast(a, b, c), _math("fmuladd"), a, b, c))


@primitive
def where_positive(_: Value, test: Value, yes: Value, no: Value) -> Value:
    def emit(builder: Value, test: Value, yes: Value, no: Value) -> Value:
        return builder.select(builder.fcmp_ordered(">", test, test.type(None)), yes, no)

    return _by_row(_broadcast(test, yes, no), emit, test, yes, no)


@primitive
def filled(_: Value, value: Value, rows: Value, lanes: Value) -> Value:
    """A number, or a column of them, repeated to the given shape."""
    result = Vectors(getattr(value, "dtype", types.float32), rows.literal_value, lanes.literal_value)
    return _by_row(result, lambda b, value, *_: value, value, rows, lanes)


@primitive
def as_float(_: Value, x: Value) -> Value:
    result = Vectors(types.float32, x.rows, x.lanes)
    return _by_row(result, lambda b, x: b.sitofp(x, ir.VectorType(F32, x.type.count)), x)


@primitive
def power_of_two(_: Value, exponent: Value) -> Value:
    """For whole numbers up to 127. At -127 it gives zero."""

    def emit(builder: Value, x: Value) -> Value:
        integers = ir.VectorType(I32, x.type.count)
        biased = builder.add(builder.fptosi(x, integers), integers(127))
        return builder.bitcast(builder.shl(biased, integers(23)), x.type)

    return _by_row(exponent, emit, exponent)


def _half(which: int) -> Operation:
    def define(_: Value, x: Value) -> Value:
        width = x.lanes // 2
        lanes = range(which * width, (which + 1) * width)
        return _by_row(Vectors(x.dtype, x.rows, width), lambda b, x: _pick(b, lanes, x), x)

    return primitive(define)


left_half, right_half = _half(0), _half(1)


@primitive
def hadamard(_: Value, x: Value) -> Value:
    """Each row times Sylvester's matrix of ones and minus ones."""

    def emit(builder: Value, row: Value) -> Value:
        lanes = range(x.lanes)
        for bit in (1 << n for n in range(x.lanes.bit_length() - 1)):
            signs = row.type([-1.0 if lane & bit else 1.0 for lane in lanes])
            row = _math("fmuladd")(builder, row, signs, _pick(builder, [lane ^ bit for lane in lanes], row))
        return row

    return _by_row(x, emit, x)


def _reduction(combine: Operation) -> Operation:
    def emit(builder: Value, x: Value) -> Value:
        while half := x.type.count // 2:
            x = combine(builder, _pick(builder, range(half), x), _pick(builder, range(half, 2 * half), x))
        return x

    return primitive(lambda _, x: _by_row(Vectors(x.dtype, x.rows, 1), emit, x))


row_sums = _reduction(lambda b, x, y: b.fadd(x, y))
row_maxima = _reduction(lambda b, x, y: b.select(b.fcmp_ordered(">", y, x), y, x))
square_root = primitive(lambda _, x: _by_row(x, _math("sqrt"), x))


def _has(context: Value, feature: str) -> bool:
    return f"+{feature}" in context.codegen().magic_tuple()[2].split(",")


def _natively(builder: Value, emit: Operation, *wide: Value) -> Value:
    """Apply an instruction to each register's worth of `LANES` lanes."""
    parts = [
        emit(*(_pick(builder, range(start, start + NATIVE_LANES), vector) for vector in wide))
        for start in (0, NATIVE_LANES)
    ]
    return _pick(builder, range(LANES), *parts)


def _int8_dot(builder: Value, total: Value, signed: Value, unsigned: Value, is_native: bool) -> Value:
    if is_native:
        name = "llvm.x86.avx512.vpdpbusd.512"
        return _natively(builder, lambda *x: call(builder, name, x[0].type, *x), total, unsigned, signed)
    for shift in map(total.type, range(0, 32, 8)):
        left = builder.ashr(builder.shl(signed, shift), total.type(24))
        right = builder.lshr(builder.shl(unsigned, shift), total.type(24))
        total = builder.add(total, builder.mul(left, right))
    return total


def _bf16_dot(builder: Value, total: Value, left: Value, right: Value, is_native: bool) -> Value:
    if is_native:
        name = "llvm.x86.avx512bf16.dpbf16ps.512"

        def emit(total: Value, *pairs: Value) -> Value:
            halves = ir.VectorType(BF16, 2 * NATIVE_LANES)
            return call(builder, name, total.type, total, *(builder.bitcast(x, halves) for x in pairs))

        return _natively(builder, emit, total, right, left)
    upper = [builder.and_(x, x.type(-1 << 16)) for x in (left, right)]
    lower = [builder.shl(x, x.type(16)) for x in (left, right)]
    for factors in (upper, lower):
        total = _math("fmuladd")(builder, *(builder.bitcast(x, total.type) for x in factors), total)
    return total


@primitive
def dot(_: Value, total: Value, left: Value, right: Value) -> Value:
    """Add to `total` the outer product of a column and a row of packed words.

    For an integer total each word holds four int8, unsigned on the right. For a float one it holds two bf16.
    """
    emit: Operation = _int8_dot if total.dtype == types.int32 else _bf16_dot

    def generate(context: Value, *rest: Value) -> Value:
        is_native = _has(context, "avx512vnni" if emit is _int8_dot else "avx512bf16")
        return _by_row(total, functools.partial(emit, is_native=is_native), total, left, right)[1](
            context, *rest
        )

    return total(total, left, right), generate


def _row_pointers(
    context: Value, builder: Value, signature: Value, arguments: Value, shape: Vectors
) -> Value:
    """For a call that starts with a matrix, a row and a column."""
    kind, index = signature.args[0], context.get_value_type(types.intp)
    matrix = context.make_array(kind)(context, builder, arguments[0])
    row, column = (context.cast(builder, arguments[i], signature.args[i], types.intp) for i in (1, 2))
    vector = ir.VectorType(context.get_data_type(kind.dtype), shape.lanes)
    for offset in range(shape.rows):
        place = [builder.add(row, index(offset)), column]
        yield builder.bitcast(
            cgutils.get_item_pointer(context, builder, kind, matrix, place), vector.as_pointer()
        )


@primitive
def load(_: Value, matrix: Value, row: Value, column: Value, rows: Value, lanes: Value) -> Value:
    result = Vectors(matrix.dtype, rows.literal_value, lanes.literal_value)

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        pointers = _row_pointers(context, builder, signature, arguments, result)
        return cgutils.pack_array(builder, [builder.load(pointer, align=1) for pointer in pointers])

    return result(matrix, row, column, rows, lanes), generate


def _narrowed(builder: Value, x: Value, target: Value) -> Value:
    """Floats to the type of a matrix, where 16 bits mean bf16."""
    if target.element == F32:
        return x
    integers = ir.VectorType(I32, x.type.count)
    if target.element.width == 16:
        rounded = builder.add(builder.bitcast(x, integers), integers(1 << 15))
        return builder.trunc(builder.lshr(rounded, integers(16)), target)
    whole = builder.fptosi(x, integers)
    return whole if target == integers else builder.trunc(whole, target)


@primitive
def store(_: Value, matrix: Value, row: Value, column: Value, x: Value, num_rows: Value) -> Value:
    """Write the first `num_rows` rows of `x`."""

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> None:
        values, count = arguments[3:]
        for index, pointer in enumerate(_row_pointers(context, builder, signature, arguments, x)):
            with builder.if_then(builder.icmp_signed(">", count, count.type(index)), likely=True):
                target = ir.VectorType(context.get_data_type(matrix.dtype), x.lanes)
                builder.store(
                    _narrowed(builder, builder.extract_value(values, index), target), pointer, align=1
                )

    return types.none(matrix, row, column, x, types.intp), generate


@primitive
def prefetch(_: Value, address: Value) -> Value:
    def generate(context: Value, builder: Value, _: Value, arguments: Value) -> None:
        to_read, into_first_level, as_data = I32(0), I32(3), I32(1)
        pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, to_read, into_first_level, as_data)

    return types.none(types.intp), generate


@primitive
def matrix_at(_: Value, address: Value, width: Value, dtype: Value) -> Value:
    """The memory at an address as a row-major matrix, of unstated height."""
    kind = types.Array(dtype.instance_type, 2, "C")

    def generate(context: Value, builder: Value, _: Value, arguments: Value) -> Value:
        address, width, _ = arguments
        matrix, item = context.make_array(kind)(context, builder), context.get_data_type(kind.dtype)
        size = width.type(context.get_abi_sizeof(item))
        data = builder.inttoptr(address, item.as_pointer())
        shape, strides = [width.type(0), width], [builder.mul(width, size), size]
        context.populate_array(matrix, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None)
        return matrix._getvalue()

    return kind(types.intp, types.intp, dtype), generate
