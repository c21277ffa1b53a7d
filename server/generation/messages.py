"""A conversation as every API reduces to it: roles with lists of typed parts."""

from dataclasses import dataclass, field
from typing import Literal

from sightserve.engines.contract import Start
from sightserve.engines.prompt import Detail, Modality
from sightserve.server.tools.toolbox import Call, Toolbox


@dataclass(frozen=True)
class MediaPart:
    modality: Modality
    source: str  # a URL for the URL kinds, otherwise base64
    param: str  # its place in the request
    detail: Detail = "auto"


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
