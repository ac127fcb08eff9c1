"""Which prompts begin alike, judged from a request's JSON. The front has no tokenizer, and needs none for a hint."""

import bisect
import contextlib
import hashlib
import itertools
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from turbo.serve.routes.conversation import without_billing_header

BLOCK_BYTES = 256  # about a page of the cache, of text or of token ids
_MOST_MARKS = 8192

# In the order in which a template writes them.
_PREAMBLE = ("tools", "system", "instructions", "image_data")
_TURNS = ("messages", "input", "prompt", "input_ids")
# A client may change these from one turn to the next, or spell a turn with or without them.
_UNREAD = {"role", "type", "id", "status", "signature", "cache_control"}
_PICTURES = {"url", "image_url", "image_data", "data"}
_PICTURE_BLOCKS = 4  # what one counts for, whatever the size of its file


class Mark(NamedTuple):
    """Stands for a prompt's first `length` bytes."""

    key: int
    length: int


class Match(NamedTuple):
    length: int = 0
    continues: bool = False  # the prompt is the whole of an earlier one and more, as a conversation's next turn is


def marks_of(body: Mapping[str, Any]) -> list[Mark]:
    """One after each block, and one at the end of each message."""
    marks, last = [], Mark(0, 0)
    blocks = (part[at : at + BLOCK_BYTES] for part in _parts(body) for at in range(0, len(part), BLOCK_BYTES))
    for block in itertools.islice(blocks, _MOST_MARKS):
        marks.append(last := Mark(hash((last.key, block)), last.length + len(block)))
    return marks


def _parts(body: Mapping[str, Any]) -> Iterator[bytes]:
    for name in (*_PREAMBLE, *_TURNS):
        value = body.get(name)
        has_turns = name in _TURNS and isinstance(value, list) and not _is_token_ids(value)
        for part in value if has_turns and value else [value]:
            yield _text(part, name)


def _is_token_ids(values: list[Any]) -> bool:
    return bool(values) and isinstance(values[0], int)


def _text(value: Any, name: str) -> bytes:
    if isinstance(value, str):
        data = without_billing_header(value).encode(errors="surrogatepass")
        return hashlib.shake_128(data).digest(_PICTURE_BLOCKS * BLOCK_BYTES) if name in _PICTURES else data
    if isinstance(value, dict):
        return b"".join(_text(inner, key) for key, inner in value.items() if key not in _UNREAD)
    if isinstance(value, list) and not _is_token_ids(value):
        return b"".join(_text(inner, name) for inner in value)
    with contextlib.suppress(TypeError, OverflowError):
        return array("I", value).tobytes()
    return b""


class Prefixes:
    """The beginnings that a replica has been sent lately, and so probably has in its cache."""

    def __init__(self, pages: int) -> None:
        self._capacity = 2 * pages  # a short message has a mark too
        self._ended: OrderedDict[int, bool] = OrderedDict()  # by key, oldest first: whether a prompt ended there

    def add(self, marks: Sequence[Mark]) -> None:
        """Last mark first, so that a prompt is forgotten from its end, as the cache forgets it."""
        for mark in reversed(marks[: self._capacity]):
            self._ended[mark.key] = self._ended.pop(mark.key, False) or mark is marks[-1]
        while len(self._ended) > self._capacity:
            self._ended.popitem(last=False)

    def match(self, marks: Sequence[Mark]) -> Match:
        known = bisect.bisect_left(marks, True, key=lambda mark: mark.key not in self._ended)
        if not known:
            return Match()
        last = marks[known - 1]
        return Match(last.length, known < len(marks) and self._ended[last.key])
