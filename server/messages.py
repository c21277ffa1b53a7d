"""A conversation as every API reduces to it: roles with lists of typed parts."""

from dataclasses import dataclass
from typing import Literal

from sightserve.engines.prompt import Detail, Modality


@dataclass(frozen=True)
class MediaPart:
    modality: Modality
    source: str  # a URL for the URL kinds, otherwise base64
    param: str  # its place in the request
    detail: Detail = "auto"


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant"]
    parts: list[str | MediaPart]
