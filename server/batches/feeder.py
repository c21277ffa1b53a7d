"""Gives the engine enough lines to stay full, and no more than memory should hold."""

import asyncio
import sys
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from sightserve.engines.cores import usable_cores
from sightserve.engines.errors import EngineDown, EngineError, RequestError, for_users
from sightserve.server.admission import Admission, Ticket
from sightserve.server.batches.lines import Line, Result, answered, failed
from sightserve.server.batches.wire import LineRequest
from sightserve.server.endpoints import Body, Endpoint
from sightserve.server.errors import StorageError
from sightserve.server.exchange import Exchange
from sightserve.server.room import PIXEL_BYTES_PER_TOKEN, Place, Room
from sightserve.server.service import Service
from sightserve.server.validation import parse

SPARE_LINES = 8  # wait in the engine, so that a slot is never free for long
MAX_HELD_BYTES = 256 << 20  # for each replica
COPIES_OF_MEDIA = 3  # as text, as bytes, and in the engine
# A line that the engine has died under this often runs alone, and one that it has died under alone fails.
DEATHS_TO_SUSPECT, LONE_DEATHS_TO_BLAME = 2, 3
MOST_DEATHS = 30  # since live requests may always be beside it
LOOK_SECONDS = 0.25


class Source(NamedTuple):
    endpoint: Endpoint[Any]
    path: Path
    owner: str


class Feeder:
    """Shared by all batches, which take turns."""

    def __init__(self, service: Service, admission: Admission) -> None:
        self.max_lines = service.engine.info.max_sequences + SPARE_LINES
        self._service, self._admission = service, admission
        self._lines = asyncio.Semaphore(self.max_lines)
        engine, own_turns = service.engine, max(2, usable_cores() // 2)  # leaves threads for live requests
        # A line's turn lasts until an engine has accepted it, so each further replica adds one.
        self._starting = Room(lambda: own_turns + max(engine.num_replicas - 1, 0))
        self._memory = Room(lambda: MAX_HELD_BYTES * max(engine.num_replicas, 1))

    async def answer(self, source: Source, line: Line) -> Result:
        """Raises for a fault of the disk's, so that the line is left for later."""
        deaths = lone_deaths = 0
        while True:
            exchange = Exchange(Ticket(self._admission, is_background=True), source.owner)
            try:
                async with self._lines:
                    with closing(exchange):
                        return await self._attempt(source, line, exchange, deaths >= DEATHS_TO_SUSPECT)
            except EngineDown as down:
                deaths, lone_deaths = deaths + 1, lone_deaths + down.was_alone
                if lone_deaths == LONE_DEATHS_TO_BLAME or deaths == MOST_DEATHS:
                    return failed(line, EngineError("It stops the engine each time."), exchange.id)
            except StorageError:
                raise
            except Exception as error:
                return failed(line, for_users(error), exchange.id)

    async def _attempt(self, source: Source, line: Line, exchange: Exchange, is_suspect: bool) -> Result:
        turn, place = Place(1), Place(sys.maxsize if is_suspect else COPIES_OF_MEDIA * line.length)
        exchange.at_end.callback(self._starting.leave, turn)
        exchange.at_end.callback(self._memory.leave, place)
        await self._starting.enter(turn)
        await self._memory.enter(place)
        while self._service.engine.load is None:
            await asyncio.sleep(LOOK_SECONDS)
        body = await asyncio.to_thread(_body, source.endpoint, source.path, line)
        answers = await self._service.start(source.endpoint, body, exchange)
        size = COPIES_OF_MEDIA * answers.media_bytes + PIXEL_BYTES_PER_TOKEN * answers.usage.image_tokens
        self._memory.resize(place, max(size, place.size))
        self._starting.leave(turn)
        return answered(line, answers.id, await source.endpoint.whole(body, answers), answers.usage)


def _body(endpoint: Endpoint[Body], path: Path, line: Line) -> Body:
    request = parse(LineRequest, line.read(path))
    if request.url not in (None, endpoint.path):
        raise RequestError(f"'url' must be the batch's endpoint, {endpoint.path}.", "url", "mismatched_url")
    return parse(endpoint.body, request.body)
