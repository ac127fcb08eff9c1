"""Reads a call like {"name": "f", "arguments": {...}}, as Qwen, InternLM and Llama 3 write it."""

import json
from collections.abc import Container

from turbo.text.calls import Calls
from turbo.text.cursor import Cursor, Reading, Sink
from turbo.text.tokenizer import well_formed

_ARGUMENTS = ("arguments", "parameters")  # models mix them up
_LABELS = ("type", "id")


def read_json_call(cursor: Cursor, calls: Calls, closer: str, names: Container[str] | None) -> Reading[None]:
    """Begins no call if the text is not one. An object that no mark announced must call one of `names`.

    Arguments are passed on as they are written, so they are valid JSON only if the model made them so.
    """
    if not (yield from cursor.take("{")):
        return
    name = None
    early: list[str] = []  # arguments that come before the name
    while (key := (yield from _key(cursor))) is not None:
        if key in _ARGUMENTS and not early:
            if not (yield from cursor.peek("{", '"', "null")):
                return
            if name:
                calls.begin(name)
                if (yield from _arguments(cursor, calls.write, closer)):
                    calls.end()
                    yield from _finish(cursor)
                return
            if not (yield from _arguments(cursor, early.append, closer)):
                return
        elif key == "name" and not name:
            name = yield from _string(cursor)
            if not name or (names is not None and name not in names):
                return
        elif key not in _LABELS or (yield from _string(cursor)) is None:
            return

        yield from cursor.space()
        if not (yield from cursor.take(",")):
            if name and (early or names is None) and (yield from cursor.take("}")):
                calls.begin(name)
                calls.write("".join(early) or "{}")
                calls.end()
            return


def _finish(cursor: Cursor) -> Reading[None]:
    yield from cursor.space()
    yield from cursor.take("}")


def _key(cursor: Cursor) -> Reading[str | None]:
    yield from cursor.space()
    key = yield from _string(cursor)
    if key is None:
        return None
    yield from cursor.space()
    if not (yield from cursor.take(":")):
        return None
    yield from cursor.space()
    return key


def _arguments(cursor: Cursor, sink: Sink, closer: str) -> Reading[bool]:
    """Returns whether they ended."""
    if (yield from cursor.take("null")):
        sink("{}")
        return True
    if (yield from cursor.peek('"')):  # JSON inside a string, as in OpenAI's messages
        parts: list[str] = []
        ended = yield from _pour_string(cursor, parts.append)
        text = _decoded("".join(parts))
        sink("".join(parts) if text is None else text or "{}")
        return ended

    depth = 0
    while mark := (yield from cursor.pour(sink, '"', "{", "}", closer)):
        if mark == closer:
            return True
        if mark == '"':
            yield from _pour_string(cursor, sink)
            continue
        sink((yield from cursor.character()))
        depth += 1 if mark == "{" else -1
        if depth == 0:
            return True
    return False


def _string(cursor: Cursor) -> Reading[str | None]:
    parts: list[str] = []
    if (yield from cursor.peek('"')):
        yield from _pour_string(cursor, parts.append)
    return _decoded("".join(parts))


def _pour_string(cursor: Cursor, sink: Sink) -> Reading[bool]:
    """From its opening quote. Returns whether it ended."""
    sink((yield from cursor.character()))
    while mark := (yield from cursor.pour(sink, '"', "\\")):
        sink((yield from cursor.character()))
        if mark == '"':
            return True
        sink((yield from cursor.character()))
    return False


def _decoded(literal: str) -> str | None:
    try:
        return well_formed(json.loads(literal, strict=False))
    except ValueError:
        return None
