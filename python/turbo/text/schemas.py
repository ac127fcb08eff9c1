"""What a JSON schema says of a value's type. The schema may be anything that a client sent."""

from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]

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
            parts = [{key: value for part in node.pop("allOf") for key, value in _as_schema(part).items()}]
        elif _is_list(node.get("type")):
            parts = [{"type": kind} for kind in node.pop("type")]
        else:
            found += _typed(node)
            continue
        waiting += [{**node, **_as_schema(part)} for part in reversed(parts[:_MOST_VISITS])]
    return [{}]


def properties(root: Schema) -> dict[str, Any]:
    """The schema of each property that an object may have, by name."""
    return {
        name: schema
        for choice in alternatives(root, root)
        for name, schema in _as_schema(choice.get("properties")).items()
    }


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
        return {}
    node: Any = root
    for step in reference.split("/")[1:]:
        node = _as_schema(node).get(step.replace("~1", "/").replace("~0", "~"))
    return node


def _as_schema(value: Any) -> Schema:
    return value if isinstance(value, Mapping) else {}


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value)
