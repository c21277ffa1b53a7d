"""Dot products of packed words: one instruction where the processor has it, plain arithmetic elsewhere."""

import functools

from llvmlite import ir
from numba import types

from sightserve.engines.torch.int8.vectors import (
    BF16,
    LANES,
    Operation,
    Value,
    by_row,
    call,
    llvm_math,
    pick_lanes,
    primitive,
)

NATIVE_LANES = 16


def _has(context: Value, feature: str) -> bool:
    return f"+{feature}" in context.codegen().magic_tuple()[2].split(",")


def _natively(builder: Value, emit: Operation, *wide: Value) -> Value:
    """Apply an instruction to each register's worth of `LANES` lanes."""
    parts = [
        emit(*(pick_lanes(builder, range(start, start + NATIVE_LANES), vector) for vector in wide))
        for start in (0, NATIVE_LANES)
    ]
    return pick_lanes(builder, range(LANES), *parts)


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
        total = llvm_math("fmuladd")(builder, *(builder.bitcast(x, total.type) for x in factors), total)
    return total


@primitive
def dot(_: Value, total: Value, left: Value, right: Value) -> Value:
    """Add to `total` the outer product of a column and a row of packed words.

    For an integer total each word holds four int8, unsigned on the right. For a float one it holds two bf16.
    """
    emit: Operation = _int8_dot if total.dtype == types.int32 else _bf16_dot

    def generate(context: Value, *rest: Value) -> Value:
        is_native = _has(context, "avx512vnni" if emit is _int8_dot else "avx512bf16")
        return by_row(total, functools.partial(emit, is_native=is_native), total, left, right)[1](
            context, *rest
        )

    return total(total, left, right), generate


def _nibbles(shift: int) -> Operation:
    def emit(builder: Value, words: Value) -> Value:
        return builder.and_(builder.lshr(words, words.type(shift)), words.type(0x0F0F0F0F))

    return primitive(lambda _, words: by_row(words, emit, words))


low_nibbles, high_nibbles = _nibbles(0), _nibbles(4)
