"""Takes a request's events from the engine as they come, however slowly its caller reads."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack
from dataclasses import replace

from sightserve.engines.contract import Accepted, Delta, Engine, Failed, Finished, Request
from sightserve.engines.errors import RequestError, cancelled
from sightserve.server.exchange import Exchange
from sightserve.server.generation.usage import Meter
from sightserve.server.metrics import Metrics

MAX_UNREAD = 50_000  # pieces of text and log probabilities in a stream, some 10 MB
MAX_WHOLE_LOGPROBS = 500_000

Progress = Delta | Finished


class Reception:
    def __init__(self, engine: Engine, exchange: Exchange, metrics: Metrics, is_stream: bool) -> None:
        self.meter = Meter(metrics, exchange)
        self.at_end = ExitStack()  # closed when the engine is done, which may be long before the caller is
        self._engine, self._exchange, self._is_stream = engine, exchange, is_stream
        self._backlog = asyncio.Queue[Progress | Exception]()
        self._num_submitted = self._num_held = 0
        self._num_unfinished: int | None = None
        exchange.at_end.callback(self._fail, cancelled())

    async def ask(self, request: Request) -> list[Delta]:
        """For a question of our own, whose answer the caller does not get."""
        return [event async for event in self._submit(request) if isinstance(event, Delta)]

    async def start(self, requests: list[Request]) -> dict[int, Accepted]:
        """Returns each verdict by its first choice. One at a time, so that many prompts hold up no one."""
        verdicts = {}
        self._num_unfinished, first = sum(request.num_choices for request in requests), 0
        for request in requests:
            events = self._submit(request)
            accepted = await anext(events)
            assert isinstance(accepted, Accepted)
            self.meter.count_prompt(accepted, first)
            self.at_end.callback(asyncio.create_task(self._receive(events, first)).cancel)
            verdicts[first], first = accepted, first + request.num_choices
        return verdicts

    async def next(self) -> Progress:
        """Choices are numbered through all the requests."""
        if isinstance(event := await self._backlog.get(), Exception):
            raise event
        if self._is_stream:
            self._num_held -= 1 + _num_logprobs(event)
        return event

    async def _submit(self, request: Request) -> AsyncIterator[Accepted | Progress]:
        exchange, self._num_submitted = self._exchange, self._num_submitted + 1
        if exchange.error:
            raise exchange.error
        request_id = f"{exchange.id}-{self._num_submitted}"
        self.at_end.callback(self._engine.cancel, request_id)
        is_background = exchange.ticket.is_background
        request = replace(request, id=request_id, group=exchange.id, is_background=is_background)
        async for event in self._engine.generate(request):
            if isinstance(event, Failed):
                raise exchange.error or event.error  # the first prompt to fail cancels the others
            if isinstance(event, Accepted) and event.replica:
                exchange.notes["replica"] = event.replica
            yield event

    async def _receive(self, events: AsyncIterator[Accepted | Progress], first: int) -> None:
        try:
            async for event in events:
                if not isinstance(event, Accepted):
                    self._keep(replace(event, choice=first + event.choice) if first else event)
        except Exception as error:
            self._fail(error)

    def _keep(self, event: Progress) -> None:
        self._num_held += self._is_stream + _num_logprobs(event)
        if self._num_held > (MAX_UNREAD if self._is_stream else MAX_WHOLE_LOGPROBS):
            raise self._too_much_held()
        self.meter.count(event)
        self._backlog.put_nowait(event)
        if isinstance(event, Finished) and self._num_unfinished:
            self._exchange.ticket.finish_answer()
            self._num_unfinished -= 1
            if not self._num_unfinished:
                self._end()

    def _too_much_held(self) -> RequestError:
        if self._is_stream:
            return RequestError("The stream was read too slowly, and has been stopped.", code="slow_reader")
        message = (
            f"A reply holds {MAX_WHOLE_LOGPROBS:,} log probabilities at most. Stream it, or ask for fewer."
        )
        return RequestError(message, "top_logprobs", "reply_too_large")

    def _fail(self, error: Exception) -> None:
        if self._num_unfinished != 0:
            self._exchange.error = self._exchange.error or error
            self._backlog.put_nowait(error)
            self._end()

    def _end(self) -> None:
        self._num_unfinished = 0
        self.meter.note_totals()
        self._exchange.ticket.drop_answers()
        self.at_end.close()


def _num_logprobs(event: Progress) -> int:
    return sum(1 + len(entry.best) for entry in event.logprobs) if isinstance(event, Delta) else 0
