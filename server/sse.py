"""Server-sent events."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import StreamingResponse

from sightserve.engines.errors import EngineError, RequestError
from sightserve.server.errors import describe

PING_SECONDS = 10.0  # proxies drop a silent connection, and a CPU may take long over a prompt


def event_stream(chunks: AsyncIterator[dict[str, Any]]) -> StreamingResponse:
    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
    return StreamingResponse(_with_pings(_events(chunks)), media_type="text/event-stream", headers=headers)


async def _events(chunks: AsyncIterator[dict[str, Any]]) -> AsyncIterator[str]:
    try:
        async for chunk in chunks:
            yield _data(chunk)
    except (RequestError, EngineError) as error:
        yield _data(describe(error).body)  # the status has gone out, but clients raise on this shape
    yield "data: [DONE]\n\n"


async def _with_pings(events: AsyncIterator[str]) -> AsyncIterator[str]:
    while True:
        coming = asyncio.ensure_future(anext(events, None))
        try:
            while not (await asyncio.wait([coming], timeout=PING_SECONDS))[0]:
                yield ": ping\n\n"
        finally:
            coming.cancel()
        if (event := coming.result()) is None:
            return
        yield event


def _data(content: dict[str, Any]) -> str:
    # Escaped to ASCII, since some clients also split lines at U+2028 and U+0085.
    return f"data: {json.dumps(content, separators=(',', ':'))}\n\n"
