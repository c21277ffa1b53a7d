"""The routes."""

import asyncio
import time
from importlib.metadata import version

from fastapi import FastAPI, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp

from sightserve.engines.contract import Accepted, Engine, Failed
from sightserve.engines.errors import RequestError
from sightserve.server.chat.replies import Reply
from sightserve.server.chat.translation import translate
from sightserve.server.chat.wire import ChatRequest, JsonObject
from sightserve.server.errors import handle_errors
from sightserve.server.prompting import PromptWriter
from sightserve.server.request_ids import RequestIds
from sightserve.server.sse import EventStream


def create_app(engine: Engine, model_names: list[str]) -> ASGIApp:
    """The first name is the model's id; the others are aliases."""
    app = FastAPI(title="Sightserve", version=version("sightserve"))
    handle_errors(app)
    info, writer = engine.info, PromptWriter(engine.info)
    watchers: set[asyncio.Task[None]] = set()  # the event loop keeps only weak references to tasks
    model_card = {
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

    async def cancel_when_closed(http: Request, request_id: str) -> None:
        """The connection also reads as closed once the response is complete, so no work outlives it."""
        while (await http.receive())["type"] != "http.disconnect":
            pass
        engine.cancel(request_id)

    @app.get("/health")
    async def health() -> Response:
        if engine.load is None:
            return JSONResponse({"status": "stopped"}, 503)
        return JSONResponse({"status": "ok", **engine.load._asdict()})

    @app.get("/v1/models")
    async def list_models() -> JsonObject:
        return {"object": "list", "data": [model_card]}

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> JsonObject:
        check_model(name)
        return model_card

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatRequest, http: Request) -> Response:
        check_model(body.model)
        request = await asyncio.to_thread(translate, body, http.scope["request_id"], writer)
        events = engine.generate(request)
        watchers.add(watcher := asyncio.create_task(cancel_when_closed(http, request.id)))
        watcher.add_done_callback(watchers.discard)

        verdict = await anext(events)  # no status goes out before the engine has checked everything
        if isinstance(verdict, Failed):
            raise verdict.error
        assert isinstance(verdict, Accepted)
        reply = Reply(request, verdict, events, model_names[0], info.fingerprint)
        if body.stream:
            return EventStream(reply.chunks(body.stream_options.include_usage))
        return JSONResponse(await reply.whole())

    return RequestIds(app)
