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

from sightserve.engines.contract import Accepted, Failed, ModelInfo, Request
from sightserve.engines.errors import StartupError, for_users
from sightserve.engines.logs import configure_logging
from sightserve.engines.options import EngineOptions
from sightserve.engines.replicas.loopback import keep_replica_on_loopback
from sightserve.engines.replicas.messages import Parcel, Standing
from sightserve.engines.replicas.pile import Pile
from sightserve.engines.supervisor import start_engine

# Ray spends far more on a message than on what it holds, so the streams of a busy replica share this many.
PARCELS_PER_SECOND = 100
LONGEST_GAP_SECONDS = 0.25  # for a stream that someone may be watching
BACKGROUND_GAP_SECONDS = 5


class Replica:
    """The argument `wanted` is for the router."""

    async def __init__(self, options: EngineOptions, environment: dict[str, str]) -> None:  # type: ignore[misc]
        keep_replica_on_loopback()
        os.environ |= environment
        configure_logging(stream=sys.__stderr__)
        self._name = serve.get_replica_context().replica_id.unique_id
        self._num_live = 0
        self._at_end = AsyncExitStack()
        try:
            self._engine = await self._at_end.enter_async_context(start_engine(options))
        except StartupError as error:  # only a traceback's text reaches the front, which looks for this name
            raise StartupError(str(error)) from None

    async def __del__(self) -> None:
        await self._at_end.aclose()

    async def describe(self, wanted: str | None) -> tuple[ModelInfo, str]:
        return self._engine.info, self._engine.kind

    async def standing(self, wanted: str | None = None) -> Standing:
        engine = self._engine
        vitals = engine.load, engine.kv_usage, engine.totals.copy()
        return Standing(self._name, time.monotonic(), engine.kind, *vitals)

    async def generate(self, wanted: str, request: Request) -> AsyncIterator[bytes]:
        """Gives each `Parcel` as a pickle, which Ray passes on without looking into it."""
        pile = Pile()
        gathering = asyncio.create_task(self._gather(request, pile))
        self._num_live += not request.is_background
        try:
            is_last = False
            while not is_last:
                events, is_last = await pile.take(), gathering.done()
                yield pickle.dumps(Parcel(events, await self.standing() if is_last else None))
        finally:
            self._num_live -= not request.is_background
            gathering.cancel()
            self._engine.cancel(request.id)

    async def _gather(self, request: Request, pile: Pile) -> None:
        try:
            async for event in self._engine.generate(request):
                named = replace(event, replica=self._name) if isinstance(event, Accepted) else event
                gap = min(self._num_live / PARCELS_PER_SECOND, LONGEST_GAP_SECONDS)
                pile.add(named, BACKGROUND_GAP_SECONDS if request.is_background else gap)
        except Exception as error:
            pile.add(Failed(for_users(error)), 0)
