"""Server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Mapping

from starlette.responses import StreamingResponse
from starlette.types import Send

from sightserve.engines.errors import for_users
from sightserve.server.errors import describe
from sightserve.server.wire import as_json

PING_SECONDS = 10.0  # proxies drop a silent connection, and a CPU may take long over a prompt


class EventStream(StreamingResponse):
    def __init__(self, chunks: AsyncIterator[Mapping[str, object]], is_named: bool = False) -> None:
        """Named events repeat their chunk's `type`, and need no mark for their end."""
        headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        super().__init__(_events(chunks, is_named), media_type="text/event-stream", headers=headers)

    async def stream_response(self, send: Send) -> None:
        async def ping() -> None:
            while True:
                await asyncio.sleep(PING_SECONDS)
                await send({"type": "http.response.body", "body": b": ping\n\n", "more_body": True})

        pinging = asyncio.create_task(ping())
        try:
            await super().stream_response(send)
        finally:
            pinging.cancel()


async def _events(chunks: AsyncIterator[Mapping[str, object]], is_named: bool) -> AsyncIterator[str]:
    try:
        async for chunk in chunks:
            yield f"event: {chunk['type']}\n{_data(chunk)}" if is_named else _data(chunk)
    except Exception as error:  # the status has gone out, but clients raise on this shape
        yield _data(describe(for_users(error)).body)
        return
    if not is_named:
        yield "data: [DONE]\n\n"


def _data(content: Mapping[str, object]) -> str:
    return f"data: {as_json(content)}\n\n"
