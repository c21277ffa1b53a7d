"""What a chat template sees in place of what users typed."""

import json
import re
import secrets
from collections.abc import Collection
from typing import Any

from sightserve.engines.errors import TemplateRefusal

_MARK = secrets.token_hex(8)
# Each time a template writes one as JSON it gains a letter: `a` if that was as ASCII, otherwise `u`.
STAND_IN = f"{_MARK}:(?P<number>[0-9]+)(?P<escapes>[au]*):"
# Templates that describe a tool's parameters look for these.
SCHEMA_WORDS = frozenset(
    "function name description parameters type properties required items enum default additionalProperties "
    "anyOf oneOf nullable string number integer boolean array object null".split()
)
MOST_INDENTS = 1_000_000  # a template that indents JSON would make gigabytes of a deep and wide value


class StandIns:
    """Those of one prompt."""

    def __init__(self, words: Collection[str] = ()) -> None:
        """The words stay in sight within data."""
        self.unwritten: set[int] = set()
        self._words = SCHEMA_WORDS.union(words)
        self._texts: list[str] = []
        self._in_data: dict[tuple[str, bool], str] = {}
        self._num_indents = 0

    def for_text(self, text: str, is_owed: bool = True) -> str:
        """The space around the text stays in sight, since templates may trim it."""
        if not (core := text.strip()):
            return text
        if is_owed:
            self.unwritten.add(len(self._texts))
        self._texts.append(core)
        return text.replace(core, f"{_MARK}:{len(self._texts) - 1}:", 1)

    def for_data(self, value: Any, is_owed: bool = True, depth: int = 0) -> Any:
        """For JSON, with its keys. Equal strings stay equal, so that a template can look one up."""
        self._num_indents += depth
        if self._num_indents > MOST_INDENTS:
            raise TemplateRefusal("their JSON is too large")
        match value:
            case dict():
                return {
                    self.for_data(key, is_owed): self.for_data(child, is_owed, depth + 1)
                    for key, child in value.items()
                }
            case list():
                return [self.for_data(child, is_owed, depth + 1) for child in value]
            case str() if value not in self._words:
                if (value, is_owed) not in self._in_data:
                    self._in_data[value, is_owed] = self.for_text(value, is_owed)
                return self._in_data[value, is_owed]
        return value

    def take(self, found: re.Match[str]) -> str:
        """The text for a match of `STAND_IN`."""
        self.unwritten.discard(number := int(found["number"]))
        text = self._texts[number]
        for escape in found["escapes"]:
            text = json.dumps(text, ensure_ascii=escape == "a")[1:-1]
        return text


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """The templates' `tojson` filter."""
    written = json.dumps(value, ensure_ascii=ensure_ascii, **options)
    return re.sub(STAND_IN, lambda found: found[0][:-1] + ("a:" if ensure_ascii else "u:"), written)
