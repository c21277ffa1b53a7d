"""Media parts to bytes, and documents to their pages."""

import asyncio
import base64
from bisect import bisect_left
from itertools import accumulate
from urllib.parse import unquote

from sightserve.engines.contract import ModelInfo
from sightserve.engines.errors import RequestError
from sightserve.engines.prompt import Media
from sightserve.server.documents.drawing import Document, Drawing
from sightserve.server.documents.orders import kind_of
from sightserve.server.errors import blaming
from sightserve.server.generation.messages import Loaded, MediaPart, Message
from sightserve.server.storage.files import Files

MAX_STORED_BYTES = 512 << 20  # that one request may name, since a short id stands for any amount


class MediaLoader:
    def __init__(self, info: ModelInfo, files: Files, drawing: Drawing) -> None:
        self._info, self._files, self._drawing = info, files, drawing

    async def load(self, messages: list[Message], cache_scope: str) -> Loaded:
        parts = [part for message in messages for part in message.parts if isinstance(part, MediaPart)]
        contents = await asyncio.to_thread(self._read, parts) if parts else {}
        documents = {
            part: await asyncio.to_thread(Document.of, data, part.detail, cache_scope)
            for part, data in contents.items()
            if kind_of(data) != "picture"
        }
        room = self._info.context_length
        for part, document in documents.items():  # all are measured first, so that none is drawn in vain
            with blaming({"": part.param}):
                room -= await self._count_tokens(document, room)
        files = {part: [data] for part, data in contents.items()}
        for part, document in documents.items():
            with blaming({"": part.param}):
                files[part] = (await self._drawing.remembered("draw", document)).files
        return {
            part: [Media(part.modality.resolved, file, part.detail) for file in files[part]] for part in parts
        }

    def _read(self, parts: list[MediaPart]) -> dict[MediaPart, bytes]:
        contents, room = {}, MAX_STORED_BYTES
        for part in parts:
            with blaming({"": part.param}):
                if part.modality.resolved not in self._info.modalities:
                    raise RequestError(f"This model takes no {part.modality.resolved.lower()} input.")
                if not part.is_stored:
                    contents[part] = _decode(part)
                    continue
                stored = self._files.get(part.source)
                room -= stored["bytes"]
                if room < 0:
                    message = f"The files of one request may come to {MAX_STORED_BYTES >> 20} MB at most."
                    raise RequestError(message, code="image_file_too_large")
                with self._files.open(stored) as file:
                    contents[part] = file.read()
        return contents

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


def _decode(part: MediaPart) -> bytes:
    header, comma, encoded = part.source.lstrip().partition(",")
    if not (header[:5].lower() == "data:" and header.rstrip().lower().endswith("base64") and comma):
        if part.modality != part.modality.resolved:
            message = "URLs are not fetched. Send the file inline, as 'data:image/jpeg;base64,...'."
            raise RequestError(message, code="invalid_image_url")
        encoded = part.source
    # Encoders wrap lines, escape symbols and leave out padding.
    digits = "".join(unquote(encoded).split()).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), altchars="-_", validate=True)
    except ValueError as error:
        raise RequestError("The data is not valid base64.", code="invalid_base64_image") from error
