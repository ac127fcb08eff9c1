"""The listening socket."""

import contextlib
import errno
import socket

from turbo.errors import Error
from turbo.serve.settings import DEAD_CLIENT_SECONDS


def reserve_port(host: str, port: int) -> socket.socket:
    """Binds without listening, so that clients are refused while the model loads, as is a second server."""
    try:
        addresses = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, kind, protocol, _, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
        with contextlib.ExitStack() as on_failure:
            listener = on_failure.enter_context(socket.socket(family, kind, protocol))
            try:
                listener.bind(address)
            except OSError:  # only now, since two sockets that both allow reuse can bind one port
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                listener.bind(address)
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
            on_failure.pop_all()
    except (OSError, UnicodeError) as cause:
        raise _cannot_listen(host, port, cause) from None
    return listener


def listen(listener: socket.socket) -> None:
    """Connections inherit these options."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    with contextlib.suppress(OSError):  # some sandboxes lack it
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * DEAD_CLIENT_SECONDS)
    try:
        listener.listen()
    except OSError as cause:
        host, port = listener.getsockname()[:2]
        raise _cannot_listen(host, port, cause) from None


def _cannot_listen(host: str, port: int, cause: Exception) -> Error:
    if isinstance(cause, OSError) and cause.errno == errno.EADDRINUSE:
        return Error(f"port {port} of {host} is already in use: stop what holds it, or choose another --server-port")
    return Error(f"cannot listen on port {port} of {host}: {getattr(cause, 'strerror', None) or cause}")
