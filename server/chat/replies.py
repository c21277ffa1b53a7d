"""Answers as chunks, or as one reply."""

from collections.abc import AsyncIterator
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from sightserve.server.chat.wire import ChatRequest
from sightserve.server.generation.answers import Answers, Ending, Piece, Reason
from sightserve.server.generation.replies import (
    CompletionUsage,
    Heading,
    TokenLogprob,
    WithConfidence,
    confidence_of,
    heading_of,
    token_logprobs,
    usage_in_chunk,
    usage_of,
)
from sightserve.server.tools.parsing import CallPiece, whole_calls
from sightserve.server.tools.toolbox import Call
from sightserve.server.wire import JsonObject


class CalledFunction(TypedDict):
    name: str
    arguments: str


class MadeCall(TypedDict):
    id: str
    type: Literal["function"]
    function: CalledFunction


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    tool_calls: NotRequired[list[MadeCall]]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]
    refusal: None


class ChatChoice(WithConfidence):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: Reason


class ChatCompletion(Heading):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: CompletionUsage


async def whole(body: ChatRequest, answers: Answers) -> ChatCompletion:
    choices: list[ChatChoice] = [
        {
            "index": ending.choice,
            "message": _message(answer, ending.is_calling),
            "logprobs": _logprobs(body, answer),
            "finish_reason": ending.reason,
            **confidence_of(ending),
        }
        for answer, ending in await answers.by_choice()
    ]
    heading = heading_of(answers, "chatcmpl")
    return {**heading, "object": "chat.completion", "choices": choices, "usage": usage_of(answers)}


async def chunks(body: ChatRequest, answers: Answers) -> AsyncIterator[JsonObject]:
    heading = {**heading_of(answers, "chatcmpl"), "object": "chat.completion.chunk"}

    def chunk(index: int, delta: JsonObject, **rest: object) -> JsonObject:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None} | rest
        return {**heading, "choices": [choice], **usage_in_chunk(answers, body.stream_options)}

    # Clients join the deltas, so an empty string here would give a message of calls some content.
    opening = {"role": "assistant", "content": None if answers.may_be_calls else ""}
    for index in range(body.n):
        yield chunk(index, opening)
    async for event in answers.events():
        if isinstance(event, Ending):
            if answers.may_be_calls and not event.is_calling:  # text is content, even if it is empty
                yield chunk(event.choice, {"content": ""})
            yield chunk(event.choice, {}, finish_reason=event.reason, **confidence_of(event))
            continue
        deltas: list[JsonObject] = [{"content": event.text}] if event.text or not answers.may_be_calls else []
        deltas += [{"tool_calls": [_call_delta(piece)]} for piece in event.calls]
        if not (deltas or event.logprobs):
            continue
        first, *others = deltas or [{}]
        yield chunk(event.choice, first, logprobs=_logprobs(body, event))
        for delta in others:
            yield chunk(event.choice, delta)
    if body.stream_options.include_usage:
        yield {**heading, "choices": [], "usage": usage_of(answers)}


def _message(answer: Piece, is_calling: bool) -> AssistantMessage:
    message: AssistantMessage = {
        "role": "assistant",
        "content": None if is_calling and not answer.text else answer.text,
        "refusal": None,
    }
    if calls := whole_calls(answer.calls):
        message["tool_calls"] = list(map(_call, calls))
    return message


def _call(call: Call) -> MadeCall:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _call_delta(piece: CallPiece) -> JsonObject:
    if piece.id:
        return {"index": piece.number, **_call(Call(piece.id, piece.name, ""))}
    return {"index": piece.number, "function": {"arguments": piece.arguments}}


def _logprobs(body: ChatRequest, piece: Piece) -> ChatLogprobs | None:
    return {"content": token_logprobs(piece.logprobs), "refusal": None} if body.logprobs else None
