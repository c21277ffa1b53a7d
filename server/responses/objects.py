"""A response, and the items in it."""

from typing import Any, Literal

from typing_extensions import TypedDict

from sightserve.server.generation.answers import Answers
from sightserve.server.generation.replies import TokenLogprob, WithConfidence
from sightserve.server.responses.wire import ResponseRequest
from sightserve.server.wire import JsonObject

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    annotations: list[JsonObject]
    logprobs: list[TokenLogprob]


class OutputMessage(TypedDict):
    type: Literal["message"]
    id: str
    status: ItemStatus
    role: Literal["assistant"]
    content: list[OutputText]


class OutputCall(TypedDict):
    type: Literal["function_call"]
    id: str
    status: ItemStatus
    call_id: str
    name: str
    arguments: str


class InputDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: int


class OutputDetails(TypedDict):
    reasoning_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputDetails
    output_tokens: int
    output_tokens_details: OutputDetails
    total_tokens: int


class Response(WithConfidence):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    system_fingerprint: str
    status: ItemStatus | Literal["failed"]
    error: dict[str, str] | None
    incomplete_details: dict[Literal["reason"], Literal["max_output_tokens"]] | None
    output: list[OutputMessage | OutputCall]
    usage: ResponseUsage | None
    store: Literal[False]
    # As they were asked for.
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, str]
    parallel_tool_calls: bool
    temperature: float
    text: JsonObject
    tool_choice: Any
    tools: list[JsonObject]
    top_p: float


def empty_response(body: ResponseRequest, answers: Answers) -> Response:
    choice = body.tool_choice
    return {
        "id": f"resp_{answers.id}",
        "object": "response",
        "created_at": answers.created,
        "model": answers.model,
        "system_fingerprint": answers.fingerprint,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        "store": False,
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls,
        "temperature": body.temperature,
        "text": {"format": body.text.format.model_dump(by_alias=True, exclude_unset=True)},
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(),
        "tools": [tool.model_dump() for tool in body.tools],
        "top_p": body.top_p,
    }


def response_usage(answers: Answers) -> ResponseUsage:
    usage = answers.usage
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
