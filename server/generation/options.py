"""The request fields that all three APIs take."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from sightserve.server.wire import Exact, JsonObject, Many, Wire, WithoutMedia, string_as

MAX_CHOICES = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 1000
MAX_STOP_IDS = 1000
MAX_SALT_LENGTH = 10_000
MAX_TOP_LOGPROBS = 20

Stops = Annotated[Many[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_STOPS)]


class NamedSchema(Exact):
    name: str = ""
    description: str = ""
    strict: bool = True
    definition: JsonObject | None = Field(None, alias="schema")


class ResponseFormat(Exact):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    definition: JsonObject | None = Field(None, alias="schema")  # llama.cpp's place for it


class StructuredOutputs(Exact):
    definition: JsonObject | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Many[str] | None = None
    grammar: str | None = None
    disable_additional_properties: bool = False
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None


class StreamOptions(Wire):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Options(WithoutMedia):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    field_confidence: bool = Field(False, description="Give the probability of each value in a JSON answer.")

    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0, ge=0, le=1)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    repeat_penalty: float = Field(1, ge=0.01, le=100)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({}, fail_fast=True)
    seed: int | None = None

    max_completion_tokens: int | None = Field(None, ge=1)
    max_output_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    n_predict: int = Field(-1, ge=-1)
    min_tokens: int = Field(0, ge=0)
    stop: Annotated[Stops, string_as(lambda stop: [stop], str | Stops)] = []
    stop_token_ids: Many[int] = Field([], max_length=MAX_STOP_IDS)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: JsonObject | str | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    json_schema: JsonObject | str | None = None
    regex: str | None = None
    grammar: str | None = None
    ebnf: str | None = None

    cache_salt: str = Field("", max_length=MAX_SALT_LENGTH)
    cache_prompt: bool = True
    prompt_cache_key: str = Field("", description="Requests with the same one go to the same replica.")
    priority: int = Field(0, description="Lower goes first in the queue.")
