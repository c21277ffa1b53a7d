"""Decides what each step computes.

There are no phases, only tokens still to compute: a chunk of a prompt, one sampled token and a run
that a grammar forced are the same case.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from sightserve.engines.contract import Load
from sightserve.engines.decoding.encoder_cache import EncoderCache, TileKey
from sightserve.engines.decoding.prefix_cache import Keep, PrefixCache
from sightserve.engines.decoding.sequence import Sequence
from sightserve.engines.runner import Traits
from sightserve.engines.tiles import Floats, Tile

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
    repeats: dict[Sequence, Floats] = field(default_factory=dict)  # whose logits are known already
    encoding_for: list[Sequence] = field(default_factory=list)


class Scheduler:
    def __init__(self, traits: Traits, encoder_cache: EncoderCache) -> None:
        self._traits = traits
        self._slots = PrefixCache(traits)
        self._encoder_cache = encoder_cache
        self._waiting: list[Sequence] = []

    @property
    def load(self) -> Load:
        return Load(len(self._slots.running), len(self._waiting))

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
        for sequence in sorted(self._awake(), key=_turn):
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
            end = self._prepare_images(sequence, end, plan)
            if end > sequence.num_computed:
                plan.chunks.append(Chunk(sequence, end, slot.index, slot.long_rope, []))
                budget -= end - sequence.num_computed
            if plan.tiles:
                budget = min(budget, int(SHARE_BESIDE_TILES * step_tokens))
        self._add_drafts(plan)
        return plan

    def record(self, chunk: Chunk, logits: Floats) -> None:
        self._slots.record(chunk.sequence, chunk.end, logits[: len(logits) - len(chunk.draft)])
        self._encoder_cache.unpin(chunk.sequence, before=chunk.end)

    def confirm_draft(self, sequence: Sequence, num_right: int) -> None:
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
        for sequence in self._first_to_yield():
            if (
                self._slots.running[sequence].long_rope != self._needs_long_rope(sequence)
                or self._slots.unclaimed < 0
            ):
                self._requeue(sequence)
        self._slots.evict()

    def _admit(self) -> None:
        for sequence in sorted(
            self._waiting, key=lambda sequence: (sequence.is_background, sequence.priority)
        ):
            if not self._make_room_for(sequence):
                break  # letting smaller ones pass could starve it
            if self._can_soon_copy_prompt(sequence):
                continue
            self._waiting.remove(sequence)
            self._slots.claim(sequence, self._needs_long_rope(sequence))
            if sequence.num_cached is None:
                sequence.num_cached = sequence.num_computed

    def _make_room_for(self, sequence: Sequence) -> bool:
        while not (has_room := self._slots.has_room_for(sequence)) and not sequence.is_background:
            if not (other := self._first_to_yield()[0]).is_background:
                break
            self._requeue(other)
        return has_room

    def _first_to_yield(self) -> list[Sequence]:
        return sorted(self._slots.running, key=lambda sequence: sequence.is_background)[::-1]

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
                    plan.encoding_for.append(sequence)
        return sequence.num_computed  # wait for the whole chunk: each short one would read all weights again

    def _requeue(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._waiting.insert(0, sequence)

    def _release(self, sequence: Sequence) -> None:
        self._slots.release(sequence)
        self._encoder_cache.unpin(sequence)


def _turn(sequence: Sequence) -> tuple[bool, int]:
    """Streams go first, those least behind before long forced runs. Prompts follow, by priority and age."""
    num_behind = len(sequence.tokens) - sequence.num_computed
    return sequence.is_in_prompt, sequence.priority if sequence.is_in_prompt else num_behind
