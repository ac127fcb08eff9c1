"""Which replica gets a request: the one that has most of its prompt cached, unless that one is overloaded."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from turbo.serve.replicas.prefixes import BLOCK_BYTES, Mark, Match, Prefixes, marks_of
from turbo.serve.routes.sampling import Multiple

_WITH_SESSIONS = ("/v1/chat/completions", "/v1/completions", "/generate")
_GENERATING = (*_WITH_SESSIONS, "/v1/messages", "/v1/responses")


class Gist(NamedTuple):
    """What the front needs to know of a request. Judging it is left to the replica."""

    marks: Sequence[Mark] = ()
    replies: int = 1
    session_id: int | None = None


def gist_of(path: str, body: bytes) -> Gist:
    with contextlib.suppress(ValueError):
        if path in _GENERATING and isinstance(fields := json.loads(body), dict):
            asked = Multiple.model_validate(fields if path in _WITH_SESSIONS else {})
            prompts = fields.get("prompt")
            several = isinstance(prompts, list) and prompts and not isinstance(prompts[0], int)
            return Gist(marks_of(fields), asked.n * (len(fields["prompt"]) if several else 1), asked.session)
    return Gist()


@dataclasses.dataclass(slots=True, eq=False)
class Traffic:
    """What the front has sent to one engine."""

    batch: int  # the most replies that the engine runs at once
    prefixes: Prefixes
    load: int = 0  # open replies
    last_prompt: float = 0.0  # when

    @contextlib.contextmanager
    def carrying(self, gist: Gist) -> Iterator[None]:
        if gist.marks:
            self.prefixes.add(gist.marks)
            self.last_prompt = time.monotonic()
        self.load += gist.replies
        try:
            yield
        finally:
            self.load -= gist.replies


def choose(candidates: Sequence[Traffic], gist: Gist) -> Traffic:
    least = min(traffic.load for traffic in candidates)

    def merit(traffic: Traffic) -> tuple[int, int, float]:
        match = traffic.prefixes.match(gist.marks)
        overloaded = traffic.load - least >= _slack(match, traffic.batch, least)
        # The cache keeps whole pages. A conversation also has its last answer there, which no mark shows.
        saving = match.length if match.continues else match.length // BLOCK_BYTES * BLOCK_BYTES
        return -1 if overloaded else saving, -traffic.load, -traffic.last_prompt

    return max(candidates, key=merit)


def _slack(match: Match, batch: int, least: int) -> float:
    """How far a replica's load may pass the least.

    Moving a conversation costs its whole history. A beginning that many prompts share, as a system prompt, is paid for
    once by each replica, and would otherwise draw them all to one.
    """
    return min(8, batch) + least / 2 if match.continues else min(2, batch) + least / 4
