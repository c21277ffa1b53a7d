"""Takes one batch from wherever it stands to its end."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from sightserve.server.batches.feeder import SPARE_LINES, Feeder, Source
from sightserve.server.batches.ledger import Ledger
from sightserve.server.batches.lines import Line, Result
from sightserve.server.batches.store import Batches
from sightserve.server.endpoints import BY_PATH
from sightserve.server.errors import StorageError

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.5, 20

Value = TypeVar("Value")
log = logging.getLogger(__name__)


class Run:
    def __init__(self, batches: Batches, batch_id: str, feeder: Feeder) -> None:
        self.obstacle: StorageError | None = None  # what it is waiting out
        self._batches, self._id, self._feeder = batches, batch_id, feeder
        self._stopped = asyncio.get_running_loop().create_future()

    def stop(self) -> None:
        """Answer no more lines."""
        if not self._stopped.done():
            self._stopped.set_result(None)

    async def carry_out(self) -> None:
        ledger = await self._patiently(lambda: Ledger(self._batches, self._id))
        while await self._patiently(ledger.enter_more_lines):
            pass
        await self._answer_lines(ledger)
        await self._patiently(ledger.close)

    async def _answer_lines(self, ledger: Ledger) -> None:
        source = Source(BY_PATH[ledger.batch["endpoint"]], ledger.input, ledger.batch["owner"])
        running: set[asyncio.Task[Result]] = set()
        ahead: deque[Line] = deque()
        last, has_more = 0, True
        try:
            while not self._stopped.done():
                if has_more and len(ahead) < self._feeder.max_lines:
                    ahead += (more := await self._patiently(ledger.unanswered, last))
                    last, has_more = more[-1].number if more else last, bool(more)
                while ahead and len(running) < self._feeder.max_lines + SPARE_LINES:
                    running.add(asyncio.create_task(self._feeder.answer(source, ahead.popleft())))
                if not running:
                    return
                await asyncio.wait([*running, self._stopped], return_when=asyncio.FIRST_COMPLETED)
                done = {task for task in running if task.done()}
                # Lines that end during one commit share the next.
                await self._patiently(ledger.record, [task.result() for task in done if not task.exception()])
                for task in done:
                    running.remove(task)
                    task.result()
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def _patiently(self, step: Callable[..., Value], *arguments: object) -> Value:
        """A full disk holds the batch up, with the answers that it has."""
        pause = FIRST_PAUSE_SECONDS
        while True:
            try:
                value, self.obstacle = await asyncio.to_thread(step, *arguments), None
                return value
            except StorageError as error:
                if not self.obstacle:
                    log.error("%s is waiting. %s", self._id, error)
                self.obstacle = error
                await asyncio.sleep(pause)
                pause = min(1.5 * pause, LONGEST_PAUSE_SECONDS)
