"""Takes a request's body to the engine, whether it came over HTTP or from a batch."""

import asyncio
import hashlib

from sightserve.engines.contract import Engine
from sightserve.engines.errors import RequestError, too_long
from sightserve.server.endpoints import Body, Endpoint
from sightserve.server.errors import blaming
from sightserve.server.exchange import Exchange
from sightserve.server.generation.answers import Answers
from sightserve.server.generation.jobs import Brief, Job, Planner
from sightserve.server.generation.media import MediaLoader
from sightserve.server.generation.prompting import PromptWriter
from sightserve.server.generation.reception import Reception
from sightserve.server.metrics import Metrics
from sightserve.server.room import PIXEL_BYTES_PER_TOKEN, Place, Room

# A longer text is refused without being tokenised. Prose has four or five.
CHARACTERS_PER_TOKEN, LEAST_CHARACTERS = 32, 100_000
TILE_BYTES = 1 << 30  # that each replica holds for open requests
GUESSED_PICTURE_BYTES = 12 << 20  # until the engine has counted


class Service:
    def __init__(self, engine: Engine, model_names: list[str], media: MediaLoader, metrics: Metrics) -> None:
        """The first name is the model's id; the others are aliases."""
        self.engine, self.model, self.metrics = engine, model_names[0], metrics
        self._model_names = model_names
        self._media = media
        self._writer = PromptWriter(engine.info)
        self._tiles = Room(lambda: TILE_BYTES * max(engine.num_replicas, 1))

    def check_model(self, name: str | None) -> None:
        if name and name not in self._model_names:
            message = f"The model '{name[:200]}' does not exist. This server runs '{self.model}'."
            raise RequestError(message, "model", "model_not_found")

    async def start(self, endpoint: Endpoint[Body], body: Body, exchange: Exchange) -> Answers:
        """Returns once the engine has checked everything, so that no status need go out before."""
        self.check_model(body.model)
        with blaming(endpoint.field_names):
            task = await asyncio.to_thread(self._translate, endpoint, body, exchange.owner)
            self.engine.check_ready()
            exchange.ticket.take(answers=task.num_answers)
            is_stream = body.stream and not exchange.ticket.is_background
            reception = Reception(self.engine, exchange, self.metrics, is_stream)
            answers = Answers(reception, exchange.id, self.model, self.engine.info.fingerprint)
            if isinstance(task, Job):
                await answers.start(task)
            else:
                await self._start_with_media(task, answers, reception, exchange)
        return answers

    def _translate(self, endpoint: Endpoint[Body], body: Body, owner: str) -> Brief | Job:
        scope = hashlib.sha256(f"{owner}:{body.cache_salt}".encode()).hexdigest()
        task = endpoint.translate(body.model_copy(update={"cache_salt": scope}))
        context = self.engine.info.context_length
        if task.text_length > (most := max(CHARACTERS_PER_TOKEN * context, LEAST_CHARACTERS)):
            reason = f"The text has {task.text_length:,} characters, and {most:,} at most are read."
            raise too_long(context, reason, "prompt" if isinstance(task, Job) else "messages")
        return task

    async def _start_with_media(
        self, brief: Brief, answers: Answers, reception: Reception, exchange: Exchange
    ) -> None:
        media = await self._media.load(brief.conversation.messages, brief.blank.cache_scope, exchange)
        guess = min(GUESSED_PICTURE_BYTES * sum(map(len, media.values())), TILE_BYTES // 8)
        place = Place(guess, (brief.blank.priority,))
        if media and not exchange.ticket.is_background:  # a batch has its own room, and may sleep in it
            reception.at_end.callback(self._tiles.leave, place)
            await self._tiles.enter(place)
        await answers.start(await asyncio.to_thread(lambda: Planner(brief, media, self._writer).plan()))
        size = PIXEL_BYTES_PER_TOKEN * answers.usage.image_tokens
        self._tiles.resize(place, min(size, TILE_BYTES // 2))  # no one request shuts the others out
