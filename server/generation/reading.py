"""Media parts to bytes, from base64, the store or a URL."""

import asyncio
import base64
import re
import string
from collections.abc import Iterator
from contextlib import contextmanager

from sightserve.engines.errors import RequestError
from sightserve.engines.prompt import Modality
from sightserve.engines.wav import as_wav
from sightserve.server.admission import Ticket
from sightserve.server.errors import blaming
from sightserve.server.exchange import Exchange
from sightserve.server.generation.messages import MediaPart
from sightserve.server.storage.files import Files
from sightserve.server.urls.fetching import Fetcher

MAX_NAMED_BYTES = 512 << 20  # by ids and URLs in one request, since a short name stands for any amount
FETCHES_AT_ONCE = 4
READING_SECONDS = 300  # for one request, whose many slow URLs could otherwise hold its place for an hour
# Encoders wrap lines, escape symbols and use the alphabet for URLs.
_ESCAPES = {f"%{code:02{case}}".encode(): bytes([code]) for code in b"+/=\r\n " for case in "xX"}
_USUAL_ALPHABET = bytes.maketrans(b"-_", b"+/")
# A browser's recorder puts commas in the type: video/webm;codecs=vp8,opus
_DATA_URL_HEADER = re.compile(r"\s{0,1000}data:.{0,1000}?base64\s{0,1000},", re.IGNORECASE | re.DOTALL)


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


class Reader:
    def __init__(self, files: Files, fetcher: Fetcher) -> None:
        self._files, self._fetcher = files, fetcher

    async def read(self, parts: list[MediaPart], exchange: Exchange) -> dict[MediaPart, bytes]:
        allowance = Allowance(MAX_NAMED_BYTES, "files", exchange.ticket)
        turns = asyncio.Semaphore(FETCHES_AT_ONCE)

        async def read(part: MediaPart) -> bytes:
            async with turns:
                with blaming_part(part, part.modality.resolved):
                    data = await self._bytes_of(part, exchange.owner, allowance)
                    return as_wav(data, part.pcm_rate) if part.pcm_rate else data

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

    async def _bytes_of(self, part: MediaPart, owner: str, allowance: Allowance) -> bytes:
        if part.is_stored:
            stored = await asyncio.to_thread(self._files.get, part.source, owner)
            allowance.charge(stored["bytes"])
            return await asyncio.to_thread(self._files.read, stored)
        if part.modality == part.modality.resolved or _DATA_URL_HEADER.match(part.source):
            return await asyncio.to_thread(_decode, part.source)
        return await self._fetcher.fetch(part.source, allowance.charge)


@contextmanager
def blaming_part(part: MediaPart, modality: Modality) -> Iterator[None]:
    """The codes are OpenAI's for images, with the modality's own name in them."""
    try:
        with blaming({"": part.param, "messages": part.param}):
            yield
    except RequestError as error:
        error.code = error.code and error.code.replace("image", modality.lower())
        raise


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
