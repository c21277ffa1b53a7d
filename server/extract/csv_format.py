"""The table as CSV, for spreadsheets."""

import csv
import io
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from sightserve.server.extract import exact_json
from sightserve.server.extract.formulas import neutralised, restored
from sightserve.server.extract.problems import DocumentError
from sightserve.server.extract.rows import Notes, Row, Stored
from sightserve.server.extract.schema import Place, Schema

# The id is last, so that a row which has it is whole.
LAST_COLUMNS = ("confidence", "error", "schema_id")


class CsvFormat:
    bom = "\ufeff"  # without it Excel does not read UTF-8
    newline = "\r\n"

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._names: dict[Place, str] = {}
        taken = {"", "path", "extra", *LAST_COLUMNS}
        for place in schema.places:
            name = ".".join(place) if place else "data"
            while name in taken:
                name = f"data.{name}"
            taken.add(name)
            self._names[place] = name
        self._branches = {place[:depth] for place in schema.places for depth in range(len(place))}
        self._own = ["path", *self._names.values(), *["extra"] * schema.is_open, *LAST_COLUMNS]
        self._positions = {name: position for position, name in enumerate(self._own)}
        self._width = len(self._own)
        self.header = _line(map(neutralised, self._own))

    def text_of(self, row: Row, notes: Notes) -> str:
        values: dict[str, Any] = {"path": row.path, "error": row.error, "schema_id": self._schema.id}
        if not row.error:
            # Where a point separates thousands, three decimals would be read as a whole number.
            confidence = None if row.confidence is None else f"{row.confidence:.4f}"
            values |= {"confidence": confidence, **self._spread(row.data)}
        cells = notes | {self._positions[name]: _cell(value) for name, value in values.items()}
        return _line(cells.get(position, "") for position in range(max(self._width, max(cells) + 1)))

    def parse(self, lines: Iterable[str]) -> Iterator[Stored]:
        """Later rows will follow this file's header, in which a user may have added or moved columns."""
        for number, (text, cells) in enumerate(_records(lines), 1):
            has_ended = cells is not None and text.endswith(("\n", "\r"))
            if number == 1 and not has_ended and self.header.startswith(text):
                return
            if cells is None and (number == 1 or self._schema.id in text):
                raise ValueError(f"row {number} has a quote that is never closed")
            if number == 1:
                self._follow([restored(cell) for cell in cells or []])
                yield Stored(text)
                continue
            notes = dict(enumerate(cells or []))
            own = {name: notes.pop(position, "") for name, position in self._positions.items()}
            has_all_columns = len(cells or []) > max(self._positions.values())
            if has_ended or (has_all_columns and (own["schema_id"] == self._schema.id or not own["path"])):
                has_failed = bool(own["error"]) and not any(own[name] for name in self._names.values())
                yield Stored(text, restored(own["path"]), own["schema_id"], has_failed, notes)

    def _follow(self, header: list[str]) -> None:
        if not {"path", "schema_id"} <= set(header):
            if any("schema_id" in name for name in header):
                raise ValueError("its columns are no longer separated by commas")
            raise ValueError("its first row is not a header as this command writes it, in UTF-8")
        if missing := [name for name in self._own if name not in header]:
            raise ValueError(
                f"it has no column '{missing[0]}', so it was cut down or made with another schema"
            )
        self._positions, self._width = {name: header.index(name) for name in self._own}, len(header)

    def _spread(self, data: Any) -> dict[str, Any]:
        """The values by column. Those that have none of their own share `extra`, as one object."""
        values, extra, pending = {}, [], [(Place(), data)]
        for place, value in pending:
            if place in self._names:
                values[self._names[place]] = value
            elif place in self._branches and isinstance(value, dict | None):
                pending += [((*place, key), item) for key, item in (value or {}).items()]
            else:
                extra.append((".".join(place), value))
        if extra and not self._schema.is_open:
            raise DocumentError(f"The answer has values outside the schema: {exact_json.dumps(data)}")
        return values | ({"extra": exact_json.object_of(extra)} if extra else {})


def _cell(value: Any) -> str:
    if value is None or isinstance(value, exact_json.Number):
        return value or ""
    return neutralised(value if isinstance(value, str) else exact_json.dumps(value))


def _line(cells: Iterable[str]) -> str:
    csv.writer(buffer := io.StringIO()).writerow(cells)
    return buffer.getvalue()


def _records(lines: Iterable[str]) -> Iterator[tuple[str, list[str] | None]]:
    """Each with its own text. There are no cells if the file ends within quotes."""
    csv.field_size_limit(sys.maxsize)
    taken: list[str] = []
    is_exhausted = False

    def noted() -> Iterator[str]:
        nonlocal is_exhausted
        for line in lines:
            taken.append(line)
            yield line
        is_exhausted = True

    for cells in csv.reader(noted()):
        yield "".join(taken), None if is_exhausted else cells
        taken.clear()
