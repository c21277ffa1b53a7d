"""How likely the model found a token."""

import math

import numpy as np
from numpy.typing import NDArray

from sightserve.engines.contract import Logprob, TokenLogprobs
from sightserve.engines.decoding.draws import HEAT_SIZE
from sightserve.engines.tiles import Floats
from sightserve.engines.vocabulary import Vocabulary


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
