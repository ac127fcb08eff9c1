"""What a JSON schema says of a value's type. The schema may be anything that a client sent."""

import functools
from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]

# A key of an alternative that may allow more than the schema does. It is worded to fit in a message.
INEXACT = "references that lead nowhere or in circles, or rules that overlap"

_RULES = (
    *("type", "enum", "const", "minLength", "maxLength", "pattern", "properties", "required", "additionalProperties"),
    *("$ref", "anyOf", "oneOf", "allOf"),
)
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_MOST_VISITS = 256  # references may loop


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "object")


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The schemas that `schema` chooses among, with references followed. Each has one `type`, or none for any."""
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(_MOST_VISITS):
        if not waiting:
            return found
        node = waiting.pop()
        node = dict(node) if isinstance(node, Mapping) else {}
        if "$ref" in node:
            parts = [_target(node.pop("$ref"), root)]
        elif key := next((key for key in ("anyOf", "oneOf") if _is_list(node.get(key))), None):
            parts = node.pop(key)
        elif _is_list(node.get("allOf")):
            parts = [functools.reduce(_merged, node.pop("allOf"), _as_schema(None))]
        elif _is_list(node.get("type")):
            parts = [{"type": kind} for kind in node.pop("type")]
        else:
            found += _typed(node)
            continue
        waiting += [_merged(node, part) for part in reversed(parts[:_MOST_VISITS])]
    return [{INEXACT: True}]


def properties(root: Schema) -> dict[str, Any]:
    """The schema of each property that an object may have, by name."""
    return {
        name: schema
        for choice in alternatives(root, root)
        for name, schema in _as_schema(choice.get("properties")).items()
    }


def _merged(node: Schema, part: Any) -> Schema:
    rules = _as_schema(part)
    valid = part is True or isinstance(part, Mapping)
    overlap = any(key in node and key in rules and node[key] != rules[key] for key in _RULES)
    return {**node, **rules} if valid and not overlap else {**node, **rules, INEXACT: True}


def _typed(node: dict[str, Any]) -> list[Schema]:
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if isinstance(node.get("type"), str):
        return [node]
    node.pop("type", None)
    if not _is_list(node.get("enum")):
        return [node]
    return [{**node, "type": kind} for kind in dict.fromkeys(map(type_of, node["enum"]))]


def _target(reference: Any, root: Schema) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    node: Any = root
    for step in reference.split("/")[1:]:
        node = _as_schema(node).get(step.replace("~1", "/").replace("~0", "~"))
    return node


def _as_schema(value: Any) -> Schema:
    return value if isinstance(value, Mapping) else {}


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value)
