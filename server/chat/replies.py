"""An engine's events as chunks, or folded into one reply."""

import time
from collections.abc import AsyncIterator

from sightserve.engines.contract import (
    Accepted,
    Delta,
    Event,
    Failed,
    Finished,
    Logprob,
    Request,
    TokenLogprobs,
)
from sightserve.server.chat.wire import JsonObject

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Reply:
    def __init__(
        self, request: Request, accepted: Accepted, events: AsyncIterator[Event], model: str, fingerprint: str
    ) -> None:
        self._request = request
        self._accepted = accepted
        self._events = events
        self._finished: dict[int, Finished] = {}
        self._heading = {
            "id": f"chatcmpl-{request.id}",
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": fingerprint,
        }

    async def whole(self) -> JsonObject:
        deltas: list[list[Delta]] = [[] for _ in range(self._request.num_choices)]
        async for event in self._progress():
            if isinstance(event, Delta):
                deltas[event.choice].append(event)
        choices = [
            {
                "index": index,
                "message": {"role": "assistant", "content": "".join(d.text for d in own), "refusal": None},
                "logprobs": self._logprobs([entry for delta in own for entry in delta.logprobs]),
                "finish_reason": self._finished[index].reason,
            }
            for index, own in enumerate(deltas)
        ]
        return self._heading | {"object": "chat.completion", "choices": choices, "usage": self._usage()}

    async def chunks(self, include_usage: bool) -> AsyncIterator[JsonObject]:
        heading = (
            self._heading | {"object": "chat.completion.chunk"} | ({"usage": None} if include_usage else {})
        )

        def chunk(index: int, delta: JsonObject, **rest: object) -> JsonObject:
            return heading | {
                "choices": [{"index": index, "delta": delta, "logprobs": None, "finish_reason": None} | rest]
            }

        for index in range(self._request.num_choices):
            yield chunk(index, {"role": "assistant", "content": ""})
        async for event in self._progress():
            if isinstance(event, Delta):
                yield chunk(event.choice, {"content": event.text}, logprobs=self._logprobs(event.logprobs))
            else:
                yield chunk(event.choice, {}, finish_reason=event.reason)
        if include_usage:
            yield heading | {"choices": [], "usage": self._usage()}

    async def _progress(self) -> AsyncIterator[Delta | Finished]:
        async for event in self._events:
            if isinstance(event, Failed):
                raise event.error
            if isinstance(event, Finished):
                self._finished[event.choice] = event
            if not isinstance(event, Accepted):
                yield event

    def _usage(self) -> JsonObject:
        prompt_tokens, image_tokens = self._accepted.prompt_tokens, self._accepted.image_tokens
        completion_tokens = sum(finished.completion_tokens for finished in self._finished.values())
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {
                "cached_tokens": self._finished[0].cached_tokens,  # the other choices copy from the first
                "image_tokens": image_tokens,
                "text_tokens": prompt_tokens - image_tokens,
            },
        }

    def _logprobs(self, entries: list[TokenLogprobs]) -> JsonObject | None:
        if self._request.top_logprobs is None:
            return None
        content = [_logprob(chosen) | {"top_logprobs": list(map(_logprob, best))} for chosen, best in entries]
        return {"content": content, "refusal": None}


def _logprob(entry: Logprob) -> JsonObject:
    return {
        "token": entry.token.decode(errors="backslashreplace"),
        "logprob": max(entry.value, LOWEST_LOGPROB),
        "bytes": list(entry.token),
    }
