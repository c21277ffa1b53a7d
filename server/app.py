"""Puts the server's parts together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from importlib.metadata import version

from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer
from starlette.types import ASGIApp

from sightserve.engines.contract import Engine
from sightserve.server import generating, openapi, playground, status
from sightserve.server.access import Gate
from sightserve.server.admission import Admission, Held
from sightserve.server.batches import routes as batch_routes
from sightserve.server.batches.feeder import Feeder
from sightserve.server.batches.keeper import Keeper
from sightserve.server.batches.store import Batches
from sightserve.server.documents import previews
from sightserve.server.documents.drawing import Drawing
from sightserve.server.errors import handle_errors
from sightserve.server.generation.media import MediaLoader
from sightserve.server.generation.modalities import Modalities
from sightserve.server.keys import Keys
from sightserve.server.metrics import Metrics
from sightserve.server.request_log import RequestLog
from sightserve.server.service import Service
from sightserve.server.settings import Settings
from sightserve.server.storage import routes as file_routes
from sightserve.server.storage.database import Database
from sightserve.server.storage.files import Files
from sightserve.server.urls.fetching import Fetcher


def create_app(engine: Engine, settings: Settings) -> ASGIApp:
    keys, drawing, names = Keys(settings.api_key), Drawing(), settings.model_names()
    database = Database(settings.data_dir, heir=keys.first_owner)
    files = Files(database, settings.storage_mb << 20)
    admission = Admission(Held(engine.info.max_sequences + settings.max_queue, settings.queue_mb << 20))
    metrics = Metrics(names[0], engine, admission)
    service = Service(engine, names, MediaLoader(engine.info, files, drawing, Fetcher(settings)), metrics)
    batches = Batches(database, files, settings.model_identity())
    keeper = Keeper(batches, Feeder(service, admission))

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with closing(drawing):
            async with keeper.keeping():
                yield

    app = FastAPI(
        title="Sightserve",
        version=version("sightserve"),
        responses=openapi.ERRORS,
        lifespan=lifespan,
        redoc_url=None,
        dependencies=[Depends(HTTPBearer(auto_error=False))] if keys else [],  # for /docs to ask
    )
    app.state.max_body_mb = settings.max_body_mb
    handle_errors(app)
    app.include_router(playground.router)
    app.include_router(status.router(service))
    app.include_router(generating.router(service))
    app.include_router(file_routes.router(files))
    app.include_router(batch_routes.router(batches, keeper, service.model))
    app.include_router(previews.router(drawing, Modalities(engine.info)))
    return RequestLog(Gate(app, keys, settings.allow_host), admission, metrics)
