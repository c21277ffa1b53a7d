"""Starts the engine, then the HTTP server, and stops them in turn."""

import asyncio
import logging
import resource
import signal
import socket
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from types import FrameType
from typing import Protocol

import uvicorn

from sightserve.engines.contract import Engine
from sightserve.engines.errors import StartupError
from sightserve.engines.model_files import locate
from sightserve.engines.replicas.starting import start_replicas
from sightserve.engines.supervisor import start_engine
from sightserve.server.access import is_loopback
from sightserve.server.app import create_app
from sightserve.server.settings import Settings, url_of

LAST_WORDS_SECONDS = 2  # for errors to reach the callers of requests that were cut short
STALL_SECONDS = 300  # after which the kernel drops a caller that takes none of its reply

log = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    _allow_many_connections()
    # asyncio turns off Nagle's delay only on sockets that name TCP as their protocol.
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    with socket.socket(family, proto=socket.IPPROTO_TCP) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * STALL_SECONDS)
        with _claiming_port(settings):
            listener.bind((settings.host, settings.port))  # first, so that a busy port is not found out late
        if not (is_loopback(listener.getsockname()[0]) or settings.api_key or settings.no_auth):
            raise StartupError(
                f"Listening on {settings.host} needs --api-key, or --no-auth to let in whoever can reach it."
            )
        starting = _start_engine(settings, listener.getsockname()[1])
        asyncio.run(_serve(settings, listener, starting))


async def _serve(
    settings: Settings, listener: socket.socket, starting: AbstractAsyncContextManager["_Stoppable"]
) -> None:
    async with starting as engine:
        server = _Server(engine, settings)
        with _claiming_port(settings):
            listener.listen()
        url = url_of(settings.host, listener.getsockname()[1])
        with server.capture_signals():  # before anyone is told that a signal would drain
            log.info("Serving %s at %s/v1", settings.model, url)
            await server.serve([listener])
    if server.was_interrupted:
        raise KeyboardInterrupt


class _Stoppable(Engine, Protocol):
    def shut_down(self) -> None:
        """Fails open requests, and refuses new ones."""


def _start_engine(settings: Settings, port: int) -> AbstractAsyncContextManager[_Stoppable]:
    options = settings.engine_options()
    if settings.replicas:
        if not settings.ray_address:  # by its folder, so that a later replica cannot bring a newer revision
            options = options.model_copy(update={"model": str(locate(options.model, options.data_dir))})
        # The same at each start, so that it replaces what a killed server has left on a cluster.
        name = f"sightserve-{socket.gethostname()}-{settings.host}-{port}"
        return start_replicas(options, settings.replicas, settings.ray_address, name)
    if settings.ray_address:
        raise StartupError("--ray-address needs --replicas.")
    return start_engine(options)


class _Server(uvicorn.Server):
    def __init__(self, engine: _Stoppable, settings: Settings) -> None:
        app = create_app(engine, settings)
        # h11, because the other parser takes headers of any size.
        super().__init__(uvicorn.Config(app, http="h11", ws="none", log_config=None, access_log=False))
        self.was_interrupted = False
        self._engine, self._drain_seconds = engine, settings.drain_seconds
        self._loop = asyncio.get_running_loop()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """SIGTERM lets open requests finish. Ctrl-C fails them at once."""
        self.force_exit = self.was_interrupted
        self.was_interrupted |= sig == signal.SIGINT
        seconds = 0 if self.was_interrupted else self._drain_seconds
        self.config.timeout_graceful_shutdown = seconds + LAST_WORDS_SECONDS
        self._loop.call_soon_threadsafe(self._loop.call_later, seconds, self._engine.shut_down)
        self.should_exit = True


@contextmanager
def _claiming_port(settings: Settings) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = f"{settings.host}:{settings.port}"
        raise StartupError(
            f"Cannot listen on {place} ({error.strerror}); choose another --host or --port."
        ) from error


def _allow_many_connections() -> None:
    """The usual 1,024 files would run out before the queue is full."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
