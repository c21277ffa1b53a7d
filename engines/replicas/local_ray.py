"""A Ray of our own that stays on this machine, in a child process that takes it all away at the end.

The child has its own session, so that a signal to the server's group leaves the replicas to finish requests.
"""

import ctypes
import logging
import os
import secrets
import select
import shutil
import site
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from sightserve.engines import pipes
from sightserve.engines.errors import StartupError

_SET_CHILD_SUBREAPER = 36  # from prctl.h
OBJECT_STORE_BYTES = 2 << 30  # for the media of open requests; only pages in use cost memory
VITAL_PROCESSES = ("gcs_server", "raylet")  # which nothing would start again

log = logging.getLogger(__name__)

# Ray reads these when it is imported.
ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it swaps loopback for the machine's outward address
    "RAY_AUTH_MODE": "token",  # its ports run any code that they are sent
    "RAY_USAGE_STATS_ENABLED": "0",
    # Each of these would open ports on every interface.
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    # The engines' lines reach our log as they were written, and Serve's stay in its files.
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
    "RAY_DEDUP_LOGS": "0",
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "TQDM_MININTERVAL": "10",  # each state of a progress bar becomes a line
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",  # a replica never blocks its loop
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",  # or one that hangs gets the time to retire
    "RAY_memory_monitor_refresh_ms": "0",  # it would kill replicas for what other programs use
    "RAY_enable_worker_prestart": "0",  # of an idle Python for each core
    "RAY_prestart_worker_first_driver": "0",
}


@contextmanager
def local_ray(num_cpus: int) -> Iterator[Callable[[], str]]:
    """Gives a function that waits for the address. Enter it before Ray is imported."""
    os.environ |= ENVIRONMENT | {"RAY_AUTH_TOKEN": (token := secrets.token_hex(32))}
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder:
        # Unless its home has this file, Ray asks the cloud's metadata service where it is running.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        private = {"HOME": folder, "PYTHONUSERBASE": site.getuserbase(), "RAY_AUTH_TOKEN": token}
        private["PYTHONWARNINGS"] = "ignore::DeprecationWarning"  # Serve's own would land in our log
        with subprocess.Popen(
            [*pipes.child_command(__name__), folder, str(num_cpus)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=pipes.child_environment() | private,
            start_new_session=True,
        ) as child:
            is_leaving = threading.Event()

            def end_with_ray() -> None:
                child.wait()
                if not is_leaving.is_set():  # any call into Ray, its shutdown too, would now hang
                    log.error("Ray has stopped, and the server cannot go on without it.")
                    os._exit(1)

            def address() -> str:
                assert child.stdout
                if isinstance(reply := pipes.receive(child.stdout), str):
                    threading.Thread(target=end_with_ray, daemon=True).start()
                    return reply
                raise reply or StartupError("Ray did not start.")

            try:
                yield address
            finally:
                is_leaving.set()


def _start(folder: str, num_cpus: int) -> str:
    import ray

    ray.init(
        "local",
        num_cpus=num_cpus,
        resources={"TPU": 0},  # of which it would ask the metadata service too
        object_store_memory=min(OBJECT_STORE_BYTES, psutil.virtual_memory().total // 8),
        include_dashboard=False,
        log_to_driver=False,
        _temp_dir=folder,
    )
    address: str = ray.get_runtime_context().gcs_address
    return address


def _end_with_parent_or_ray(folder: str, vital: list[psutil.Process]) -> None:
    """`vital` is filled once Ray has started."""
    with suppress(psutil.NoSuchProcess):
        while all(process.status() != psutil.STATUS_ZOMBIE for process in vital):
            if select.select([0], [], [], 1)[0]:
                break
    while children := psutil.Process().children(recursive=True):
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        psutil.wait_procs(children, timeout=1)
    shutil.rmtree(folder, ignore_errors=True)  # in case the parent was killed
    os._exit(0)


def _hold(folder: str, num_cpus: int) -> None:
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)  # so that orphans too count as children
    outbound = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    vital: list[psutil.Process] = []
    (ending := threading.Thread(target=_end_with_parent_or_ray, args=[folder, vital])).start()
    try:
        address = _start(folder, num_cpus)
        vital += [child for child in psutil.Process().children() if child.name() in VITAL_PROCESSES]
        pipes.send(outbound, address)
    except Exception as error:
        pipes.send(outbound, StartupError(f"Ray did not start: {' '.join(str(error).split())}"))
    ending.join()


if __name__ == "__main__":
    _hold(sys.argv[1], int(sys.argv[2]))
