"""Decides what each step computes.

There are no phases, only tokens still to compute: a chunk of a prompt, one sampled token and a run
that a grammar forced are the same case.
"""

import math
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from sightserve.engines.arrays import Array
from sightserve.engines.contract import Load, Tally
from sightserve.engines.decoding.encoder_cache import EncoderCache, TileKey
from sightserve.engines.decoding.fairness import MAX_OVERTAKES, Rank, in_turn, ranks
from sightserve.engines.decoding.prefix_cache import Keep, PrefixCache
from sightserve.engines.decoding.sequence import Sequence
from sightserve.engines.runner import Traits
from sightserve.engines.tiles import Tile

# Shares of a step's tokens that prompts may take.
SHARE_BESIDE_STREAMS = 3 / 8  # about as long as a tile takes
SHARE_BESIDE_TILES = 1 / 8  # enough that a short question need not wait for a picture


class Chunk(NamedTuple):
    """Compute a sequence from where it stands up to `end`, and then its draft."""

    sequence: Sequence
    end: int
    slot: int
    long_rope: bool
    draft: list[int]


@dataclass
class Plan:
    """To be carried out in this order."""

    moves: list[Keep] = field(default_factory=list)
    tiles: dict[TileKey, Tile] = field(default_factory=dict)
    chunks: list[Chunk] = field(default_factory=list)
    repeats: dict[Sequence, Array] = field(default_factory=dict)  # whose logits are known already
    encoding_for: dict[TileKey, Sequence] = field(default_factory=dict)


class Scheduler:
    def __init__(self, traits: Traits, encoder_cache: EncoderCache, counts: Counter[Tally]) -> None:
        self._counts = counts
        self._favours_short = False  # in every other step
        self._traits = traits
        self._slots = PrefixCache(traits)
        self._encoder_cache = encoder_cache
        self._waiting: list[Sequence] = []

    @property
    def load(self) -> Load:
        return Load(len(self._slots.running), len(self._waiting))

    @property
    def kv_usage(self) -> float:
        return min(1 - self._slots.unclaimed / self._traits.limits.kv_tokens, 1)

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._slots.running:
            self._release(sequence)
        else:
            self._waiting.remove(sequence)

    def plan(self) -> Plan:
        self._preempt()
        self._admit()
        plan = Plan(self._slots.take_moves())
        budget = step_tokens = self._traits.limits.step_tokens
        self._favours_short = not self._favours_short
        for sequence in in_turn(self._awake(), step_tokens, self._favours_short):
            if budget <= 0:
                break
            if sequence.is_in_prompt and plan.chunks and not plan.chunks[0].sequence.is_in_prompt:
                budget = min(budget, math.ceil(SHARE_BESIDE_STREAMS * step_tokens))
            slot = self._slots.running[sequence]
            end = len(sequence.tokens)
            if sequence.num_computed == end and slot.outcome:
                plan.repeats[sequence] = slot.outcome.logits
                continue
            if self._traits.can_chunk:
                end = min(end, sequence.num_computed + budget)
            if not self._traits.gives_all_logits:
                end = min(end, sequence.first_wanted + 1)
            if self._traits.short_rope_limit and not slot.long_rope:
                end = min(end, self._traits.short_rope_limit)
            if sequence.bundle and not sequence.num_computed:
                end = sequence.bundle.length
            end = self._prepare_images(sequence, end, plan)
            if end > sequence.num_computed:
                plan.chunks.append(Chunk(sequence, end, slot.index, slot.long_rope, []))
                budget -= end - sequence.num_computed
            if plan.tiles:
                budget = min(budget, int(SHARE_BESIDE_TILES * step_tokens))
        self._add_drafts(plan)
        return plan

    def record(self, chunk: Chunk, logits: Array) -> None:
        self._slots.record(chunk.sequence, chunk.end, logits[: len(logits) - len(chunk.draft)])
        self._encoder_cache.unpin(chunk.sequence, before=chunk.end)

    def confirm_draft(self, sequence: Sequence, num_drafted: int, num_right: int) -> None:
        self._counts["drafted_tokens"] += num_drafted
        self._counts["accepted_draft_tokens"] += num_right
        sequence.drafter.learn(num_right > 0)
        self._slots.extend(sequence, num_right)

    def _add_drafts(self, plan: Plan) -> None:
        traits, limits = self._traits, self._traits.limits
        spare = min(traits.cheap_tokens, limits.step_tokens)
        spare = min(spare - sum(c.end - c.sequence.num_computed for c in plan.chunks), self._slots.unclaimed)
        for sequence, end, _, long_rope, draft in plan.chunks if traits.gives_all_logits else []:
            if spare > 0 and end == len(sequence.tokens) and not sequence.is_in_prompt:
                rope_limit = None if long_rope else traits.short_rope_limit
                room = min(limits.context_length, rope_limit or limits.context_length) - end
                draft += sequence.drafter.guess()[: min(spare, room)]
                spare -= len(draft)

    def _needs_long_rope(self, sequence: Sequence) -> bool:
        limit = self._traits.short_rope_limit
        return limit is not None and sequence.first_wanted >= limit

    def _preempt(self) -> None:
        """Send back to the queue those whose keys have gone stale, and the youngest while room is short."""
        for sequence, slot in reversed(list(self._slots.running.items())):
            if slot.long_rope != self._needs_long_rope(sequence):
                self._requeue(sequence)
        while self._slots.unclaimed < 0:
            self._requeue(self._first_to_yield(ranks(self._slots.running, self._traits.limits)))
        self._slots.evict()

    def _admit(self) -> None:
        if not self._waiting:
            return
        rank = ranks([*self._slots.running, *self._waiting], self._traits.limits)
        blocked: Sequence | None = None
        for sequence in sorted(self._waiting, key=lambda sequence: (rank[sequence], sequence.priority)):
            if blocked and (blocked.num_overtakes >= MAX_OVERTAKES or rank[sequence] > rank[blocked]):
                break
            if self._can_soon_copy_prompt(sequence):
                continue
            if not (self._slots.has_room_for(sequence) if blocked else self._make_room_for(sequence, rank)):
                blocked = blocked or sequence
            else:
                self._start(sequence)
                if blocked:
                    blocked.num_overtakes += 1

    def _make_room_for(self, sequence: Sequence, rank: dict[Sequence, Rank]) -> bool:
        while not self._slots.has_room_for(sequence):
            if rank[other := self._first_to_yield(rank)] <= rank[sequence]:
                return False
            self._requeue(other)
        return True

    def _first_to_yield(self, rank: dict[Sequence, Rank]) -> Sequence:
        return max(reversed(self._slots.running), key=rank.__getitem__)

    def _start(self, sequence: Sequence) -> None:
        self._waiting.remove(sequence)
        self._slots.claim(sequence, self._needs_long_rope(sequence))
        if sequence.num_cached is not None:
            return
        sequence.num_cached, sequence.admitted_at = sequence.num_computed, time.monotonic()
        are_known = [
            span.end <= sequence.num_cached or self._encoder_cache.has((sequence.cache_scope, tile.key))
            for span in sequence.spans
            for tile in span.tiles
        ]
        self._counts["prefix_cache_queries"] += len(sequence.tokens)
        self._counts["prefix_cache_hits"] += sequence.num_cached
        self._counts["mm_cache_queries"] += len(are_known)
        self._counts["mm_cache_hits"] += sum(are_known)

    def _awake(self) -> list[Sequence]:
        """Background work sleeps while there is any other, and lets go of the tiles that it held."""
        live = [sequence for sequence in self._slots.running if not sequence.is_background]
        for sequence in self._slots.running if live else []:
            if sequence.is_background:
                self._encoder_cache.unpin(sequence)
        return live or list(self._slots.running)

    def _can_soon_copy_prompt(self, sequence: Sequence) -> bool:
        return self._traits.can_reuse_prefix and any(
            other.request_id == sequence.request_id and other.is_in_prompt for other in self._slots.running
        )

    def _prepare_images(self, sequence: Sequence, end: int, plan: Plan) -> int:
        """Plan the tiles that a chunk lacks, and return how far the sequence can go in this step."""
        missing: dict[TileKey, Tile] = {}
        spans = sequence.spans_before(end)
        if not self._traits.can_chunk and not self._encoder_cache.pin(sequence, spans):
            return sequence.num_computed
        for span in spans:
            if not self._encoder_cache.pin(sequence, [span]):
                end = span.start
                break
            missing |= self._encoder_cache.missing(sequence, span)
        if not missing:
            return end
        # Running streams wait for the whole step, so it holds tiles or a long prompt, never both.
        if plan.tiles or not any(chunk.sequence.is_in_prompt for chunk in plan.chunks):
            for key, tile in missing.items():
                if key in plan.tiles or len(plan.tiles) < self._traits.limits.step_tiles:
                    plan.tiles[key] = tile
                    plan.encoding_for[key] = sequence
        return sequence.num_computed  # wait for the whole chunk: each short one would read all weights again

    def _requeue(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._waiting.insert(0, sequence)
        self._counts["num_preemptions"] += 1

    def _release(self, sequence: Sequence) -> None:
        self._slots.release(sequence)
        self._encoder_cache.unpin(sequence)
