"""A Ray cluster that is already there, kept on loopback as the server keeps its own.

Run as a script, it starts one, deploys any Serve config that it is given as KubeRay would, prints the
environment that others need, and then answers each line of input with the state of Serve's applications.
"""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

from sightserve.engines.replicas.local_ray import local_ray


class Cluster:
    def __init__(self, process):
        self.process = process
        self.environment = json.loads(process.stdout.readline())

    def applications(self):
        print(file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


@contextmanager
def cluster(serve_config=None):
    command, pipe = [sys.executable, __file__, json.dumps(serve_config)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        yield Cluster(process)


def main(serve_config):
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    with local_ray(num_cpus=2) as wait_for_address:
        import ray
        from ray import serve
        from ray.serve.context import _get_global_client
        from ray.serve.schema import ServeDeploySchema

        ray.init(address := wait_for_address())
        if serve_config:
            serve.start(http_options=serve_config["http_options"])
            _get_global_client().deploy_apps(ServeDeploySchema.model_validate(serve_config))
        environment = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
        print(json.dumps(environment | {"SIGHTSERVE_RAY_ADDRESS": address}), file=replies)
        for _ in sys.stdin:
            states = {
                name: [status.status, *(part.message for part in status.deployments.values())]
                for name, status in serve.status().applications.items()
            }
            print(json.dumps(states), file=replies)
        ray.shutdown()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
