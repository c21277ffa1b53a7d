"""Logits to a token, and to logprobs."""

import secrets
from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from sightserve.engines.contract import Logprob, Sampling, TokenLogprobs
from sightserve.engines.errors import EngineError
from sightserve.engines.tiles import Floats, Token
from sightserve.engines.vocabulary import Vocabulary

HEAT_SIZE = 256


class Sampler:
    def __init__(self, settings: Sampling, choice: int, prompt: list[Token], unused_ids: range) -> None:
        self._settings = settings
        self._stream = secrets.randbits(64) if settings.seed is None else settings.seed % 2**64, choice
        self._unused = slice(unused_ids.start, unused_ids.stop)
        self._counts = Counter[int]()  # of the answer's tokens
        penalised = prompt if settings.repetition_penalty != 1 else []
        self._prompt_ids = {token for token in penalised if isinstance(token, int)}

    def observe(self, token_id: int) -> None:
        self._counts[token_id] += 1

    def sample(
        self,
        logits: Floats,
        position: int,
        allowed: NDArray[np.bool_] | None = None,
        avoid: Iterable[int] = (),
    ) -> int:
        """`allowed` is a hard mask; `avoid` gives way where nothing else is allowed."""
        scores = self._adjusted(logits)
        scores[self._unused] = -np.inf
        if allowed is not None:
            scores = np.where(allowed, scores, np.float32(-np.inf))
        if avoid:
            without = scores.copy()
            without[list(avoid)] = -np.inf
            if without.max() > -np.inf:
                scores = without
        best = int(scores.argmax())
        if not np.isfinite(scores[best]):
            raise EngineError("The model gave no usable logits.")
        if self._settings.temperature < 1e-5:
            return best
        scores -= scores[best]
        scores /= np.float32(self._settings.temperature)
        weights = self._truncated(np.exp(scores, out=scores))
        # Seed, choice and position alone decide the draws: forcing, drafts and batch mates cannot shift them.
        generator = np.random.default_rng([*self._stream, position])
        # First a heat, then a token in it: a few hundred draws instead of one for the whole vocabulary.
        start = HEAT_SIZE * _race(np.add.reduceat(weights, np.arange(0, len(weights), HEAT_SIZE)), generator)
        return start + _race(weights[start : start + HEAT_SIZE], generator)

    def _adjusted(self, logits: Floats) -> Floats:
        settings, scores = self._settings, logits.copy()
        if settings.repetition_penalty != 1:
            seen = list(self._prompt_ids.union(self._counts))
            scores[seen] *= np.where(
                scores[seen] > 0, 1 / settings.repetition_penalty, settings.repetition_penalty
            )
        if settings.frequency_penalty or settings.presence_penalty:
            counts = np.array(list(self._counts.values()))
            scores[list(self._counts)] -= settings.frequency_penalty * counts + settings.presence_penalty
        if settings.logit_bias:
            scores[list(settings.logit_bias)] += list(settings.logit_bias.values())
        return scores

    def _truncated(self, weights: Floats) -> Floats:
        """Zero what top-k, top-p and min-p exclude. The best token weighs 1."""
        settings = self._settings
        floor = np.float32(settings.min_p)
        if settings.top_k:
            ranked = _highest(weights, settings.top_k)
            mass = settings.top_p * float(ranked.sum()) if settings.top_p < 1 else np.inf
            floor = max(floor, _nucleus_floor(ranked, mass))
        elif settings.top_p < 1:
            total = float(weights.sum())
            # All lighter tokens together weigh less than what is cut off, so they need no sorting.
            heavy = weights[weights >= min((1 - settings.top_p) * total / len(weights), 1)]
            floor = max(floor, _nucleus_floor(np.sort(heavy)[::-1], settings.top_p * total))
        if floor:
            weights *= weights >= floor
        return weights


def _race(weights: Floats, generator: np.random.Generator) -> int:
    """Each gets a random time. Unlike one draw on their running sum, the winner seldom hangs on last bits."""
    return int((weights / (generator.standard_exponential(len(weights)) + 1e-30)).argmax())


def _highest(values: Floats, count: int) -> Floats:
    """In falling order."""
    count = min(count, len(values))
    return np.sort(np.partition(values, -count)[-count:])[::-1]


def _nucleus_floor(ranked: Floats, mass: float) -> np.float32:
    """The weight at which a running sum reaches `mass`."""
    return np.float32(ranked[min(int(ranked.cumsum(dtype=np.float64).searchsorted(mass)), len(ranked) - 1)])


def logprobs_of(logits: Floats, token_id: int, num_best: int, vocabulary: Vocabulary) -> TokenLogprobs:
    """The model's own: before temperature, penalties and masks."""
    peak = logits.max()
    log_total = float(peak + np.log(np.exp(logits - peak).sum()))

    def entry(token_id: int) -> Logprob:
        return Logprob(vocabulary.bytes_of(token_id), float(logits[token_id]) - log_total)

    best = np.flatnonzero(logits >= _highest(logits, num_best)[-1]).tolist() if num_best else []
    best.sort(key=lambda token_id: -logits[token_id])
    return TokenLogprobs(entry(token_id), [entry(other) for other in best[:num_best]])
