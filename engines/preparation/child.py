"""Runs a job in a process of its own, which takes torch and the job's memory away with it."""

import errno
import os
import pkgutil
import signal
import threading
from typing import Any

from sightserve.engines import pipes
from sightserve.engines.errors import StartupError
from sightserve.engines.memory import MemoryShortage, noticing_shortage

_ADVICE = "free some, use a smaller model, or name a low --precision, which needs no check"


def run_in_child(function: str, *arguments: object) -> Any:
    """`function` is `module:name`, under `sightserve.engines`."""
    with pipes.start_child(__name__) as child:
        assert child.stdin and child.stdout
        try:
            pipes.send(child.stdin, (function, arguments))
            outcome = pipes.receive(child.stdout)
        except KeyboardInterrupt:
            child.kill()  # it must stop writing before its folder is cleared away
            child.wait()
            raise
    if isinstance(outcome, list):
        return outcome[0]
    if not outcome and child.returncode == -signal.SIGKILL:
        raise MemoryShortage(f"Preparing the model was killed, most likely for lack of memory: {_ADVICE}.")
    raise outcome or StartupError(f"Preparing the model ended with status {child.returncode}.")


def _do_job() -> None:
    inbound, outbound = pipes.become_child()
    function, arguments = pipes.receive(inbound)

    def end_with_parent() -> None:
        os.read(inbound.fileno(), 1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        with noticing_shortage("preparing the model", _ADVICE):
            pipes.send(outbound, [pkgutil.resolve_name(f"sightserve.engines.{function}")(*arguments)])
    except StartupError as error:
        pipes.send(outbound, error)
    except Exception as error:  # some settings show as wrong only when the weights meet them
        # The parent knows which folder a full disk is about.
        is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        pipes.send(
            outbound, error if is_disk_full else StartupError(f"The model cannot be prepared: {error}.")
        )


if __name__ == "__main__":
    _do_job()
