"""The routes."""

import asyncio
import json
import time
from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import Literal

from fastapi import APIRouter, FastAPI, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp
from typing_extensions import TypedDict

from sightserve.engines.contract import Engine
from sightserve.engines.errors import RequestError
from sightserve.server import openapi
from sightserve.server.chat import replies as chat_replies
from sightserve.server.chat import translation as chat
from sightserve.server.chat.forms import JsonOrFormRoute
from sightserve.server.chat.wire import ChatRequest
from sightserve.server.completions import replies as completion_replies
from sightserve.server.completions import translation as completions
from sightserve.server.completions.wire import CompletionRequest
from sightserve.server.errors import blaming, handle_errors
from sightserve.server.generation.answers import Answers
from sightserve.server.generation.jobs import Job, Question
from sightserve.server.generation.options import Options
from sightserve.server.generation.prompting import PromptWriter
from sightserve.server.request_ids import RequestIds
from sightserve.server.responses import objects as response_objects
from sightserve.server.responses import replies as response_replies
from sightserve.server.responses import translation as responses
from sightserve.server.responses.wire import ResponseRequest
from sightserve.server.sse import EventStream


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    architecture: dict[Literal["input_modalities"], list[str]]


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


def create_app(engine: Engine, model_names: list[str]) -> ASGIApp:
    """The first name is the model's id; the others are aliases."""
    app = FastAPI(title="Sightserve", version=version("sightserve"), responses=openapi.ERRORS)
    handle_errors(app)
    info, writer = engine.info, PromptWriter(engine.info)
    watchers: set[asyncio.Task[None]] = set()  # the event loop keeps only weak references to tasks
    model_card: ModelCard = {
        "id": model_names[0],
        "object": "model",
        "created": int(time.time()),
        "owned_by": "sightserve",
        "max_model_len": info.context_length,
        "architecture": {"input_modalities": ["text", *sorted(kind.lower() for kind in info.modalities)]},
    }

    def check_model(name: str | None) -> None:
        if name and name not in model_names:
            message = f"The model '{name[:200]}' does not exist. This server runs '{model_names[0]}'."
            raise RequestError(message, "model", "model_not_found")

    async def start(body: Options, http: Request, translate: Callable[[], Job | Question]) -> Answers:
        check_model(body.model)
        answers = Answers(engine, http.scope["request_id"], model_names[0])
        watchers.add(watcher := asyncio.create_task(_cancel_when_closed(http, answers)))
        watcher.add_done_callback(watchers.discard)
        await answers.start(await asyncio.to_thread(translate))
        return answers

    @app.get("/health")
    async def health() -> Response:
        if engine.load is None:
            return JSONResponse({"status": "stopped"}, 503)
        return JSONResponse({"status": "ok", **engine.load._asdict()})

    @app.get("/v1/models")
    async def list_models() -> ModelList:
        return {"object": "list", "data": [model_card]}

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> ModelCard:
        check_model(name)
        return model_card

    with_forms = APIRouter(route_class=JsonOrFormRoute)

    @with_forms.post("/v1/chat/completions", response_model=chat_replies.ChatCompletion, **openapi.CHAT)
    async def create_chat_completion(body: ChatRequest, http: Request) -> Response:
        answers = await start(body, http, lambda: chat.translate(body, writer))
        if body.stream:
            return EventStream(chat_replies.chunks(body, answers))
        return _json(await chat_replies.whole(body, answers))

    app.include_router(with_forms)

    @app.post("/v1/responses", response_model=response_objects.Response, **openapi.RESPONSES)
    async def create_response(body: ResponseRequest, http: Request) -> Response:
        with blaming({"messages": "input"}):
            answers = await start(body, http, lambda: responses.translate(body, writer))
        if body.stream:
            return EventStream(response_replies.chunks(body, answers), is_named=True)
        return _json(await response_replies.whole(body, answers))

    @app.post("/v1/completions", response_model=completion_replies.Completion, **openapi.COMPLETIONS)
    async def create_completion(body: CompletionRequest, http: Request) -> Response:
        answers = await start(body, http, lambda: completions.translate(body))
        if body.stream:
            return EventStream(completion_replies.chunks(body, answers))
        return _json(await completion_replies.whole(body, answers))

    return RequestIds(app)


async def _cancel_when_closed(http: Request, answers: Answers) -> None:
    """The connection also reads as closed once the response is complete, so no work outlives it."""
    while (await http.receive())["type"] != "http.disconnect":
        pass
    answers.cancel()


def _json(content: Mapping[str, object]) -> Response:
    # Escaped to ASCII, since a schema that is echoed may hold what UTF-8 cannot.
    return Response(json.dumps(content, separators=(",", ":")), media_type="application/json")
