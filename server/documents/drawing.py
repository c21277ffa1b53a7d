"""The server's handle on the drawing processes, which start when they are first needed."""

import asyncio
import hashlib
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

from sightserve.engines.cores import usable_cores
from sightserve.engines.errors import RequestError
from sightserve.engines.prompt import Detail
from sightserve.engines.recent import Recent
from sightserve.engines.sandbox import Died, Sandbox
from sightserve.server.documents.kinds import Kind
from sightserve.server.documents.orders import (
    SECONDS_PER_PAGE,
    SECONDS_PER_VIDEO,
    Order,
    Pages,
    Task,
    carry_out,
)

MAX_PROCESSES = usable_cores() + 2  # some to spare, for while others hang
CACHE_BYTES = 64 << 20


class Document(NamedTuple):
    kind: Kind
    data: bytes
    detail: Detail
    key: Hashable

    @classmethod
    def of(cls, kind: Kind, data: bytes, detail: Detail, cache_scope: str) -> "Document":
        return cls(kind, data, detail, (cache_scope, kind, detail, hashlib.sha256(data).digest()))


class Drawing:
    def __init__(self) -> None:
        self._sandbox = Sandbox(MAX_PROCESSES)
        self._recent = Recent[Pages](CACHE_BYTES)

    async def remembered(self, task: Task, document: Document, num_frames: int = 0) -> Pages:
        key = task, document.key, num_frames
        order = Order(task, document.kind, document.data, document.detail, num_frames)
        pages = self._recent.get(key) or await self.carry_out(order)
        self._recent.put(key, pages, sum(map(len, pages.files)) + 1000 * len(pages.sizes))
        return pages

    async def carry_out(self, order: Order) -> Pages:
        errand = self._sandbox.submit(partial(carry_out, order), SECONDS_PER_PAGE)
        try:
            return await asyncio.wrap_future(errand.outcome)
        except Died as death:
            raise _blame(order, death) from death
        finally:
            errand.abandon()

    def close(self) -> None:
        self._sandbox.close()


def _blame(order: Order, death: Died) -> RequestError:
    if not death.ran_out_of_time:
        message = f"The {order.kind} is damaged, or needs too much memory to draw."
    elif order.kind == "video":
        message = f"The video takes more than {SECONDS_PER_VIDEO} seconds to decode. Shorten or shrink it."
    else:
        message = f"A page of the {order.kind} takes more than {SECONDS_PER_PAGE} seconds to draw."
    return RequestError(message, code="video_parse_error" if order.kind == "video" else "invalid_document")
