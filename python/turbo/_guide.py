"""Guided requests: threads that turn each token into the mask for the next, so that the forward loop need not."""

import contextlib
import os
import queue
import select
import threading
import time
import weakref
from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from turbo import _core
from turbo.errors import Error

_THREADS = 4  # for first masks, and as many for later ones
_CLOSING_SECONDS = 5


class Guide(Protocol):
    """One request's place in a grammar. Its calls come from any thread, one at a time, and may raise."""

    def mask(self) -> NDArray[np.uint32]:
        """The tokens allowed next, as bit t % 32 of word t // 32, for all below token_limit. It releases the GIL."""

    def advance(self, token: int) -> None:
        """Takes each token but the request's last."""

    def fork(self) -> "Guide":
        """A copy that goes on alone. It is asked for only for drafts, and for several replies to one prompt."""


_Tasks = queue.SimpleQueue[tuple[int, list[int], list[int]] | None]  # a request, its new tokens and drafts; or "end"


class _Channels:
    """What the threads wait on."""

    def __init__(self) -> None:
        self.tokens = _core.Outbox()
        # A first mask may compile a grammar. Those have threads of their own, so they stall no running request.
        self.first, self.later = _Tasks(), _Tasks()
        self._stopped, self._stop = os.pipe()
        for descriptor in (self._stopped, self._stop):
            weakref.finalize(self, os.close, descriptor).atexit = False
        self._poll = select.poll()
        for descriptor in (self.tokens.fileno(), self._stopped):
            self._poll.register(descriptor, select.POLLIN)

    def wait(self) -> bool:
        """For tokens. False means "stop"."""
        return self._stopped not in dict(self._poll.poll())

    def stop(self) -> None:
        os.write(self._stop, b"!")
        for tasks in (self.first, self.later) * _THREADS:
            tasks.put(None)


class Guides:
    """Submits guided requests to an engine, and supplies their masks. It is thread-safe."""

    def __init__(self, engine: _core.Engine) -> None:
        self._engine = engine
        self._pid = os.getpid()
        self._lock = threading.RLock()  # the garbage collector may call `close` on a thread that holds it
        self._guides: dict[int, Guide] = {}  # of the requests that have not ended
        self._threads: list[threading.Thread] = []
        self._channels: _Channels | None = None
        self._closed = False

    def submit(self, request: _core.Request, outbox: _core.Outbox, guide: Guide) -> int:
        """As `_core.Engine.submit`. If the guide raises, the request ends with "error" and the exception's text."""
        with self._lock:
            if self._closed:
                raise Error("the engine is closed")
            channels = self._channels = self._channels or self._start()
            request_id = self._engine.submit(request, outbox, channels.tokens)
            self._guides[request_id] = guide
            channels.first.put((request_id, [], []))
        return request_id

    def close(self) -> None:
        """Cancels the guided requests, and ends the threads."""
        if os.getpid() != self._pid:
            return  # a forked child has none of the threads, and shares the pipe with its parent
        with self._lock:
            self._closed = True
            channels, self._channels = self._channels, None
            threads, self._threads = self._threads, []
            while self._guides:
                self._engine.cancel(self._guides.popitem()[0])
        if channels:
            channels.stop()
        if threading.current_thread() in threads:
            return
        # A thread that is still in a grammar's native code when the interpreter exits can abort the process.
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _start(self) -> _Channels:
        channels = None
        try:
            channels = _Channels()
            self._spawn(self._listen, channels)
            for tasks in (channels.first, channels.later) * _THREADS:
                self._spawn(self._work, tasks)
        except (OSError, RuntimeError) as problem:
            if channels:
                channels.stop()
            raise Error(f"cannot start the threads for structured output: {problem}") from None
        return channels

    def _spawn(self, target: Callable[..., None], argument: object) -> None:
        thread = threading.Thread(target=target, args=[argument], name="turbo guide", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _listen(self, channels: _Channels) -> None:
        while channels.wait():
            for update in channels.tokens.take():
                if update.finish_reason is None:
                    channels.later.put((update.request, update.tokens, update.drafts))
                else:
                    with self._lock:  # `submit` may not have stored the guide yet
                        self._guides.pop(update.request, None)

    def _work(self, tasks: _Tasks) -> None:
        while task := tasks.get():
            self._supply(*task)

    def _supply(self, request: int, tokens: list[int], drafts: list[int]) -> None:
        """A request has one task at a time, since its next token needs this mask."""
        if (guide := self._guides.get(request)) is None:
            return
        try:
            for token in tokens:
                guide.advance(token)
            self._engine.allow(request, _masks(guide, drafts) if drafts else guide.mask())
        except BaseException as problem:  # a panic in Rust is not an Exception
            text = str(problem) or type(problem).__name__
            self._engine.fail(request, text.encode(errors="replace").decode())


def _masks(guide: Guide, drafts: list[int]) -> NDArray[np.uint32]:
    """The next mask, and one after each draft, for as long as the grammar allows them."""
    masks = [guide.mask()]
    with contextlib.suppress(Error):  # a grammar that fails after a draft may never get there
        for draft in drafts:
            if draft // 32 >= len(masks[-1]) or not masks[-1][draft // 32] >> draft % 32 & 1:
                break
            guide = guide.fork() if len(masks) == 1 else guide
            guide.advance(draft)
            masks.append(guide.mask())
    return np.stack(masks)
