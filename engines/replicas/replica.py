"""What runs in each of Serve's replicas: a supervised engine, as a server without replicas has."""

import asyncio
import os
import pickle
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import replace

from ray import serve

from sightserve.engines.contract import Accepted, Delta, Event, Failed, ModelInfo, Request
from sightserve.engines.errors import EngineDown, StartupError
from sightserve.engines.logs import configure_logging
from sightserve.engines.options import EngineOptions
from sightserve.engines.replicas.loopback import keep_replica_on_loopback
from sightserve.engines.replicas.messages import Parcel, Standing
from sightserve.engines.supervisor import start_engine

# Ray spends far more on a message than on what it holds, so the streams of a busy replica share this many.
PARCELS_PER_SECOND = 100


class Replica:
    """The argument `wanted` is for the router."""

    async def __init__(self, options: EngineOptions, environment: dict[str, str]) -> None:  # type: ignore[misc]
        keep_replica_on_loopback()
        os.environ |= environment
        configure_logging(stream=sys.__stderr__)
        self._name = serve.get_replica_context().replica_id.unique_id
        self._num_open = 0
        self._at_end = AsyncExitStack()
        try:
            self._engine = await self._at_end.enter_async_context(start_engine(options))
        except StartupError as error:  # only a traceback's text reaches the front, which looks for this name
            raise StartupError(str(error)) from None

    async def __del__(self) -> None:
        await self._at_end.aclose()

    async def describe(self, wanted: str | None) -> ModelInfo:
        return self._engine.info

    async def standing(self) -> Standing:
        engine = self._engine
        vitals = engine.load, engine.kv_usage, engine.totals.copy()
        return Standing(self._name, time.monotonic(), engine.info.fingerprint, *vitals)

    async def generate(self, wanted: str, request: Request) -> AsyncIterator[bytes]:
        """Gives each `Parcel` as a pickle, which Ray passes on without looking into it."""
        pile: list[Event] = []
        is_due = asyncio.Event()
        gathering = asyncio.create_task(self._gather(request, pile, is_due))
        self._num_open += 1
        try:
            while True:
                await is_due.wait()
                is_due.clear()
                events, pile[:] = pile[:], []
                if gathering.done():
                    yield pickle.dumps(Parcel(events, await self.standing()))
                    return
                if events:
                    yield pickle.dumps(Parcel(events, None))
        finally:
            self._num_open -= 1
            gathering.cancel()
            self._engine.cancel(request.id)

    async def _gather(self, request: Request, pile: list[Event], is_due: asyncio.Event) -> None:
        """Only text ever waits, and never the first."""
        loop, text_due_at = asyncio.get_running_loop(), 0.0
        try:
            async for event in self._engine.generate(request):
                pile.append(replace(event, replica=self._name) if isinstance(event, Accepted) else event)
                if not isinstance(event, Delta):
                    is_due.set()
                elif len(pile) == 1:  # or else they are due already
                    now = loop.time()
                    loop.call_later(text_due_at - now, is_due.set)
                    text_due_at = max(now, text_due_at) + self._num_open / PARCELS_PER_SECOND
        except EngineDown as error:
            pile.append(Failed(error))
        finally:
            is_due.set()
