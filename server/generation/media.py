"""Media parts to bytes, and documents to their pages."""

import asyncio
import base64
import re
import string
from bisect import bisect_left
from itertools import accumulate

from sightserve.engines.contract import ModelInfo
from sightserve.engines.errors import RequestError
from sightserve.engines.prompt import Media, Modality
from sightserve.server.admission import Ticket
from sightserve.server.documents.drawing import Document, Drawing
from sightserve.server.documents.orders import kind_of
from sightserve.server.errors import blaming
from sightserve.server.exchange import Exchange
from sightserve.server.generation.messages import Loaded, MediaPart, Message
from sightserve.server.storage.files import Files
from sightserve.server.urls.fetching import Fetcher

MAX_PARTS = 500
MAX_NAMED_BYTES = 512 << 20  # by ids and URLs in one request, since a short name stands for any amount
MAX_DRAWN_BYTES = 1 << 30
FETCHES_AT_ONCE = 4
READING_SECONDS = 300  # for one request, whose many slow URLs could otherwise hold its place for an hour
# Encoders wrap lines, escape symbols and use the alphabet for URLs.
_ESCAPES = {f"%{code:02{case}}".encode(): bytes([code]) for code in b"+/=\r\n " for case in "xX"}
_USUAL_ALPHABET = bytes.maketrans(b"-_", b"+/")
_DATA_URL_HEADER = re.compile(r"\s{0,1000}data:[^,]{0,1000}base64\s{0,1000},", re.IGNORECASE)


class Allowance:
    """Counts bytes against one request's limit, and against the queue."""

    def __init__(self, most: int, subject: str, ticket: Ticket) -> None:
        self._room, self._ticket = most, ticket
        self._excess = f"The {subject} of one request may come to {most >> 20} MB at most."

    def charge(self, num_bytes: int) -> None:
        self._room -= num_bytes
        if self._room < 0:
            raise RequestError(self._excess, code="image_file_too_large")
        self._ticket.take(num_bytes=num_bytes)


class MediaLoader:
    def __init__(self, info: ModelInfo, files: Files, drawing: Drawing, fetcher: Fetcher) -> None:
        self._info, self._files, self._drawing, self._fetcher = info, files, drawing, fetcher

    async def load(self, messages: list[Message], cache_scope: str, exchange: Exchange) -> Loaded:
        parts = [part for message in messages for part in message.parts if isinstance(part, MediaPart)]
        if not parts:
            return {}
        self._check(parts)
        contents = await self._read(parts, exchange)
        documents = {
            part: await asyncio.to_thread(Document.of, data, part.detail, cache_scope)
            for part, data in contents.items()
            if part.modality.resolved != Modality.AUDIO and kind_of(data) != "picture"
        }
        room = self._info.context_length
        for part, document in documents.items():  # all are measured first, so that none is drawn in vain
            with blaming({"": part.param}):
                room -= await self._count_tokens(document, room)
        files = {part: [data] for part, data in contents.items()}
        allowance = Allowance(MAX_DRAWN_BYTES, "drawn pages", exchange.ticket)
        for part, document in documents.items():
            with blaming({"": part.param}):
                files[part] = (await self._drawing.remembered("draw", document)).files
                allowance.charge(sum(map(len, files[part])))
        return {
            part: [Media(part.modality.resolved, file, part.detail) for file in files[part]] for part in parts
        }

    def _check(self, parts: list[MediaPart]) -> None:
        if len(parts) > MAX_PARTS:
            message = f"A request may have {MAX_PARTS} pictures and files at most."
            raise RequestError(message, parts[MAX_PARTS].param, "too_many_images")
        for part in parts:
            if part.modality.resolved not in self._info.modalities:
                raise RequestError(f"This model takes no {part.modality.resolved.lower()} input.", part.param)

    async def _read(self, parts: list[MediaPart], exchange: Exchange) -> dict[MediaPart, bytes]:
        allowance = Allowance(MAX_NAMED_BYTES, "files", exchange.ticket)
        turns = asyncio.Semaphore(FETCHES_AT_ONCE)

        async def read(part: MediaPart) -> bytes:
            async with turns:
                with blaming({"": part.param}):
                    if part.is_stored:
                        stored = await asyncio.to_thread(self._files.get, part.source, exchange.owner)
                        allowance.charge(stored["bytes"])
                        return await asyncio.to_thread(self._files.read, stored)
                    if part.modality == part.modality.resolved or _DATA_URL_HEADER.match(part.source):
                        return await asyncio.to_thread(_decode, part.source)
                    return await self._fetcher.fetch(part.source, allowance.charge)

        reading = [asyncio.create_task(read(part)) for part in parts]
        try:
            async with asyncio.timeout(READING_SECONDS):
                contents = await asyncio.gather(*reading)
            return dict(zip(parts, contents, strict=True))
        except TimeoutError as error:
            message = f"The files of one request may take {READING_SECONDS} seconds at most to fetch."
            raise RequestError(message, code="failed_to_download_image") from error
        finally:
            for task in reading:
                task.cancel()

    async def _count_tokens(self, document: Document, room: int) -> int:
        sizes = (await self._drawing.remembered("measure", document)).sizes
        totals = list(accumulate(self._info.picture_tokens(size, document.detail) for size in sizes))
        if totals[-1] >= room:
            raise RequestError(
                f"The {kind_of(document.data)} has too many pages: its {len(sizes)} take {totals[-1]} "
                f"tokens, and the context of {self._info.context_length} has room for "
                f"{bisect_left(totals, room)} at most. Split it, or ask for less 'detail'.",
                code="too_many_pages",
            )
        return totals[-1]


def _decode(source: str) -> bytes:
    header = _DATA_URL_HEADER.match(source)
    try:
        digits = source[header.end() if header else 0 :].encode("ascii")
        for escape, symbol in _ESCAPES.items() if b"%" in digits else ():
            digits = digits.replace(escape, symbol)
        digits = digits.translate(_USUAL_ALPHABET, string.whitespace.encode()).rstrip(b"=")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError as error:
        raise RequestError("The data is not valid base64.", code="invalid_base64_image") from error
