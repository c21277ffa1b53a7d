"""Media parts to what an engine takes: documents to their pages, and videos to frames."""

import asyncio
from bisect import bisect_left
from functools import cached_property
from itertools import accumulate

from sightserve.engines.contract import ModelInfo
from sightserve.engines.errors import RequestError
from sightserve.engines.prompt import Media, Modality, Size
from sightserve.server.documents.drawing import Document, Drawing
from sightserve.server.documents.kinds import Kind, kind_of
from sightserve.server.exchange import Exchange
from sightserve.server.generation import frames
from sightserve.server.generation.messages import MAX_PARTS, Loaded, MediaPart, Message
from sightserve.server.generation.modalities import Modalities
from sightserve.server.generation.reading import Allowance, Reader, blaming_part
from sightserve.server.storage.files import Files
from sightserve.server.urls.fetching import Fetcher

MAX_DRAWN_BYTES = 1 << 30
MAX_VIDEOS = 32  # each may take its own time to decode, and a short id can stand for any
# To guess what is left for videos, since only the engine counts text and pictures.
CHARACTERS_PER_TOKEN, GUESSED_PICTURE = 3, (1024, 1024)
_MODALITIES: dict[Kind, Modality] = {"sound": Modality.AUDIO, "video": Modality.VIDEO}


class MediaLoader:
    def __init__(self, info: ModelInfo, files: Files, drawing: Drawing, fetcher: Fetcher) -> None:
        self._info, self._drawing = info, drawing
        self._modalities, self._reader = Modalities(info), Reader(files, fetcher)

    async def load(self, messages: list[Message], cache_scope: str, exchange: Exchange) -> Loaded:
        parts = [part for message in messages for part in message.parts if isinstance(part, MediaPart)]
        if not parts:
            return {}
        self._check(parts)
        loaded: Loaded = {}
        documents: dict[MediaPart, Document] = {}
        for part, data in (await self._reader.read(parts, exchange)).items():
            kind = _kind(part, data)
            if kind == "video" and part.is_any_file and await self._is_only_sound(data, part, cache_scope):
                kind = "sound"
            self._modalities.check(_modality(kind), part.param)
            if kind in ("picture", "sound"):
                loaded[part] = [Media(_modality(kind), data, part.detail)]
            else:
                documents[part] = await _document(kind, data, part, cache_scope)
        # All are measured first, so that none is drawn in vain.
        counts = await self._measure(documents, self._guess_tokens(messages, loaded) if documents else 0)
        allowance = Allowance(MAX_DRAWN_BYTES, "drawn pages and frames", exchange.ticket)
        for part, document in documents.items():
            with blaming_part(part, _modality(document.kind)):
                pages = await self._drawing.remembered("draw", document, counts.get(part, 0))
                allowance.charge(sum(map(len, pages.files)))
            if document.kind == "video":
                loaded[part] = frames.captioned(pages, document.detail, self._interleaves)
            else:
                loaded[part] = [Media(Modality.IMAGE, file, document.detail) for file in pages.files]
        return loaded

    @cached_property
    def _interleaves(self) -> bool:
        return frames.can_interleave(self._info.chat_format)

    def _check(self, parts: list[MediaPart]) -> None:
        if len(parts) > MAX_PARTS:
            message = f"A request may have {MAX_PARTS} pictures and files at most."
            raise RequestError(message, parts[MAX_PARTS].param, "too_many_images")
        for part in parts:
            if not part.is_any_file:
                self._modalities.check(part.modality.resolved, part.param)

    async def _is_only_sound(self, data: bytes, part: MediaPart, cache_scope: str) -> bool:
        """Phones and browsers record a voice in the same containers as a video."""
        if Modality.AUDIO not in self._info.modalities:
            return False
        try:
            await self._drawing.remembered("measure", await _document("video", data, part, cache_scope))
        except RequestError as error:
            return error.code == "invalid_video"
        return False

    def _guess_tokens(self, messages: list[Message], loaded: Loaded) -> int:
        length = sum(len(part) for message in messages for part in message.parts if isinstance(part, str))
        pictures = sum(self._info.picture_tokens(GUESSED_PICTURE, part.detail) for part in loaded)
        return length // CHARACTERS_PER_TOKEN + pictures

    async def _measure(self, documents: dict[MediaPart, Document], other_tokens: int) -> dict[MediaPart, int]:
        """Checks that all fit the context, and returns each video's number of frames."""
        if extra := [part for part, document in documents.items() if document.kind == "video"][MAX_VIDEOS:]:
            raise RequestError(
                f"A request may have {MAX_VIDEOS} videos at most.", extra[0].param, "too_many_videos"
            )
        room, videos = self._info.context_length, {}
        for part, document in documents.items():
            with blaming_part(part, _modality(document.kind)):
                pages = await self._drawing.remembered("measure", document)
                if document.kind == "video":
                    tokens = self._info.picture_tokens(pages.sizes[0], document.detail)
                    videos[part] = frames.Footage(pages, tokens, part.num_frames, part.param)
                else:
                    room -= self._count_tokens(document, pages.sizes, room)
        return dict(zip(videos, frames.counts_for(list(videos.values()), room, other_tokens), strict=True))

    def _count_tokens(self, document: Document, sizes: list[Size], room: int) -> int:
        totals = list(accumulate(self._info.picture_tokens(size, document.detail) for size in sizes))
        if totals[-1] >= room:
            raise RequestError(
                f"The {document.kind} has too many pages: its {len(sizes)} take {totals[-1]} "
                f"tokens, and the context of {self._info.context_length} has room for "
                f"{bisect_left(totals, room)} at most. Split it, or ask for less 'detail'.",
                code="too_many_pages",
            )
        return totals[-1]


async def _document(kind: Kind, data: bytes, part: MediaPart, cache_scope: str) -> Document:
    detail = frames.frame_detail(part.detail) if kind == "video" else part.detail
    return await asyncio.to_thread(Document.of, kind, data, detail, cache_scope)


def _kind(part: MediaPart, data: bytes) -> Kind:
    """A part for sound or video says which of a file's tracks is meant. For the others, the bytes decide."""
    named = (kind for kind, modality in _MODALITIES.items() if modality == part.modality.resolved)
    return next(named, None) or kind_of(data)


def _modality(kind: Kind) -> Modality:
    return _MODALITIES.get(kind, Modality.IMAGE)
