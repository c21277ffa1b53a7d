"""The probability of each value in a JSON answer."""

import json
import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from sightserve.engines.contract import Odds
from sightserve.engines.schemas.flat import pointer_step

Confidence = dict[str, float]  # by JSON pointer

# A string, an empty container, punctuation, or a number or keyword. The first may lack its end.
_LEXEME = re.compile(rb'"(?:[^"\\]|\\.)*+(?P<quote>")?|\[\s*\]|\{\s*\}|[][{},:]|(?P<bare>[^][{},:"\s]+)')


def confidence_in_calls(
    text: bytes, odds: list[Odds], spans: list[tuple[int, int]], is_parallel: bool
) -> Confidence:
    """Where there may be several calls, their arguments are addressed as an array."""
    return {
        f"/{number}" * is_parallel + pointer: value
        for number, (start, end) in enumerate(spans)
        for pointer, value in confidence_in(text[:end], odds, start).items()
    }


def confidence_in(text: bytes, odds: list[Odds], start: int = 0, is_whole: bool = False) -> Confidence:
    """The product of the odds of the tokens that touch each value. One that may be cut off is left out."""
    confidence = {}
    for pointer, value in _values(text, start):
        is_unclosed = value[0].startswith(b'"') and not value["quote"]
        if is_unclosed or (value["bare"] and value.end() == len(text) and not is_whole):
            break
        # What ends a string or a number is charged only for that, not for what it says of the next field.
        is_number = bool(value["bare"]) and value[0][-1:].isdigit()
        end = value.end() if is_number else value.start("quote")
        first = bisect_right(odds, value.start(), key=lambda token: token.end)
        last = bisect_left(odds, value.end() + is_number, key=lambda token: token.start)
        confidence[pointer] = math.exp(
            sum(t.as_an_end if t.start == end else t.value for t in odds[first:last])
        )
    return confidence


def _values(text: bytes, start: int) -> Iterator[tuple[str, re.Match[bytes]]]:
    """Each value that holds no other, with its pointer. The text is JSON, or the beginning of JSON."""
    path: list[int | str | None] = []  # None is an object whose next key is still to come
    for lexeme in _LEXEME.finditer(text, start):
        match lexeme[0]:
            case b"{":
                path.append(None)
            case b"[":
                path.append(0)
            case b"}" | b"]":
                path.pop()
            case b",":
                path[-1] = path[-1] + 1 if isinstance(path[-1], int) else None
            case b":":
                pass
            case key if path and path[-1] is None:
                if not lexeme["quote"]:
                    return
                path[-1] = json.loads(key)
            case _:
                yield "".join(f"/{pointer_step(str(step))}" for step in path), lexeme
