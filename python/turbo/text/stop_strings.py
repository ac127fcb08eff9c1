"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """The match that ends first wins, and the longest among those, so the cut is the same however the text is split."""

    def __init__(self, stops: Sequence[str], *, include: bool) -> None:
        self._stops = stops
        self._include = include
        self._held = ""  # the longest end of the text so far that could begin a stop string
        self.found = False

    def push(self, piece: str, *, armed: bool = True) -> str:
        """Returns the text that is now certain. A match that ends in a piece which is not `armed` is passed over."""
        text = self._held + piece
        if armed and (match := self._first_match(text)):
            end, start = match
            self.found, self._held = True, ""
            return text[: end if self._include else start]
        certain = min(_partial_match(text, stop) for stop in self._stops)
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str) -> tuple[int, int] | None:
        """The end and start of the first match that reaches past the held text."""
        starts = ((stop, text.find(stop, max(0, len(self._held) - len(stop) + 1))) for stop in self._stops)
        return min(((start + len(stop), start) for stop, start in starts if start >= 0), default=None)


def _partial_match(text: str, stop: str) -> int:
    """Where the longest unfinished `stop` at the end of `text` starts; len(text) for none."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
