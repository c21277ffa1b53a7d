"""Carries out a job, and gives its answers in the terms that all three APIs translate from."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, nullcontext
from typing import Literal, NamedTuple

from sightserve.engines.contract import (
    Delta,
    Finished,
    Request,
    TokenLogprobs,
)
from sightserve.engines.errors import RequestError
from sightserve.engines.prompt import Prompt
from sightserve.server.generation.confidence import Confidence, confidence_in, confidence_in_calls
from sightserve.server.generation.jobs import Job, Question
from sightserve.server.generation.reception import Reception
from sightserve.server.generation.usage import Usage
from sightserve.server.tools.parsing import CallPiece, CallReader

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
    is_calling: bool  # even if it was cut before the first name


class Answers:
    def __init__(self, reception: Reception, request_id: str, model: str, fingerprint: str) -> None:
        self.id, self.model, self.fingerprint = request_id, model, fingerprint
        self.created = int(time.time())
        self.usage = Usage()
        self._reception = reception
        self._job: Job

    async def start(self, task: Job | Question) -> None:
        if isinstance(task, Question):
            task = await asyncio.to_thread(task.job_after, await self._answer_to(task))
        self._job = task
        with _counting_tools() if self.may_be_calls else nullcontext():
            verdicts = await self._reception.start(task.requests)
        for first_choice, accepted in verdicts.items():
            self.usage.add_prompt(accepted, first_choice)

    @property
    def may_be_calls(self) -> bool:
        return self._job.call_format is not None

    @property
    def media_bytes(self) -> int:
        prompts = [request.prompt for request in self._job.requests]
        return sum(
            len(blob) for prompt in prompts if isinstance(prompt, Prompt) for blob in prompt.blobs.values()
        )

    async def events(self) -> AsyncIterator[Piece | Ending]:
        requests = [request for request in self._job.requests for _ in range(request.num_choices)]
        readers = {choice: _Reader(self._job, request, choice) for choice, request in enumerate(requests)}
        while readers:
            self.usage.add(event := await self._reception.next())
            if isinstance(event, Delta):
                yield readers[event.choice].piece(event)
            else:
                for last in readers.pop(event.choice).end(event):
                    yield last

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
        with _counting_tools():
            deltas = await self._reception.ask(question.request)
        return [token for delta in deltas for token in delta.logprobs]


@contextmanager
def _counting_tools() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if error.code == "context_length_exceeded":
            error.args = (f"{error} The text includes the list of tools.",)
        raise


class _Reader:
    """Follows one choice."""

    def __init__(self, job: Job, request: Request, choice: int) -> None:
        self._job = job
        self._calls = CallReader(job.call_format) if job.call_format else None
        self._request = request
        self._choice = choice
        self._texts: list[str] = []

    def piece(self, delta: Delta) -> Piece:
        self._texts.append(delta.text)
        if not self._calls:
            return Piece(self._choice, delta.text, [], delta.logprobs)
        text, calls = self._calls.read(delta.text)
        return Piece(self._choice, text, calls, delta.logprobs)

    def end(self, finished: Finished) -> Iterator[Piece | Ending]:
        if self._calls and (text := self._calls.flush(is_cut=finished.reason == "length")):
            yield Piece(self._choice, text, [], [])
        is_calling = self._calls is not None and self._calls.is_calling
        reason: Reason = "tool_calls" if is_calling and finished.reason == "stop" else finished.reason
        confidence = self._confidence(finished) if self._request.wants_odds else None
        yield Ending(self._choice, reason, confidence, is_calling)

    def _confidence(self, finished: Finished) -> Confidence:
        text, call_format = "".join(self._texts).encode(), self._job.call_format
        if call_format and self._calls and self._calls.is_calling:
            return confidence_in_calls(text, finished.odds, self._calls.spans, call_format.is_parallel)
        constraint = self._job.text_schema or self._request.constraint
        if constraint and constraint.kind == "json":
            return confidence_in(text, finished.odds, is_whole=finished.reason == "stop")
        return {}


def _joined(choice: int, pieces: list[Piece]) -> Piece:
    calls = [call for piece in pieces for call in piece.calls]
    logprobs = [entry for piece in pieces for entry in piece.logprobs]
    return Piece(choice, "".join(piece.text for piece in pieces), calls, logprobs)
