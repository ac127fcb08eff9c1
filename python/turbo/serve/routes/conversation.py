"""What the Messages and Responses APIs share going in: their nested JSON, read into chat messages and tools."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from turbo._fields import shown
from turbo.serve.errors import ApiError, invalid
from turbo.text.images import Attachment, Attachments
from turbo.text.tools import check_name

_T = TypeVar("_T")

_KINDS: dict[type, str] = {str: "a string", bool: "true or false", dict: "an object", list: "a list"}
# Claude Code sends one that changes with every request, so the prefix cache would never hit.
_BILLING_HEADER = "x-anthropic-billing-header"


class Node(NamedTuple):
    """An object in a request. Null is the same as leaving a field out.

    Pydantic would check these on the event loop, and a conversation can hold very many.
    """

    fields: dict[str, Any]
    where: str  # as in `messages[2].content[0]`

    def get(self, name: str, kind: type[_T], default: _T | None = None) -> _T:
        """With no default, the field is required."""
        value = self.fields.get(name)
        if value is None and default is not None:
            return default
        if not isinstance(value, kind):
            raise self.wrong(name, _KINDS[kind])
        return value

    def child(self, name: str) -> "Node":
        return Node(self.get(name, dict), f"{self.where}.{name}")

    def children(self, name: str, default: list[Any] | None = None) -> Iterator["Node"]:
        return nodes(self.get(name, list, default), f"{self.where}.{name}")

    def content(self, name: str, default: str | None = None) -> "str | list[Node]":
        value = self.fields.get(name)
        if not isinstance(value, str | list | None) or (value is None and default is None):
            raise self.wrong(name, "a string or a list")
        return list(self.children(name)) if isinstance(value, list) else value or default or ""

    def wrong(self, name: str, expected: str) -> ApiError:
        value = self.fields.get(name)
        problem = "is required" if value is None else f"must be {expected}, not {shown(value)}"
        return invalid(f"{self.where}.{name}", problem)

    def unreadable(self) -> ApiError:
        kind = shown(self.get("type", str))
        return invalid(self.where, f"has the type {kind}, and turbo supports only text and images")


def nodes(values: Sequence[Any], where: str) -> Iterator[Node]:
    for index, value in enumerate(values):
        if not isinstance(value, dict):
            raise invalid(f"{where}[{index}]", f"must be an object, not {shown(value)}")
        yield Node(value, f"{where}[{index}]")


@dataclasses.dataclass(slots=True)
class _Turn:
    role: str
    call_id: str | None = None  # of the call that it answers
    texts: list[str] = dataclasses.field(default_factory=list)
    thoughts: list[str] = dataclasses.field(default_factory=list)
    calls: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def message(self) -> dict[str, Any]:
        return {
            "role": self.role,
            "content": paragraphs(self.texts),
            "reasoning_content": paragraphs(self.thoughts) or None,
            "tool_calls": self.calls,
            "tool_call_id": self.call_id,
        }


class Conversation:
    """What one side says in a row makes one message, as chat templates expect."""

    def __init__(self) -> None:
        self.images = Attachments()
        self._turns: list[_Turn] = []

    def image(self, part: Node, url: Any) -> str:
        """Returns what stands for it in a text."""
        return self.images.mark(Attachment(url, part.where, part.get("type", str), part.fields))

    def instruct(self, content: str | list[str]) -> None:
        """A system message, as a string or as the texts of its blocks."""
        blocks = content if isinstance(content, list) else [content]
        if text := paragraphs([without_billing_header(block) for block in blocks]):
            self.say("system", text)

    def say(self, role: str, text: str) -> None:
        self._turn(role).texts.append(text)

    def think(self, text: str) -> None:
        self._turn("assistant").thoughts.append(text)

    def call(self, call_id: str, name: str, arguments: dict[str, Any] | str) -> None:
        function = {"name": name, "arguments": arguments}
        self._turn("assistant").calls.append({"id": call_id, "type": "function", "function": function})

    def answer(self, call_id: str, text: str) -> None:
        self._turns.append(_Turn("tool", call_id, [text]))

    def messages(self, field: str) -> list[dict[str, Any]]:
        """`field` is the request's name for them."""
        if not self._turns:
            raise invalid(field, "must hold something for the model to read")
        return [turn.message() for turn in self._turns]

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


class Functions(dict[str, dict[str, Any]]):
    """Chat completions' tools, by name."""

    def add(self, tool: Node, name: str, description: str, parameters: dict[str, Any]) -> None:
        check_name(name, f"{tool.where}.name", self)
        function = {
            "name": name,
            "description": description,
            "parameters": parameters or {"type": "object", "properties": {}},
        }
        strict = {"strict": True} if tool.get("strict", bool, False) else {}
        self[name] = {"type": "function", "function": function | strict}


def choose_function(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name}}


def schema_format(schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def without_billing_header(text: str) -> str:
    """It is a block of its own, unless a gateway has joined the blocks."""
    return text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING_HEADER) else text


def paragraphs(texts: Sequence[str]) -> str:
    return "\n\n".join(filter(None, texts))
