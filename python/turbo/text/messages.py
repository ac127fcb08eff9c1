"""OpenAI-style messages, checked and brought to the one form that every chat template takes."""

import collections
import contextlib
import itertools
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from turbo._fields import shown
from turbo.errors import RequestError
from turbo.text.images import Attachment, Attachments, placed

Message = dict[str, Any]  # "role" and "content" are strings, and an image is a mark in the second

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_TOOL_ROLES = ("function", "ipython", "environment")  # OpenAI's old name, Llama 3's and InternLM's
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # by a part's type
_IMAGE_TYPES = ("image_url", "image", "image_data", "input_image")
_SOURCE_KEYS = ("url", "data", "image_url", "path")


def normalize(messages: Sequence[Any], images: Attachments | None = None) -> list[Message]:
    """Returns copies, with the leading system messages merged into one. Adds their images to `images`."""
    images = Attachments() if images is None else images
    result = [_message(given, f"messages[{i}]", images) for i, given in enumerate(messages)]
    leading = list(itertools.takewhile(lambda message: message["role"] == "system", result))
    return [_merged(leading), *result[len(leading) :]] if leading else result


def as_user_text(messages: Sequence[Message], places: Collection[int]) -> list[Message]:
    """Makes user text of the messages at `places`. It joins a user turn beside it, as roles may have to alternate."""
    turns: list[list[Message]] = []
    for i, given in enumerate(messages):
        message = {"role": "user", "content": given["content"]} if i in places else given
        if turns and turns[-1][0]["role"] == message["role"] == "user" and (i in places or i - 1 in places):
            turns[-1].append(message)
        else:
            turns.append([message])
    return [_merged(turn) for turn in turns]


def one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Gives each tool call a turn of its own, followed by its result: the one with its id, or else the next."""
    result: list[Message] = []
    rest = collections.deque(messages)
    while rest:
        message = rest.popleft()
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            result.append(message)
            continue
        answers = []
        while rest and rest[0]["role"] == "tool":
            answers.append(rest.popleft())
        places = {str(call["id"]): place for place, call in enumerate(calls) if "id" in call}
        turns = [[{"role": message["role"], "content": "", "tool_calls": [call]}] for call in calls]
        turns[0] = [{**message, "tool_calls": calls[:1]}]
        for order, answer in enumerate(answers):
            turns[places.get(str(answer.get("tool_call_id")), min(order, len(calls) - 1))].append(answer)
        result += itertools.chain.from_iterable(turns)
    return result


def attachment(given: Any, where: str, kind: str = "image") -> Attachment:
    """Takes an image's source, or a dict that holds it among its options."""
    if not isinstance(given, Mapping):
        return Attachment(given, where, kind)
    source = next((given[key] for key in _SOURCE_KEYS if given.get(key) is not None), None)
    return Attachment(source, where, kind, given)


def _merged(messages: Sequence[Message]) -> Message:
    return {**messages[0], "content": "\n\n".join(message["content"] for message in messages if message["content"])}


def _message(given: Any, where: str, images: Attachments) -> Message:
    if not isinstance(given, Mapping):
        raise RequestError(f"{where} must be a dict with a role and content, not {shown(given)}")
    role = "tool" if given.get("role") in _TOOL_ROLES else given.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise RequestError(f"{where}.role must be one of {', '.join(_ROLES)}, not {shown(role)}")

    # Templates ask whether a key is there, and clients send null for what is not.
    message = {key: value for key, value in given.items() if value is not None and key != "tool_calls"}
    message["role"] = _ROLES[role]
    empty = "" if role in ("assistant", "tool") else None
    message["content"] = placed(_content(message.get("content", empty), f"{where}.content", images), where)
    if not isinstance(reasoning := message.get("reasoning_content", ""), str):
        raise RequestError(f"{where}.reasoning_content must be a string, not {shown(reasoning)}")
    if calls := given.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"{where}.tool_calls must be a list, not {shown(calls)}")
        message["tool_calls"] = [_tool_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)]
    return message


def _content(content: Any, where: str, images: Attachments) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where} must be a string or a list of parts, not {shown(content)}")
    return "".join(_part(part, f"{where}[{i}]", images) for i, part in enumerate(content))


def _part(part: Any, where: str, images: Attachments) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, Mapping):
        kind = part.get("type", "text")
        if kind in _IMAGE_TYPES:
            inner = part.get(kind)
            fields = {**part, **inner} if isinstance(inner, Mapping) else {"data": inner, **part}
            return images.mark(attachment(fields, where, kind))
        if not isinstance(kind, str) or kind not in _TEXT_KEYS:
            raise RequestError(f"{where} has the type {shown(kind)}, and turbo supports only text and images")
        if isinstance(text := part.get(_TEXT_KEYS[kind]), str):
            return text
    raise RequestError(f"{where} must be like {{'type': 'text', 'text': '...'}}, not {shown(part)}")


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"{where} must name a function, as in {{'function': {{'name': ..., 'arguments': ...}}}}")
    function = {**function, "arguments": _arguments(function.get("arguments"))}
    return {**call, "function": function} if "function" in call else {"type": "function", "function": function}


def _arguments(arguments: Any) -> Mapping[str, Any]:
    """OpenAI's clients send a JSON string where templates want an object. A call that was cut off renders too."""
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments.strip() or "{}")
    if arguments is None:
        return {}
    return arguments if isinstance(arguments, Mapping) else {"arguments": arguments}
