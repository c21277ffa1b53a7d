"""The table as JSON Lines."""

from collections.abc import Iterable, Iterator

from sightserve.server.extract import exact_json
from sightserve.server.extract.rows import Notes, Row, Stored
from sightserve.server.extract.schema import Schema

KEYS = (*Row._fields, "schema_id")
OPENING = '{"path": "'


class JsonlFormat:
    bom = header = ""
    newline = "\n"

    def __init__(self, schema: Schema) -> None:
        self._schema_id = schema.id

    def text_of(self, row: Row, notes: Notes) -> str:
        return exact_json.dumps(dict(zip(KEYS, (*row, self._schema_id), strict=True)) | notes) + self.newline

    def parse(self, lines: Iterable[str]) -> Iterator[Stored]:
        for number, line in enumerate(lines, 1):
            try:
                record = exact_json.loads(line)
            except (ValueError, RecursionError):
                has_ended = line.endswith(("\n", "\r")) or (self._schema_id in line and line.endswith("}"))
                if not has_ended and OPENING.startswith(line[: len(OPENING)]):
                    return
                record = None
            match record:
                case {"path": str(path), "schema_id": str(schema_id)}:
                    notes = {key: value for key, value in record.items() if key not in KEYS}
                    has_failed = bool(record.get("error")) and record.get("data") is None
                    yield Stored(line, path, schema_id, has_failed, notes)
                case _ if line.isspace():
                    yield Stored(line)
                case _:
                    raise ValueError(f"line {number} is not a row that this command wrote")
