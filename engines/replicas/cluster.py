"""Joins a Ray cluster, and keeps our application on it for as long as the server runs."""

import asyncio
import logging
import math
import os
import re
import signal
import socket
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, chdir, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ApplicationStatus

from sightserve.engines.errors import StartupError
from sightserve.engines.options import EngineOptions, local_folder
from sightserve.engines.replicas.deployment import engines

CONNECT_SECONDS = 5
LOOK_SECONDS = 0.2

log = logging.getLogger(__name__)


@contextmanager
def joined(address: str, is_ours: bool) -> Iterator[None]:
    if "://" in address:
        raise StartupError("Ray's client cannot stream. Run on one of the nodes, with --ray-address auto.")
    try:
        if address != "auto":  # Ray itself would go on trying for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
        with chdir("/"):  # Ray puts the working directory on its workers' import path
            ray.init(address, log_to_driver=is_ours, logging_level=logging.ERROR)
    except Exception as error:
        raise StartupError(f"Cannot join Ray at {address}: {' '.join(str(error).split())}") from error
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # which unwinds a start
    logging.getLogger("ray.serve").disabled = True  # we say in our own words when a replica has gone
    try:
        serve.start(proxy_location="Disabled")  # does nothing where Serve runs already
        # Ray prints pages of advice there when a process dies.
        with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
            yield
    finally:
        ray.shutdown()


def fitted(options: EngineOptions, count: int, is_ours: bool) -> EngineOptions:
    """With each replica's share of the cluster filled in, and paths that hold in any working directory."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    num_gpus, device = int(sum(node.get("GPU", 0) for node in nodes)), options.device
    if device == "auto":
        device = "cuda" if num_gpus else "cpu"
    if device == "cuda":
        if is_ours and num_gpus < count:
            raise StartupError(
                f"Each replica needs a GPU, and there are {num_gpus}: lower --replicas, or use --device cpu."
            )
        nodes = [node for node in nodes if node.get("GPU")]
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU")] or [1]
    share = max(min(cores) // math.ceil(count / len(cores)), 1)
    data_dir = options.data_dir if options.data_dir.parts[:1] == ("~",) else options.data_dir.absolute()
    model = str(local_folder(options.model) or options.model)
    return options.model_copy(
        update={"model": model, "data_dir": data_dir, "device": device, "threads": options.threads or share}
    )


@asynccontextmanager
async def deployed(
    name: str, options: EngineOptions, count: int, environment: dict[str, str], is_ours: bool
) -> AsyncIterator[DeploymentHandle[Any]]:
    """Enters once every replica is loaded and warm."""
    target = serve.RunTarget(engines(options, environment, num_replicas=count), name, route_prefix=None)
    each = f"{options.threads} CPU" + (" and a GPU" if options.device == "cuda" else "")
    log.info("Starting %s on Ray: %d x %s", name, count, each)
    try:
        (handle,) = serve.run_many([target], wait_for_applications_running=False)
        while (status := serve.status().applications[name]).status != ApplicationStatus.RUNNING:
            if status.status == ApplicationStatus.DEPLOY_FAILED:
                raise _reason(
                    "\n".join([status.message, *(part.message for part in status.deployments.values())])
                )
            await asyncio.sleep(LOOK_SECONDS)
        yield handle
    finally:
        if not is_ours:  # which goes as a whole
            serve.delete(name)


def _reason(traceback: str) -> StartupError:
    if ours := re.findall(r"^\S*StartupError: (.*)", traceback, re.MULTILINE):
        return StartupError(ours[-1])
    return StartupError(f"A replica did not start: {traceback.strip().splitlines()[-1]}")
