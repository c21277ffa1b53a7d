"""Logits to tokens, for many answers at once and wherever the logits lie.

On a GPU nothing here waits but `Arrays.get`, so all the rest is queued while the model still runs.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sightserve.engines.arrays import Array, Arrays
from sightserve.engines.contract import Sampling
from sightserve.engines.tiles import Floats, Indices

HEAT_SIZE = 256
UNUSABLE, CUT_OFF = -1, -2  # in place of a token

Mask = NDArray[np.bool_]


class Draw(NamedTuple):
    logits: Array  # [vocabulary]
    num_ids: int  # of those that stand for a token
    allowed: Mask | None
    repeated: Indices  # the tokens that the repetition penalty falls on
    shifts: Mapping[int, float]  # added after that
    settings: Sampling
    chance: np.random.Generator | None  # None takes the best


def pick_tokens(draws: list[Draw], arrays: Arrays) -> list[int]:
    """`UNUSABLE` for a draw whose best score is no number."""
    alike = defaultdict(list)
    for index, draw in enumerate(draws):
        alike[draw.chance is None].append(index)
    token_ids: dict[int, int] = {}
    with np.errstate(invalid="ignore", over="ignore"):
        for is_greedy, indices in alike.items():
            for start in range(0, len(indices), arrays.rows_at_once):
                batch = [draws[index] for index in indices[start : start + arrays.rows_at_once]]
                scores = _scores(batch, arrays)
                picked = _best(scores, arrays) if is_greedy else _by_chance(scores, batch, arrays)
                token_ids.update(zip(indices[start:], picked, strict=False))
    return [token_ids[index] for index in range(len(draws))]


def _scores(draws: list[Draw], arrays: Arrays) -> Array:
    """[draws, whole heats], after penalties, biases and masks."""
    length = draws[0].num_ids
    scores = arrays.stack([draw.logits for draw in draws], length, length + -length % HEAT_SIZE)
    if any(len(draw.repeated) for draw in draws):
        ids = [draw.repeated for draw in draws]
        penalties = np.array([draw.settings.repetition_penalty for draw in draws], np.float32)
        places, ratios = _sparse(ids, penalties.repeat([*map(len, ids)]), length, arrays)
        own = scores[places]
        scores[places] = arrays.library.where(own > 0, own / ratios, own * ratios)
    if any(draw.shifts for draw in draws):
        ids = [np.fromiter(draw.shifts, np.int64) for draw in draws]
        values = np.concatenate([np.fromiter(draw.shifts.values(), np.float32) for draw in draws])
        places, shifts = _sparse(ids, values, length, arrays)
        scores[places] += shifts
    if any(draw.allowed is not None for draw in draws):
        hidden = np.zeros(scores.shape, np.bool_)
        for row, draw in zip(hidden, draws, strict=True):
            if draw.allowed is not None:
                np.logical_not(draw.allowed[:length], out=row[:length])
        arrays.hide(scores, arrays.put(hidden))
    return scores


def _sparse(rows: list[Indices], values: Floats, length: int, arrays: Arrays) -> tuple[Array, Array]:
    """Each row's ids as one index into the scores, and the value for each of its places."""
    places, ids = np.arange(len(rows)).repeat([*map(len, rows)]), np.concatenate(rows)
    real = ids < length
    return (arrays.put(places[real]), arrays.put(ids[real])), arrays.put(values[real])


def _best(scores: Array, arrays: Arrays) -> list[int]:
    xp, best = arrays.library, scores.argmax(1)
    peaks = scores[arrays.put(np.arange(len(scores))), best]
    token_ids: list[int] = arrays.get(xp.where(xp.isfinite(peaks), best, UNUSABLE)).tolist()
    return token_ids


def _by_chance(scores: Array, draws: list[Draw], arrays: Arrays) -> list[int]:
    xp, (count, width) = arrays.library, scores.shape
    settings = [draw.settings for draw in draws]

    def each(values: Iterable[float]) -> Array:
        return arrays.put(np.fromiter(values, np.float32))

    peaks = xp.amax(scores, 1)
    scores -= peaks[:, None]
    if any(own.temperature != 1 for own in settings):
        scores *= each(1 / own.temperature for own in settings)[:, None]
    weights = xp.exp(scores, out=scores)  # the best token weighs 1
    if any(ranks := [own.top_k * (0 < own.top_k < width) for own in settings]):
        least = arrays.kth_largest(weights, [max(rank, 1) for rank in ranks])
        weights *= weights >= least * each(map(bool, ranks))[:, None]
    heats = weights.reshape(count, -1, HEAT_SIZE)
    sums, rows, is_usable = heats.sum(2), arrays.put(np.arange(count)), xp.isfinite(peaks)
    if has_cuts := any(own.top_p < 1 or own.min_p for own in settings):
        nucleus = sums.sum(1) * each(own.top_p if own.top_p < 1 else np.inf for own in settings)
        min_p = each(own.min_p for own in settings)

    token_ids = [CUT_OFF] * count
    while CUT_OFF in token_ids:
        # First a heat, then a token in it: a few hundred random numbers instead of one for each token.
        # Unlike one number on the weights' running sum, a race's winner seldom hangs on their last bits.
        times = arrays.put(_race_times(draws, width // HEAT_SIZE + HEAT_SIZE))
        heat = (sums / times[:, :-HEAT_SIZE]).argmax(1)
        place = (heats[rows, heat] / times[:, -HEAT_SIZE:]).argmax(1)
        winners = HEAT_SIZE * heat + place
        if has_cuts:
            # Drawing again after a token that is cut off spares sorting, and leaves the others' odds alone.
            weight = weights[rows, winners]
            weights *= weights > weight[:, None]
            sums = heats.sum(2)
            stands = (weight == 1) | ((weight >= min_p) & (sums.sum(1) < nucleus))
            winners = xp.where(stands, winners, CUT_OFF)
        drawn = arrays.get(xp.where(is_usable, winners, UNUSABLE)).tolist()
        token_ids = [new if old == CUT_OFF else old for old, new in zip(token_ids, drawn, strict=True)]
    return token_ids


def _race_times(draws: list[Draw], size: int) -> NDArray[np.float64]:
    return np.array([draw.chance.standard_exponential(size) for draw in draws if draw.chance]) + 1e-30
