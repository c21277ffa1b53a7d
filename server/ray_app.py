"""The whole server as a Ray Serve application, for KubeRay: one front, and engines that scale with load."""

import sys
from contextlib import AsyncExitStack
from typing import Any

from ray import serve
from ray.serve.config import AutoscalingConfig
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from sightserve.engines.errors import StartupError
from sightserve.engines.logs import FORMAT_VARIABLE, configure_logging
from sightserve.engines.replicas.deployment import COMMON, engines
from sightserve.engines.replicas.front import open_front
from sightserve.engines.replicas.loopback import keep_replica_on_loopback
from sightserve.server.app import create_app
from sightserve.server.settings import gather_settings

TARGET_REQUESTS = 16  # open on each replica, above which more are started


def build(args: dict[str, Any]) -> serve.Application:
    """`args` are settings, where `replicas` is the most there may be, and Serve's `autoscaling` options."""
    # As on the command line, where a 0 counts as given.
    arguments: dict[str, Any] = {
        name.replace("-", "_"): str(value) if isinstance(value, int) else value
        for name, value in args.items()
    }
    chosen_scaling = arguments.pop("autoscaling", {})
    settings = gather_settings(arguments)
    most = settings.replicas or 1
    scaling = {"target_ongoing_requests": TARGET_REQUESTS} | chosen_scaling
    if "max_replicas" in scaling or scaling.get("min_replicas") == 0:
        raise StartupError("'replicas' sets the most replicas, and the least must be 1 or more.")
    replicas = engines(
        settings.engine_options(),
        {FORMAT_VARIABLE: settings.log_format},
        autoscaling_config=AutoscalingConfig(max_replicas=most, **scaling),
    )
    front = serve.deployment(
        name="front",
        num_replicas=1,  # the one owner of files, batches, limits and placement
        ray_actor_options={"num_cpus": 0},
        graceful_shutdown_timeout_s=settings.drain_seconds,
        **COMMON,
    )
    return front(serve.ingress()(Ingress)).bind(arguments, replicas, most)


class Ingress:
    async def __init__(self, arguments: dict[str, Any], replicas: DeploymentHandle[Any], most: int) -> None:  # type: ignore[misc]
        keep_replica_on_loopback()
        settings = gather_settings(arguments)  # again here, so that keys need never leave this node
        if not (settings.api_key or settings.no_auth):  # we cannot know where Serve's proxy listens
            raise StartupError("Set SIGHTSERVE_API_KEY, or 'no_auth' to let in whoever can reach Ray Serve.")
        configure_logging(settings.log_format, sys.__stderr__)
        self._at_end = AsyncExitStack()
        self._app = create_app(await self._at_end.enter_async_context(open_front(replicas, most)), settings)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app

    async def __del__(self) -> None:
        if hasattr(self, "_at_end"):
            await self._at_end.aclose()
