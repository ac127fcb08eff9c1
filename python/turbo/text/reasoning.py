"""Whether a reply begins with reasoning, and how much of it a template is asked for."""

import enum
from collections.abc import Callable, Mapping
from typing import Any

THINK, END_THINK = "<think>", "</think>"

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class Thinking(enum.Enum):
    OFF = enum.auto()
    POSSIBLE = enum.auto()  # the model may open with <think>
    OPEN = enum.auto()  # the prompt has done so


def thinking_after(prompt: str, continued: str, *, possible: bool) -> Thinking:
    """`continued` is the final assistant message that the reply goes on from, if there is one."""
    if continued:
        is_open = continued.lstrip().startswith(THINK) and END_THINK not in continued
        return Thinking.OPEN if is_open else Thinking.OFF
    end = prompt[-64:].rstrip()
    if end.endswith(THINK):
        return Thinking.OPEN
    return Thinking.POSSIBLE if possible and not end.endswith(END_THINK) else Thinking.OFF


def switches_off(effort: str) -> bool:
    return effort.lower() in ("none", "off")


def with_effort(variables: Mapping[str, Any], takes: Callable[[str], bool]) -> dict[str, Any]:
    """A template's variables, with `reasoning_effort` as the nearest word that it `takes`, or left out."""
    result = dict(variables)
    asked = result.pop("reasoning_effort", None)
    if not isinstance(asked, str):
        return result
    word = "none" if switches_off(asked) else asked.lower()
    candidates = [asked]  # a word of the template's own
    if word in _EFFORTS:
        # Of two that are as near, the higher wins. No effort but "none" becomes "none".
        level = _EFFORTS.index(word)
        places = sorted(range(min(level, 1), len(_EFFORTS)), key=lambda place: (abs(place - level), -place))
        candidates = [_EFFORTS[place] for place in places]
    if (taken := next(filter(takes, candidates), None)) is not None:
        result["reasoning_effort"] = taken
    return result
