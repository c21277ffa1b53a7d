"""Closes the one port that no setting of Ray's keeps on loopback."""

import ipaddress
from typing import Any

import ray
from ray.serve._private import replica


def keep_replica_on_loopback() -> None:
    """Call it in a deployment's constructor, after which Serve opens a gRPC port on every interface."""
    node = ipaddress.ip_address(ray.util.get_node_ip_address())
    if node.is_loopback:
        host = f"[{node}]" if node.version == 6 else str(node)
        module: Any = replica
        add_port = module.add_port_to_grpc_server
        module.add_port_to_grpc_server = lambda server, _: add_port(server, f"{host}:0")
