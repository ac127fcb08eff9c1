"""A request for a text's cross-entropy, which waits its turn and is cancelled as any other is."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from turbo import _core
from turbo._inbox import LoopInbox
from turbo._reply import Reply, Stops
from turbo._request import Job, encode_prompt, logits_request
from turbo._runtime import Runtime
from turbo._score import check_scorable, mean_loss
from turbo.serve.errors import ApiError, overloaded
from turbo.serve.generation import Generation
from turbo.serve.metrics import Metrics
from turbo.serve.settings import MAX_LOGITS_BYTES
from turbo.text.detokenizer import Detokenizer
from turbo.text.prompt import Prompt, PromptOptions


class _Logits(Reply):
    """A reply of no tokens, which keeps its prompt's logits."""

    values: NDArray[np.float32] | None = None

    def add(self, update: _core.Update) -> None:
        super().add(update)
        self.values = update.logits


class Score:
    """One request's work, and the WholeWriter of its answer."""

    def __init__(self, runtime: Runtime, prompt: Prompt) -> None:
        self._runtime, self._prompt = runtime, prompt
        self._loss: float | None = None

    def job(self) -> Job:
        runtime = self._runtime
        self._ids = ids = encode_prompt(runtime, self._prompt, PromptOptions(do_preprocess=False)).ids
        check_scorable(ids)
        request = logits_request(runtime, ids)
        if len(ids) > (most := MAX_LOGITS_BYTES // (4 * runtime.vocabulary)):
            problem = (
                f"input has {len(ids)} tokens, over the limit of {most}, whose logits take {MAX_LOGITS_BYTES} bytes"
            )
            raise ApiError(413, problem, param="input")
        detokenizer = Detokenizer(runtime.tokenizer, skip_special=True, starts_text=False)
        stops = Stops(set(), (), {}, include=False, min_new_tokens=0)
        self._logits = _Logits(detokenizer, stops, None, with_logprobs=False, input_token_len=len(ids), index=0)
        return Job(request, self._logits, len(ids))

    def reduce(self) -> None:
        """Frees the logits."""
        logits, self._logits.values = self._logits.values, None
        if logits is not None:
            self._loss = mean_loss(logits, self._ids)

    def whole(self, replies: object) -> Any:
        if self._loss is None:
            raise overloaded("the request was aborted")
        return {"ppl": self._loss}


class Scoring(Generation):
    """The engine delivers a text's logits whole, so these take turns, and only one text's are in memory."""

    def __init__(
        self,
        inbox: LoopInbox,
        gate: asyncio.Semaphore,
        metrics: Metrics,
        *,
        turn: asyncio.Lock,
        reduce: Callable[[], Awaitable[None]],
    ) -> None:
        super().__init__(inbox, gate, metrics)
        self._turn, self._reduce = turn, reduce

    async def _run(self, jobs: Sequence[Job]) -> None:
        async with self._turn:
            await super()._run(jobs)
            await self._reduce()
