"""Who goes first, so that neither a huge request nor a stream of small ones can starve the other."""

from collections import defaultdict
from collections.abc import Iterable

from sightserve.engines.decoding.sequence import Sequence
from sightserve.engines.runner import Limits

FAIR_SHARE = 1 / 4  # of the slots or the KV; beyond it, a request's answers use only what nobody else wants
MAX_OVERTAKES = 16  # of a sequence that waits for room, by smaller ones that fit

Rank = tuple[bool, bool]


def ranks(sequences: Iterable[Sequence], limits: Limits) -> dict[Sequence, Rank]:
    """Give them oldest first. A lower rank goes first, and may take the slot of a higher one."""
    ranked, used = {}, defaultdict[str, float](float)
    for sequence in sequences:
        ranked[sequence] = sequence.is_background, used[sequence.group] >= FAIR_SHARE
        used[sequence.group] += max(1 / limits.num_slots, sequence.footprint / limits.kv_tokens)
    return ranked


def in_turn(sequences: list[Sequence], step_tokens: int, favours_short: bool) -> list[Sequence]:
    """Streams go first, those least behind before long forced runs. Prompts follow, by priority and age."""
    streams: list[Sequence] = []
    prompts: list[Sequence] = []  # or answers that lost their slot, and have as much to catch up on
    for sequence in sequences:
        (prompts if sequence.is_in_prompt or sequence.num_behind > step_tokens else streams).append(sequence)
    prompts.sort(key=lambda sequence: sequence.priority)
    if favours_short and prompts:
        shortest = min(prompts, key=lambda sequence: sequence.num_behind)
        if 2 * shortest.num_behind <= prompts[0].num_behind:  # among equals, sharing would delay them all
            prompts.remove(shortest)
            prompts.insert(0, shortest)
    return sorted(streams, key=lambda sequence: sequence.num_behind) + prompts
