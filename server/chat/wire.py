"""The request as clients send it."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from sightserve.engines.prompt import Detail
from sightserve.server.documents.orders import MAX_FRAMES
from sightserve.server.generation.options import MAX_TOP_LOGPROBS, Options
from sightserve.server.tools.toolbox import MAX_TOOLS, Function, Mode
from sightserve.server.wire import Exact, Many, Wire, WithoutMedia, refused, string_as


class Location(Wire):
    url: str
    detail: Detail = "auto"


NumFrames = Annotated[int | None, Field(ge=1, le=MAX_FRAMES, description="To sample from a video")]


class VideoLocation(Location):
    num_frames: NumFrames = None


Url = Annotated[Location, string_as(lambda url: {"url": url}, str | Location)]
VideoUrl = Annotated[VideoLocation, string_as(lambda url: {"url": url}, str | VideoLocation)]


class TextPart(WithoutMedia):
    type: Literal["text"]
    text: str


class RefusalPart(Wire):
    type: Literal["refusal"]
    refusal: str


class ImagePart(Wire):
    type: Literal["image_url"]
    image_url: Url


class FileSource(Wire):
    file_data: str | None = Field(
        None, description="A PDF, picture, video or sound, as base64 or a `data:` URL"
    )
    file_id: str | None = None
    file_url: str | None = None
    detail: Detail = "auto"
    num_frames: NumFrames = None


class FilePart(Wire):
    type: Literal["file"]
    file: FileSource


class VideoPart(Wire):
    type: Literal["video_url"]
    video_url: VideoUrl


class AudioUrlPart(Wire):
    type: Literal["audio_url"]
    audio_url: Url


class InlineAudio(Wire):
    data: str
    format: str = Field("", description="The bytes decide, so it only has to be a format with a header")

    @field_validator("format")
    @classmethod
    def _has_header(cls, name: str) -> str:
        if name.lower().startswith(("pcm", "g711")):
            raise ValueError("Bare samples do not tell their rate. Send a WAV file")
        return name


class AudioPart(Wire):
    type: Literal["input_audio"]
    input_audio: InlineAudio


Part = Annotated[
    TextPart | RefusalPart | ImagePart | FilePart | VideoPart | AudioUrlPart | AudioPart,
    Field(discriminator="type"),
]
Content = Annotated[Many[Part], string_as(lambda text: [{"type": "text", "text": text}], str | Many[Part])]


class FunctionCall(Wire):
    name: str
    arguments: str = Field("{}", description="JSON, as a string")


class ToolCall(Wire):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(WithoutMedia):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    name: str = ""
    refusal: str | None = None
    tool_calls: Many[ToolCall] = []
    tool_call_id: str = ""
    function_call: FunctionCall | None = None
    audio: Any = None


class ChatTool(Wire):
    type: Literal["function"]
    function: Function
    parameters: Annotated[None, refused("This belongs within 'function'")] = None


class Name(Wire):
    name: str


class NamedTool(Wire):
    type: Literal["function"]
    function: Name


class Allowed(Wire):
    mode: Mode
    tools: Many[NamedTool]


class AllowedTools(Wire):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class TemplateVariables(Exact):
    enable_thinking: bool | None = None


class ChatRequest(Options):
    messages: Many[ChatMessage] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    tools: Many[ChatTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Mode | Annotated[NamedTool | AllowedTools, Field(discriminator="type")] = "auto"
    parallel_tool_calls: bool = True

    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    chat_template_kwargs: TemplateVariables = TemplateVariables()
