"""Turns a step's rows into calls that the graphs can take.

Graphs see the KV cache as a run of neighbouring slots, so a call covers every slot from its first row's
to its last row's. Our own graphs take flat tokens with a count for each slot. Any other graph takes a
rectangle: one row of many tokens, or one token for each slot.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from sightserve.engines.onnx.config import DecoderInputs
from sightserve.engines.onnx.tensors import Array
from sightserve.engines.runner import FlatBatch, Limits, Row

# Only our own graphs take these: tokens per slot, and the way from flat tokens to a rectangle and back.
QUERY_LENGTHS, PAD_INDEX, UNPAD_INDEX = "query_seqlens", "pad_index", "unpad_index"
MAX_PADDED_TOKENS = 1024
MAX_DUMMIES = 3  # between two rows; more cost as much as a call of their own


@dataclass(frozen=True)
class Call:
    rows: list[Row]
    slots: range
    batch: FlatBatch  # its offsets and logit rows count along the first two axes of `input_ids`, flattened
    feeds: dict[str, Array]
    is_prompt: bool  # whether some row has more than one token


class Caller(ABC):
    """Keeps each slot's length, which a call must state even for slots that merely lie in its way."""

    def __init__(self, names: DecoderInputs, limits: Limits, short_rope_limit: int | None) -> None:
        self.lengths = [0] * limits.num_slots
        self._context_length = limits.context_length
        self.capacity = limits.context_length + 1  # of a slot: its last token may be followed by a dummy
        self._names = names
        self._short_rope_limit = short_rope_limit

    def group(self, rows: list[Row]) -> list[list[Row]]:
        groups: list[list[Row]] = []
        for row in sorted(rows, key=lambda row: row.slot):
            if group := next((group for group in reversed(groups) if self._can_join(group, row, rows)), None):
                group.append(row)
            else:
                groups.append([row])
        return groups

    def call(self, rows: list[Row]) -> Call:
        slots = range(rows[0].slot, rows[-1].slot + 1)
        batch, feeds = self._feeds(rows, slots)
        return Call(rows, slots, batch, feeds, any(len(row.token_ids) > 1 for row in rows))

    @abstractmethod
    def _can_join(self, group: list[Row], row: Row, step: list[Row]) -> bool: ...

    @abstractmethod
    def _feeds(self, rows: list[Row], slots: range) -> tuple[FlatBatch, dict[str, Array]]: ...


class RaggedCaller(Caller):
    """Any mix of rows in one call. Only attention sees padding, and it skips it."""

    def _can_join(self, group: list[Row], row: Row, step: list[Row]) -> bool:
        longest = max(len(member.token_ids) for member in [*group, row])
        # Attention wants room in each slot for the padding as well as the tokens.
        has_room = max(member.start for member in [*group, row]) + longest <= self.capacity
        return has_room and (row.slot - group[0].slot + 1) * longest <= MAX_PADDED_TOKENS

    def _feeds(self, rows: list[Row], slots: range) -> tuple[FlatBatch, dict[str, Array]]:
        batch, names = FlatBatch.of(rows, self._short_rope_limit), self._names
        counts, starts = np.zeros((2, len(slots)), np.int32)
        for row in rows:
            counts[row.slot - slots.start], starts[row.slot - slots.start] = len(row.token_ids), row.start
        # Attention has another kernel for lone tokens. Its last bits differ and int8 magnifies that, so an
        # answer would depend on batch mates and cache hits. A dummy after each lone token avoids that kernel.
        lengths = counts + (counts == 1)
        ends = np.maximum(starts + lengths, 1)
        is_token = np.arange(lengths.max()) < counts[:, None]  # [slots, longest]
        pad_index = np.zeros(is_token.shape, np.int64)
        pad_index[is_token] = np.arange(len(batch.token_ids))
        return batch, {
            names.input_ids: batch.token_ids[None] if counts.max() > 1 else batch.token_ids[:, None],
            names.position_ids: batch.rope_rows[pad_index],
            names.seqlens_k: ends - 1,
            names.total_sequence_length: np.array(ends.max()),
            QUERY_LENGTHS: lengths,
            PAD_INDEX: pad_index,
            UNPAD_INDEX: np.flatnonzero(is_token),
        }


class RectangleCaller(Caller):
    """A slot in the way gets a dummy token, whose KV lands past its end, where nothing reads it."""

    def _can_join(self, group: list[Row], row: Row, step: list[Row]) -> bool:
        first = group[0]
        if len(row.token_ids) > 1 or len(first.token_ids) > 1 or row.long_rope != first.long_rope:
            return False
        # A far longer dummy would cost more than the rows. None may tip the call into the long rope factors.
        rope_limit = None if row.long_rope else self._short_rope_limit
        width = 2 * max(member.end for member in [*group, row])
        width = min(width, self._context_length, rope_limit or width)
        ends, between = {other.slot: other.end for other in step}, range(group[-1].slot + 1, row.slot)
        return len(between) <= MAX_DUMMIES and all(
            ends.get(slot, self.lengths[slot]) < width for slot in between
        )

    def _feeds(self, rows: list[Row], slots: range) -> tuple[FlatBatch, dict[str, Array]]:
        by_slot, names = {row.slot: row for row in rows}, self._names
        lanes = [by_slot.get(slot) or Row(slot, self.lengths[slot], [0], num_logits=0) for slot in slots]
        batch, ends = FlatBatch.of(lanes, None), np.array([lane.end for lane in lanes])
        # These graphs choose their rope factors by the mask's width.
        width = max(ends.max(), (self._short_rope_limit or 0) + 1 if rows[0].long_rope else 0)
        return batch, {
            names.input_ids: batch.token_ids.reshape(len(lanes), -1),
            names.position_ids: batch.positions.reshape(len(lanes), -1),
            names.attention_mask: np.arange(width) < ends[:, None],
            names.seqlens_k: ends - 1,
            names.total_sequence_length: np.array(width),
        }


class SoloCaller(RectangleCaller):
    """For graphs that return a longer copy of their past: rows of different lengths cannot share one."""

    def _can_join(self, group: list[Row], row: Row, step: list[Row]) -> bool:
        return False
