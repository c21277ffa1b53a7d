"""A linear layer in two stages: round the input to int8, then multiply.

Weights and inputs both have a scale for each block of channels, and an input's scales are its token's own.
Before rounding, inputs are centred and smoothed, and each `MIXED` channels are mixed by a Hadamard matrix,
which spreads any outlier over all of them. The weights hold the inverse of all that.

Weights lie in panels of `LANES` outputs, in the order in which they are read: each block's levels, and then
its scales. Levels are unsigned, as the instruction wants. A word holds four of 8 bits, or eight of 4.
"""

import numpy as np

from sightserve.engines.torch.int8.functions import self_gated
from sightserve.engines.torch.int8.memory import load, matrix_at, prefetch, store
from sightserve.engines.torch.int8.products import dot, high_nibbles, low_nibbles
from sightserve.engines.torch.int8.vectors import (
    LANES,
    ROWS,
    Value,
    absolute,
    as_float,
    filled,
    hadamard,
    kernel,
    left_half,
    maximum,
    multiply_add,
    nearest,
    right_half,
    row_maxima,
    row_sums,
    square_root,
)

MIXED = 64  # channels that are mixed together. Every buffer is padded with zeros to a multiple of this.
ROUNDED_ROWS, MULTIPLIED_ROWS = 8, 32 * ROWS  # in one task
NO_NORM, RMS_NORM, LAYER_NORM = range(3)

_ADDRESSES = "x y levels steps offsets weights bias gain shift".split()
_SIZES = "num_inputs x_width y_width bits block num_panels norm is_gated adds_to_y".split()
LINEAR = np.dtype(
    [*((name, "i8") for name in _ADDRESSES + _SIZES), ("eps", "f4"), ("slope", "f4"), ("cubic", "f4")],
    align=True,
)


@kernel
def count_roundings(num_tokens: int) -> int:
    return -(-num_tokens // ROUNDED_ROWS)


@kernel
def round_inputs(layer: Value, task: int, num_tokens: int, spare: Value) -> None:
    """Normalise and smooth a few tokens, and write their levels with each block's step."""
    width, block = layer.x_width, layer.block
    x, levels = matrix_at(layer.x, width, np.float32), matrix_at(layer.levels, width, np.int8)
    gain, shift = matrix_at(layer.gain, width, np.float32), matrix_at(layer.shift, width, np.float32)
    steps = matrix_at(layer.steps, width // block, np.float32)
    offsets = matrix_at(layer.offsets, width // block, np.int32)
    for row in range(task * ROUNDED_ROWS, min((task + 1) * ROUNDED_ROWS, num_tokens)):
        mean, factor = _moments(layer, x, row)
        for index in range(width // block):
            columns = range(0, block, MIXED)
            peaks = filled(1e-20, 1, MIXED)
            for column in columns:
                channel = index * block + column
                normal = (load(x, row, channel, 1, MIXED) - mean) * factor
                mixed = hadamard(
                    multiply_add(normal, load(gain, 0, channel, 1, MIXED), load(shift, 0, channel, 1, MIXED))
                )
                store(spare, 0, column, mixed, 1)
                peaks = maximum(absolute(mixed), peaks)
            step = row_maxima(peaks) / 127
            per_step, total = 1 / step, filled(0, 1, MIXED)
            for column in columns:
                rounded = nearest(load(spare, 0, column, 1, MIXED) * per_step)
                store(levels, row, index * block + column, rounded, 1)
                total += rounded
            store(steps, row, index, step, 1)
            store(offsets, row, index, row_sums(total) * -(1 << layer.bits - 1), 1)


@kernel
def _moments(layer: Value, x: Value, row: int) -> Value:
    """What the layer's norm subtracts from a token, and then multiplies it by."""
    if layer.norm == NO_NORM:
        return filled(0, 1, 1), filled(1, 1, 1)
    total = squares = filled(0, 1, LANES)
    for column in range(0, layer.x_width, LANES):
        values = load(x, row, column, 1, LANES)
        total, squares = total + values, multiply_add(values, values, squares)
    mean = row_sums(total) / layer.num_inputs if layer.norm == LAYER_NORM else filled(0, 1, 1)
    variance = maximum(row_sums(squares) / layer.num_inputs - mean * mean, 0)
    return mean, 1 / square_root(variance + layer.eps)


@kernel
def count_products(layer: Value, num_tokens: int) -> int:
    return int(-(-num_tokens // MULTIPLIED_ROWS) * layer.num_panels)


@kernel
def multiply(layer: Value, task: int, num_tokens: int, upcoming: int) -> None:
    """One panel of outputs for a band of tokens, with bias, activation and residual."""
    band, panel = divmod(task, layer.num_panels)
    y, bias = matrix_at(layer.y, layer.y_width, np.float32), matrix_at(layer.bias, LANES, np.float32)
    rows = range(band * MULTIPLIED_ROWS, min((band + 1) * MULTIPLIED_ROWS, num_tokens), ROWS)
    # Memory must stay busy while a panel is used over and over, so each turn fetches its share of the next.
    pace, share = -(-4 * LANES // len(rows)), (panel_address(layer, 1) - layer.weights) // len(rows)
    for turn, row in enumerate(rows):
        total = _product(layer, row, panel, upcoming + turn * share, pace) + load(bias, panel, 0, 1, LANES)
        if layer.is_gated:
            gated = self_gated(left_half(total), layer.slope, layer.cubic) * right_half(total)
            store(y, row, panel * LANES // 2, gated, num_tokens - row)
            continue
        if layer.slope:
            total = self_gated(total, layer.slope, layer.cubic)
        if layer.adds_to_y:
            total += load(y, row, panel * LANES, ROWS, LANES)
        store(y, row, panel * LANES, total, num_tokens - row)


@kernel
def panel_address(layer: Value, task: int) -> int:
    num_rows = layer.x_width * layer.bits // 32 + layer.x_width // layer.block
    return int(layer.weights + 4 * LANES * num_rows * (task % layer.num_panels))


@kernel
def _product(layer: Value, row: int, panel: int, upcoming: int, pace: int) -> Value:
    """Meanwhile, fetch `pace` bytes from the address `upcoming` for each line of weights that is read."""
    num_blocks, block_words = layer.x_width // layer.block, layer.block // 4
    levels = matrix_at(layer.levels, layer.x_width // 4, np.int32)
    steps = matrix_at(layer.steps, num_blocks, np.float32)
    offsets = matrix_at(layer.offsets, num_blocks, np.int32)
    weights = matrix_at(panel_address(layer, panel), LANES, np.int32)
    scales = matrix_at(panel_address(layer, panel), LANES, np.float32)
    total, line = filled(0, ROWS, LANES), 0
    for block in range(num_blocks):
        sums, first = filled(load(offsets, row, block, ROWS, 1), ROWS, LANES), block * block_words
        if layer.bits == 8:
            for word in range(first, first + block_words):
                sums = dot(sums, load(levels, row, word, ROWS, 1), load(weights, line, 0, 1, LANES))
                line, upcoming = line + 1, _fetch(upcoming, pace)
        else:
            for word in range(first, first + block_words, 2):
                pairs = load(weights, line, 0, 1, LANES)
                sums = dot(sums, load(levels, row, word, ROWS, 1), low_nibbles(pairs))
                sums = dot(sums, load(levels, row, word + 1, ROWS, 1), high_nibbles(pairs))
                line, upcoming = line + 1, _fetch(upcoming, pace)
        scaled = as_float(sums) * load(scales, line, 0, 1, LANES)
        total = multiply_add(scaled, load(steps, row, block, ROWS, 1), total)
        line, upcoming = line + 1, _fetch(upcoming, pace)
    return total


@kernel
def _fetch(address: int, num_bytes: int) -> int:
    """Up to two cache lines."""
    prefetch(address)
    prefetch(address + num_bytes // 2)
    return address + num_bytes
