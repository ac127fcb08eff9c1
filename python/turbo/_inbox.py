"""The requests that one consumer has in flight, and waiting for their updates: in a thread, or on an event loop."""

import asyncio
import contextlib
import resource
import select
from collections.abc import Iterator

from turbo import _core
from turbo._reply import Reply
from turbo._request import Job
from turbo._runtime import Runtime
from turbo.errors import Error


def open_outbox() -> _core.Outbox:
    try:
        return _core.Outbox()
    except Error as problem:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        raise Error(
            f"{problem}. Each open stream holds one of this process's {limit} file descriptors: close some, raise "
            "`ulimit -n`, or use infer or astream_infer, whose requests share one."
        ) from None


def wait_for(outbox: _core.Outbox) -> None:
    """Python does the waiting, so that Ctrl-C interrupts it."""
    poll = select.poll()
    poll.register(outbox.fileno(), select.POLLIN)
    poll.poll()


class Inbox:
    """For one thread at a time."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._outbox = open_outbox()
        self._replies: dict[int, Reply] = {}
        self._image_bytes: dict[int, int] = {}  # of the requests that have images

    def __len__(self) -> int:
        return len(self._replies)

    @property
    def image_bytes(self) -> int:
        return sum(self._image_bytes.values())

    def fileno(self) -> int:
        return self._outbox.fileno()

    def submit(self, job: Job) -> int:
        request = self._runtime.submit(job.request, self._outbox, job.guide)
        self._replies[request] = job.reply
        if job.image_bytes:
            self._image_bytes[request] = job.image_bytes
        return request

    def wait(self) -> list[Reply]:
        self._runtime.check_process()  # a forked child shares the descriptor, and would take its parent's wake-up
        wait_for(self._outbox)
        return self.collect()

    def collect(self) -> list[Reply]:
        """Hands each waiting update to its reply, and returns those that have news."""
        changed = []
        for update in self._outbox.take():
            request = update.request
            if (reply := self._replies.get(request)) is None:
                continue
            reply.add(update)
            if reply.finish_reason:
                self._drop(request)
            elif reply.ended_early:
                self._runtime.cancel(request)
            if reply.has_news:
                changed.append(reply)
        return changed

    def forget(self, request: int) -> None:
        if self._drop(request):
            self._runtime.cancel(request)

    def cancel_all(self) -> None:
        for request in list(self._replies):
            self._runtime.cancel(request)

    def _drop(self, request: int) -> Reply | None:
        self._image_bytes.pop(request, None)
        return self._replies.pop(request, None)


class LoopInbox:
    """Serves all of an event loop's streams through one descriptor, which it watches only while there are any."""

    def __init__(self, runtime: Runtime, loop: asyncio.AbstractEventLoop) -> None:
        self._runtime = runtime
        self._inbox = Inbox(runtime)
        self._loop = loop
        self._wakers: dict[Reply, asyncio.Event] = {}

    @contextlib.contextmanager
    def submit(self, job: Job) -> Iterator[None]:
        """Leaving the block cancels the request, unless it has ended."""
        request = self._inbox.submit(job)
        if not self._wakers:
            self._loop.add_reader(self._inbox.fileno(), self._wake)
        self._wakers[job.reply] = asyncio.Event()
        try:
            yield
        finally:
            self._inbox.forget(request)
            del self._wakers[job.reply]
            if not self._wakers:
                self._loop.remove_reader(self._inbox.fileno())

    async def wait(self, reply: Reply) -> None:
        """Until the reply has news. A slow reader holds up nobody: its tokens gather in its reply."""
        self._runtime.check_process()
        await self._wakers[reply].wait()
        self._wakers[reply].clear()

    def _wake(self) -> None:
        for reply in self._inbox.collect():
            self._wakers[reply].set()
