"""A request's body: read within bounds, and parsed away from the event loop."""

import asyncio
import re
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, get_type_hints

from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message

from sightserve.engines.errors import RequestError, cancelled
from sightserve.server.bounded_json import JsonError, read_json
from sightserve.server.exchange import exchange_of
from sightserve.server.validation import parse

SILENCE_SECONDS = 60
_JSON_TYPE = re.compile(r"\s*application/([^;]*\+)?json\s*(;|$)", re.IGNORECASE)

Handler = Callable[[Request], Coroutine[Any, Any, Response]]


def bounded(request: Request) -> Request:
    """Bytes count against the queue as they come, so a caller cannot hold room by promising them."""
    most_mb, ticket, received = request.app.state.max_body_mb, exchange_of(request.scope).ticket, 0

    def check_size(num_bytes: int) -> None:
        if num_bytes > most_mb << 20:
            message = f"The body is over {most_mb} MB. Upload its media as files, or raise --max-body-mb."
            raise RequestError(message, code="request_too_large")

    async def receive() -> Message:
        nonlocal received
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                message = await request.receive()
        except TimeoutError as error:
            reason = f"No more of the body came for {SILENCE_SECONDS} seconds."
            raise RequestError(reason, code="request_timeout") from error
        if message["type"] == "http.disconnect":
            raise cancelled()
        check_size(received := received + len(message["body"]))
        ticket.take(num_bytes=len(message["body"]))
        return message

    check_size(promised := int(request.headers.get("content-length", 0)))
    ticket.check(num_bytes=promised)
    return Request(request.scope, receive)


class JsonRoute(APIRoute):
    """For routes with a parameter named `body`. FastAPI still describes it, but is handed it ready-made."""

    def get_route_handler(self) -> Handler:
        handle, model = super().get_route_handler(), get_type_hints(self.endpoint).get("body")
        return partial(self.serve, model=model, handle=handle) if model else handle

    async def serve(self, request: Request, model: type[BaseModel], handle: Handler) -> Response:
        if not _JSON_TYPE.match(content_type := request.headers.get("content-type", "")):
            raise RequestError(
                f"The body must be sent as JSON, not as '{content_type[:100]}'. "
                "With curl, add -H 'Content-Type: application/json'."
            )
        body = await asyncio.to_thread(_parse, model, await bounded(request).body())
        return await handle(Parsed(request, body))


class Parsed(Request):
    def __init__(self, request: Request, body: BaseModel) -> None:
        super().__init__(request.scope, request.receive)
        MutableHeaders(scope=self.scope)["content-type"] = "application/json"
        self._parsed = body

    async def body(self) -> bytes:
        return b"{}"  # FastAPI asks for the JSON only of a body that is not empty

    async def json(self) -> BaseModel:
        return self._parsed


def _parse(model: type[BaseModel], data: bytes) -> BaseModel:
    try:
        return parse(model, read_json(data))
    except JsonError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from error
