"""What a request returns, and how it is made from the runtime's updates."""

import dataclasses
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

from turbo import _core
from turbo.text.calls import merged
from turbo.text.detokenizer import Detokenizer
from turbo.text.reply_parser import ReplyParser
from turbo.text.stop_strings import StopStrings


@dataclasses.dataclass(slots=True)
class Response:
    """A reply, or a piece of a streamed one. A piece holds only new text, ids and logprobs; its counts are totals."""

    text: str = ""
    generate_token_len: int = 0
    input_token_len: int = 0
    finish_reason: str | None = None  # on the last piece: "stop", "length", "tool_calls", "abort" or "error"
    token_ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[dict[int, float]] | None = None  # for each token: the best ones, and the chosen one
    index: int = 0  # of the prompt, among those of one call
    cached_tokens: int = 0  # of the prompt, which came from the prefix cache
    error_code: str | None = None  # "invalid_request", or "internal_error" for one that the engine failed
    error_message: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None  # OpenAI's; only a call's first delta has its id and name
    stop_word: str | None = None  # the one of the request's stop_words that ended it
    reasoning_token_len: int = 0  # among generate_token_len


def joined(pieces: Sequence[Response]) -> Response:
    """One reply's pieces as one."""
    last = pieces[-1]
    return dataclasses.replace(
        last,
        text="".join(piece.text for piece in pieces),
        token_ids=[token for piece in pieces for token in piece.token_ids],
        logprobs=None if last.logprobs is None else [row for piece in pieces for row in piece.logprobs or ()],
        reasoning_content="".join(piece.reasoning_content or "" for piece in pieces) or None,
        tool_calls=merged(delta for piece in pieces for delta in piece.tool_calls or ()) or None,
    )


class Stops(NamedTuple):
    ids: Set[int]
    strings: Sequence[str]
    words: Mapping[int | str, str]  # the request's own stop words, by their id or string
    include: bool
    min_new_tokens: int


class Reply:
    """Gathers one request's updates until they are taken as a Response."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        stops: Stops,
        parser: ReplyParser | None,
        *,
        with_logprobs: bool,
        input_token_len: int,
        index: int,
    ) -> None:
        self._detokenizer = detokenizer
        self._stops = stops
        self._stop_strings = StopStrings(stops.strings, include=stops.include) if stops.strings else None
        self._parser = parser
        self._with_logprobs = with_logprobs
        self._input_token_len = input_token_len
        self._index = index

        self._generated = 0
        self._reasoning_tokens = 0
        self._cached_tokens = 0
        self._stop_word: str | None = None
        self._error: str | None = None
        self.finish_reason: str | None = None
        self.fault = False  # it failed, and not by its own doing
        self.queued_seconds = 0.0  # from its submission to its first step, once it has had one
        # By a stop string, or its one tool call. The runtime does not know, so the request must be cancelled.
        # The reply finishes once its pages are free.
        self.ended_early = False

        # Since the last take().
        self._tokens: list[int] = []
        self._logprobs: list[dict[int, float]] = []
        self._text: list[str] = []

    @property
    def has_news(self) -> bool:
        return bool(self._tokens or self.finish_reason)

    def add(self, update: _core.Update) -> None:
        reason = update.finish_reason
        self.queued_seconds = self.queued_seconds or update.queued_seconds
        if not self.ended_early:
            self._cached_tokens = max(self._cached_tokens, update.cached_tokens)
            tokens, stop = update.tokens, None
            if reason == "stop" and tokens and tokens[-1] in self._stops.ids:
                stop = tokens.pop()
            count = self._read(tokens)
            if stop is not None and not self.ended_early:
                self._stop_word = self._stops.words.get(stop)
                if self._stops.include:
                    self._detokenizer.reveal(stop)
                    count += self._read([stop])
            if self._with_logprobs:
                self._logprobs += update.logprobs[:count]
        if reason:
            self.fault = update.fault
            self._finish(reason, update.error)

    def take(self) -> Response:
        reasoning, text, calls = self._parser.take() if self._parser else ("", "".join(self._text), [])
        response = Response(
            text=text,
            generate_token_len=self._generated,
            input_token_len=self._input_token_len,
            finish_reason=self.finish_reason,
            token_ids=self._tokens,
            logprobs=self._logprobs if self._with_logprobs else None,
            index=self._index,
            cached_tokens=self._cached_tokens,
            error_code=None if self._error is None else "internal_error",
            error_message=self._error,
            reasoning_content=reasoning or None,
            tool_calls=calls or None,
            stop_word=self._stop_word if self.finish_reason else None,
            reasoning_token_len=self._reasoning_tokens,
        )
        self._tokens, self._logprobs, self._text = [], [], []
        return response

    def _read(self, tokens: list[int]) -> int:
        """Returns how many of them belong to the reply."""
        before = self._generated
        if self._stop_strings or self._parser:
            for token in tokens:
                self._read_one(token)
                if self.ended_early:
                    break
        else:
            self._generated += len(tokens)
            self._text.append(self._detokenizer.push(tokens))
        self._tokens += tokens[: self._generated - before]
        return self._generated - before

    def _read_one(self, token: int) -> None:
        """A token at a time, so that the reply and its reasoning end at the same ones however they came."""
        self._generated += 1
        text = self._detokenizer.push((token,))
        if strings := self._stop_strings:
            text = strings.push(text, armed=self._generated > self._stops.min_new_tokens)
            if strings.found:
                self.ended_early, self._stop_word = True, self._stops.words.get(strings.found)
        self._write(text)

    def _write(self, text: str) -> None:
        if not (parser := self._parser):
            self._text.append(text)
            return
        was_reasoning = parser.in_reasoning
        parser.push(text)
        if was_reasoning or parser.in_reasoning:
            self._reasoning_tokens = self._generated
        self.ended_early |= parser.done

    def _finish(self, reason: str, error: str) -> None:
        if self.ended_early:
            reason = "stop"
        else:
            self._write((self._stop_strings.flush() if self._stop_strings else "") + self._detokenizer.flush())
        if self._parser:
            self._parser.finish()
            if reason == "stop" and self._parser.made_calls:
                reason = "tool_calls"
        self.finish_reason, self._error = reason, error if reason == "error" else None
