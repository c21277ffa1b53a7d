"""Answers as chunks, or as one reply. Both have the same shape."""

import codecs
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Literal

from typing_extensions import TypedDict

from sightserve.server.completions.wire import CompletionRequest
from sightserve.server.generation.answers import Answers, Ending, Piece, Reason
from sightserve.server.generation.replies import (
    Heading,
    WithConfidence,
    WithUsage,
    confidence_of,
    heading_of,
    token_logprobs,
    usage_in_chunk,
    usage_of,
)


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class CompletionChoice(WithConfidence):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Reason | None


class Completion(Heading, WithUsage):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


async def whole(body: CompletionRequest, answers: Answers) -> Completion:
    choices = [_Writer(body).choice(answer, ending) for answer, ending in await answers.by_choice()]
    return _completion(answers, choices, {"usage": usage_of(answers)})


async def chunks(body: CompletionRequest, answers: Answers) -> AsyncIterator[Completion]:
    writers = defaultdict[int, _Writer](lambda: _Writer(body))
    async for event in answers.events():
        piece, ending = (
            (event, None) if isinstance(event, Piece) else (Piece(event.choice, "", [], []), event)
        )
        choice = writers[event.choice].choice(piece, ending)
        yield _completion(answers, [choice], usage_in_chunk(answers, body.stream_options))
    if body.stream_options.include_usage:
        yield _completion(answers, [], {"usage": usage_of(answers)})


def _completion(answers: Answers, choices: list[CompletionChoice], usage: WithUsage) -> Completion:
    return {**heading_of(answers, "cmpl"), "object": "text_completion", "choices": choices, **usage}


class _Writer:
    """Follows one choice, to know where in its text each token starts."""

    def __init__(self, body: CompletionRequest) -> None:
        self._wants_logprobs = body.logprobs is not None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def choice(self, piece: Piece, ending: Ending | None) -> CompletionChoice:
        return {
            "index": piece.choice,
            "text": piece.text,
            "logprobs": self._logprobs(piece) if self._wants_logprobs else None,
            "finish_reason": ending.reason if ending else None,
            **(confidence_of(ending) if ending else WithConfidence()),
        }

    def _logprobs(self, piece: Piece) -> CompletionLogprobs:
        entries, offsets = token_logprobs(piece.logprobs), []
        for entry in piece.logprobs:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(entry.shown))
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {e["token"]: e["logprob"] for e in [*entry["top_logprobs"], entry]} for entry in entries
            ],
            "text_offset": offsets,
        }
