"""An answer as the events that build a response, or as the response that they build."""

from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Any

from sightserve.engines.contract import TokenLogprobs
from sightserve.engines.errors import EngineError, RequestError
from sightserve.server.generation.answers import Answers, Ending, Piece
from sightserve.server.generation.replies import token_logprobs
from sightserve.server.responses.objects import (
    ItemStatus,
    OutputCall,
    OutputMessage,
    OutputText,
    Response,
    empty_response,
    response_usage,
)
from sightserve.server.responses.wire import ResponseRequest
from sightserve.server.tools.parsing import CallPiece
from sightserve.server.wire import JsonObject


async def whole(body: ResponseRequest, answers: Answers) -> Response:
    builder = _Builder(body, answers)
    async for event in answers.events():
        list(builder.take(event))
    return builder.response


async def chunks(body: ResponseRequest, answers: Answers) -> AsyncIterator[JsonObject]:
    """Each must be written out before the next is drawn, since they share the growing response."""
    builder = _Builder(body, answers)
    for kind in ("created", "in_progress"):
        yield builder.event(kind, response=builder.response)
    try:
        async for event in answers.events():
            for chunk in builder.take(event):
                yield chunk
    except (RequestError, EngineError) as error:
        yield builder.failure(error)
        raise


class _Builder:
    def __init__(self, body: ResponseRequest, answers: Answers) -> None:
        self.response = empty_response(body, answers)
        self._answers = answers
        self._items = self.response["output"]
        self._numbers = count()
        self._logprobs: list[TokenLogprobs] = []  # that wait for their text

    def event(self, kind: str, **fields: Any) -> JsonObject:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def take(self, event: Piece | Ending) -> Iterator[JsonObject]:
        if isinstance(event, Ending):
            yield from self._end(event)
            return
        self._logprobs += event.logprobs
        if event.text or not self._answers.may_be_calls:
            yield from self._add_text(event.text)
        for piece in event.calls:
            yield from self._add_to_call(piece)

    def failure(self, error: RequestError | EngineError) -> JsonObject:
        code = "invalid_prompt" if isinstance(error, RequestError) else "server_error"
        self.response["status"], self.response["error"] = "failed", {"code": code, "message": str(error)}
        return self.event("failed", response=self.response)

    def _add_text(self, text: str) -> Iterator[JsonObject]:
        yield from self._open_message()
        (item,) = self._items
        assert item["type"] == "message"
        part, logprobs = item["content"][0], token_logprobs(self._logprobs)
        self._logprobs = []
        part["text"] += text
        part["logprobs"] += logprobs
        yield self._within_item("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def _open_message(self) -> Iterator[JsonObject]:
        if self._items:
            return
        message = OutputMessage(
            type="message", id=f"msg_{self._answers.id}", status="in_progress", role="assistant", content=[]
        )
        yield self._open(message)
        message["content"].append(
            part := OutputText(type="output_text", text="", annotations=[], logprobs=[])
        )
        yield self._within_item("content_part.added", content_index=0, part=part)

    def _add_to_call(self, piece: CallPiece) -> Iterator[JsonObject]:
        if piece.id:
            yield from self._close("completed")
            item_id = f"fc_{self._answers.id}{piece.number}"
            yield self._open(
                OutputCall(
                    type="function_call",
                    id=item_id,
                    status="in_progress",
                    call_id=piece.id,
                    name=piece.name,
                    arguments="",
                )
            )
        elif (item := self._items[-1])["type"] == "function_call":
            item["arguments"] += piece.arguments
            yield self._within_item("function_call_arguments.delta", delta=piece.arguments)

    def _end(self, ending: Ending) -> Iterator[JsonObject]:
        status: ItemStatus = "incomplete" if ending.reason == "length" else "completed"
        yield from self._open_message()  # an empty answer is still a message
        yield from self._close(status)
        self.response["status"], self.response["usage"] = status, response_usage(self._answers)
        if ending.confidence is not None:
            self.response["field_confidence"] = ending.confidence
        if status == "incomplete":
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield self.event(status, response=self.response)

    def _open(self, item: OutputMessage | OutputCall) -> JsonObject:
        self._items.append(item)
        return self.event("output_item.added", output_index=len(self._items) - 1, item=item)

    def _close(self, status: ItemStatus) -> Iterator[JsonObject]:
        if not self._items:
            return
        item = self._items[-1]
        item["status"] = status
        if item["type"] == "message":
            (part,) = item["content"]
            yield self._within_item(
                "output_text.done", content_index=0, text=part["text"], logprobs=part["logprobs"]
            )
            yield self._within_item("content_part.done", content_index=0, part=part)
        else:
            yield self._within_item(
                "function_call_arguments.done", name=item["name"], arguments=item["arguments"]
            )
        yield self.event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _within_item(self, kind: str, **fields: Any) -> JsonObject:
        return self.event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)
