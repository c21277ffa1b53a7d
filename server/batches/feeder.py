"""Gives the engine enough lines to stay full, and no more than memory should hold."""

import asyncio
import logging
import secrets
from pathlib import Path

from sightserve.engines.errors import EngineError, RequestError
from sightserve.server.batches.lines import Line, Result, answered, failed
from sightserve.server.batches.wire import LineRequest
from sightserve.server.documents.drawing import NUM_CORES
from sightserve.server.endpoints import Body, Endpoint
from sightserve.server.errors import StorageError
from sightserve.server.generation.answers import Answers
from sightserve.server.service import Service
from sightserve.server.validation import parse

SPARE_LINES = 8  # wait in the engine, so that a slot is never free for long
MAX_HELD_BYTES = 256 << 20
PIXEL_BYTES_PER_TOKEN = 12_288  # in SmolVLM's tiles, which are the largest for their tokens
COPIES_OF_MEDIA = 3  # as text, as bytes, and in the engine

log = logging.getLogger(__name__)


class Feeder:
    """Shared by all batches, which take turns."""

    def __init__(self, service: Service, max_sequences: int) -> None:
        self.max_lines = max_sequences + SPARE_LINES
        self._service = service
        self._starting = asyncio.Semaphore(max(2, NUM_CORES // 2))  # leaves threads free for live requests
        self._held: dict[Answers, int] = {}  # bytes
        self._released = asyncio.Event()

    async def answer(self, endpoint: Endpoint[Body], path: Path, line: Line) -> Result:
        """Raises for a fault that is not the line's, so that the line is left for later."""
        service = self._service
        answers = Answers(service.engine, secrets.token_hex(16), service.model, is_background=True)
        try:
            async with self._starting:
                while len(self._held) >= self.max_lines or sum(self._held.values()) >= MAX_HELD_BYTES:
                    self._released.clear()
                    await self._released.wait()
                self._held[answers] = 0
                body = await asyncio.to_thread(_body, endpoint, path, line)
                await service.start(endpoint, body, answers)
                pixel_bytes = PIXEL_BYTES_PER_TOKEN * answers.usage.image_tokens
                self._held[answers] = COPIES_OF_MEDIA * answers.media_bytes + pixel_bytes
            return answered(line, answers.id, await endpoint.whole(body, answers), answers.usage)
        except Exception as error:
            if isinstance(error, StorageError) or service.engine.load is None:
                raise
            if not isinstance(error, RequestError | EngineError):
                log.exception("A batch's line failed")
            return failed(line, error, answers.id)
        finally:
            answers.cancel()
            self._held.pop(answers, None)
            self._released.set()


def _body(endpoint: Endpoint[Body], path: Path, line: Line) -> Body:
    request = parse(LineRequest, line.read(path))
    if request.url not in (None, endpoint.path):
        raise RequestError(f"'url' must be the batch's endpoint, {endpoint.path}.", "url", "mismatched_url")
    return parse(endpoint.body, request.body)
