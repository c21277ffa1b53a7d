"""What the formats of the table have in common."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

Notes = dict[Any, Any]  # what a user has added to a row


class Row(NamedTuple):
    path: str
    data: Any = None
    confidence: float | None = None
    error: str | None = None


class Stored(NamedTuple):
    """Text that is in the table already. A header, a blank line or a user's own row has no path."""

    text: str
    path: str = ""
    schema_id: str = ""
    has_failed: bool = False  # and no one has typed its values in since
    notes: Notes = {}


class Format(Protocol):
    bom: str
    header: str
    newline: str

    def text_of(self, row: Row, notes: Notes) -> str: ...

    def parse(self, lines: Iterable[str]) -> Iterator[Stored]:
        """Leaves out a last row that was cut off. Raises `ValueError` for a file that is not ours."""
