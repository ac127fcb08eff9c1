"""Keeps Ray from contacting anything outside, from listening beyond loopback, and from learning the API keys.

Some of that has no switch, so this replaces a few of Ray's private names, and the extra pins Ray's minor version.
"""

import os
import secrets
from typing import Any

_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name it works on Linux. Without it, Ray takes 127.0.0.1 to mean the machine's outer address, and finds
    # that by opening a socket towards 8.8.8.8. A process that joins a cluster still takes its node's address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_LOCAL = {
    "RAY_AUTH_MODE": "token",  # or any user of the machine could run code as this one
    "RAY_enable_metrics_collection": "0",
    "RAY_worker_niceness": "0",  # at its 15, any busy process starves a replica
    "RAY_worker_register_timeout_seconds": "300",  # a busy machine must not look like a broken one
    "RAY_enable_worker_prestart": "0",  # of an idle Python for each core
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # it would kill a replica whose plan fills the machine
}
_JOINING = {"RAY_NUM_REDIS_GET_RETRIES": "2"}  # 20 take minutes to find that a port is not Ray's


def import_ray(*, local: bool) -> None:
    """Must come before any other import of Ray, which reads its variables once. `local` if Ray is to start here."""
    os.environ.pop("TURBO_API_KEYS", None)
    os.environ.update(_ALWAYS | (_LOCAL | {"RAY_AUTH_TOKEN": secrets.token_hex(32)} if local else _JOINING))
    import ray._private.node
    import ray._private.utils
    import ray._private.worker

    # The dashboard's process starts even with include_dashboard=False, and asks three clouds' metadata servers where it
    # runs, even with usage statistics off.
    _replace(ray._private.node.Node, "start_api_server", lambda *_, **__: None)
    # Without the dashboard's packages, each node's agent opens no port and takes no jobs.
    _replace(ray._private.utils, "get_dashboard_dependency_error", lambda: ImportError("turbo runs no dashboard"))
    # Ray records the command line, which may hold --api-keys.
    _replace(ray._private.utils, "get_entrypoint_name", lambda: "turbo serve")
    # It prints notices of actors' ends, Serve's orderly ones too, even with log_to_driver=False.
    _replace(ray._private.worker, "_worker_logs_enabled", False)


def keep_replica_on(host: str) -> None:
    """For a replica's constructor. After it, Serve opens a port on every address, for calls between deployments."""
    from ray._common.network_utils import build_address
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    def add_port(server: Any, _: str) -> Any:
        return add_port_to_grpc_server(server, build_address(host, 0))

    _replace(replica, "add_port_to_grpc_server", add_port)


def _replace(owner: object, name: str, replacement: object) -> None:
    getattr(owner, name)  # another version of Ray must not start without it
    setattr(owner, name, replacement)
