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
        weights = self._truncated(np.exp((scores - scores[best]) / np.float32(self._settings.temperature)))
        # A race with a random time for each token. Unlike one draw on the cumulative weights, its winner
        # rarely changes when the logits' last bits do.
        return int((weights / self._race_times(position, len(weights))).argmax())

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
        if settings.top_k or settings.top_p < 1:
            ranked = np.sort(weights)[::-1][: settings.top_k or None]
            if settings.top_p < 1:
                totals = ranked.cumsum(dtype=np.float64)
                ranked = ranked[: totals.searchsorted(settings.top_p * totals[-1]) + 1]
            floor = max(floor, ranked[-1])
        if floor:
            weights *= weights >= floor
        return weights

    def _race_times(self, position: int, count: int) -> Floats:
        """Depend on seed, choice and position alone, so forced tokens and batch mates cannot shift them."""
        generator = np.random.default_rng([*self._stream, position])
        return generator.standard_exponential(count, np.float32) + np.float32(1e-30)


def logprobs_of(logits: Floats, token_id: int, num_best: int, vocabulary: Vocabulary) -> TokenLogprobs:
    """The model's own: before temperature, penalties and masks."""
    peak = logits.max()
    log_total = float(peak + np.log(np.exp(logits - peak).sum()))

    def entry(token_id: int) -> Logprob:
        return Logprob(vocabulary.bytes_of(token_id), float(logits[token_id]) - log_total)

    best = np.flatnonzero(logits >= np.partition(logits, -num_best)[-num_best]).tolist() if num_best else []
    best.sort(key=lambda token_id: -logits[token_id])
    return TokenLogprobs(entry(token_id), [entry(other) for other in best[:num_best]])
