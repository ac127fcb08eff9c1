"""Idefics3 and SmolVLM: square tiles that are labelled by row and column, and then the whole picture as one."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from turbo.convert.images import ImageSettings
from turbo.text.images import Spelling
from turbo.vl.layout import Layout, Size, count_option, size_option

_MAX_EDGE = 4096


def lay_out(settings: ImageSettings, size: Size, options: Mapping[str, Any], max_tile_tokens: int) -> Layout:
    side, tile = settings.tile, (settings.tile, settings.tile)
    tokens = (side // settings.token_side) ** 2
    whole = f"{settings.opening}<global-img>{settings.placeholder}{settings.closing}"
    edge = count_option(size_option(options), "longest_edge", min(settings.most, _MAX_EDGE), _MAX_EDGE)
    scaled = _scaled(size, edge, lambda short: max(short + short % 2, 1))

    def whole_tiles(length: int) -> int:
        return max(math.ceil(length / side), 1) * side

    grid = _scaled(scaled, whole_tiles(max(scaled)), whole_tiles)
    splits = options.get("do_image_splitting", settings.thumbnail and options.get("detail") != "low")
    if not splits or grid == tile:
        return Layout([(scaled, tile)], tile, Spelling(whole, tokens))

    columns, rows = range(1, grid[0] // side + 1), range(1, grid[1] // side + 1)
    lines = ["".join(f"{settings.opening}<row_{r}_col_{c}>{settings.placeholder}" for c in columns) for r in rows]
    return Layout([(scaled, grid), (scaled, grid, tile)], tile, Spelling("\n".join([*lines, "", whole]), tokens))


def _scaled(size: Size, long: int, rounded: Callable[[int], int]) -> Size:
    """The size with that longer side. The arithmetic is the processor's, since it truncates."""
    ratio = size[0] / size[1]
    return (long, rounded(int(long / ratio))) if ratio >= 1 else (rounded(int(long * ratio)), long)
