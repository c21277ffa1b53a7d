"""JSON from strangers. A short text can stand for gigabytes of objects, so they are counted first."""

import json
from typing import Any

MAX_DEPTH = 200
MAX_OBJECTS = 100_000
MAX_VALUES = 500_000
MAX_DIGITS = 400  # more than any float has; reading an integer takes the square of its length


class JsonError(ValueError):
    """Its words follow "is not valid JSON: "."""


def read_json(data: bytes | str) -> Any:
    """Marks within strings count too, since telling them apart would take a parser."""
    num_objects = _count(data, "{")
    if num_objects > MAX_OBJECTS:
        raise JsonError(f"it has more than {MAX_OBJECTS:,} opening braces")
    if num_objects + _count(data, "[") + _count(data, ",") > MAX_VALUES:
        raise JsonError(f"it has more than {MAX_VALUES:,} commas and opening brackets")
    try:
        value = json.loads(data, parse_int=_integer)
    except json.JSONDecodeError as error:
        raise JsonError(f"{error.msg.removesuffix(' at')} at character {error.pos + 1}") from error
    except UnicodeDecodeError as error:
        raise JsonError("it is not UTF-8 text") from error
    except RecursionError as error:
        raise _too_deep() from error
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (level := [item for item in level if isinstance(item, dict | list)]):
            return value
        level = [item for holder in level for item in (holder.values() if type(holder) is dict else holder)]
    raise _too_deep()


def _count(data: bytes | str, mark: str) -> int:
    return data.count(mark) if isinstance(data, str) else data.count(mark.encode())


def _integer(digits: str) -> int:
    if len(digits) > MAX_DIGITS:
        raise JsonError(f"it has an integer of more than {MAX_DIGITS} digits")
    return int(digits)


def _too_deep() -> JsonError:
    return JsonError(f"it is nested more than {MAX_DEPTH} deep")
