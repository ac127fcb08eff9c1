"""Writes a grammar in llguidance's dialect of Lark, from parts that a client sent."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

from llguidance import regex_to_lark

from turbo._fields import shown
from turbo.errors import RequestError
from turbo.text.tokenizer import well_formed

MAX_CHARACTERS = 1 << 20  # of all of a request's schemas and patterns
# A regular expression is compiled as a reply goes through it, and one step can take the square of its length.
MAX_PATTERN = 10_000

# Forcing would allow only one spelling of fixed text, which it asks the tokenizer for, under the GIL.
_OPTIONS = '%llguidance {"no_forcing": true}'
# A space, or a new line and its indent. Given more room, small models write nothing else.
_JSON_OPTIONS = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,40}"}


class Grammar(NamedTuple):
    text: str
    fields: list[str]  # for each line, the request's field that it came from

    def refusal(self, problem: str) -> RequestError:
        """From llguidance's message, which gives the line at fault and quotes it."""
        place = re.match(r"at (\d+)\(\d+\): ", problem)
        field = self.fields[min(int(place[1]), len(self.fields)) - 1 if place else 0]
        cause = re.split(r"\n *\d+ \| |\n<non-verbose/>", problem[place.end() if place else 0 :])[0]
        cause = " ".join(cause.removeprefix("failed to compile JSON schema: ").split())
        if cause.startswith("NoExtension"):
            cause = "no text matches it"
        return _refusal(field, cause if len(cause) <= 400 else f"{cause[:200]} ... {cause[-200:]}")


class Lark:
    """Each method that adds a line returns its name."""

    def __init__(self, field: str) -> None:
        self.field = self._whole = field  # the request's field that is being read
        self._lines: list[str] = []
        self._fields: list[str] = []
        self._room = MAX_CHARACTERS

    def rule(self, body: str) -> str:
        return self._add(f"r{len(self._lines)}", body)

    def terminal(self, body: str) -> str:
        """The lexer reads it in one go, and prefers the longest that matches."""
        return self._add(f"T{len(self._lines)}", body)

    def json(self, schema: Mapping[str, Any]) -> str:
        text = self.dumps({**schema, "x-guidance": _JSON_OPTIONS})
        for pattern in _patterns(schema):
            self._check_pattern(pattern)
        return self.rule(f"%json {text}")

    def regex(self, pattern: str) -> str:
        r"""It must match in full. \d and \w are ASCII, as in a JSON schema."""
        self._check_pattern(pattern)
        return self.terminal(f"/{regex_to_lark(well_formed(pattern), 'dw') or '(?:)'}/")

    def dumps(self, schema: Any) -> str:
        """In pieces, so that a huge schema is neither written out nor keeps the GIL."""
        pieces, size = [], 0
        try:
            for piece in json.JSONEncoder(allow_nan=False, default=_as_dict).iterencode(schema):
                pieces.append(piece)
                self._check_room(size := size + len(piece))
        except RecursionError:
            self.refuse("it is nested too deeply")
        except (TypeError, ValueError) as problem:
            self.refuse(f"it is not JSON: {problem}")
        return "".join(pieces)

    def refuse(self, cause: str) -> NoReturn:
        raise _refusal(self.field, cause) from None

    def finish(self, start: str) -> Grammar:
        return Grammar("\n".join([_OPTIONS, f"start: {start}", *self._lines]), [self._whole] * 2 + self._fields)

    def _add(self, name: str, body: str) -> str:
        self._check_room(len(body))
        self._room -= len(body)
        self._lines.append(f"{name}: {body}")
        self._fields.append(self.field)
        return name

    def _check_pattern(self, pattern: str) -> None:
        if len(pattern) > MAX_PATTERN:
            self.refuse(f"a regular expression has {len(pattern)} characters, and the limit is {MAX_PATTERN}")

    def _check_room(self, size: int) -> None:
        if size > self._room:
            self.refuse(f"a request's schemas and patterns may take {MAX_CHARACTERS} characters in all")


def literal(text: str) -> str:
    return json.dumps(well_formed(text), ensure_ascii=False).replace("\x7f", r"\u007f")


def _patterns(schema: Mapping[str, Any]) -> Iterator[str]:
    waiting: list[Any] = [schema]
    while waiting:
        node = waiting.pop()
        if isinstance(node, Mapping):
            names = node.get("patternProperties")
            found = [node.get("pattern"), *(names if isinstance(names, Mapping) else ())]
            yield from (pattern for pattern in found if isinstance(pattern, str))
            waiting += node.values()
        elif isinstance(node, list | tuple):
            waiting += node


def _refusal(field: str, cause: str) -> RequestError:
    return RequestError(f"{field} cannot be enforced: {cause}")


def _as_dict(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds {shown(value)}")
    return dict(value)
