"""An engine that outlives its process: when that dies or hangs, open requests fail and another starts."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from sightserve.engines.contract import Event, Failed, Load, Request, Tally, until_ended
from sightserve.engines.errors import EngineDown, StartupError, cancelled
from sightserve.engines.options import EngineOptions
from sightserve.engines.process import EngineProcess
from sightserve.engines.watchdog import Watchdog

LONGEST_PAUSE_SECONDS = 30
LOAD_PATIENCE = 10  # times as long as the first start took

log = logging.getLogger(__name__)


class _Open(NamedTuple):
    events: asyncio.Queue[Event]
    group: str


@asynccontextmanager
async def start_engine(options: EngineOptions) -> AsyncIterator["Supervisor"]:
    """Enters once the model is loaded and warm."""
    started = time.monotonic()
    process = await EngineProcess.start(options)
    supervisor = Supervisor(options, process, time.monotonic() - started)
    try:
        yield supervisor
    finally:
        supervisor.shut_down()
        await supervisor.wait_closed()


class Supervisor:
    def __init__(self, options: EngineOptions, process: EngineProcess, load_seconds: float) -> None:
        self.info, self.kind = process.ready.info, process.ready.kind
        self.load: Load | None = Load()
        self.kv_usage = 0.0
        self.totals = Counter[Tally]()
        # By its folder, so that a restart needs no network and cannot bring a newer revision.
        self._options = options.model_copy(update={"model": str(process.ready.folder)})
        self._process = process
        self._open: dict[str, _Open] = {}
        self._load_seconds = min(load_seconds, LONGEST_PAUSE_SECONDS)  # a first start also prepares the model
        self._load_timeout = max(options.step_timeout, LOAD_PATIENCE * load_seconds)
        self._ready_at = 0.0
        self._keeping = asyncio.create_task(self._keep_running())

    @property
    def num_replicas(self) -> int:
        return int(self.load is not None)

    def check_ready(self) -> None:
        if self.load is None:
            raise self._down()

    def generate(self, request: Request) -> AsyncIterator[Event]:
        self.check_ready()
        self._process.send(request)
        opened = self._open[request.id] = _Open(asyncio.Queue(), request.group or request.id)
        return until_ended(opened.events, request.num_choices, lambda: self._open.pop(request.id, None))

    def cancel(self, request_id: str) -> None:
        if opened := self._open.pop(request_id, None):
            opened.events.put_nowait(Failed(cancelled()))
            self._process.send(request_id)

    def shut_down(self) -> None:
        if not self._keeping.cancelling():
            self._keeping.cancel()
            self._fail_all()

    async def wait_closed(self) -> None:
        await asyncio.wait([self._keeping])
        await self._process.end()

    async def _keep_running(self) -> None:
        while True:
            symptom = await self._watch()
            self._ready_at = time.monotonic() + self._load_seconds
            self._fail_all()
            fate = await self._process.end()
            log.error("The engine %s. Restarting it.", symptom or fate)
            self._process, self.load = await self._restart(), Load()
            self.totals["engine_restarts"] += 1

    async def _watch(self) -> str | None:
        """Returns once the process has ended, or else with the way in which it hangs."""
        watchdog = Watchdog(self._process, self._options.step_timeout)
        listening = asyncio.create_task(self._listen(watchdog))
        watching = asyncio.create_task(watchdog.until_hung())
        try:
            await asyncio.wait([listening, watching], return_when=asyncio.FIRST_COMPLETED)
            return watching.result() if watching.done() else None
        finally:
            listening.cancel()
            watching.cancel()

    async def _listen(self, watchdog: Watchdog) -> None:
        async for events, vitals in self._process.reports():
            if vitals and self.load is not None:
                watchdog.hear()
                self.load, self.kv_usage = vitals.load, vitals.kv_usage
                self.totals.update(vitals.counts)
            for request_id, event in events:
                if opened := self._open.get(request_id):
                    opened.events.put_nowait(event)

    async def _restart(self) -> EngineProcess:
        pause = 1
        while True:
            started = time.monotonic()
            try:
                process = await self._start_as_before()
                self._load_seconds = time.monotonic() - started
                return process
            except StartupError as error:
                log.error("%s Trying again in %d s.", error, pause)
            except Exception:
                log.exception("The engine did not start. Trying again in %d s.", pause)
            self._ready_at = time.monotonic() + pause + self._load_seconds
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)

    async def _start_as_before(self) -> EngineProcess:
        async with asyncio.timeout(self._load_timeout):
            process = await EngineProcess.start(self._options)
        if (found := process.ready.kind) != self.kind:
            await process.end()
            raise StartupError(f"The engine came back as {found}, not as {self.kind}.")
        return process

    def _fail_all(self) -> None:
        self.load, self.kv_usage = None, 0.0
        was_alone = len({opened.group for opened in self._open.values()}) == 1
        while self._open:
            self._open.popitem()[1].events.put_nowait(Failed(self._down(was_alone)))

    def _down(self, was_alone: bool = False) -> EngineDown:
        if self._keeping.cancelling():
            return EngineDown.for_good()
        seconds = max(self._ready_at - time.monotonic(), 1)
        return EngineDown("The engine has stopped, and is being restarted.", seconds, was_alone)
