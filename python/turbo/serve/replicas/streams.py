"""A streamed answer as its client sees it, which may be the work of one replica after another."""

import itertools
import json
import re
from typing import Any

from turbo.serve import wire
from turbo.serve.errors import ApiError
from turbo.serve.routes import messages, responses

_END = b"\n\n"  # of an event
# What the routes' writers send before a first token: once, again and again, and when their engine fails.
_OPENING = re.compile(rb'data: \{"id":"chatcmpl.*"delta":\{"role":|event: (message_start|response\.created)\n')
_IDLE = re.compile(rb":|event: (ping|response\.in_progress)\n")
_FAULT = re.compile(
    rb'(data: \{"error":|event: error\n|event: response\.failed\n).*"(type|code)":"(server|api|overloaded)_error"'
)
_IDENTITY = re.compile(rb'[0-9a-f]{24}(?=")|"created(?:_at)?":\d+')  # what differs between two openings
_SEQUENCE_NUMBER = re.compile(rb'(?<="sequence_number":)\d+(?=\}\n\n)')
_MESSAGE = re.compile(rb'"message":("(?:[^"\\]|\\.)*")')


def error_in(data: bytes, status: int) -> ApiError:
    """From an error's body or event, in any of the APIs."""
    found = _MESSAGE.search(data)
    message = json.loads(found[1]) if found else f"a replica answered with the status {status}"
    return ApiError(status, message, headers={"retry-after": "1"} if status == 503 else None)


class Stream:
    """Until the first token, another replica can take over: its opening is dropped, and it takes the first one's id."""

    def __init__(self, path: str) -> None:
        self.begun = False  # to answer
        self._path = path
        self._openings: list[bytes] = []  # that the client has had; a chat has one for each reply
        self._sent = 0  # events
        self.restart()

    def restart(self) -> None:
        """Before each replica's first bytes."""
        self._rest = b""
        self._to_drop = len(self._openings)
        self._taken_over = bool(self._sent)
        self._renamed: dict[bytes, bytes] = {}

    def pass_on(self, data: bytes) -> bytes:
        """Returns whole events only, so that an error can follow them. Raises for a fault before the first token."""
        events, end, self._rest = (self._rest + data).rpartition(_END)
        events += end
        if not self.begun:
            events = self._read_start(events)
        if self._taken_over:
            for new, first in self._renamed.items():
                events = events.replace(new, first)
            numbers = itertools.count(self._sent)
            events = _SEQUENCE_NUMBER.sub(lambda _: b"%d" % next(numbers), events)
        self._sent += events.count(_END)
        return events

    def fail(self, error: ApiError) -> bytes:
        if self._path == "/v1/messages":
            return messages.failure(error)
        if self._path == "/v1/responses":
            event = {"type": "response.failed", "response": responses.failed(self._response(), error)}
            return wire.event({**event, "sequence_number": self._sent}, "response.failed")
        return error.last_events()

    def _read_start(self, data: bytes) -> bytes:
        kept, openings = [], []
        for event in data.split(_END)[:-1]:
            if self.begun or _IDLE.match(event):
                pass
            elif _FAULT.match(event):
                raise error_in(event, 503)
            elif not _OPENING.match(event):
                self.begun = True
            elif self._to_drop:
                self._to_drop -= 1
                pairs = zip(_IDENTITY.findall(event), _IDENTITY.findall(self._openings[0]), strict=False)
                self._renamed = {new: first for new, first in pairs if new != first}
                continue
            else:
                openings.append(event)
            kept.append(event + _END)
        self._openings += openings
        return b"".join(kept)

    def _response(self) -> dict[str, Any]:
        return dict(json.loads(self._openings[0].partition(b"data: ")[2])["response"]) if self._openings else {}
