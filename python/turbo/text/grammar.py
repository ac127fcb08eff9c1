"""The grammar of a reply's answer: its response_format, or the calls that tool_choice demands."""

from collections.abc import Mapping
from typing import Any

from turbo.text import schemas
from turbo.text.lark import Grammar, Lark, literal
from turbo.text.schemas import Schema
from turbo.text.tools import INTERNLM, Style, ToolUse
from turbo.text.xml_grammar import xml_call

_PLAIN = {"type", "properties", "required", "title", "description", "$schema", "$defs", "definitions"}


def answer_grammar(response_format: Mapping[str, Any] | None, tools: ToolUse | None) -> Grammar | None:
    """None if the answer is free. With a format, and tools that it may call, it is one or the other."""
    if tools and tools.required:
        lark = Lark("tools")
        return lark.finish(_calls(lark, tools, bare=tools.style.bare))
    if not response_format:
        return None
    lark = Lark("response_format")
    text = _formatted(lark, response_format)
    # A bare call would begin as a JSON answer does.
    return lark.finish(f"{text} | {_calls(lark, tools, bare=False)}" if tools else text)


def _formatted(lark: Lark, response_format: Mapping[str, Any]) -> str:
    kind = response_format["type"]
    if kind == "json_object":
        return lark.json({"type": "object"})
    if kind == "json_schema":
        return lark.json(response_format[kind]["schema"])
    return lark.regex(response_format[kind])


def _calls(lark: Lark, tools: ToolUse, *, bare: bool) -> str:
    """Laid out as the models' own templates do it."""
    style = tools.style
    body = lark.rule(" | ".join([_call(lark, style, *function) for function in tools.functions.items()]))
    if style.bare:  # Llama 3's template refuses a history with two calls in one turn
        return f"{literal(style.opener)}{'?' * bare} {body}"
    opener, closer = style.opener + "\n", style.closer if style is INTERNLM else "\n" + style.closer
    call = lark.rule(f"{literal(opener)} {body} {literal(closer)}")
    return call if tools.single else rf'{call} ("\n" {call})*'


def _call(lark: Lark, style: Style, name: str, parameters: Schema) -> str:
    lark.field = f"tools: the schema of {name!r}"
    lark.dumps(parameters)  # what follows may take it for JSON of a fair size
    types = {choice.get("type") for choice in schemas.alternatives(parameters, parameters)}
    if not types & {"object", None}:
        lark.refuse("its type must be 'object'")
    if style.arguments_key is None:
        return xml_call(lark, name, parameters)
    if _lists_all(parameters):  # or else small models make up parameters without end
        parameters = {**parameters, "additionalProperties": False}
    if types != {"object"}:
        parameters = {**parameters, "type": "object"}
    head = f'{{"name": "{name}", "{style.arguments_key}": '
    return f'{literal(head)} {lark.json(parameters)} "}}"'


def _lists_all(parameters: Schema) -> bool:
    """Whether nothing in the schema calls for a parameter that it does not list."""
    listed, required = parameters.get("properties"), parameters.get("required", ())
    if not (isinstance(listed, Mapping) and isinstance(required, list | tuple)):
        return not parameters
    return parameters.keys() <= _PLAIN and all(isinstance(key, str) and key in listed for key in required)
