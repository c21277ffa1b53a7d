"""JSON that keeps all that the model wrote: the digits of numbers, and keys that come twice."""

import json
import re
from typing import Any

# JSON allows these bare, but terminals and line splitters act on them.
_CONTROLS = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class Number(str):
    """As it was spelled."""


def loads(text: str) -> Any:
    return json.loads(text, parse_int=Number, parse_float=Number, object_pairs_hook=object_of)


def dumps(value: Any) -> str:
    match value:
        case Number():
            return value
        case dict():
            return "{" + ", ".join(f"{dumps(key)}: {dumps(item)}" for key, item in value.items()) + "}"
        case list():
            return "[" + ", ".join(map(dumps, value)) + "]"
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))


def object_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A key that is taken gets a `+`."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        while key in members:
            key += "+"
        members[key] = value
    return members
