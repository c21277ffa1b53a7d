"""The prompt as it crosses to an engine: text with placeholders, and the blobs they stand for."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, NamedTuple

Detail = Literal["auto", "low", "high", "original"]
Size = tuple[int, int]  # width and height


class Modality(StrEnum):
    """The kinds of media. The server resolves each URL kind to bytes, so engines never see one."""

    IMAGE = "IMAGE"
    AUDIO = "AUDIO"
    VIDEO = "VIDEO"
    IMAGE_URL = "IMAGE_URL"
    AUDIO_URL = "AUDIO_URL"
    VIDEO_URL = "VIDEO_URL"

    @property
    def resolved(self) -> "Modality":
        return Modality(self.removesuffix("_URL"))


class Text(NamedTuple):
    """A stretch of the prompt. Special tokens count only where it was not typed by a user."""

    text: str
    typed: bool = False


class Media(NamedTuple):
    modality: Modality
    data: bytes
    detail: Detail = "auto"


BREAK = "<|_BREAK|>"  # becomes no token, and no token reaches across it
_PLACEHOLDER = re.compile(r"<\|_(IMAGE|AUDIO|VIDEO):([0-9a-f]{64})\|>")


@dataclass
class Prompt:
    text: str = ""
    blobs: dict[str, bytes] = field(default_factory=dict)
    details: dict[str, Detail] = field(default_factory=dict)
    typed_ranges: list[tuple[int, int]] = field(default_factory=list)

    @classmethod
    def join(cls, pieces: list[Text | Media]) -> "Prompt":
        prompt, texts, length = cls(), [], 0
        for piece in pieces:
            if isinstance(piece, Media):
                blob_id = hashlib.sha256(f"{piece.detail}:".encode() + piece.data).hexdigest()
                prompt.blobs[blob_id], prompt.details[blob_id] = piece.data, piece.detail
                piece = Text(f"<|_{piece.modality}:{blob_id}|>")
            if piece.typed:
                prompt.typed_ranges.append((length, length + len(piece.text)))
            texts.append(piece.text)
            length += len(piece.text)
        prompt.text = "".join(texts)
        return prompt

    def pieces(self) -> Iterator[Text | Media]:
        """Undo `join`."""
        for piece in self._split():
            if isinstance(piece, Text):
                yield piece
            else:
                yield Media(Modality(piece[1]), self.blobs[piece[2]], self.details[piece[2]])

    def blob_ids(self, modality: Modality | None = None) -> list[str]:
        """One for each placeholder, of this modality or of any."""
        placeholders = [piece for piece in self._split() if not isinstance(piece, Text)]
        return [placeholder[2] for placeholder in placeholders if modality in (None, placeholder[1])]

    def _split(self) -> Iterator[Text | re.Match[str]]:
        """Placeholders are looked for only outside what users typed."""
        position = 0
        for start, end in [*self.typed_ranges, (len(self.text), len(self.text))]:
            for match in _PLACEHOLDER.finditer(self.text, position, start):
                yield Text(self.text[position : match.start()])
                yield match
                position = match.end()
            yield Text(self.text[position:start])
            yield Text(self.text[start:end], typed=True)
            position = end
