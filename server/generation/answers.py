"""Carries out a job, and gives its answers in the terms that all three APIs translate from."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from sightserve.engines.contract import (
    Accepted,
    Delta,
    Engine,
    Event,
    Failed,
    Finished,
    Request,
    TokenLogprobs,
)
from sightserve.engines.errors import RequestError
from sightserve.engines.prompt import Prompt
from sightserve.server.generation.confidence import Confidence, confidence_in, confidence_in_calls
from sightserve.server.generation.jobs import Job, Question
from sightserve.server.tools.calls import CallPiece, CallReader

Reason = Literal["stop", "length", "tool_calls"]


class Piece(NamedTuple):
    choice: int
    text: str
    calls: list[CallPiece]
    logprobs: list[TokenLogprobs]


class Ending(NamedTuple):
    choice: int
    reason: Reason
    confidence: Confidence | None


@dataclass
class Usage:
    """So far."""

    prompt_tokens: int = 0
    image_tokens: int = 0
    cached_by_prompt: dict[int, int] = field(default_factory=dict)
    completion_by_choice: dict[int, int] = field(default_factory=dict)

    @property
    def cached_tokens(self) -> int:
        return sum(self.cached_by_prompt.values())

    @property
    def completion_tokens(self) -> int:
        return sum(self.completion_by_choice.values())


class Answers:
    def __init__(self, engine: Engine, request_id: str, model: str, is_background: bool = False) -> None:
        self.id, self.model, self.fingerprint = request_id, model, engine.info.fingerprint
        self.created = int(time.time())
        self.usage = Usage()
        self._engine, self._is_background = engine, is_background
        self._submitted: list[str] = []
        self._job: Job
        self._streams: list[AsyncIterator[Event]] = []

    async def start(self, task: Job | Question) -> None:
        """Returns once the engine has checked everything, so that no status need go out before."""
        if isinstance(task, Question):
            task = await asyncio.to_thread(task.job_after, await self._answer_to(task))
        self._job, self._streams = task, [self._submit(request) for request in task.requests]
        for events in self._streams:
            verdict = await anext(events)
            if isinstance(verdict, Failed):
                raise verdict.error
            assert isinstance(verdict, Accepted)
            self.usage.prompt_tokens += verdict.prompt_tokens
            self.usage.image_tokens += verdict.image_tokens

    @property
    def are_calls(self) -> bool:
        return self._job.call_format is not None

    @property
    def media_bytes(self) -> int:
        prompts = [request.prompt for request in self._job.requests]
        return sum(
            len(blob) for prompt in prompts if isinstance(prompt, Prompt) for blob in prompt.blobs.values()
        )

    def cancel(self) -> None:
        for request_id in self._submitted:
            self._engine.cancel(request_id)

    async def events(self) -> AsyncIterator[Piece | Ending]:
        job = self._job
        for number, (request, events) in enumerate(zip(job.requests, self._streams, strict=True)):
            first = number * request.num_choices
            readers = [_Reader(job, request, first + index) for index in range(request.num_choices)]
            async for event in _progress(events):
                self.usage.completion_by_choice[first + event.choice] = event.completion_tokens
                if not event.choice:  # the other choices copy from the first
                    self.usage.cached_by_prompt[number] = event.cached_tokens
                reader = readers[event.choice]
                yield reader.piece(event) if isinstance(event, Delta) else reader.ending(event)

    async def by_choice(self) -> list[tuple[Piece, Ending]]:
        """The same events, with each choice's pieces joined."""
        pieces: dict[int, list[Piece]] = {}
        endings: list[Ending] = []
        async for event in self.events():
            if isinstance(event, Piece):
                pieces.setdefault(event.choice, []).append(event)
            else:
                endings.append(event)
        return [(_joined(end.choice, pieces.get(end.choice, [])), end) for end in sorted(endings)]

    async def _answer_to(self, question: Question) -> list[TokenLogprobs]:
        try:
            events = [event async for event in _progress(self._submit(question.request))]
        except RequestError as error:
            if error.code == "context_length_exceeded":
                error.args = (f"{error} The text includes the list of tools.",)
            raise
        return [token for event in events if isinstance(event, Delta) for token in event.logprobs]

    def _submit(self, request: Request) -> AsyncIterator[Event]:
        self._submitted.append(request_id := f"{self.id}-{len(self._submitted)}")
        return self._engine.generate(replace(request, id=request_id, is_background=self._is_background))


class _Reader:
    """Follows one choice."""

    def __init__(self, job: Job, request: Request, choice: int) -> None:
        self._call_format = job.call_format
        self._calls = job.call_format and CallReader(job.call_format)
        self._request = request
        self._choice = choice
        self._texts: list[str] = []

    def piece(self, delta: Delta) -> Piece:
        self._texts.append(delta.text)
        if self._calls:
            return Piece(self._choice, "", self._calls.read(delta.text), delta.logprobs)
        return Piece(self._choice, delta.text, [], delta.logprobs)

    def ending(self, finished: Finished) -> Ending:
        reason: Reason = "tool_calls" if self._calls and finished.reason == "stop" else finished.reason
        return Ending(self._choice, reason, self._confidence(finished) if self._request.wants_odds else None)

    def _confidence(self, finished: Finished) -> Confidence:
        text, constraint = "".join(self._texts).encode(), self._request.constraint
        if self._call_format:
            return confidence_in_calls(text, finished.odds, self._call_format.is_parallel)
        if constraint and constraint.kind == "json":
            return confidence_in(text, finished.odds, is_whole=finished.reason == "stop")
        return {}


async def _progress(events: AsyncIterator[Event]) -> AsyncIterator[Delta | Finished]:
    async for event in events:
        if isinstance(event, Failed):
            raise event.error
        if not isinstance(event, Accepted):
            yield event


def _joined(choice: int, pieces: list[Piece]) -> Piece:
    calls = [call for piece in pieces for call in piece.calls]
    logprobs = [entry for piece in pieces for entry in piece.logprobs]
    return Piece(choice, "".join(piece.text for piece in pieces), calls, logprobs)
