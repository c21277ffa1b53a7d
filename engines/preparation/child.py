"""Runs a job in a process of its own, which takes torch and the job's memory away with it."""

import os
import pkgutil
import subprocess
import threading
from typing import Any

from sightserve.engines import pipes
from sightserve.engines.errors import StartupError


def run_in_child(function: str, *arguments: object) -> Any:
    """`function` is `module:name`, under `sightserve.engines`."""
    command, pipe = pipes.child_command(__name__), subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=pipes.child_environment()) as child:
        assert child.stdin and child.stdout
        pipes.send(child.stdin, (function, arguments))
        outcome = pipes.receive(child.stdout)
    if not isinstance(outcome, list):
        raise outcome or StartupError(f"Preparing the model ended with status {child.returncode}.")
    return outcome[0]


def _do_job() -> None:
    inbound, outbound = pipes.become_child()
    function, arguments = pipes.receive(inbound)

    def end_with_parent() -> None:
        os.read(inbound.fileno(), 1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        pipes.send(outbound, [pkgutil.resolve_name(f"sightserve.engines.{function}")(*arguments)])
    except StartupError as error:
        pipes.send(outbound, error)
    except Exception as error:  # some settings show as wrong only when the weights meet them
        pipes.send(outbound, StartupError(f"The model cannot be prepared: {error}."))


if __name__ == "__main__":
    _do_job()
