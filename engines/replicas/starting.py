"""Starts replicas, on a Ray of our own or on a cluster that is already there."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from sightserve.engines.cores import thread_limit, usable_cores
from sightserve.engines.errors import StartupError
from sightserve.engines.options import EngineOptions
from sightserve.engines.replicas.local_ray import local_ray

if TYPE_CHECKING:
    from sightserve.engines.replicas.front import Front


@asynccontextmanager
async def start_replicas(
    options: EngineOptions, count: int, address: str | None, name: str
) -> AsyncIterator["Front"]:
    """Enters once all are loaded and warm. `name` is that of the application on the cluster."""
    is_ours = address is None
    async with AsyncExitStack() as stack:
        if is_ours:
            cores = thread_limit() or psutil.cpu_count(logical=False) or usable_cores()
            own_address = stack.enter_context(local_ray(max(cores, count * (options.threads or 1))))
        try:  # only now, since Ray reads its environment on import
            from sightserve.engines.replicas import cluster, front
        except ImportError as error:
            raise StartupError("--replicas needs Ray Serve: install sightserve[ray].") from error
        stack.enter_context(cluster.joined(address or own_address(), is_ours))
        options = cluster.fitted(options, count, is_ours)
        environment = {"HOME": str(Path.home())} if is_ours else {}  # where the model caches are
        handle = await stack.enter_async_context(cluster.deployed(name, options, count, environment, is_ours))
        yield await stack.enter_async_context(front.open_front(handle, count))
