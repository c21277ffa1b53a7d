"""The three APIs that generate, as both a route and a batch drive them."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from sightserve.server.chat import replies as chat_replies
from sightserve.server.chat import translation as chat
from sightserve.server.chat.wire import ChatRequest
from sightserve.server.completions import replies as completion_replies
from sightserve.server.completions import translation as completions
from sightserve.server.completions.wire import CompletionRequest
from sightserve.server.generation.answers import Answers
from sightserve.server.generation.jobs import Brief, Job
from sightserve.server.generation.options import Options
from sightserve.server.responses import replies as response_replies
from sightserve.server.responses import translation as responses
from sightserve.server.responses.wire import ResponseRequest

Body = TypeVar("Body", bound=Options)


@dataclass(frozen=True)
class Endpoint(Generic[Body]):
    path: str
    body: type[Body]
    translate: Callable[[Body], Brief | Job]
    whole: Callable[[Body, Answers], Awaitable[Mapping[str, object]]]
    chunks: Callable[[Body, Answers], AsyncIterator[Mapping[str, object]]]
    names_events: bool = False
    field_names: dict[str, str] = field(default_factory=dict)  # where errors call a field otherwise


CHAT = Endpoint("/v1/chat/completions", ChatRequest, chat.translate, chat_replies.whole, chat_replies.chunks)
RESPONSES = Endpoint(
    "/v1/responses",
    ResponseRequest,
    responses.translate,
    response_replies.whole,
    response_replies.chunks,
    names_events=True,
    field_names={"messages": "input"},
)
COMPLETIONS = Endpoint(
    "/v1/completions",
    CompletionRequest,
    completions.translate,
    completion_replies.whole,
    completion_replies.chunks,
)
BY_PATH: dict[str, Endpoint[Any]] = {
    CHAT.path: CHAT,
    RESPONSES.path: RESPONSES,
    COMPLETIONS.path: COMPLETIONS,
}
