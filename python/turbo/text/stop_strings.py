"""Finds stop strings in text that arrives in pieces."""

import bisect
from collections.abc import Sequence


class StopStrings:
    """The match that ends first wins, and the longest among those, so the cut is the same however the text is split."""

    def __init__(self, stops: Sequence[str], *, include: bool) -> None:
        self._stops = sorted(set(stops))
        self._initials = {stop[0] for stop in stops}
        self._include = include
        self._held = ""  # the longest end of the text so far that could begin a stop string
        self.found: str | None = None

    def push(self, piece: str, *, armed: bool = True) -> str:
        """Returns the text that is now certain. A match that ends in a piece which is not `armed` is passed over."""
        text = self._held + piece
        if armed and (match := self._first_match(text)):
            end, start = match
            self.found, self._held = text[start:end], ""
            return text[: end if self._include else start]
        certain = next((start for start in range(len(text)) if self._begins_stop(text, start)), len(text))
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str) -> tuple[int, int] | None:
        """The end and start of the first match that reaches past the held text."""
        starts = ((stop, text.find(stop, max(0, len(self._held) - len(stop) + 1))) for stop in self._stops)
        return min(((start + len(stop), start) for stop, start in starts if start >= 0), default=None)

    def _begins_stop(self, text: str, start: int) -> bool:
        """Whether the text from `start` is an unfinished stop string. A start that fails is never tried again."""
        if text[start] not in self._initials:
            return False
        rest = text[start:]
        following = bisect.bisect_right(self._stops, rest)
        return following < len(self._stops) and self._stops[following].startswith(rest)
