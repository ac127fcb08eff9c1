"""The grammar of a call in Qwen's XML style: those that xml_call.py reads as arguments which obey the schema.

Strings are bare there, so llguidance's JSON compiler can take only the other values.
"""

import json
from collections.abc import Mapping

from turbo._fields import INT_MAX, is_integer, shown
from turbo.text import schemas
from turbo.text.lark import Lark, literal
from turbo.text.schemas import Schema
from turbo.text.xml_call import CALL_END, END_FUNCTION, END_PARAMETER, FUNCTION, PARAMETER, PYTHON_WORDS

_ANY = "/(?s:.*)/"
_END = literal(f"\n{END_PARAMETER}\n")
_FREE_TEXT = f"{_ANY} & ~({_ANY} ({literal(END_PARAMETER)} | {literal(CALL_END)}) {_ANY})"

# The bare text that could be read as each of the other types.
_LOOKS = {
    "null": r"/\s*(null|None)\s*/",
    "boolean": r"/\s*(true|false|True|False)\s*/",
    "integer": r"/\s*[-0-9](?s:.*)/",
    "number": r"/\s*[-0-9](?s:.*)/",
    "array": r"/\s*\[(?s:.*)/",
    "object": r"/\s*\{(?s:.*)/",
}
_WORDS: dict[str, list[bool | None]] = {"null": [None], "boolean": [True, False]}

_NOTES = {"title", "description", "default", "examples", "deprecated", "format", "$comment"}
_LOGIC = {"not", "if", "anyOf", "oneOf", "allOf", "$dynamicRef", "$recursiveRef", schemas.INEXACT}
_OF_WHOLE_OBJECTS = {
    *("enum", "minProperties", "maxProperties", "patternProperties", "propertyNames", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}


def xml_call(lark: Lark, name: str, root: Schema) -> str:
    choices = [choice for choice in schemas.alternatives(root, root) if choice.get("type") in ("object", None)]
    if len(choices) > 1:
        lark.refuse("a call in XML cannot choose among several sets of parameters")
    (arguments,) = choices
    _refuse_any(lark, _LOGIC | _OF_WHOLE_OBJECTS, arguments, "the parameters")
    listed, required = arguments.get("properties", {}), arguments.get("required", [])
    if not isinstance(listed, Mapping):
        lark.refuse(f"properties must be an object, not {shown(listed)}")
    if not isinstance(required, list | tuple) or not all(isinstance(key, str) for key in required):
        lark.refuse(f"required must be a list of strings, not {shown(required)}")

    parts, needed = [literal(f"{FUNCTION}{name}>\n")], set(required)
    for key in dict.fromkeys([*listed, *required]):
        schema = listed.get(key, arguments.get("additionalProperties", True))
        if schema is False and key not in needed:
            continue
        if not isinstance(key, str) or key != key.strip() or set(key) & set("<>\n"):
            lark.refuse(f"a call in XML cannot have a parameter named {shown(key)}")
        if schema is not True and not isinstance(schema, Mapping):
            lark.refuse(f"the parameter {key!r} has the schema {shown(schema)}")
        opener = literal(f"{PARAMETER}{key}>\n")
        parameter = lark.rule(f"{opener} ({_value(lark, key, {} if schema is True else schema, root)})")
        parts.append(parameter + "?" * (key not in needed))
    return " ".join([*parts, literal(END_FUNCTION)])


def _value(lark: Lark, key: str, schema: Schema, root: Schema) -> str:
    """With its closing tag, which is part of the terminal if it is text: nothing else would end that."""
    choices = schemas.alternatives(schema, root)
    if not any(choice.get("type") in ("string", None) for choice in choices):
        return f"{lark.json(_detached(lark, schema, root))} {_END}"
    for choice in choices:
        if choice.get("type") in ("string", None, *_WORDS):
            _refuse_any(lark, _LOGIC, choice, f"the parameter {key!r}")
    if any(choice.keys() <= _NOTES for choice in choices):
        return lark.terminal(f"({_FREE_TEXT}) {_END}")

    typed = [(kind, choice) for choice in choices for kind in ("string", *_LOOKS) if choice.get("type", kind) == kind]
    others = sorted({kind for kind, _ in typed} - {"string"})
    unlike = "".join(f" & ~{_LOOKS[kind]}" for kind in others)
    texts = [f"{_string(lark, key, choice)}{unlike}" for kind, choice in typed if kind == "string"]
    texts += [literal(word) for kind, choice in typed for word in _words(kind, choice)]
    text = lark.terminal(f"({' | '.join(texts)}) {_END}")
    if rest := [kind for kind in others if kind not in _WORDS]:
        return f"{text} | {lark.json(_detached(lark, {'allOf': [schema, {'type': rest}]}, root))} {_END}"
    return text


def _string(lark: Lark, key: str, schema: Schema) -> str:
    conditions = [_FREE_TEXT]
    if "enum" in schema:
        values = schema["enum"] if isinstance(schema["enum"], list | tuple) else ()
        if not (words := [literal(value) for value in values if isinstance(value, str)]):
            lark.refuse(f"the enum of the parameter {key!r} must list a string")
        conditions.append(f"({' | '.join(words)})")
    if "minLength" in schema or "maxLength" in schema:
        least, most = schema.get("minLength", 0), schema.get("maxLength", INT_MAX)
        if not (is_integer(least) and is_integer(most) and 0 <= least <= most):
            lark.refuse(f"the parameter {key!r} has minLength {shown(least)} and maxLength {shown(most)}")
        conditions.append(f"/(?s:.{{{least},{most if most < INT_MAX else ''}}})/")
    if "pattern" in schema:
        if not isinstance(pattern := schema["pattern"], str):
            lark.refuse(f"the pattern of the parameter {key!r} must be a string, not {shown(pattern)}")
        # It may match anywhere, unless it has anchors.
        before, after = "^" not in pattern.replace("[^", ""), "$" not in pattern
        conditions.append(f"({_ANY * before} {lark.regex(pattern)} {_ANY * after})")
    return " & ".join(conditions)


def _words(kind: str, schema: Schema) -> list[str]:
    """How the nulls or booleans that `schema` allows may be written."""
    values = _WORDS.get(kind, ())
    listed = schema["enum"] if isinstance(schema.get("enum"), list | tuple) else values
    words = [json.dumps(value) for value in values if any(value is other for other in listed)]
    return words + [python for python, word in PYTHON_WORDS.items() if word in words]


def _detached(lark: Lark, schema: Schema, root: Schema) -> Schema:
    """A part of `root`, as a schema of its own in which references still lead into `root`."""
    if '"$ref"' not in lark.dumps(schema):
        return schema
    whole = {key: value for key, value in root.items() if key not in ("$schema", "$id")}
    parts = lark.dumps({"part": schema, "root": whole}).replace('"$ref": "#', '"$ref": "#/$defs/root')
    return {"$ref": "#/$defs/part", "$defs": json.loads(parts)}


def _refuse_any(lark: Lark, keywords: set[str], schema: Schema, what: str) -> None:
    if found := sorted(keywords & schema.keys()):
        lark.refuse(f"for a call in XML, {what} cannot use {', '.join(found)}")
