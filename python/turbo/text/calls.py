"""Tool calls as OpenAI's streamed deltas."""

import secrets
from collections.abc import Iterable
from typing import Any

Call = dict[str, Any]


class Calls:
    """Gathers what a parser finds until it is taken. Calls come one after another."""

    def __init__(self) -> None:
        self.count = 0
        self.open = False  # the last call's arguments have not ended
        self._deltas: list[Call] = []

    def begin(self, name: str) -> None:
        function = {"name": name, "arguments": ""}
        call_id = "call_" + secrets.token_hex(12)
        self._deltas.append({"index": self.count, "id": call_id, "type": "function", "function": function})
        self.count += 1
        self.open = True

    def write(self, arguments: str) -> None:
        if arguments:
            self._deltas.append({"index": self.count - 1, "function": {"arguments": arguments}})

    def end(self) -> None:
        self.open = False

    def take(self) -> list[Call]:
        deltas, self._deltas = self._deltas, []
        return merged(deltas)


def merged(deltas: Iterable[Call]) -> list[Call]:
    """One new delta for each call."""
    by_call: dict[int, list[Call]] = {}
    for delta in deltas:
        by_call.setdefault(delta["index"], []).append(delta)
    return [
        {**first, "function": {**first["function"], "arguments": _arguments([first, *rest])}}
        for first, *rest in by_call.values()
    ]


def _arguments(deltas: list[Call]) -> str:
    return "".join(delta["function"]["arguments"] for delta in deltas)
