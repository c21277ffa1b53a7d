"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from importlib.metadata import version
from typing import Literal

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.security import HTTPBearer
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp
from typing_extensions import TypedDict

from sightserve.engines.contract import Engine
from sightserve.engines.errors import RequestError
from sightserve.server import openapi, playground
from sightserve.server.access import KeyCheck, refuse_borrowed_names, refuse_other_sites
from sightserve.server.batches import routes as batch_routes
from sightserve.server.batches.keeper import Keeper
from sightserve.server.batches.store import Batches
from sightserve.server.chat.forms import JsonOrFormRoute
from sightserve.server.chat.replies import ChatCompletion
from sightserve.server.chat.wire import ChatRequest
from sightserve.server.completions.replies import Completion
from sightserve.server.completions.wire import CompletionRequest
from sightserve.server.documents import previews
from sightserve.server.documents.drawing import Drawing
from sightserve.server.endpoints import CHAT, COMPLETIONS, RESPONSES, Body, Endpoint
from sightserve.server.errors import handle_errors
from sightserve.server.generation.answers import Answers
from sightserve.server.generation.media import MediaLoader
from sightserve.server.request_ids import RequestIds
from sightserve.server.responses import objects as response_objects
from sightserve.server.responses.wire import ResponseRequest
from sightserve.server.service import Service
from sightserve.server.settings import Settings
from sightserve.server.sse import EventStream
from sightserve.server.storage import routes as file_routes
from sightserve.server.storage.database import Database
from sightserve.server.storage.files import Files
from sightserve.server.wire import as_json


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


def create_app(engine: Engine, settings: Settings) -> ASGIApp:
    database, drawing = Database(settings.data_dir), Drawing()
    files = Files(database, settings.storage_mb << 20)
    service = Service(engine, settings.model_names(), MediaLoader(engine.info, files, drawing))
    batches = Batches(database, files, settings.model_identity())
    keeper = Keeper(batches, service, settings.max_sequences)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with aclosing(drawing), keeper.keeping():
            yield

    app = FastAPI(
        title="Sightserve",
        version=version("sightserve"),
        responses=openapi.ERRORS,
        lifespan=lifespan,
        dependencies=[Depends(HTTPBearer(auto_error=False))] if settings.api_key else [],  # for /docs to ask
    )
    handle_errors(app)
    guards = [Depends(refuse_other_sites)] + ([] if settings.api_key else [Depends(refuse_borrowed_names)])
    app.include_router(playground.router)
    app.include_router(_model_routes(service))
    app.include_router(_generating_routes(service))
    app.include_router(file_routes.router(files), dependencies=guards)
    app.include_router(batch_routes.router(batches, keeper, service.model), dependencies=guards)
    app.include_router(previews.router(drawing))
    return RequestIds(KeyCheck(app, settings.api_key) if settings.api_key else app)


def _model_routes(service: Service) -> APIRouter:
    routes, engine, info = APIRouter(), service.engine, service.engine.info
    model_card: ModelCard = {
        "id": service.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "sightserve",
        "max_model_len": info.context_length,
        "architecture": {"input_modalities": ["text", *sorted(kind.lower() for kind in info.modalities)]},
    }

    @routes.get("/health")
    async def health() -> Response:
        if engine.load is None:
            return JSONResponse({"status": "stopped"}, 503)
        return JSONResponse({"status": "ok", **engine.load._asdict()})

    @routes.get("/v1/models")
    async def list_models() -> ModelList:
        return {"object": "list", "data": [model_card]}

    @routes.get("/v1/models/{name:path}")
    async def get_model(name: str) -> ModelCard:
        service.check_model(name)
        return model_card

    return routes


def _generating_routes(service: Service) -> APIRouter:
    routes, with_forms = APIRouter(), APIRouter(route_class=JsonOrFormRoute)
    watchers: set[asyncio.Task[None]] = set()  # the event loop keeps only weak references to tasks

    async def answer(endpoint: Endpoint[Body], body: Body, http: Request) -> Response:
        answers = Answers(service.engine, http.scope["request_id"], service.model)
        starting = asyncio.create_task(service.start(endpoint, body, answers))
        watchers.add(watcher := asyncio.create_task(_cancel_when_closed(http, starting, answers)))
        watcher.add_done_callback(watchers.discard)
        await asyncio.wait([starting])
        if starting.cancelled():
            raise RequestError("The request was cancelled.")
        starting.result()
        if body.stream:
            return EventStream(endpoint.chunks(body, answers), endpoint.names_events)
        return Response(as_json(await endpoint.whole(body, answers)), media_type="application/json")

    @with_forms.post(CHAT.path, response_model=ChatCompletion, **openapi.CHAT)
    async def create_chat_completion(body: ChatRequest, http: Request) -> Response:
        return await answer(CHAT, body, http)

    routes.include_router(with_forms)

    @routes.post(RESPONSES.path, response_model=response_objects.Response, **openapi.RESPONSES)
    async def create_response(body: ResponseRequest, http: Request) -> Response:
        return await answer(RESPONSES, body, http)

    @routes.post(COMPLETIONS.path, response_model=Completion, **openapi.COMPLETIONS)
    async def create_completion(body: CompletionRequest, http: Request) -> Response:
        return await answer(COMPLETIONS, body, http)

    return routes


async def _cancel_when_closed(http: Request, starting: asyncio.Task[None], answers: Answers) -> None:
    """The connection also reads as closed once the response is complete, so no work outlives it."""
    while (await http.receive())["type"] != "http.disconnect":
        pass
    starting.cancel()
    answers.cancel()
