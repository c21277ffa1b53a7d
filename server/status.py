"""The routes that say what is served, and how that goes."""

import time
from typing import Literal

from fastapi import APIRouter
from prometheus_client import generate_latest
from starlette.responses import JSONResponse, PlainTextResponse, Response
from typing_extensions import TypedDict

from sightserve.server.generation.modalities import Modalities
from sightserve.server.service import Service

METRICS_TYPE = "text/plain; version=0.0.4"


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


def router(service: Service) -> APIRouter:
    routes, engine, info = APIRouter(), service.engine, service.engine.info
    model_card: ModelCard = {
        "id": service.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "sightserve",
        "max_model_len": info.context_length,
        "architecture": {"input_modalities": Modalities(info).names()},
    }

    @routes.get("/health")
    async def health() -> Response:
        if engine.load is None:
            return JSONResponse({"status": "stopped"}, 503)
        return JSONResponse({"status": "ok", **service.metrics.load._asdict()})

    @routes.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=METRICS_TYPE)

    @routes.get("/v1/models")
    async def list_models() -> ModelList:
        return {"object": "list", "data": [model_card]}

    @routes.get("/v1/models/{name:path}")
    async def get_model(name: str) -> ModelCard:
        service.check_model(name)
        return model_card

    return routes
