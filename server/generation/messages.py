"""A conversation as every API reduces to it: roles with lists of typed parts."""

from dataclasses import dataclass, field
from typing import Literal

from sightserve.engines.contract import Start
from sightserve.engines.errors import RequestError
from sightserve.engines.prompt import Detail, Media, Modality
from sightserve.server.tools.toolbox import Call, Toolbox


@dataclass(frozen=True, eq=False)
class MediaPart:
    modality: Modality
    source: str  # a URL for the URL kinds, otherwise base64
    param: str  # its place in the request
    detail: Detail = "auto"
    is_stored: bool = False  # then the source is a file's id


Loaded = dict[MediaPart, list[Media]]  # a document has one for each page


def file_part(param: str, detail: Detail, **sources: str | None) -> MediaPart:
    """From the one field that is given, of those by which an API can name a picture or a document."""
    given = [(name, source) for name, source in sources.items() if source]
    if len(given) != 1:
        raise RequestError(f"{param}: Give exactly one of {', '.join(map(repr, sources))}.", param)
    name, source = given[0]
    modality = Modality.IMAGE_URL if name.endswith("_url") else Modality.IMAGE
    return MediaPart(modality, source, param, detail, is_stored=name == "file_id")


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    parts: list[str | MediaPart]
    calls: list[Call] = field(default_factory=list)  # that an assistant made
    source: str = ""  # of a tool's result: the id of its call, or else the tool's name


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    toolbox: Toolbox | None = None
    starts_at: Start = "turn"
    template_variables: dict[str, bool] = field(default_factory=dict)
