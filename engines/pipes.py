"""How our processes start and talk: pickles over inherited pipes, never over a port."""

import asyncio
import ctypes
import os
import pickle
import signal
import subprocess
import sys
from typing import IO, Any

from sightserve.engines.logs import configure_logging

_LENGTH_BYTES = 8
_SET_PARENT_DEATH_SIGNAL = 1  # from prctl.h. The signal comes when the thread that started the child ends.

_SECRETS = ("SIGHTSERVE_API_KEY", "RAY_AUTH_TOKEN")
_CHILD_ENVIRONMENT = {
    # glibc unmaps the heaps of any further arena as they empty, whatever `allocator` asks of it.
    "MALLOC_ARENA_MAX": "1",
    # Pools that would only compete with the runner's.
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


def child_command(module: str) -> list[str]:
    return [sys.executable, "-P", "-m", module]  # -P: nothing in the working directory can shadow an import


def child_environment() -> dict[str, str]:
    return _CHILD_ENVIRONMENT | {name: value for name, value in os.environ.items() if name not in _SECRETS}


def start_child(module: str, *arguments: str) -> subprocess.Popen[bytes]:
    command, pipe = [*child_command(module), *arguments], subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=child_environment())


def become_child() -> tuple[IO[bytes], IO[bytes]]:
    """Return the pipes from and to the parent. A child's life ends when the first one closes."""
    for to_whole_group in (signal.SIGINT, signal.SIGTERM):  # the parent may have requests to finish
        signal.signal(to_whole_group, signal.SIG_IGN)
    if sys.platform == "linux":  # even a child that hangs
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    configure_logging()
    inbound, outbound = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not land among the messages
    return inbound, outbound


def pack(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(body).to_bytes(_LENGTH_BYTES) + body


def send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pack(message))
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    """The next message, or None once the other side has gone."""
    length = int.from_bytes(pipe.read(_LENGTH_BYTES))
    body = pipe.read(length)
    return pickle.loads(body) if 0 < length == len(body) else None


async def receive_async(pipe: asyncio.StreamReader) -> Any:
    try:
        length = int.from_bytes(await pipe.readexactly(_LENGTH_BYTES))
        return pickle.loads(await pipe.readexactly(length))
    except asyncio.IncompleteReadError:
        return None
