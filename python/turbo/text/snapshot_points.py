"""Where later prompts are likely to part from a chat prompt.

A hybrid model can reuse a prefix only where it has kept a snapshot of its recurrent state. The places are found by
rendering parts of the conversation, so they need no knowledge of the template. They are hints: a wrong one costs a
cache hit, and never changes an answer.
"""

import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from turbo.errors import RequestError
from turbo.text.chat_template import ChatTemplate, Tools
from turbo.text.messages import Message

Encode = Callable[[str, bool], list[int]]  # a text, and whether to add a BOS

_OTHER_QUESTION = {"role": "user", "content": "\ue000"}  # no real one starts with a private-use character


def snapshot_points(
    template: ChatTemplate,
    encode: Encode,
    messages: list[Message],
    tools: Tools,
    variables: Mapping[str, Any],
    text: str,
    ids: list[int],
) -> list[int]:
    """Lengths of prefixes of `ids`. They are the tokens of `text`, which the template made of the other arguments."""
    points = []
    for part in _lasting_parts(messages, tools):
        try:
            rendered = template.render(part, tools, {**variables, "add_generation_prompt": False})
        except RequestError:
            rendered = text  # the prompt's end is the best guess
        points.append(_tokens_before(_common_length(rendered, text), encode, text, ids, not template.writes_bos))
    return points


def _lasting_parts(messages: list[Message], tools: Tools) -> Iterator[list[Message]]:
    """Conversations whose text starts as a later prompt's will."""
    roles = [message["role"] for message in messages]
    # Another conversation shares the system prompt and the tools. Some templates insist on a user's turn.
    if roles[0] == "system" or tools:
        yield [*(messages[:1] if roles[0] == "system" else []), dict(_OTHER_QUESTION)]
    # At the next question, a template may drop the reasoning of all the tool calls since the last one.
    if roles[-1] != "user" and "user" in roles:
        yield messages[: len(roles) - roles[::-1].index("user")]
    # The next turn has this one's messages, but may not have its generation prompt, which can open the reasoning.
    yield messages


def _tokens_before(offset: int, encode: Encode, text: str, ids: list[int], add_bos: bool) -> int:
    """Only the shorter side of the offset is tokenised again."""
    if offset <= len(text) // 2:
        return _common_length(encode(text[:offset], add_bos), ids)
    return max(len(ids) - len(encode(text[offset:], False)), 0)


def _common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """By bisection, since comparing slices is far quicker than a loop in Python."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])
