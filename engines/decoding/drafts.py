"""Guesses at the next tokens, looked up in the prompt and the answer so far.

A step computes logits after each guess as well. A guess counts only if the sampler then picks that very
token, so drafts change how many steps an answer takes, and nothing else.
"""

from itertools import cycle, islice

from sightserve.engines.tiles import Token, ids_of

LONGEST_MATCH = 5
STRICTEST = 3  # the shortest match that is still trusted after many wrong guesses


class Drafter:
    def __init__(self, tokens: list[Token]) -> None:
        """`tokens` is the sequence's own list, which goes on growing."""
        self._tokens = tokens
        self._text = ""  # a character for each token, so that `rfind` does the searching
        self._shortest_match = 1

    def guess(self) -> list[int]:
        """What followed the last time that the sequence ended as it does now. Longer matches earn more."""
        new = self._tokens[len(self._text) :]
        text = self._text = self._text + "".join(map(chr, ids_of(new)))
        for length in range(LONGEST_MATCH, self._shortest_match - 1, -1):
            if (start := text.rfind(text[-length:], 0, -1)) >= 0:
                sequel = text[start + length : start + 2 * length]
                return list(map(ord, islice(cycle(sequel), length)))
        return []

    def learn(self, was_right: bool) -> None:
        self._shortest_match = 1 if was_right else min(self._shortest_match + 1, STRICTEST)
