"""The Triton kernels. A layer's keys, and its values, lie as [pages, kv_heads, PAGE, head].

Names in capitals are fixed when a kernel is compiled. Triton's blocks have sides that are powers of two,
so those that end in _ROOM are rounded up, and masked.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

LOG2_E = constexpr(1.4426950408889634)
NOTHING_YET = constexpr(-1e30)  # a peak; with minus infinity, queries that have seen no key would give NaN


@triton.jit
def _load_rotated(
    heads: tensor,
    is_real: tensor,
    rope_rows: tensor,
    cos: tensor,
    sin: tensor,
    HEAD: constexpr,
    HEAD_ROOM: constexpr,
    HALF: constexpr,
) -> tensor:
    """[rows, 1] pointers to heads -> [rows, HEAD_ROOM], with the first 2 * HALF numbers turned in pairs."""
    dims = tl.arange(0, HEAD_ROOM)[None, :]
    turns = is_real & (dims < 2 * HALF)
    own = tl.load(heads + dims, is_real & (dims < HEAD), 0).to(tl.float32)
    other = tl.load(heads + tl.where(dims < HALF, dims + HALF, dims - HALF), turns, 0).to(tl.float32)
    angles = rope_rows * HALF + dims % HALF
    across = tl.where(dims < HALF, -other, other) * tl.load(sin + angles, turns, 0)
    return (own * tl.load(cos + angles, turns, 1) + across).to(heads.dtype.element_ty)


@triton.jit
def store_kv(
    qkv: tensor,
    keys: tensor,
    values: tensor,
    cells: tensor,
    rope_rows: tensor,
    cos: tensor,
    sin: tensor,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    HEAD: constexpr,
    HEAD_ROOM: constexpr,
    HALF: constexpr,
    PAGE: constexpr,
    HEADS_AT_ONCE: constexpr,
) -> None:
    """Grid: [tokens, groups of KV heads]."""
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE))[:, None]
    dims = tl.arange(0, HEAD_ROOM)[None, :]
    inside = (heads < KV_HEADS) & (dims < HEAD)
    own_keys = qkv + (token * (HEADS + 2 * KV_HEADS) + HEADS + heads) * HEAD
    rope_row = tl.load(rope_rows + token)
    key = _load_rotated(own_keys, heads < KV_HEADS, rope_row, cos, sin, HEAD, HEAD_ROOM, HALF)
    cell = tl.load(cells + token).to(tl.int64)
    places = ((cell // PAGE * KV_HEADS + heads) * PAGE + cell % PAGE) * HEAD + dims
    tl.store(keys + places, key, inside)
    tl.store(values + places, tl.load(own_keys + KV_HEADS * HEAD + dims, inside), inside)


@triton.jit
def attend(
    qkv: tensor,
    keys: tensor,
    values: tensor,
    blocks: tensor,
    pages: tensor,
    rope_rows: tensor,
    cos: tensor,
    sin: tensor,
    mixed: tensor,  # [tokens, heads, splits, head]
    log_totals: tensor,  # [tokens, heads, splits], to base 2
    HEADS: constexpr,
    KV_HEADS: constexpr,
    HEAD: constexpr,
    HEAD_ROOM: constexpr,
    HALF: constexpr,
    PAGE: constexpr,
    WINDOW: constexpr,
    QUERIES: constexpr,
    KEYS: constexpr,
) -> None:
    """Grid: [blocks, KV heads, splits]. Each split of a block attends to its own stretch of the row.

    Heads that share a KV head attend as further queries, so keys are read once for all of them.
    """
    block, kv_head, split = blocks + 4 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    count, first_position, own_pages = tl.load(block + 1), tl.load(block + 2), pages + tl.load(block + 3)
    queries, dims = tl.arange(0, QUERIES)[:, None], tl.arange(0, HEAD_ROOM)[None, :]
    steps = queries // (HEADS // KV_HEADS)
    heads = kv_head * (HEADS // KV_HEADS) + queries % (HEADS // KV_HEADS)
    is_real, tokens = steps < count, tl.load(block).to(tl.int64) + steps
    own_queries = qkv + (tokens * (HEADS + 2 * KV_HEADS) + heads) * HEAD
    own_ropes = tl.load(rope_rows + tokens, is_real, 0)
    query = _load_rotated(own_queries, is_real, own_ropes, cos, sin, HEAD, HEAD_ROOM, HALF)

    start, end = tl.maximum(first_position + 1 - WINDOW, 0) // KEYS * KEYS, first_position + count
    stretch = tl.cdiv(end - start, KEYS * tl.num_programs(2)) * KEYS
    start += split * stretch
    peak = tl.full((QUERIES, 1), NOTHING_YET, tl.float32)
    total = tl.zeros((QUERIES, 1), tl.float32)
    mix = tl.zeros((QUERIES, HEAD_ROOM), tl.float32)
    for first in range(start, tl.minimum(start + stretch, end), KEYS):
        at = first + tl.arange(0, KEYS)
        page = tl.load(own_pages + at // PAGE, at < end, 0).to(tl.int64)
        places = (((page * KV_HEADS + kv_head) * PAGE + at % PAGE) * HEAD)[:, None] + dims
        inside = (at < end)[:, None] & (dims < HEAD)  # [KEYS, HEAD_ROOM]
        scores = tl.dot(query, tl.trans(tl.load(keys + places, inside, 0)), input_precision="ieee")
        ages = first_position + steps - at[None, :]  # [QUERIES, KEYS]
        scores = tl.where((ages >= 0) & (ages < WINDOW), scores * (LOG2_E * HEAD**-0.5), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, fading = tl.exp2(scores - new_peak), tl.exp2(peak - new_peak)
        value = tl.load(values + places, inside, 0)
        mix = tl.dot(weights.to(value.dtype), value, mix * fading, input_precision="ieee")
        peak, total = new_peak, total * fading + tl.sum(weights, 1, keep_dims=True)

    total = tl.maximum(total, 1)  # it is less only where no key was seen
    rows = (tokens * HEADS + heads) * tl.num_programs(2) + split
    tl.store(mixed + rows * HEAD + dims, mix / total, is_real & (dims < HEAD))
    tl.store(log_totals + rows, peak + tl.log2(total), is_real)


@triton.jit
def merge_splits(
    parts: tensor, log_totals: tensor, mixed: tensor, HEAD: constexpr, HEAD_ROOM: constexpr, SPLITS: constexpr
) -> None:
    """Grid: [tokens * heads]."""
    head, dims = tl.program_id(0), tl.arange(0, HEAD_ROOM)
    rows = head * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_totals + rows)
    weights = tl.exp2(logs - tl.max(logs, 0))
    own = tl.load(parts + rows[:, None] * HEAD + dims[None, :], dims[None, :] < HEAD, 0)
    mix = tl.sum(own * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(mixed + head * HEAD + dims, mix, dims < HEAD)


@triton.jit
def gated_silu(both: tensor, gated: tensor, WIDTH: constexpr, AT_ONCE: constexpr) -> None:
    """[tokens, 2 * WIDTH] -> [tokens, WIDTH]. Grid: [tokens, stretches of a token]."""
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    gate = tl.load(both + 2 * token * WIDTH + at, at < WIDTH).to(tl.float32)
    up = tl.load(both + (2 * token + 1) * WIDTH + at, at < WIDTH).to(tl.float32)
    tl.store(gated + token * WIDTH + at, gate * tl.sigmoid(gate) * up, at < WIDTH)
