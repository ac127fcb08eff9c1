"""What a model's family makes of a picture. It follows from the size alone, so it is known before any decoding."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from turbo._fields import is_integer, shown
from turbo.text.images import Spelling
from turbo.vl.limits import Refusal

Size = tuple[int, int]  # width and height
View = tuple[Size, ...]  # the picture, resized to each in turn


class Layout(NamedTuple):
    views: list[View]  # each is cut into tiles, row by row
    tile: Size
    spelling: Spelling

    @property
    def pixels(self) -> int:
        return sum(view[-1][0] * view[-1][1] for view in self.views)

    @property
    def tiles(self) -> int:
        return self.pixels // (self.tile[0] * self.tile[1])


def count_option(options: Mapping[str, Any], name: str, default: int, most: int) -> int:
    """One of the options that a request gives with an image."""
    value = options.get(name)
    if value is None:
        return default
    if not is_integer(value) or not 1 <= value <= most:
        raise Refusal(f"has {name}={shown(value)}, which must be an integer from 1 to {most}")
    return int(value)


def size_option(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """transformers' processors keep `longest_edge` and `shortest_edge` in it."""
    size = options.get("size") or {}
    if not isinstance(size, Mapping):
        raise Refusal(f"has size={shown(size)}, which must be like {{'longest_edge': 1024}}")
    return size
