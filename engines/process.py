"""The server's handle on an engine that runs in a process of its own."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sightserve.engines import pipes
from sightserve.engines.contract import Event, Failed, Finished, Load, ModelInfo, Request
from sightserve.engines.errors import EngineError, RequestError, StartupError
from sightserve.engines.options import EngineOptions

log = logging.getLogger(__name__)


@asynccontextmanager
async def start_engine(options: EngineOptions) -> AsyncIterator["EngineProcess"]:
    """Enters once the model is loaded and warm."""
    child = await pipes.start_child("sightserve.engines.worker")
    assert child.stdin and child.stdout
    listener = None
    try:
        child.stdin.write(pipes.pack(options))
        greeting = await pipes.receive_async(child.stdout)
        if not isinstance(greeting, ModelInfo):
            raise greeting or StartupError(
                f"The engine ended with status {await child.wait()} while loading."
            )
        engine = EngineProcess(greeting, child.stdin)
        listener = asyncio.create_task(engine.listen(child.stdout))
        yield engine
    finally:
        if listener:
            listener.cancel()
        child.stdin.close()
        await child.wait()


class EngineProcess:
    def __init__(self, info: ModelInfo, outbound: asyncio.StreamWriter) -> None:
        self.info = info
        self.load: Load | None = Load()
        self._outbound = outbound
        self._queues: dict[str, asyncio.Queue[Event]] = {}

    def generate(self, request: Request) -> AsyncIterator[Event]:
        if self.load is None:
            raise EngineError("The engine has stopped.")
        queue = self._queues[request.id] = asyncio.Queue()
        self._outbound.write(pipes.pack(request))
        return self._events(request, queue)

    def cancel(self, request_id: str) -> None:
        if queue := self._queues.pop(request_id, None):
            queue.put_nowait(Failed(RequestError("The request was cancelled.")))
            self._outbound.write(pipes.pack(request_id))

    async def listen(self, inbound: asyncio.StreamReader) -> None:
        while report := await pipes.receive_async(inbound):
            self.load, events = report
            for request_id, event in events:
                if queue := self._queues.get(request_id):
                    queue.put_nowait(event)
        log.error("The engine has stopped. Restart the server.")
        self.load = None
        while self._queues:
            self._queues.popitem()[1].put_nowait(Failed(EngineError("The engine has stopped.")))

    async def _events(self, request: Request, queue: asyncio.Queue[Event]) -> AsyncIterator[Event]:
        unfinished = request.num_choices
        while unfinished:
            event = await queue.get()
            unfinished = 0 if isinstance(event, Failed) else unfinished - isinstance(event, Finished)
            if not unfinished:
                self._queues.pop(request.id, None)
            yield event
