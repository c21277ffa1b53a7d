"""The `Engine` that the server talks to, which passes each request to a replica."""

import asyncio
import contextvars
import pickle
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from sightserve.engines.contract import Accepted, Event, Failed, Load, ModelInfo, Request, Tally, until_ended
from sightserve.engines.errors import EngineDown, cancelled, for_users
from sightserve.engines.replicas.affinity import keys_of
from sightserve.engines.replicas.messages import Parcel, Standing
from sightserve.engines.replicas.placement import Placement
from sightserve.engines.replicas.roster import Roster

LOOK_SECONDS = 0.5
LOOK_PATIENCE_SECONDS = 5
RETRY_SECONDS = 5

_LOST = (RayError, RayServeException)


@dataclass
class _Open:
    request: Request
    events: asyncio.Queue[Event] = field(default_factory=asyncio.Queue)
    relaying: asyncio.Task[None] = field(init=False)
    is_placed: bool = False  # whether a replica has answered, and so will also tell of its end
    has_output: bool = False


@asynccontextmanager
async def open_front(handle: DeploymentHandle[Any], most_replicas: int) -> AsyncIterator["Front"]:
    """Enters once a replica serves."""
    info, kind = await handle.describe.remote(None)
    front = Front(handle, info, kind, most_replicas)
    try:
        await front.look()
        yield front
    finally:
        front.shut_down()


class Front:
    def __init__(self, handle: DeploymentHandle[Any], info: ModelInfo, kind: str, most_replicas: int) -> None:
        self.info = replace(info, max_sequences=most_replicas * info.max_sequences)
        self._handle, self._generate = handle, handle.options(method_name="generate", stream=True)
        self._roster, self._placement = Roster(kind), Placement(info.max_sequences)
        self._open: dict[str, _Open] = {}
        self._looking = asyncio.create_task(self._keep_looking())

    @property
    def load(self) -> Load | None:
        return None if self._looking.cancelling() else self._roster.load

    @property
    def num_replicas(self) -> int:
        return len(self._roster.serving)

    @property
    def kv_usage(self) -> float:
        return self._roster.kv_usage

    @property
    def totals(self) -> Counter[Tally]:
        return self._roster.totals

    def check_ready(self) -> None:
        if self.load is None:
            raise self._down()

    def generate(self, request: Request) -> AsyncIterator[Event]:
        self.check_ready()
        opened = self._open[request.id] = _Open(request)
        # Within Serve's ingress, calls would otherwise share the id and the fate of some HTTP request.
        opened.relaying = asyncio.create_task(self._relay(opened), context=contextvars.Context())
        return until_ended(opened.events, request.num_choices, lambda: self._open.pop(request.id, None))

    def cancel(self, request_id: str) -> None:
        if opened := self._open.get(request_id):
            self._abort(opened, Failed(cancelled()))

    def shut_down(self) -> None:
        self._looking.cancel()
        for opened in list(self._open.values()):
            self._abort(opened, Failed(self._down()))

    async def look(self) -> None:
        try:
            broadcast = self._handle.broadcast("standing")
            replies = await broadcast.results_async(timeout_s=LOOK_PATIENCE_SECONDS, return_exceptions=True)
        except TimeoutError:  # which does not say who is silent
            replies = await asyncio.gather(*map(self._look_at, self._roster.serving), return_exceptions=True)
        except _LOST:
            replies = []
        self._roster.hear_from_all([reply for reply in replies if isinstance(reply, Standing)])

    async def _look_at(self, replica: str) -> object:
        reply: Any = self._handle.standing.remote(replica)
        async with asyncio.timeout(LOOK_PATIENCE_SECONDS):
            return await reply

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            await self.look()
            if self.load is None:  # Serve would keep these waiting, however long a new replica takes
                for opened in [opened for opened in self._open.values() if not opened.is_placed]:
                    self._abort(opened, Failed(self._down()))

    async def _relay(self, opened: _Open) -> None:
        """One more try at most, since the request may be what kills them. A batch has its own rules."""
        try:
            try:
                await self._attempt(opened)
            except EngineDown:
                if opened.has_output or opened.request.is_background or self.load is None:
                    raise
                await self._attempt(opened)
        except Exception as error:
            opened.events.put_nowait(Failed(for_users(error)))

    async def _attempt(self, opened: _Open) -> None:
        self.check_ready()
        request, keys, placement = opened.request, keys_of(opened.request), self._placement
        replica = placement.choose(request, keys, self._roster.serving)
        parcels: Any = self._generate.remote(replica, request)
        placement.enter(request, keys, replica)
        opened.is_placed = False
        try:
            async for packed in parcels:
                parcel: Parcel = pickle.loads(packed)
                opened.is_placed = True
                if isinstance(first := parcel.events[0], Accepted) and first.replica != replica:
                    placement.leave(request, replica)
                    placement.enter(request, keys, replica := first.replica)
                self._deliver(opened, parcel)
                if parcel.standing:
                    return
        except asyncio.CancelledError:
            parcels.cancel()
            raise
        except _LOST as error:
            self._roster.strike(replica)
            raise EngineDown("A replica has stopped.", retry_seconds=1) from error
        finally:
            placement.leave(request, replica)

    def _deliver(self, opened: _Open, parcel: Parcel) -> None:
        if parcel.standing:
            self._roster.hear(parcel.standing)
        for event in parcel.events:
            if isinstance(event, Failed):
                raise event.error
            opened.has_output |= not isinstance(event, Accepted)
            opened.events.put_nowait(event)

    def _abort(self, opened: _Open, failed: Failed) -> None:
        del self._open[opened.request.id]
        opened.relaying.cancel()
        opened.events.put_nowait(failed)

    def _down(self) -> EngineDown:
        if self._looking.cancelling():
            return EngineDown.for_good()
        return EngineDown("Every replica has stopped, and they are being restarted.", RETRY_SECONDS)
