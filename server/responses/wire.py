"""The request as clients send it."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from sightserve.engines.prompt import Detail
from sightserve.server.chat.wire import FileSource, InlineAudio
from sightserve.server.generation.options import MAX_TOP_LOGPROBS, NamedSchema, Options
from sightserve.server.tools.toolbox import MAX_TOOLS, Function, Mode
from sightserve.server.wire import Exact, JsonObject, Many, Wire, WithoutMedia, refused, string_as

LOGPROBS = "message.output_text.logprobs"


class InputText(WithoutMedia):
    type: Literal["input_text", "output_text"]
    text: str


class InputRefusal(Wire):
    type: Literal["refusal"]
    refusal: str


class InputImage(Wire):
    type: Literal["input_image"]
    image_url: str | None = None
    file_id: str | None = None
    detail: Detail = "auto"


class InputFile(FileSource):
    type: Literal["input_file"]


class AudioFormat(Wire):
    type: str
    sample_rate: int | None = Field(None, ge=8000, le=48000)

    @model_validator(mode="after")
    def _has_rate_if_bare(self) -> Self:
        if (self.type == "audio/pcm") != bool(self.sample_rate):
            raise ValueError("The type 'audio/pcm' needs a 'sample_rate', and no other type takes one")
        return self


class InputAudio(Wire):
    type: Literal["input_audio"]
    audio_url: str | None = None
    file_id: str | None = None
    input_audio: InlineAudio | None = None
    format: AudioFormat | None = None


InputPart = Annotated[
    InputText | InputRefusal | InputImage | InputFile | InputAudio, Field(discriminator="type")
]
InputParts = Annotated[
    Many[InputPart], string_as(lambda text: [{"type": "input_text", "text": text}], str | Many[InputPart])
]


class InputMessage(WithoutMedia):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: InputParts
    tool_calls: Annotated[None, refused("Give each call as an item of the type 'function_call'")] = None


class InputCall(Wire):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class InputResult(WithoutMedia):
    type: Literal["function_call_output"]
    call_id: str
    output: InputParts


def _message_by_default(item: Any) -> Any:
    return item | {"type": "message"} if isinstance(item, dict) and not item.get("type") else item


Item = Annotated[
    InputMessage | InputCall | InputResult, Field(discriminator="type"), BeforeValidator(_message_by_default)
]
Items = Annotated[Many[Item], Field(min_length=1)]


class FlatTool(Function):
    type: Literal["function"]
    # Hints to the hosted service about when to load a tool, and what it returns.
    allowed_callers: Many[str] | None = None
    defer_loading: bool = False
    output_schema: JsonObject | None = None

    @field_validator("parameters", "output_schema")
    @classmethod
    def _is_json(cls, schema: JsonObject) -> JsonObject:
        """The reply repeats even a schema that nothing compiles, and Python reads 1e999 as Infinity."""
        try:
            json.dumps(schema, allow_nan=False)
        except ValueError as error:
            raise ValueError("Every number in it must be finite") from error
        return schema


class FlatNamedTool(Wire):
    type: Literal["function"]
    name: str


class FlatAllowedTools(Wire):
    type: Literal["allowed_tools"]
    mode: Mode
    tools: Many[FlatNamedTool]


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Exact):
    format: TextFormat = TextFormat(type="text")
    verbosity: str | None = None


class ResponseRequest(Options):
    input: Annotated[Items, string_as(lambda text: [{"role": "user", "content": text}], str | Items)]
    instructions: str | None = None
    text: TextOptions = TextOptions()
    n: Literal[1] = 1
    include: Many[str] = []
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    metadata: dict[str, str] = {}

    tools: Many[FlatTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Mode | Annotated[FlatNamedTool | FlatAllowedTools, Field(discriminator="type")] = "auto"
    parallel_tool_calls: bool = True
