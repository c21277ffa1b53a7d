"""Takes a request's body to the engine, whether it came over HTTP or from a batch."""

import asyncio

from sightserve.engines.contract import Engine
from sightserve.engines.errors import RequestError
from sightserve.server.endpoints import Body, Endpoint
from sightserve.server.errors import blaming
from sightserve.server.generation.answers import Answers
from sightserve.server.generation.jobs import Brief, Job, Planner, Question
from sightserve.server.generation.media import MediaLoader
from sightserve.server.generation.prompting import PromptWriter


class Service:
    def __init__(self, engine: Engine, model_names: list[str], media: MediaLoader) -> None:
        """The first name is the model's id; the others are aliases."""
        self.engine, self.model = engine, model_names[0]
        self._model_names = model_names
        self._media = media
        self._writer = PromptWriter(engine.info)

    def check_model(self, name: str | None) -> None:
        if name and name not in self._model_names:
            message = f"The model '{name[:200]}' does not exist. This server runs '{self.model}'."
            raise RequestError(message, "model", "model_not_found")

    async def start(self, endpoint: Endpoint[Body], body: Body, answers: Answers) -> None:
        self.check_model(body.model)
        with blaming(endpoint.field_names):
            task = await asyncio.to_thread(endpoint.translate, body)
            await answers.start(await self._plan(task) if isinstance(task, Brief) else task)

    async def _plan(self, brief: Brief) -> Job | Question:
        media = await self._media.load(brief.conversation.messages, brief.blank.cache_scope)
        return await asyncio.to_thread(lambda: Planner(brief, media, self._writer).plan())
