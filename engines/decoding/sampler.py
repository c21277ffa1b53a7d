"""What one answer's settings and past make of its next draw."""

import secrets
from collections import Counter
from collections.abc import Iterable

import numpy as np

from sightserve.engines.arrays import Array
from sightserve.engines.contract import Sampling
from sightserve.engines.decoding.draws import Draw, Mask
from sightserve.engines.tiles import Token

AVOIDANCE = 1e6  # more than any bias or penalty, but finite, since a mask may leave nothing else


class Sampler:
    def __init__(self, settings: Sampling, choice: int, prompt: list[Token], num_ids: int) -> None:
        """Logits from `num_ids` on pad the model's head, and stand for no token."""
        self._settings, self._num_ids = settings, num_ids
        seed = secrets.randbits(64) if settings.seed is None else settings.seed % 2**64
        self._bits = np.random.Philox([seed, choice])
        self._first_state, self._generator = self._bits.state, np.random.Generator(self._bits)
        self._counts = Counter[int]()  # of the answer's tokens
        penalised = prompt if settings.repetition_penalty != 1 else []
        self._seen_ids = np.array([*{token for token in penalised if isinstance(token, int)}], np.int64)

    def observe(self, token_id: int) -> None:
        self._counts[token_id] += 1
        if self._settings.repetition_penalty != 1 and token_id not in self._seen_ids:
            self._seen_ids = np.append(self._seen_ids, token_id)

    def draw(
        self,
        logits: Array,
        position: int,
        allowed: Mask | None = None,
        avoid: Iterable[int] = (),
        is_greedy: bool = False,
    ) -> Draw:
        """`allowed` is a hard mask; `avoid` gives way where nothing else is allowed."""
        settings, chance = self._settings, None
        if not (is_greedy or settings.temperature < 1e-5):
            # Seed, choice and position alone decide: forcing, drafts and batch mates cannot shift the draws.
            self._bits.state = self._first_state
            self._bits.advance(position << 128)
            chance = self._generator
        return Draw(logits, self._num_ids, allowed, self._seen_ids, self._shifts(avoid), settings, chance)

    def _shifts(self, avoid: Iterable[int]) -> dict[int, float]:
        settings, shifts = self._settings, {}
        if settings.frequency_penalty or settings.presence_penalty:
            each, once = settings.frequency_penalty, settings.presence_penalty
            shifts = {token_id: -each * count - once for token_id, count in self._counts.items()}
        for token_id, shift in [*settings.logit_bias.items(), *((n, -AVOIDANCE) for n in avoid)]:
            shifts[token_id] = shifts.get(token_id, 0) + shift
        return shifts
