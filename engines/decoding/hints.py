"""Shows the model what a JSON key means, at the moment it has to give the value.

The answer says `{"a": `, while the model's context says `{"The name of the shop (a)": `. Small models
make little of a description that stands far back in the prompt.
"""

import json
import re
from collections.abc import Mapping
from itertools import accumulate

from sightserve.engines.vocabulary import Vocabulary

LONGEST_KEY = 256  # bytes
_KEY = re.compile(rb'[{,]\s*"((?:[^"\\]|\\.)*)":')


class Hints:
    """Each key gets its hint once, so a long array takes no more context for them than a short one."""

    def __init__(self, meanings: Mapping[str, str], vocabulary: Vocabulary) -> None:
        self._unused = {_as_in_json(key).encode(): meaning for key, meaning in meanings.items()}
        self._vocabulary = vocabulary
        self._recent = b""

    def for_tokens(self, token_ids: list[int]) -> dict[int, list[int]]:
        """Takes the answer's next tokens. Returns tokens to put before some of them, by index."""
        hints: dict[int, list[int]] = {}
        if not self._unused:
            return hints
        pieces = [self._vocabulary.bytes_of(token_id) for token_id in token_ids]
        starts = accumulate(map(len, pieces[:-1]), initial=len(self._recent))
        index_at = {offset: index for index, offset in enumerate(starts)}
        text, encode = self._recent + b"".join(pieces), self._vocabulary.encode_within_answer
        for key in _KEY.finditer(text) if pieces else ():
            start, end = (index_at.get(offset) for offset in key.span(1))
            if end is not None and (meaning := self._unused.pop(key[1], None)):
                if start is None:  # the model has read the key's beginning already
                    hints[end] = encode(f" ({_as_in_json(meaning)})")
                else:
                    hints |= {start: encode(f"{_as_in_json(meaning)} ("), end: encode(")")}
        self._recent = text[-LONGEST_KEY:]
        return hints


def _as_in_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
