"""A conversation as every API reduces to it: roles with lists of typed parts."""

from dataclasses import dataclass, field
from typing import Literal

from sightserve.engines.contract import Start
from sightserve.engines.errors import RequestError
from sightserve.engines.prompt import Detail, Media, Modality
from sightserve.server.generation.frames import frame_detail
from sightserve.server.tools.toolbox import Call, Toolbox

MAX_PARTS = 500
_FRAMES_HEADER = "data:video/jpeg;base64,"


@dataclass(frozen=True, eq=False)
class MediaPart:
    modality: Modality
    source: str  # a URL for the URL kinds, otherwise base64
    param: str  # its place in the request
    detail: Detail = "auto"
    is_stored: bool = False  # then the source is a file's id
    is_any_file: bool = False  # then only its bytes tell the modality
    num_frames: int | None = None  # of a video
    pcm_rate: int | None = None  # of a sound that comes as bare 16-bit samples


Loaded = dict[MediaPart, list[str | Media]]  # a document has its pages, a video its frames and their times


def named_part(
    param: str, modality: Modality | None, fields: dict[str, str | None], detail: Detail = "auto"
) -> MediaPart:
    """From the one field that is given, of those by which an API can name a file. None is any modality."""
    given = [(name, source) for name, source in fields.items() if source]
    if len(given) != 1:
        raise RequestError(f"{param}: Give exactly one of {', '.join(map(repr, fields))}.", param)
    name, source = given[0]
    kind = Modality((modality or Modality.IMAGE) + "_URL" * name.endswith("_url"))
    return MediaPart(kind, source, param, detail, is_stored=name == "file_id", is_any_file=modality is None)


def video_parts(url: str, param: str, detail: Detail, num_frames: int | None) -> list[MediaPart]:
    """vLLM's clients may also send frames of their own choice, as JPEGs with commas between them."""
    if not url.startswith(_FRAMES_HEADER):
        return [MediaPart(Modality.VIDEO_URL, url, param, detail, num_frames=num_frames)]
    if num_frames:
        raise RequestError("A list of frames is shown whole. Leave out 'num_frames'.", param)
    frames = url.removeprefix(_FRAMES_HEADER).split(",", MAX_PARTS)
    return [MediaPart(Modality.IMAGE, frame, param, frame_detail(detail)) for frame in frames]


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
