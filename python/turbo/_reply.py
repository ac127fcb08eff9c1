"""What a request returns, and how it is made from the runtime's updates."""

import dataclasses
from collections.abc import Set
from typing import Any

from turbo import _core
from turbo.text.detokenizer import Detokenizer
from turbo.text.stop_strings import StopStrings


@dataclasses.dataclass(slots=True)
class Response:
    """A reply, or a piece of a streamed one. A piece holds only new text, ids and logprobs; its counts are totals."""

    text: str = ""
    generate_token_len: int = 0
    input_token_len: int = 0
    finish_reason: str | None = None  # on the last piece: "stop", "length", "abort" or "error"
    token_ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[dict[int, float]] | None = None  # for each token: the best ones, and the chosen one
    index: int = 0  # of the prompt, among those of one call
    cached_tokens: int = 0  # of the prompt, which came from the prefix cache
    error_code: str | None = None  # "invalid_request", or "internal_error" for one that the engine failed
    error_message: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class Reply:
    """Gathers one request's updates until they are taken as a Response."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        stop_strings: StopStrings | None,
        *,
        stop_ids: Set[int],
        include_stop: bool,
        min_new_tokens: int,
        with_logprobs: bool,
        input_token_len: int,
        index: int,
    ) -> None:
        self._detokenizer = detokenizer
        self._stop_strings = stop_strings
        self._stop_ids = stop_ids
        self._include_stop = include_stop
        self._min_new_tokens = min_new_tokens
        self._with_logprobs = with_logprobs
        self._input_token_len = input_token_len
        self._index = index

        self._generated = 0
        self._cached_tokens = 0
        self._error: str | None = None
        self.finish_reason: str | None = None

        # Since the last take().
        self._tokens: list[int] = []
        self._logprobs: list[dict[int, float]] = []
        self._text: list[str] = []

    @property
    def met_stop_string(self) -> bool:
        """The runtime does not know, so the request must be cancelled. The reply finishes once its pages are free."""
        return self._stop_strings is not None and self._stop_strings.found

    @property
    def has_news(self) -> bool:
        return bool(self._tokens or self.finish_reason)

    def add(self, update: _core.Update) -> None:
        reason = update.finish_reason
        if not self.met_stop_string:
            self._cached_tokens = max(self._cached_tokens, update.cached_tokens)
            tokens = update.tokens
            if reason == "stop" and tokens and tokens[-1] in self._stop_ids:
                stop = tokens.pop()
                if self._include_stop:
                    self._detokenizer.reveal(stop)
                    tokens.append(stop)
            if self._stop_strings:
                del tokens[self._search(self._stop_strings, tokens) :]
            self._tokens += tokens
            self._generated += len(tokens)
            if self._with_logprobs:
                self._logprobs += update.logprobs[: len(tokens)]
        if reason:
            self._finish(reason, update.error)

    def take(self) -> Response:
        if not self._stop_strings:
            self._text.append(self._detokenizer.push(self._tokens))
            if self.finish_reason:
                self._text.append(self._detokenizer.flush())
        response = Response(
            text="".join(self._text),
            generate_token_len=self._generated,
            input_token_len=self._input_token_len,
            finish_reason=self.finish_reason,
            token_ids=self._tokens,
            logprobs=self._logprobs if self._with_logprobs else None,
            index=self._index,
            cached_tokens=self._cached_tokens,
            error_code=None if self._error is None else "internal_error",
            error_message=self._error,
        )
        self._tokens, self._logprobs, self._text = [], [], []
        return response

    def _search(self, stops: StopStrings, tokens: list[int]) -> int:
        """Decodes a token at a time, so that the reply ends at the same one however they came. Returns how many."""
        for count, token in enumerate(tokens, 1):
            armed = self._generated + count > self._min_new_tokens
            self._text.append(stops.push(self._detokenizer.push((token,)), armed=armed))
            if stops.found:
                return count
        return len(tokens)

    def _finish(self, reason: str, error: str) -> None:
        if self.met_stop_string:
            self.finish_reason = "stop"
            return
        self.finish_reason, self._error = reason, error if reason == "error" else None
        if self._stop_strings:
            self._text += (self._stop_strings.flush(), self._detokenizer.flush())
