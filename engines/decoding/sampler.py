"""Logits to a token, and to logprobs."""

import math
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
        seed = secrets.randbits(64) if settings.seed is None else settings.seed % 2**64
        self._bits = np.random.Philox([seed, choice])
        self._first_state, self._generator = self._bits.state, np.random.Generator(self._bits)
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
        is_greedy: bool = False,
    ) -> int:
        """`allowed` is a hard mask; `avoid` gives way where nothing else is allowed."""
        scores = self._adjusted(logits)
        scores[self._unused] = -np.inf
        if allowed is not None:
            np.putmask(scores, ~allowed, -np.inf)
        if avoid:
            without = scores.copy()
            without[list(avoid)] = -np.inf
            if without.max() > -np.inf:
                scores = without
        best = int(scores.argmax())
        if not np.isfinite(scores[best]):
            raise EngineError("The model gave no usable logits.")
        if is_greedy or self._settings.temperature < 1e-5:
            return best
        scores -= scores[best]
        if self._settings.temperature != 1:
            scores *= 1 / self._settings.temperature
        # Seed, choice and position alone decide the draws: forcing, drafts and batch mates cannot shift them.
        self._bits.state = self._first_state
        self._bits.advance(position << 128)
        return self._draw(np.exp(scores, out=scores))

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

    def _draw(self, weights: Floats) -> int:
        """The best token weighs 1."""
        settings = self._settings
        if 0 < settings.top_k < len(weights):
            weights *= weights >= np.partition(weights, -settings.top_k)[-settings.top_k]
        heats = _heat_sums(weights)
        nucleus = settings.top_p * heats.sum()
        while True:
            # First a heat, then a token in it: a few hundred draws instead of one for each token.
            start = HEAT_SIZE * self._race(heats)
            token_id = start + self._race(weights[start : start + HEAT_SIZE])
            weight = weights[token_id]
            if weight == 1 or (settings.top_p == 1 and weight >= settings.min_p):
                return token_id
            # Drawing again after a token that is cut off spares sorting, and leaves the others' odds alone.
            weights *= weights > weight
            heats = _heat_sums(weights)
            if weight >= settings.min_p and heats.sum() < nucleus:
                return token_id

    def _race(self, weights: Floats) -> int:
        """Unlike one draw on the weights' running sum, a race's winner seldom hangs on their last bits."""
        return int((weights / (self._generator.standard_exponential(len(weights)) + 1e-30)).argmax())


def _heat_sums(weights: Floats) -> Floats:
    sums: Floats = np.add.reduceat(weights, np.arange(0, len(weights), HEAT_SIZE))
    return sums


def _highest(values: Floats, count: int) -> list[int]:
    """The places of the highest values, best first. So many heats' peaks bound them, which spares a sort."""
    peaks = np.maximum.reduceat(values, np.arange(0, len(values), HEAT_SIZE))
    places = np.flatnonzero(values >= (np.sort(peaks)[-count] if count <= len(peaks) else -np.inf))
    best: list[int] = places[np.argsort(-values[places], kind="stable")[:count]].tolist()
    return best


def logprobs_of(logits: Floats, token_id: int, num_best: int, vocabulary: Vocabulary) -> TokenLogprobs:
    """The model's own: before temperature, penalties and masks."""
    best = _highest(logits, num_best) if num_best else []
    log_total = _log_total(logits, float(logits[best[0]] if best else logits.max()))
    chosen, *others = (
        Logprob(vocabulary.bytes_of(token), float(logits[token]) - log_total) for token in [token_id, *best]
    )
    return TokenLogprobs(chosen, others)


def log_odds_among(
    logits: Floats, allowed: NDArray[np.bool_], token_id: int, alike: NDArray[np.bool_] | None
) -> tuple[float, float]:
    """The token's share of what the model gives to the allowed ones, and that of the tokens alike."""
    rivals = logits[allowed]
    log_total = _log_total(rivals, float(rivals.max()))
    own = together = float(logits[token_id])
    if alike is not None:
        group = logits[allowed & alike]
        together = _log_total(group, float(group.max()))
    return min(own - log_total, 0), min(together - log_total, 0)


def _log_total(logits: Floats, peak: float) -> float:
    shifted = logits - peak
    return peak + math.log(np.exp(shifted, out=shifted).sum())
