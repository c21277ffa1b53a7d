"""Moving vectors between registers and matrices in memory. No bounds are checked."""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from sightserve.engines.torch.int8.vectors import F32, I32, Value, Vectors, call, primitive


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
