"""Starts the engine, then the HTTP server."""

import asyncio
import logging
import socket

import uvicorn

from sightserve.engines.errors import StartupError
from sightserve.engines.process import start_engine
from sightserve.server.app import create_app
from sightserve.server.settings import Settings, url_of

SHUTDOWN_GRACE_SECONDS = 30

log = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    with _bind(settings.host, settings.port) as listener:  # first, so that a busy port is not found out late
        asyncio.run(_serve(settings, listener))


async def _serve(settings: Settings, listener: socket.socket) -> None:
    async with start_engine(settings.engine_options()) as engine:
        app = create_app(engine, settings)
        config = uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=SHUTDOWN_GRACE_SECONDS)
        listener.listen()
        log.info("Serving %s at %s/v1", settings.model, url_of(settings.host, listener.getsockname()[1]))
        await uvicorn.Server(config).serve([listener])


def _bind(host: str, port: int) -> socket.socket:
    # asyncio turns off Nagle's delay only on sockets that name TCP as their protocol.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise StartupError(f"Cannot listen on {host}:{port}: {error.strerror}.") from error
    return listener
