"""A line of a batch's input, and the line of output that answers it."""

import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from sightserve.engines.errors import RequestError
from sightserve.server.batches.wire import Label, LineError
from sightserve.server.bounded_json import JsonError, read_json
from sightserve.server.errors import describe
from sightserve.server.generation.usage import Usage
from sightserve.server.storage.database import reporting_disk_faults
from sightserve.server.validation import parse
from sightserve.server.wire import JsonObject, as_json

MAX_LINE_BYTES = 128 << 20


class Line(NamedTuple):
    number: int  # as an editor shows it
    start: int
    length: int
    custom_id: str | None = None

    def read(self, path: Path) -> JsonObject:
        if not path.exists():
            raise RequestError("The input file has been removed from the disk.", code="file_not_found")
        with reporting_disk_faults(), path.open("rb") as file:
            file.seek(self.start)
            return _as_object(file.read(self.length))


class Result(NamedTuple):
    number: int
    text: str
    usage: Usage | None  # None if the line failed


def scan(path: Path, after: Line) -> Iterator[tuple[Line, RequestError | None]]:
    """The lines that are not blank, each with its `custom_id` or with what is wrong with it."""
    with reporting_disk_faults(), path.open("rb") as file:
        start, number = file.seek(after.start + after.length), after.number
        while data := file.readline(MAX_LINE_BYTES + 1):
            rest = data
            while len(rest) > MAX_LINE_BYTES and not rest.endswith(b"\n"):
                rest = file.readline(MAX_LINE_BYTES + 1)
            line = Line(number := number + 1, start, file.tell() - start)
            start += line.length
            try:
                if line.length > MAX_LINE_BYTES:
                    raise RequestError(
                        f"It is over {MAX_LINE_BYTES >> 20} MB. Upload its media as files.",
                        code="line_too_long",
                    )
                if data.removeprefix(b"\xef\xbb\xbf").strip():
                    yield line._replace(custom_id=parse(Label, _as_object(data)).custom_id), None
            except RequestError as error:
                yield line, error


def _as_object(data: bytes) -> JsonObject:
    code = "invalid_json_line"
    try:
        value = read_json(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise RequestError("It is not UTF-8 text. Save the file as UTF-8.", code=code) from error
    except JsonError as error:
        raise RequestError(f"It is not one whole JSON object: {error}.", code=code) from error
    if not isinstance(value, dict):
        raise RequestError("It is not a JSON object. Put each request on a line of its own.", code=code)
    return value


def answered(line: Line, request_id: str, body: Mapping[str, object], usage: Usage) -> Result:
    return Result(
        line.number, _output(line, {"status_code": 200, "request_id": request_id, "body": body}, None), usage
    )


def failed(line: Line, error: Exception, request_id: str | None = None) -> Result:
    """Only a line that became a request has a response."""
    status, body = describe(error)
    details = body["error"]
    summary: LineError = {
        "code": details["code"] or details["type"],
        "message": f"Line {line.number}: {details['message']}",
        "param": details["param"],
        "line": line.number,
    }
    response = {"status_code": status, "request_id": request_id, "body": body} if request_id else None
    return Result(line.number, _output(line, response, summary), None)


def _output(line: Line, response: Mapping[str, object] | None, error: LineError | None) -> str:
    line_id = f"batch_req_{secrets.token_hex(16)}"
    return as_json({"id": line_id, "custom_id": line.custom_id, "response": response, "error": error})
