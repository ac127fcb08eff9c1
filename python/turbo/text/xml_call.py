"""Reads a call in Qwen's XML style, whose values are bare text, and writes its arguments as JSON.

<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
"""

import json
from collections.abc import Mapping, Set
from typing import NoReturn

from turbo.text import schemas
from turbo.text.calls import Calls
from turbo.text.cursor import Cursor, Reading, Sink
from turbo.text.schemas import Schema
from turbo.text.tools import QWEN_XML

FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Qwen3.5's template writes these
_VALUE_ENDS = ("\n" + END_PARAMETER, END_PARAMETER)
CALL_END = f"\n{END_FUNCTION}\n{QWEN_XML.closer}"


def read_xml_call(cursor: Cursor, calls: Calls, functions: Mapping[str, Schema], *, announced: bool) -> Reading[str]:
    """Begins no call if the text is not one. Returns text inside the call that is no part of it."""
    yield from cursor.take(FUNCTION)
    name = (yield from cursor.before("<>\n")).strip()
    if not (name in functions or (name and announced)) or not (yield from cursor.take(">")):
        return ""
    root = functions.get(name, {})
    properties = schemas.properties(root)

    calls.begin(name)
    calls.write("{")
    stray: list[str] = []
    separator = ""
    while True:
        yield from cursor.space()
        mark = yield from cursor.pour(stray.append, PARAMETER, END_FUNCTION, QWEN_XML.closer)
        if mark != PARAMETER:
            break
        yield from cursor.take(PARAMETER)
        key = yield from cursor.before("<>\n")
        if not (yield from cursor.take(">")):
            stray += (PARAMETER, key)
            continue
        key = key if key in properties else key.strip()
        calls.write(f"{separator}{_quoted(key)}: ")
        separator = ", "
        types = {choice.get("type") for choice in schemas.alternatives(properties.get(key), root)}
        yield from _value(cursor, calls.write, types)
    if mark:
        yield from cursor.take(END_FUNCTION)
        calls.write("}")
        calls.end()
    return "".join(stray)


def _value(cursor: Cursor, sink: Sink, types: Set[str | None]) -> Reading[None]:
    """Text is passed on as it comes. Any other value waits for its end, which shows whether it is JSON."""
    if not (yield from cursor.peek(_VALUE_ENDS[0])):
        yield from cursor.take("\n")
    is_text = types == {"string"}
    if types == {"string", "null"}:
        is_text = not (yield from cursor.peek(*(word + end for word in ("null", "None") for end in _VALUE_ENDS)))
    if is_text:
        sink('"')
        if (yield from _pour_value(cursor, lambda text: sink(_quoted(text)[1:-1]))):
            sink('"')
        return
    parts: list[str] = []
    ended = yield from _pour_value(cursor, parts.append, '"')
    sink(_as_json("".join(parts), types) if ended else "".join(parts))


def _pour_value(cursor: Cursor, sink: Sink, *quotes: str) -> Reading[bool]:
    """Returns whether it ended. A closing tag is part of the value inside `quotes`, or if no tag of a call follows."""
    while mark := (yield from cursor.pour(sink, *_VALUE_ENDS, CALL_END, *quotes)):
        if mark in quotes:
            yield from _pour_quoted(cursor, sink)
            continue
        if mark == CALL_END:
            return True
        yield from cursor.take(mark)
        space = yield from cursor.space()
        if (yield from cursor.peek(PARAMETER, END_FUNCTION, QWEN_XML.closer)) or cursor.exhausted:
            return True
        sink(mark + space)
    return False


def _pour_quoted(cursor: Cursor, sink: Sink) -> Reading[None]:
    """A JSON string holds no new line, so one that is left open ends with its line."""
    sink((yield from cursor.character()))
    while (mark := (yield from cursor.pour(sink, '"', '\\"', "\\\\", "\n"))) not in ("", "\n"):
        sink((yield from cursor.take(mark)))
        if mark == '"':
            return


def _as_json(text: str, types: Set[str | None]) -> str:
    literal = text.strip(" \t\r\n")
    literal = PYTHON_WORDS.get(literal, literal)
    try:
        kind = schemas.type_of(json.loads(literal, parse_constant=_refuse))
    except (ValueError, RecursionError):
        return _quoted(text)
    if kind == "string":
        return _quoted(text) if types & {"string", None} else literal
    wanted = kind in types or (kind == "integer" and "number" in types)
    return literal if wanted or "string" not in types else _quoted(text)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
