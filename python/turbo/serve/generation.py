"""One request's replies on their way out of the engine. They never wait for the client."""

import asyncio
import dataclasses
import time
from collections.abc import Sequence

from turbo._inbox import LoopInbox
from turbo._reply import Reply, Response
from turbo._request import Job
from turbo.serve.errors import ApiError, api_error, failed_reply
from turbo.serve.metrics import Metrics, ReplyMeter
from turbo.serve.settings import MAX_HELD_TOKENS


class Generation:
    def __init__(self, inbox: LoopInbox, gate: asyncio.Semaphore, metrics: Metrics) -> None:
        self.error: ApiError | None = None
        self.held_tokens = 0  # in the pieces that have not been taken
        self._inbox, self._gate, self._metrics = inbox, gate, metrics
        self._arrived = time.monotonic()
        self._meters: list[ReplyMeter] = []
        self._task: asyncio.Task[None] | None = None
        self._stopped = False
        self._pieces: list[Response] = []
        self.changed = asyncio.Event()

    def start(self, jobs: Sequence[Job]) -> None:
        self._meters = [ReplyMeter(self._metrics, self._arrived, job.input_token_len) for job in jobs]
        self._task = asyncio.create_task(self._run(jobs))
        self._task.add_done_callback(self._finish)
        if self._stopped:
            self._task.cancel()

    @property
    def ended(self) -> bool:
        return all(meter.latest.finish_reason for meter in self._meters)

    def take(self) -> list[Response]:
        pieces, self._pieces, self.held_tokens = self._pieces, [], 0
        return pieces

    def abort(self) -> None:
        self._stopped = True
        if self._task:
            self._task.cancel()

    def fail(self, error: ApiError) -> None:
        if not (self._task and self.ended):
            self.error = self.error or error
            self.abort()

    async def wait(self) -> None:
        """Until the engine has been told of every reply's end."""
        if self._task:
            await asyncio.wait([self._task])

    def summary(self) -> str:
        """For the log, so it holds no text."""
        latest = [meter.latest for meter in self._meters]
        firsts = [meter.first_token - self._arrived for meter in self._meters if meter.first_token]
        return (
            f"prompt={sum(piece.input_token_len for piece in latest)} "
            f"cached={sum(piece.cached_tokens for piece in latest)} "
            f"generated={sum(piece.generate_token_len for piece in latest)} "
            f"finish={','.join(sorted({piece.finish_reason or 'abort' for piece in latest})) or 'refused'}"
        ) + (f" first_token={min(firsts):.3f}s" if firsts else "")

    async def _run(self, jobs: Sequence[Job]) -> None:
        async with self._gate:
            await asyncio.gather(*map(self._follow, jobs, self._meters), return_exceptions=True)

    async def _follow(self, job: Job, meter: ReplyMeter) -> None:
        try:
            with self._inbox.submit(job):
                meter.submitted()
                while not meter.latest.finish_reason:
                    await self._inbox.wait(job.reply)
                    self._add(job.reply, meter)
        except Exception as problem:
            self.fail(api_error(problem))

    def _add(self, reply: Reply, meter: ReplyMeter) -> None:
        piece = reply.take()
        if piece.finish_reason == "error":
            raise failed_reply(piece.error_message or "the engine failed", reply.fault)
        self.held_tokens += len(piece.token_ids) + sum(map(len, piece.logprobs or ()))
        if self.held_tokens > MAX_HELD_TOKENS:
            raise ApiError(
                413,
                f"over {MAX_HELD_TOKENS} tokens and logprobs are waiting to be sent: "
                "read the answer as a stream, or lower n, max_tokens or the logprobs",
            )
        meter.add(piece, reply.queued_seconds)
        self._pieces.append(piece)
        self.changed.set()

    def _finish(self, _: object) -> None:
        """Gives a last piece to each reply that was cut short."""
        for index, meter in enumerate(self._meters):
            if not meter.latest.finish_reason:
                counts = {name: getattr(meter.latest, name) for name in _COUNTS}
                meter.add(Response(finish_reason="error" if self.error else "abort", index=index, **counts))
                self._pieces += [] if self.error else [meter.latest]
        self.changed.set()


_COUNTS = [field.name for field in dataclasses.fields(Response) if field.name.endswith(("_len", "_tokens"))]
