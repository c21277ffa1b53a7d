"""The tokens of a vocabulary that stand between the values of JSON."""

import numpy as np
from numpy.typing import NDArray


class Punctuation:
    def __init__(self, spellings: list[bytes], stop_ids: frozenset[int]) -> None:
        ids = {data: token_id for token_id, data in enumerate(spellings)}
        self.space = ids.get(b" ")
        apart = [data for data in ids if len(data) == 1 and b" " + data not in ids]
        # What ordinary text has after a lone space. Digits lead, being the likeliest.
        self.after_space = [*(ids[data] for data in sorted(apart, key=lambda d: not d.isdigit())), *stop_ids]
        ends_number = [
            data.startswith((b",", b"]", b"}")) or n in stop_ids for n, data in enumerate(spellings)
        ]
        self._endings = np.array([data.startswith(b'"') for data in spellings]), np.array(ends_number)

    def ending_alike(self, token_id: int) -> NDArray[np.bool_] | None:
        """If the token would end a string or a number, all the tokens that would."""
        return next((group for group in self._endings if group[token_id]), None)
