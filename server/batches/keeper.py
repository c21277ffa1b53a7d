"""Watches the store for batches to run or to end, and for files that have expired."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from filelock import FileLock, Timeout

from sightserve.server.batches.feeder import Feeder
from sightserve.server.batches.run import Run
from sightserve.server.batches.store import Batches, Due
from sightserve.server.batches.wire import Batch, notice
from sightserve.server.errors import StorageError
from sightserve.server.storage.database import reporting_disk_faults

MAX_RUNS = 16
LOOK_SECONDS = 1  # for deadlines, and for what other servers did in the same folder

log = logging.getLogger(__name__)


class Keeper:
    def __init__(self, batches: Batches, feeder: Feeder) -> None:
        self._batches, self._feeder = batches, feeder
        self._runs: dict[str, Run] = {}
        self._faults: dict[str, str] = {}  # the last that was logged, by what it held up
        self._woken = asyncio.Event()
        self._may_have_strays = True
        self._num_ended, self._num_cleared = 0, -1  # an earlier server may have left lines too

    def wake(self) -> None:
        self._woken.set()

    def with_obstacle(self, batch: Batch) -> Batch:
        """A disk that is full could not store the news of it."""
        if (run := self._runs.get(batch["id"])) and (error := run.obstacle):
            batch["errors"] = {"object": "list", "data": [notice(error.code, str(error))]}
        return batch

    @asynccontextmanager
    async def keeping(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._keep())
        yield
        task.cancel()
        await asyncio.wait([task])

    async def _keep(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                self._woken.clear()
                for due in await self._look():
                    if due.id not in self._runs and (due.must_stop or len(self._runs) < MAX_RUNS):
                        self._runs[due.id] = Run(self._batches, due.id, self._feeder)
                        group.create_task(self._run(due.id))
                    if due.must_stop:
                        self._runs[due.id].stop()
                with suppress(TimeoutError):
                    async with asyncio.timeout(LOOK_SECONDS):
                        await self._woken.wait()

    async def _look(self) -> list[Due]:
        due: list[Due] = []
        try:
            if self._batches.database.path.exists():
                due = await asyncio.to_thread(self._batches.due, 2 * MAX_RUNS)
                await asyncio.to_thread(self._batches.files.discard_expired)
                if self._may_have_strays:
                    await asyncio.to_thread(self._batches.files.discard_strays)
                    self._may_have_strays = False
                if self._num_cleared < self._num_ended:
                    await self._discard_spent_lines()
        except Exception as error:
            self._report("The store", error)
        return due

    async def _discard_spent_lines(self) -> None:
        num_ended = self._num_ended
        if await asyncio.to_thread(self._batches.discard_spent_lines):
            self.wake()
        else:
            self._num_cleared = num_ended

    async def _run(self, batch_id: str) -> None:
        """The lock keeps other servers off the batch, and dies with this one."""
        try:
            with reporting_disk_faults():
                path = self._batches.database.folder("locks") / batch_id
                with suppress(Timeout), FileLock(path, timeout=0):
                    await self._runs[batch_id].carry_out()
                    path.unlink(missing_ok=True)
                    self._num_ended += 1
                    self.wake()
        except Exception as error:
            self._report(batch_id, error)
        finally:
            del self._runs[batch_id]

    def _report(self, subject: str, error: Exception) -> None:
        if self._faults.get(subject) != str(error):
            self._faults[subject] = str(error)
            reason = error if isinstance(error, StorageError) else ""
            log.error("%s is held up. %s", subject, reason, exc_info=not reason)
