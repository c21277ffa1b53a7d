"""The server's handle on one life of the engine's process."""

import asyncio
import signal
from asyncio.subprocess import Process
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Self

from sightserve.engines import pipes
from sightserve.engines.contract import Request
from sightserve.engines.errors import StartupError
from sightserve.engines.options import EngineOptions
from sightserve.engines.reports import Ready, Report


class EngineProcess:
    def __init__(self, child: Process, ready: Ready) -> None:
        self.pid, self.ready, self._child = child.pid, ready, child

    @classmethod
    async def start(cls, options: EngineOptions) -> Self:
        """Returns once the model is loaded and warm."""
        command, pipe = pipes.child_command("sightserve.engines.worker"), asyncio.subprocess.PIPE
        child = await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, env=pipes.child_environment()
        )
        assert child.stdin and child.stdout
        try:
            child.stdin.write(pipes.pack(options))
            greeting = await pipes.receive_async(child.stdout)
            if isinstance(greeting, Ready):
                return cls(child, greeting)
            raise greeting or StartupError(f"While loading, the engine {_fate(await child.wait())}.")
        except BaseException:
            await _end(child)
            raise

    def send(self, message: Request | str) -> None:
        """A request, or the id of one to cancel. The step loop reports after any id, known or not."""
        assert self._child.stdin
        if not self._child.stdin.is_closing():
            self._child.stdin.write(pipes.pack(message))

    async def reports(self) -> AsyncIterator[Report]:
        assert self._child.stdout
        while report := await pipes.receive_async(self._child.stdout):
            yield report

    async def end(self) -> str:
        """Returns what became of it."""
        return _fate(await _end(self._child))


async def _end(child: Process) -> int:
    assert child.stdin
    child.stdin.close()
    with suppress(TimeoutError):
        async with asyncio.timeout(0.1):  # killing one that has just ended would lose its status
            await child.wait()
    with suppress(ProcessLookupError):
        child.kill()
    await child.communicate()
    return await child.wait()


def _fate(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, which most often means that the machine has too little memory"
    return f"crashed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
