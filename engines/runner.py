"""What decoding needs from whatever holds the weights."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from sightserve.engines.arrays import HOST, Array, Arrays
from sightserve.engines.tiles import Bundle, Floats, Indices, Tile

CHEAP_TOKENS = 6


@dataclass(frozen=True)
class Limits:
    num_slots: int
    context_length: int  # tokens that one slot can hold
    kv_tokens: int  # tokens that all slots together may hold
    step_tokens: int
    step_tiles: int = 1


@dataclass(frozen=True)
class Traits:
    """What a runner is and what it can do."""

    fingerprint: str
    vocab_size: int  # the width of the logits
    hidden_size: int
    limits: Limits
    short_rope_limit: int | None = None  # a longer sequence is computed with other rope factors throughout
    can_chunk: bool = True
    can_reuse_prefix: bool = True
    gives_all_logits: bool = True  # or just those of a row's last token
    encodes_by_tile: bool = True
    batches_neighbours: bool = False  # rows share a call only with those in slots nearby
    cheap_tokens: int = 0  # a step of this many takes little longer than a step of one, so drafts may fill it
    arrays: Arrays = HOST  # what its logits are
    uses_gpu: bool = False


@dataclass(frozen=True)
class Row:
    """One sequence's share of a step."""

    slot: int
    start: int  # tokens of the slot that stand; any after them, such as wrong drafts, are overwritten
    token_ids: list[int]
    num_logits: int  # wanted for this many of the last tokens
    media: list[tuple[int, Floats]] = field(default_factory=list)  # embeddings that replace ids, by offset
    long_rope: bool = False
    bundle: Bundle | None = None  # then the row is just that

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class Runner(Protocol):
    @property
    def traits(self) -> Traits: ...

    def encode(self, tiles: list[Tile]) -> list[Floats]:
        """Each tile's embeddings, as [tile.num_rows, hidden]."""

    def run(self, rows: list[Row]) -> dict[int, Array]:
        """Append each row's tokens to its slot. Returns logits by slot, as [row.num_logits, vocabulary].

        A device may still be computing them.
        """

    def keep(self, slot: int, source: int, length: int) -> None:
        """Leave in `slot` just the first `length` tokens of `source`, which may be the same slot."""


class FlatBatch(NamedTuple):
    """Rows laid end to end on one token axis."""

    token_ids: Indices
    slots: Indices
    positions: Indices
    rope_rows: Indices  # into a table of the short factors' positions followed by the long factors'
    media: list[tuple[int, Floats]]
    logit_rows: Indices
    offsets: list[int]  # where each row starts

    @classmethod
    def of(cls, rows: list[Row], short_rope_limit: int | None) -> "FlatBatch":
        token_ids: list[int] = []
        positions: list[int] = []
        rope_rows: list[int] = []
        logit_rows: list[int] = []
        media, offsets = [], []
        for row in rows:
            offsets.append(len(token_ids))
            media += [(len(token_ids) + offset, embeddings) for offset, embeddings in row.media]
            token_ids += row.token_ids
            positions += range(row.start, row.end)
            shift = (short_rope_limit or 0) * row.long_rope
            rope_rows += range(shift + row.start, shift + row.end)
            logit_rows += range(len(token_ids) - row.num_logits, len(token_ids))
        ids, at, ropes, wanted = (
            np.array(x, np.int64) for x in (token_ids, positions, rope_rows, logit_rows)
        )
        slots = np.array([row.slot for row in rows for _ in row.token_ids], np.int64)
        return cls(ids, slots, at, ropes, media, wanted, offsets)


def split_logits(logits: Array, rows: list[Row]) -> dict[int, Array]:
    """Each slot's part of a flat batch's [wanted, vocabulary] logits."""
    parts, start = {}, 0
    for row in rows:
        parts[row.slot] = logits[start : start + row.num_logits]
        start += row.num_logits
    return parts
