"""The books of the KV slots. A slot outlives its sequence, and so serves as the prefix cache."""

from dataclasses import dataclass, field
from typing import NamedTuple

from sightserve.engines.arrays import Array
from sightserve.engines.decoding.sequence import Sequence
from sightserve.engines.runner import Traits
from sightserve.engines.tiles import Token

MAX_OUTCOME_ROWS = 16
MIN_CACHED_PROMPTS = 16


class Keep(NamedTuple):
    """The arguments of a `Runner.keep` call."""

    slot: int
    source: int
    length: int


class Outcome(NamedTuple):
    """The logits that a slot's prompt led to. A repeat of the prompt gets these very numbers: computing its
    last token again, alone, would round differently, and the same seed could give another answer."""

    wanted: range  # positions
    logits: Array


@dataclass(eq=False)
class Slot:
    index: int
    tokens: list[Token] = field(default_factory=list)  # its sequence's own list, of which it holds a prefix
    length: int = 0
    cache_scope: str = ""
    long_rope: bool = False
    outcome: Outcome | None = None
    extra_tokens: int = 0  # its bundle's

    @property
    def footprint(self) -> int:
        return self.length and self.length + self.extra_tokens

    def reusable_length(self, sequence: Sequence) -> int:
        limit = min(len(sequence.tokens), self.length)
        shared = _common_length(self.tokens, sequence.tokens, limit)
        is_repeat = shared == len(sequence.tokens) and self.outcome and self.outcome.wanted == sequence.wanted
        length = shared if is_repeat else min(shared, sequence.first_wanted)
        return 0 if sequence.bundle and length < sequence.bundle.length else length


def _common_length(ours: list[Token], theirs: list[Token], limit: int) -> int:
    """By stretches first, since every slot is asked, and streams wait meanwhile."""
    start = 0
    for stride in (256, 16, 1):
        while (end := start + stride) <= limit and ours[start:end] == theirs[start:end]:
            start = end
    return start


class PrefixCache:
    def __init__(self, traits: Traits) -> None:
        limits = traits.limits
        self.running: dict[Sequence, Slot] = {}  # oldest first
        self._idle = [Slot(index) for index in range(limits.num_slots)]  # least recently used first
        self._capacity = limits.kv_tokens
        self._arrays = traits.arrays
        self._can_reuse = traits.can_reuse_prefix
        self._packs = traits.batches_neighbours and traits.can_reuse_prefix
        self._max_cached = max(MIN_CACHED_PROMPTS, limits.num_slots // 2)
        self._moves: list[Keep] = []

    @property
    def unclaimed(self) -> int:
        """A running sequence claims room for all its tokens, computed or not."""
        return self._capacity - sum(sequence.footprint for sequence in self.running)

    def has_room_for(self, sequence: Sequence) -> bool:
        return bool(self._idle) and sequence.footprint <= self.unclaimed

    def claim(self, sequence: Sequence, long_rope: bool) -> None:
        """Give the sequence a slot that starts with as much of it as is known anywhere."""
        source, length = self._best_match(sequence, long_rope)
        spare = [slot for slot in self._idle if slot is not source]
        room = self.unclaimed - sequence.footprint
        # Taking over a slot saves a copy but loses its tail, which is fine if the tail is the lesser part.
        if source in self._idle and (not spare or 2 * length >= source.length or source.footprint > room):
            slot = source
        else:
            slot = next((slot for slot in spare if not slot.length), spare[0])
            if self._packs:
                self._bring_to_front(slot)
        self._idle.remove(slot)
        self.running[sequence] = slot
        if source in self._idle:
            self._idle.remove(source)
            self._idle.append(source)
        self.evict()
        self._moves.append(Keep(slot.index, (source or slot).index, length))
        slot.tokens, slot.cache_scope, slot.long_rope = sequence.tokens, sequence.cache_scope, long_rope
        slot.length = sequence.num_computed = length
        slot.extra_tokens = sequence.extra_tokens
        slot.outcome = source.outcome if source and length == len(sequence.tokens) else None

    def record(self, sequence: Sequence, end: int, logits: Array) -> None:
        slot = self.running[sequence]
        slot.length = sequence.num_computed = end
        if not slot.outcome and len(logits) == len(sequence.wanted) <= MAX_OUTCOME_ROWS:
            slot.outcome = Outcome(sequence.wanted, self._arrays.copy(logits))

    def extend(self, sequence: Sequence, count: int) -> None:
        self.running[sequence].length = sequence.num_computed = sequence.num_computed + count

    def release(self, sequence: Sequence) -> None:
        self._idle.append(self.running.pop(sequence))
        sequence.num_computed = 0

    def evict(self) -> None:
        """Empty the least recently used idle slots until they fit beside the running ones."""
        excess = sum(slot.footprint for slot in self._idle) - self.unclaimed
        cached = [slot for slot in self._idle if slot.length]
        for age, slot in enumerate(cached):
            if excess > 0 or len(cached) - age > self._max_cached:
                excess -= slot.footprint
                slot.tokens, slot.length, slot.outcome = [], 0, None
                self._moves.append(Keep(slot.index, slot.index, 0))

    def take_moves(self) -> list[Keep]:
        """What the runner must do, in order, for its memory to match these books."""
        moves, self._moves = self._moves, []
        return moves

    def _bring_to_front(self, slot: Slot) -> None:
        """Trade places with the first idle slot, whose tokens move out of the way."""
        first = min(self._idle, key=lambda other: other.index)
        if first is not slot:
            self._moves.append(Keep(slot.index, first.index, first.length))
            slot.index, first.index = first.index, slot.index

    def _best_match(self, sequence: Sequence, long_rope: bool) -> tuple[Slot | None, int]:
        best, longest = None, 0
        for slot in [*self._idle, *self.running.values()] if self._can_reuse else []:
            if (slot.cache_scope, slot.long_rope) == (sequence.cache_scope, long_rope):
                length = slot.reusable_length(sequence)
                if length > longest:
                    best, longest = slot, length
        return best, longest
