"""The replicas, as Serve is told of them."""

import zlib
from typing import Any

from ray import serve

from sightserve.engines.options import EngineOptions
from sightserve.engines.replicas.replica import Replica
from sightserve.engines.replicas.router import NamedReplicaRouter

# The server's admission bounds requests, and each engine has a queue that knows their priorities.
UNBOUNDED = 1_000_000
RETIRING_SECONDS = 600  # for the answers of a replica that the autoscaler no longer wants

COMMON: dict[str, Any] = {
    "max_ongoing_requests": UNBOUNDED,
    "graceful_shutdown_wait_loop_s": 0.1,
    "logging_config": {"enable_access_log": False},
    "max_constructor_retry_count": 1,  # of the first start; once one replica has run, Serve never gives up
}


def engines(options: EngineOptions, environment: dict[str, str], **scaling: Any) -> serve.Application:
    """Each asks Ray for its `threads`, and for a GPU if its device is `cuda`."""
    deployment = serve.deployment(
        # Other options make another deployment. An update in place would mix two models behind one front.
        name=f"engine-{zlib.crc32(options.model_dump_json().encode()):08x}",
        ray_actor_options={"num_cpus": options.threads or 1, "num_gpus": int(options.device == "cuda")},
        request_router_config={"request_router_class": NamedReplicaRouter},
        health_check_period_s=2,
        health_check_timeout_s=10,
        graceful_shutdown_timeout_s=RETIRING_SECONDS,
        **COMMON,
        **scaling,
    )
    return deployment(Replica).bind(options, environment)
