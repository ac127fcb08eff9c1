"""The Ray under the replicas: one that is started here and ends with the server, or a cluster that is joined."""

import contextlib
import logging
import shutil
import signal
import socket
import tempfile
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import ray
from ray import _raylet
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.state import available_resources_per_node

from turbo.errors import Error
from turbo.serve.replicas.placement import Machine

_LOOPBACK = "127.0.0.1"
_UNUSED_PORTS = (
    _raylet.METRICS_AGENT_PORT_NAME,
    _raylet.METRICS_EXPORT_PORT_NAME,
    _raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
)
_OBJECT_STORE_BYTES = 80 << 20  # about the least that Ray takes: no request passes through it
_LONGEST_TEMP_FOLDER = 24  # Ray's sockets lie 83 characters below it, and a socket's path has at most 107
_CONNECT_SECONDS = 10


class _Node(Node):  # type: ignore[misc]
    def start_raylet(self, *arguments: Any) -> None:
        """Says which ports its agents will have. It gives them 15 s to say so, which a busy machine can miss."""
        ports = {_raylet.RUNTIME_ENV_AGENT_PORT_NAME: self._ray_params.runtime_env_agent_port}
        for name, port in (ports | dict.fromkeys(_UNUSED_PORTS, -1)).items():
            _raylet.persist_port(self.get_session_dir_path(), self.node_id, name, port)
        super().start_raylet(*arguments)


@contextlib.contextmanager
def local_ray(machine: Machine) -> Iterator[None]:
    parent = tempfile.gettempdir()
    folder = tempfile.mkdtemp(prefix="turbo-", dir=parent if len(parent) <= _LONGEST_TEMP_FOLDER else "/tmp")
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        try:
            address = stack.enter_context(local_node(machine, folder))
        except Exception as cause:  # Ray raises plain ones
            stack.pop_all()
            raise Error(f"cannot start Ray, whose logs are in {folder}: {cause}") from None
        stack.enter_context(_connected(address, "cannot use the Ray that was started here"))
        yield


@contextlib.contextmanager
def local_node(machine: Machine, folder: str, head: str | None = None) -> Iterator[str]:
    """Starts a node on loopback, as a head or to join one, and yields the head's address.

    For the main thread: Ray's processes die with the thread that starts them, even if this process is killed.
    """
    with contextlib.ExitStack() as stack:
        settings = RayParams(
            node_ip_address=_LOOPBACK,
            gcs_address=head,
            num_cpus=machine.cpus,
            num_gpus=machine.gpus,
            resources={"TPU": 0},  # with /dev/vfio, Ray would ask Google's metadata server what kind of TPU this is
            object_store_memory=_OBJECT_STORE_BYTES,
            temp_dir=folder,
            no_monitor=True,
            include_log_monitor=False,
            runtime_env_agent_port=stack.enter_context(_held_port()),
        )
        node = _Node(settings, head=head is None, shutdown_at_exit=False)
        stack.callback(node.kill_all_processes, check_alive=False, allow_graceful=True, wait=True)
        yield node.gcs_address


def joined_ray(address: str) -> contextlib.AbstractContextManager[None]:
    if address != "auto":
        _check_reachable(address)
    advice = "turbo serve must run on one of the cluster's machines, with the same Ray, Python and token"
    return _connected(address, f"cannot join Ray at {address} ({advice})")


def free_machines() -> list[Machine]:
    names = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
    free = available_resources_per_node()
    return [
        Machine(name, int(free[node].get("CPU", 0)), int(free[node].get("GPU", 0)))
        for node, name in names.items()
        if node in free
    ]


def has_gpus() -> bool:
    return bool(ray.cluster_resources().get("GPU"))


@contextlib.contextmanager
def _held_port() -> Iterator[int]:
    """One that nothing else will be given, and that can still be bound."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((_LOOPBACK, 0))
        yield holder.getsockname()[1]


def _check_reachable(address: str) -> None:
    """Ray itself would try for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise Error(f"--ray-address must be the head's HOST:PORT, as `ray start` prints it, or auto, not {address!r}")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as cause:
        raise Error(f"cannot reach Ray at {address}: {getattr(cause, 'strerror', None) or cause}") from None


@contextlib.contextmanager
def _connected(address: str, failure: str) -> Iterator[None]:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except SystemExit:  # Ray's handler of SIGTERM
            raise SystemExit from None
        except Exception as cause:
            reason = str(cause.__cause__ or cause).partition(" Last connection error")[0]  # a traceback follows
            raise Error(f"{failure}: {reason}") from None
        signal.signal(signal.SIGTERM, on_sigterm)
        yield
    finally:
        ray.shutdown()
