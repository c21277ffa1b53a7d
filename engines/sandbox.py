"""Processes that read strangers' files and grammars, where a crash or a hang fails one request.

The kernel ends a process that overruns its time. They start when they are first needed.
"""

import os
import resource
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

from sightserve.engines import pipes
from sightserve.engines.errors import for_users
from sightserve.engines.logs import configure_logging

MAX_MEMORY_BYTES = 3 << 30
PATIENCE_SECONDS = 120  # more by the clock, for a hang that uses no processor

Result = TypeVar("Result")
Process = subprocess.Popen[bytes]


class Died(Exception):
    def __init__(self, status: int) -> None:
        self.ran_out_of_time = status in (-signal.SIGPROF, -signal.SIGALRM)
        self.was_killed = status == -signal.SIGKILL


class Errand(Generic[Result]):
    outcome: Future[Result]

    def __init__(self, call: Callable[[], Result], seconds: float) -> None:
        self.order = call, seconds
        self.is_abandoned = False
        self._process: Process | None = None
        self._lock = threading.Lock()

    def abandon(self) -> None:
        with self._lock:
            self.is_abandoned = True
            if self._process:
                self._process.kill()

    def hold(self, process: Process | None) -> bool:
        """Returns whether the outcome is still wanted."""
        with self._lock:
            self._process = process
            return not self.is_abandoned


class Sandbox:
    def __init__(self, num_processes: int, memory_bytes: int = MAX_MEMORY_BYTES) -> None:
        self._start = partial(pipes.start_child, __name__, str(memory_bytes))
        self._turns = ThreadPoolExecutor(num_processes)
        self._idle: list[Process] = []

    def submit(self, call: Callable[[], Result], seconds: float) -> Errand[Result]:
        """`call` must pickle. The seconds are of processor time, so that a busy machine refuses nothing."""
        errand = Errand(call, seconds)
        errand.outcome = self._turns.submit(self._carry_out, errand)
        return errand

    def close(self) -> None:
        self._turns.shutdown(cancel_futures=True)
        while self._idle:
            _end(self._idle.pop())

    def _carry_out(self, errand: Errand[Result]) -> Result:
        try:
            return self._attempt(errand, self._take())
        except Died as death:
            if not death.was_killed or errand.is_abandoned:
                raise
        return self._attempt(errand, self._start())  # it may have been for something else

    def _take(self) -> Process:
        with suppress(IndexError):
            while (process := self._idle.pop()).poll() is not None:
                _end(process)
            return process
        return self._start()

    def _attempt(self, errand: Errand[Result], process: Process) -> Result:
        assert process.stdin and process.stdout
        outcome: list[Result] | Exception | None = None
        if errand.hold(process):
            with suppress(BrokenPipeError):
                pipes.send(process.stdin, errand.order)
                outcome = pipes.receive(process.stdout)
        if not errand.hold(None) or outcome is None:
            raise Died(_end(process))
        self._idle.append(process)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome[0]


def allow(seconds: float) -> None:
    """Within an errand, gives it this much time from now on. 0 is no limit."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.alarm(int(seconds) + PATIENCE_SECONDS if seconds else 0)


def _end(process: Process) -> int:
    process.kill()
    process.communicate()
    return process.returncode


def _serve(memory_bytes: int) -> None:
    inbound, outbound = pipes.become_child()
    warnings.simplefilter("ignore")
    # What native code prints may quote the input. Only our own log stays open.
    configure_logging(stream=os.fdopen(os.dup(2), "w"))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, memory_bytes)):
        if not 0 <= resource.getrlimit(limit)[1] < most:
            resource.setrlimit(limit, (most, most))
    while order := pipes.receive(inbound):
        pipes.send(outbound, _outcome_of(*order))
        del order  # an idle process should not hold a file


def _outcome_of(call: Callable[[], Result], seconds: float) -> list[Result] | Exception:
    allow(seconds)
    try:
        return [call()]
    except Exception as error:
        return for_users(error)
    finally:
        allow(0)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
