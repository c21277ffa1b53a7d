"""How near a path stays to fp32, and whether that is near enough for a default."""

from typing import Self

import numpy as np
from pydantic import BaseModel

from sightserve.engines.tiles import Floats

MAX_DIVERGENCE, MIN_AGREEMENT = 0.01, 0.95


class Verdict(BaseModel, ser_json_inf_nan="constants"):
    divergence: float  # Kullback-Leibler, the mean over positions
    agreement: float  # the share of positions with the same top token
    positions: int

    @classmethod
    def of(cls, expected: list[Floats], found: list[Floats]) -> Self:
        """Each is the logits of some answers, as [positions, vocabulary]."""
        divergences, agreements = [], []
        for reference, own in zip(map(_logprobs, expected), map(_logprobs, found), strict=True):
            divergences += (np.exp(reference) * (reference - own)).sum(axis=1).tolist()
            agreements += (reference.argmax(axis=1) == own.argmax(axis=1)).tolist()
        return cls(divergence=np.mean(divergences), agreement=np.mean(agreements), positions=len(agreements))

    @property
    def passes(self) -> bool:
        return self.divergence <= MAX_DIVERGENCE and self.agreement >= MIN_AGREEMENT

    def __str__(self) -> str:
        return (
            f"mean KL {self.divergence:.4f} (at most {MAX_DIVERGENCE}), same top token at "
            f"{self.agreement:.1%} (at least {MIN_AGREEMENT:.0%}) of {self.positions} positions"
        )


def _logprobs(logits: Floats) -> Floats:
    shifted = logits - logits.max(axis=1, keepdims=True)
    logprobs: Floats = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return logprobs
