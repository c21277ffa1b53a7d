"""A multipart upload, written straight to its place so that it needs neither memory nor a second disk."""

import asyncio
from typing import BinaryIO, Literal

from pydantic import Field
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import ClientDisconnect, Request

from sightserve.engines.errors import RequestError
from sightserve.server.storage.files import FileObject, Files, Label
from sightserve.server.validation import parse
from sightserve.server.wire import Exact

MAX_SECONDS = 366 * 86_400
MAX_BYTES_BESIDE_FILE = 1 << 20
ADVICE = "Send a form with one 'file' and its 'purpose'. With curl: -F purpose=batch -F file=@requests.jsonl"


class UploadFields(Exact):
    purpose: Literal["batch", "vision", "user_data", "assistants"]
    anchor: Literal["created_at"] = Field("created_at", alias="expires_after[anchor]")
    seconds: int | None = Field(None, alias="expires_after[seconds]", ge=1, le=MAX_SECONDS)


async def receive_upload(http: Request, files: Files, owner: str) -> FileObject:
    boundary = parse_options_header(http.headers.get("content-type"))[1].get(b"boundary")
    if not boundary:
        raise RequestError(ADVICE, "file")
    room = await asyncio.to_thread(files.room)
    files.check_room(int(http.headers.get("content-length", 0)) - MAX_BYTES_BESIDE_FILE, room)
    with files.drafting() as draft:
        try:
            form = _Form(boundary, draft.file)
            async for chunk in http.stream():
                await asyncio.to_thread(form.write, chunk)
                files.check_room(draft.file.tell(), room)
        except (FormParserError, ClientDisconnect) as error:
            raise RequestError(f"The form is malformed. {ADVICE}", "file") from error
        if not form.is_whole or form.filename is None:
            raise RequestError(ADVICE if form.is_whole else "The form is cut short.", "file")
        fields = parse(UploadFields, {name: _text(value) for name, value in form.fields.items() if value})
        label = Label(owner, form.filename, fields.purpose, fields.seconds)
        return await asyncio.to_thread(files.add_upload, draft, label)


class _Form:
    def __init__(self, boundary: bytes, file: BinaryIO) -> None:
        self.fields: dict[str, bytes] = {}
        self.filename: str | None = None
        self.is_whole = False
        self._file, self._num_read = file, 0
        self._header = self._value = self._disposition = b""
        self._name = ""
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header_field,
                "on_header_value": self._on_header_value,
                "on_header_end": self._on_header_end,
                "on_headers_finished": self._on_headers_finished,
                "on_part_data": self._on_part_data,
                "on_end": self._on_end,
            },
        )

    def write(self, chunk: bytes) -> None:
        self._parser.write(chunk)
        self._num_read += len(chunk)
        if self._num_read - self._file.tell() > MAX_BYTES_BESIDE_FILE:
            raise RequestError(ADVICE, "file")

    def _on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = self._value
        self._header = self._value = b""

    def _on_headers_finished(self) -> None:
        options, self._disposition = parse_options_header(self._disposition)[1], b""
        self._name = _text(options.get(b"name", b""))
        if self._name != "file":
            self.fields[self._name] = b""
        elif self.filename is None and b"filename" in options:
            self.filename = _text(options[b"filename"])
        else:
            raise RequestError(ADVICE, "file")

    def _on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._name == "file":
            self._file.write(data[start:end])
        else:
            self.fields[self._name] += data[start:end]

    def _on_end(self) -> None:
        self.is_whole = True


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
