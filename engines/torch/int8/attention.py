"""Attention in two stages: rotate and file each token's key and value, then attend. Both are kept in bf16.

A head's cache is in pages of `LANES` positions, packed as `dot` reads them: a page of keys is
[head / 2, positions, 2], and a page of values [positions / 2, head, 2].
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sightserve.engines.tiles import Floats, Indices
from sightserve.engines.torch.int8.functions import LOG2_E, exp2
from sightserve.engines.torch.int8.memory import load, matrix_at, prefetch, store
from sightserve.engines.torch.int8.products import dot
from sightserve.engines.torch.int8.vectors import (
    LANES,
    ROWS,
    Value,
    filled,
    kernel,
    maximum,
    minimum,
    row_maxima,
    row_sums,
    where_positive,
)

FILED_TOKENS, ATTENDING_TOKENS = LANES, 8 * ROWS  # in one task
LOOK_AHEAD_ROWS = 64

_FIELDS = "qkv qkv_width y y_width keys values capacity heads kv_heads head_size padded_head window is_causal"
ATTENTION = np.dtype([(name, "i8") for name in _FIELDS.split()])
_LANE_NUMBERS = np.arange(LANES, dtype=np.float32)[None]


class Places(NamedTuple):
    """Where a step's tokens stand."""

    slots: Indices
    positions: Indices
    cos: Floats  # [tokens, rotated / 2]
    sin: Floats
    runs: Indices  # run i is the tokens from runs[i] up to runs[i + 1], all of one slot


class Scratch(NamedTuple):
    """Working memory, with `ROWS` rows for each thread."""

    heads: Floats
    bounds: Floats  # the last position before a query's view, and the first after it
    scores: Floats
    packed: NDArray[np.int32]  # bf16 pairs: queries, then the scores' exponentials


@kernel
def count_filings(num_tokens: int) -> int:
    return -(-num_tokens // FILED_TOKENS)


@kernel
def file_tokens(layer: Value, task: int, places: Places, scratch: Scratch, thread: int) -> None:
    qkv, size, half = matrix_at(layer.qkv, layer.qkv_width, np.float32), layer.head_size, places.cos.shape[1]
    words = matrix_at(scratch.packed[thread * ROWS].ctypes.data, 0, np.int32)
    halves = matrix_at(words.ctypes.data, 0, np.uint16)
    for token in range(task * FILED_TOKENS, min((task + 1) * FILED_TOKENS, len(places.slots))):
        for head in range(layer.heads + layer.kv_heads):
            _rotate(qkv[token, head * size :], places.cos[token], places.sin[token], half)
        page, lane = divmod(places.positions[token], LANES)
        for head in range(layer.kv_heads):
            keys, values = _cache(layer, places.slots[token], head)
            _to_bf16(halves, 0, qkv, token, (layer.heads + head) * size, size)
            for pair in range(size // 2):
                keys[page * layer.padded_head // 2 + pair, lane] = words[0, pair]
            _to_bf16(halves, 0, qkv, token, (layer.heads + layer.kv_heads + head) * size, size)
            pairs = matrix_at(values[(page * LANES + lane) // 2].ctypes.data, 2, np.uint16)
            for channel in range(size):
                pairs[channel, lane % 2] = halves[0, channel]


@kernel
def _rotate(head: Floats, cos: Floats, sin: Floats, half: int) -> None:
    first, second = head[:half], head[half:]
    for i in range(half):
        first[i], second[i] = first[i] * cos[i] - second[i] * sin[i], second[i] * cos[i] + first[i] * sin[i]


@kernel
def _to_bf16(target: Value, row: int, qkv: Value, token: int, start: int, size: int) -> None:
    """Spills past `size`, to a whole number of vectors."""
    for channel in range(0, size, LANES):
        store(target, row, channel, load(qkv, token, start + channel, 1, LANES), 1)


@kernel
def _cache(layer: Value, slot: int, head: int) -> Value:
    start = 2 * (slot * layer.kv_heads + head) * layer.capacity * layer.padded_head
    keys = matrix_at(layer.keys + start, LANES, np.int32)
    return keys, matrix_at(layer.values + start, layer.padded_head, np.int32)


@kernel
def count_attendings(layer: Value, places: Places) -> int:
    return int(layer.kv_heads * (len(places.runs) - 1))


@kernel
def attend(layer: Value, task: int, places: Places, scratch: Scratch, thread: int) -> None:
    """One run of tokens on one KV head. Heads that share it attend as further queries."""
    kv_head, run = divmod(task, len(places.runs) - 1)
    group, size, own = layer.heads // layer.kv_heads, layer.head_size, thread * ROWS
    qkv, y = matrix_at(layer.qkv, layer.qkv_width, np.float32), matrix_at(layer.y, layer.y_width, np.float32)
    keys, values = _cache(layer, places.slots[places.runs[run]], kv_head)
    halves = matrix_at(scratch.packed.ctypes.data, 2 * scratch.packed.shape[1], np.uint16)
    for row in range(-LOOK_AHEAD_ROWS, 0):
        _look_ahead(keys, row, 0)
        _look_ahead(values, row, 0)
    end = places.runs[run + 1] * group
    for first in range(places.runs[run] * group, end, ROWS):
        for row in range(ROWS):
            token, member = divmod(min(first + row, end - 1), group)
            _to_bf16(halves, own + row, qkv, token, (kv_head * group + member) * size, size)
            after = places.positions[token] + 1 if layer.is_causal else len(places.slots)
            scratch.bounds[own + row, 0] = max(after - layer.window, 0) - 1
            scratch.bounds[own + row, 1] = after
        start, stop = int(scratch.bounds[own, 0]) + 1, int(scratch.bounds[own + ROWS - 1, 1])
        columns = range(start - start % LANES, stop, LANES)
        peak = _score(layer, keys, columns, scratch, own)
        share = _weigh(columns, peak, LOG2_E / np.sqrt(size), scratch.scores, halves, own)
        for channel in range(0, size, LANES):
            mixed = filled(0, ROWS, LANES)
            for pair in range(start // 2, (stop + 1) // 2):
                _look_ahead(values, pair, channel)
                mixed = dot(
                    mixed, load(scratch.packed, own, pair, ROWS, 1), load(values, pair, channel, 1, LANES)
                )
            store(scratch.heads, own, channel, mixed * share, ROWS)
        for row in range(min(ROWS, end - first)):
            token, member = divmod(first + row, group)
            source, target = scratch.heads[own + row], y[token, (kv_head * group + member) * size :]
            for channel in range(size):
                target[channel] = source[channel]


@kernel
def _score(layer: Value, keys: Value, columns: range, scratch: Scratch, own: int) -> Value:
    """Write the queries' scores, and return the highest of each."""
    bounds, peaks = scratch.bounds, filled(-np.inf, ROWS, LANES)
    for column in columns:
        scores, page = filled(0, ROWS, LANES), column // LANES * layer.padded_head // 2
        for pair in range(layer.head_size // 2):
            _look_ahead(keys, page + pair, 0)
            scores = dot(
                scores, load(scratch.packed, own, pair, ROWS, 1), load(keys, page + pair, 0, 1, LANES)
            )
        if column <= bounds[own + ROWS - 1, 0] or column + LANES > bounds[own, 1]:
            positions = load(_LANE_NUMBERS, 0, 0, 1, LANES) + column
            margin = minimum(
                positions - load(bounds, own, 0, ROWS, 1), load(bounds, own, 1, ROWS, 1) - positions
            )
            scores = where_positive(margin, scores, -np.inf)
        store(scratch.scores, own, column, scores, ROWS)
        peaks = maximum(peaks, scores)
    return row_maxima(peaks)


@kernel
def _look_ahead(cache: Value, row: int, column: int) -> None:
    address = np.int64(cache.ctypes.data) + 4 * ((row + LOOK_AHEAD_ROWS) * cache.shape[1] + column)
    prefetch(address)
    prefetch(address + 2 * LANES)


@kernel
def _weigh(columns: range, peak: Value, scale: float, scores: Floats, weights: Value, own: int) -> Value:
    """Write the softmax's numerators, and return what makes each row of them sum to one."""
    totals = filled(0, ROWS, LANES)
    for column in columns:
        numerators = exp2((load(scores, own, column, ROWS, LANES) - peak) * scale)
        store(weights, own, column, numerators, ROWS)
        totals += numerators
    return 1 / row_sums(totals)
