"""Has each new constraint compiled in a process that may die of it, before the engine takes it on.

llguidance's own limits miss many ways in which a few kilobytes take minutes or gigabytes, and nothing can
stop it on a thread. The process also keeps our rewriting of schemas from holding the step loop's GIL.
"""

import atexit
import hashlib
import queue
import signal
import subprocess
from contextlib import suppress

from sightserve.engines import pipes
from sightserve.engines.contract import Constraint
from sightserve.engines.decoding.compiling import TOO_COSTLY, Translation, refusal
from sightserve.engines.errors import EngineError, RequestError
from sightserve.engines.recent import Recent

CACHE_BYTES = 16 << 20
BYTES_OF_AN_ENTRY = 500  # beside its text
PATIENCE_SECONDS = 0.2  # about what another process takes to start
# Out of time, out of memory, and out of stack.
OVERSPENT = (signal.SIGPROF, signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS)

_passed = Recent[Translation](CACHE_BYTES)


def tried(constraint: Constraint, vocabulary_size: int, scope: str) -> Translation:
    key = scope, vocabulary_size, hashlib.sha256(repr(constraint).encode()).digest()
    translation = _passed.get(key) or _processes.ask(constraint, vocabulary_size)
    _passed.put(key, translation, len(translation.grammars) + BYTES_OF_AN_ENTRY)
    return translation


class _Processes:
    """One is kept. Others run only while a slow constraint would hold up the next."""

    def __init__(self) -> None:
        self._idle: queue.Queue[subprocess.Popen[bytes] | None] = queue.Queue(1)
        self._idle.put(None)  # stands for one that is yet to start

    def ask(self, constraint: Constraint, vocabulary_size: int) -> Translation:
        process = self._take()
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            pipes.send(process.stdin, (constraint, vocabulary_size))
        outcome: Translation | RequestError | None = pipes.receive(process.stdout)
        if outcome is None:
            _end(process)
            if -process.returncode in OVERSPENT:
                outcome = refusal(TOO_COSTLY, constraint.param)
        try:
            self._idle.put_nowait(process)
        except queue.Full:
            _end(process)
        if isinstance(outcome, Translation):
            return outcome
        raise outcome or EngineError("The process that compiles constraints has failed.")

    def close(self) -> None:
        if not self._idle.empty() and (process := self._idle.get()):
            _end(process)

    def _take(self) -> subprocess.Popen[bytes]:
        with suppress(queue.Empty):
            if process := self._idle.get(timeout=PATIENCE_SECONDS):
                if process.poll() is None:
                    return process
                _end(process)
        command, pipe = pipes.child_command("sightserve.engines.decoding.trial_worker"), subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=pipes.child_environment())


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:  # which closes its pipes, and waits
        pass


_processes = _Processes()
atexit.register(_processes.close)
