"""The request as clients send it."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from sightserve.engines.prompt import Detail

JsonObject = dict[str, Any]
MAX_CHOICES = 128
MAX_STOPS = 64


class Wire(BaseModel):
    # Any limit on length makes pydantic encode each string, and so reject halves of surrogate pairs.
    model_config = ConfigDict(allow_inf_nan=False, str_min_length=0)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, data: Any) -> Any:
        return (
            {key: value for key, value in data.items() if value is not None}
            if isinstance(data, dict)
            else data
        )


class WithoutMedia(Wire):
    """Unknown keys are ignored, but not those under which other APIs carry media."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_media(cls, data: Any) -> Any:
        for key in (
            "image",
            "images",
            "image_url",
            "input_audio",
            "video_url",
            "file",
            "files",
            "attachments",
        ):
            if isinstance(data, dict) and data.get(key):
                raise ValueError(f"'{key}' is not read here. Send each picture as a part of type 'image_url'")
        return data


def _string_as(wrap: Any) -> BeforeValidator:
    """Lets a bare string stand for a longer form, without the two errors that a union would report."""
    return BeforeValidator(lambda value: wrap(value) if isinstance(value, str) else value)


class Location(Wire):
    url: str
    detail: Detail = "auto"


Url = Annotated[Location, _string_as(lambda url: {"url": url})]


class TextPart(WithoutMedia):
    type: Literal["text"]
    text: str


class RefusalPart(Wire):
    type: Literal["refusal"]
    refusal: str


class ImagePart(Wire):
    type: Literal["image_url"]
    image_url: Url


class VideoPart(Wire):
    type: Literal["video_url"]
    video_url: Url


class AudioUrlPart(Wire):
    type: Literal["audio_url"]
    audio_url: Url


class InlineAudio(Wire):
    data: str


class AudioPart(Wire):
    type: Literal["input_audio"]
    input_audio: InlineAudio


Part = Annotated[
    TextPart | RefusalPart | ImagePart | VideoPart | AudioUrlPart | AudioPart, Field(discriminator="type")
]


class ChatMessage(WithoutMedia):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[list[Part], _string_as(lambda text: [{"type": "text", "text": text}])] | None = None
    refusal: str | None = None
    tool_calls: list[Any] = []
    function_call: Any = None
    audio: Any = None


class NamedSchema(Wire):
    model_config = ConfigDict(extra="forbid")  # a schema written here, one level too high, must not be lost

    name: str = ""
    description: str = ""
    strict: bool = True
    definition: JsonObject | None = Field(None, alias="schema")


class ResponseFormat(Wire):
    model_config = ConfigDict(extra="forbid")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    definition: JsonObject | None = Field(None, alias="schema")  # llama.cpp's place for it


class StructuredOutputs(Wire):
    model_config = ConfigDict(extra="forbid")

    definition: JsonObject | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class StreamOptions(Wire):
    include_usage: bool = False


class ChatRequest(WithoutMedia):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    messages: list[ChatMessage] = Field(min_length=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0, ge=0, le=1)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    repeat_penalty: float = Field(1, ge=0.01, le=100)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None

    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    n_predict: int = Field(-1, ge=-1)
    min_tokens: int = Field(0, ge=0)
    stop: Annotated[list[str], _string_as(lambda stop: [stop])] = Field([], max_length=MAX_STOPS)
    stop_token_ids: list[int] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: JsonObject | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    json_schema: JsonObject | str | None = None
    regex: str | None = None
    grammar: str | None = None
    ebnf: str | None = None

    cache_salt: str = ""
    cache_prompt: bool = True
