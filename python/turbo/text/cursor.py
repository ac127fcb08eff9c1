"""Lets a parser read text that arrives in pieces as if it were whole."""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields when it needs more text
Sink = Callable[[str], object]

SPACE = " \t\r\n"


class Cursor:
    """No method answers until more text could not change the answer, so a parse cannot depend on the pieces.

    It never goes back, and keeps no more unread text than the start of a mark, so reading takes linear time.
    """

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._record: list[str] | None = None
        self.ended = False

    @property
    def exhausted(self) -> bool:
        return self.ended and self._at == len(self._text)

    def feed(self, piece: str) -> None:
        self._text, self._at = self._text[self._at :] + piece, 0

    def start_recording(self) -> None:
        self._record = []

    def stop_recording(self) -> str:
        """What was read since `start_recording`; nothing if it has been stopped already."""
        record, self._record = self._record, None
        return "".join(record or ())

    def peek(self, *marks: str) -> Reading[str]:
        """The first of `marks` that comes next, or ""."""
        for mark in marks:
            while not self.ended and len(ahead := self._ahead(len(mark))) < len(mark) and mark.startswith(ahead):
                yield
            if self._text.startswith(mark, self._at):
                return mark
        return ""

    def take(self, *marks: str) -> Reading[str]:
        return self._read(len((yield from self.peek(*marks))))

    def character(self) -> Reading[str]:
        """The next one, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._read(1)

    def space(self) -> Reading[str]:
        parts: list[str] = []
        yield from self._run(_run_of(SPACE, negated=False), parts.append)
        return "".join(parts)

    def before(self, characters: str) -> Reading[str]:
        """Reads up to any of `characters`, or to the end."""
        parts: list[str] = []
        yield from self._run(_run_of(characters, negated=True), parts.append)
        return "".join(parts)

    def pour(self, sink: Sink, *marks: str) -> Reading[str]:
        """Gives `sink` the text as it comes, up to one of `marks`. Returns that mark, unread, or "" at the end."""
        plain = _run_of("".join(mark[0] for mark in marks), negated=True)
        while True:
            yield from self._run(plain, sink)
            if (mark := (yield from self.peek(*marks))) or self.exhausted:
                return mark
            sink(self._read(1))

    def _run(self, pattern: re.Pattern[str], sink: Sink) -> Reading[None]:
        while True:
            if match := pattern.match(self._text, self._at):
                sink(self._read(match.end() - self._at))
            if self._at < len(self._text) or self.ended:
                return
            yield

    def _ahead(self, count: int) -> str:
        return self._text[self._at : self._at + count]

    def _read(self, count: int) -> str:
        text = self._ahead(count)
        self._at += len(text)
        if self._record is not None:
            self._record.append(text)
        return text


@functools.cache
def _run_of(characters: str, *, negated: bool) -> re.Pattern[str]:
    return re.compile(f"[{'^' * negated}{re.escape(characters)}]+" if characters else "(?s).+")
