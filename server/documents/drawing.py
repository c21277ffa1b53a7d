"""The server's handle on the drawing processes, which start when they are first needed."""

import asyncio
import hashlib
import os
import signal
from asyncio.subprocess import Process
from collections.abc import Hashable
from contextlib import suppress
from typing import NamedTuple

from sightserve.engines import pipes
from sightserve.engines.errors import RequestError
from sightserve.engines.prompt import Detail
from sightserve.engines.recent import Recent
from sightserve.server.documents.orders import SECONDS_PER_PAGE, Order, Pages, Task, kind_of

NUM_CORES = len(os.sched_getaffinity(0))
MAX_PROCESSES = NUM_CORES + 2  # some to spare, for while others hang
CACHE_BYTES = 64 << 20
OUT_OF_TIME = (-signal.SIGPROF, -signal.SIGALRM)


class Document(NamedTuple):
    data: bytes
    detail: Detail
    key: Hashable

    @classmethod
    def of(cls, data: bytes, detail: Detail, cache_scope: str) -> "Document":
        return cls(data, detail, (cache_scope, detail, hashlib.sha256(data).digest()))


class Drawing:
    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(MAX_PROCESSES)
        self._idle: list[Process] = []
        self._recent = Recent[Pages](CACHE_BYTES)

    async def remembered(self, task: Task, document: Document) -> Pages:
        key = task, document.key
        pages = self._recent.get(key) or await self.carry_out(Order(task, document.data, document.detail))
        self._recent.put(key, pages, sum(map(len, pages.files)) + 1000 * len(pages.sizes))
        return pages

    async def carry_out(self, order: Order) -> Pages:
        async with self._turns:
            outcome = await self._attempt(order, self._idle.pop() if self._idle else None)
            if isinstance(outcome, int) and outcome not in OUT_OF_TIME:
                outcome = await self._attempt(order, None)  # something else may have ended the process
        if isinstance(outcome, Pages):
            return outcome
        raise _blame(order, outcome) if isinstance(outcome, int) else outcome

    async def _attempt(self, order: Order, process: Process | None) -> Pages | RequestError | int:
        """A number is the status with which the process ended."""
        if not process or process.returncode is not None:
            process = await pipes.start_child(f"{__package__}.worker")
        assert process.stdin and process.stdout
        try:
            process.stdin.write(pipes.pack(order))
            outcome: Pages | RequestError | None = await pipes.receive_async(process.stdout)
        except asyncio.CancelledError:
            await _stop(process)
            raise
        if outcome is None:
            return await process.wait()
        self._idle.append(process)
        return outcome

    async def aclose(self) -> None:
        while self._idle:
            await _stop(self._idle.pop())


async def _stop(process: Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.communicate()


def _blame(order: Order, status: int) -> RequestError:
    if status in OUT_OF_TIME:
        message = f"A page of the {kind_of(order.data)} takes more than {SECONDS_PER_PAGE} seconds to draw."
    else:
        message = f"The {kind_of(order.data)} is damaged, or needs too much memory to draw."
    return RequestError(message, code="invalid_document")
