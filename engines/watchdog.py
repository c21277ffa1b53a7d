"""Tells an engine that hangs from one that is slow."""

import asyncio
from collections import deque

import psutil

from sightserve.engines.process import EngineProcess

STILL_SECONDS = 10
LEAST_WORK_SECONDS = 0.05  # of processor time in that span; reading our messages takes less


class Watchdog:
    def __init__(self, process: EngineProcess, step_seconds: int) -> None:
        self._process, self._step_seconds = process, step_seconds
        self._silence = 0  # in ticks, since the clock would also count the time that we were suspended

    def hear(self) -> None:
        self._silence = 0

    async def until_hung(self) -> str:
        """Returns the symptom."""
        worked = deque[float](maxlen=STILL_SECONDS + 1)
        while True:
            self._process.send("ping")
            await asyncio.sleep(1)
            self._silence += 1
            worked.append(self._seconds_worked())
            if self._silence > self._step_seconds:
                return f"took more than {self._step_seconds} s over one step (see --step-timeout)"
            if self._silence > STILL_SECONDS and worked[-1] - worked[0] < LEAST_WORK_SECONDS:
                return f"has stood still for {STILL_SECONDS} s"

    def _seconds_worked(self) -> float:
        try:
            times = psutil.Process(self._process.pid).cpu_times()
        except psutil.NoSuchProcess:
            return 0
        return times.user + times.system
