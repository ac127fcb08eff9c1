"""What stands behind the listening socket: one engine's service, or the front of several replicas."""

import abc
from collections.abc import Container
from typing import ClassVar

from turbo._fields import byte_count
from turbo.serve.budget import Budget
from turbo.serve.errors import ApiError, overloaded
from turbo.serve.settings import ServerConfig

SHUTTING_DOWN = "the server is shutting down"


class Host(abc.ABC):
    """Belongs to the event loop on which it was made."""

    sockets_per_client: ClassVar[int] = 1

    def __init__(self, config: ServerConfig) -> None:
        self.config = config
        self.stopping = False  # it takes no more requests
        self.hurried = False  # and does not wait for those that are open
        most_bytes = byte_count(config.max_queued_bytes)
        self.bodies = Budget(most_bytes, f"open requests would hold over {most_bytes} bytes (--max-queued-bytes)")

    @abc.abstractmethod
    def fault(self) -> str | None:
        """Why it can never answer again."""

    @abc.abstractmethod
    def fail_all(self, error: ApiError) -> None:
        """Ends the open requests."""

    def stop(self) -> None:
        """A second call ends the open requests."""
        self.hurried, self.stopping = self.stopping, True

    def terminate(self) -> None:
        """Stops at a client's request."""
        if not self.config.allow_terminate_by_client:
            raise ApiError(400, "a client cannot stop the server unless it has --allow-terminate-by-client")
        self.stop()

    def _check_admission(self, session_id: int | None, open_sessions: Container[int | None]) -> None:
        if self.stopping:
            raise overloaded(SHUTTING_DOWN)
        if session_id is not None and session_id in open_sessions:
            raise ApiError(409, f"session_id {session_id} is in use by another request", param="session_id")
