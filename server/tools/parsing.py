"""Takes apart what the grammar has let through, however it is cut into pieces."""

import re
import secrets
from typing import NamedTuple

from sightserve.server.tools.calls import GAP, CallFormat, Openings
from sightserve.server.tools.toolbox import Call


class CallPiece(NamedTuple):
    """Some of a call's arguments. A call's first piece has none, and alone has its id and name."""

    number: int
    arguments: str = ""
    id: str = ""
    name: str = ""


class CallReader:
    def __init__(self, call_format: CallFormat) -> None:
        self.spans: list[tuple[int, int]] = []  # of each call's arguments, in bytes
        self._heading = re.compile(call_format.heading)
        self._only_name = call_format.tools[0].name
        self._openings = call_format.openings  # None once the calls have begun
        self._arguments: _JsonObject | None = None
        self._held = ""
        self._num_bytes = 0  # before that

    @property
    def is_calling(self) -> bool:
        return self._openings is None

    def read(self, text: str) -> tuple[str, list[CallPiece]]:
        """Returns any text that is sure to be no part of a call, and the pieces of calls after it."""
        self._held += text
        prose = self._read_prose(self._openings) if self._openings else ""
        pieces = []
        while self.is_calling and self._held and (piece := self._read_piece()):
            pieces.append(piece)
        return prose, pieces

    def flush(self, is_cut: bool) -> str:
        """At the end, the text that might have begun a call."""
        opener = self._openings and self._openings.anywhere
        if is_cut and opener and self._held.strip() == opener:  # far likelier a call than a mention
            self._openings = None
        return "" if self.is_calling else self._take(len(self._held))

    def _read_prose(self, openings: Openings) -> str:
        text, opener = self._held, openings.anywhere
        first = () if self._num_bytes else openings.at_start
        if text.startswith(first):
            self._openings = None
        if self.is_calling or any(opening.startswith(text) for opening in first):
            return ""
        if not opener:
            return self._take(len(text))
        if found := re.search(rf"{re.escape(opener)}{GAP}(?:(?P<brace>\{{)|\Z)", text):
            end = found.start()
            self._openings = None if found["brace"] else openings
        else:
            end = len(text) - max(count for count in range(len(opener)) if text.endswith(opener[:count]))
        return self._take(len(text[:end].rstrip()))  # the space before a call belongs to the syntax

    def _read_piece(self) -> CallPiece | None:
        if self._arguments and not self._arguments.is_closed:
            arguments = self._take(self._arguments.follow(self._held))
            self.spans[-1] = self.spans[-1][0], self._num_bytes
            return CallPiece(len(self.spans) - 1, arguments)
        if not (heading := self._heading.search(self._held)):
            return None
        self._take(heading.end())
        self._arguments = _JsonObject()
        self.spans.append((self._num_bytes, self._num_bytes))
        name = heading.groupdict().get("name", self._only_name)
        return CallPiece(len(self.spans) - 1, id=f"call_{secrets.token_hex(12)}", name=name)

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        self._num_bytes += len(taken.encode())
        return taken


class _JsonObject:
    """Finds the end of one."""

    def __init__(self) -> None:
        self.is_closed = False
        self._depth = 0
        self._is_in_string = self._is_escaped = False

    def follow(self, text: str) -> int:
        """Returns how much of the text belongs to it."""
        for length, character in enumerate(text, 1):
            if self._is_in_string:
                self._is_in_string = self._is_escaped or character != '"'
                self._is_escaped = not self._is_escaped and character == "\\"
                continue
            self._is_in_string = character == '"'
            self._depth += (character == "{") - (character == "}")
            if character == "}" and not self._depth:
                self.is_closed = True
                return length
        return len(text)


def whole_calls(pieces: list[CallPiece]) -> list[Call]:
    return [
        Call(
            first.id, first.name, "".join(piece.arguments for piece in pieces if piece.number == first.number)
        )
        for first in pieces
        if first.id
    ]
