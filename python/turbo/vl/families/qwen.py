"""Qwen: one tile, as near to the picture's own size as whole tokens and a range of areas allow."""

import math
from collections.abc import Mapping
from typing import Any

from turbo._fields import INT_MAX
from turbo.convert.images import ImageSettings
from turbo.text.images import Spelling
from turbo.vl.layout import Layout, Size, count_option, size_option

_LOW_DETAIL_PIXELS = 512 * 512  # OpenAI's


def lay_out(settings: ImageSettings, size: Size, options: Mapping[str, Any], max_tile_tokens: int) -> Layout:
    side, edges = settings.token_side, size_option(options)
    usual = _LOW_DETAIL_PIXELS if options.get("detail") == "low" else settings.most
    most = count_option(options, "max_pixels", count_option(edges, "longest_edge", usual, INT_MAX), INT_MAX)
    least = count_option(options, "min_pixels", count_option(edges, "shortest_edge", settings.least, INT_MAX), INT_MAX)
    most = min(most, max_tile_tokens * side * side)
    columns, rows = _grid(size, side, min(least, most), most)

    # Rounding up can pass the limit, above all in a sliver that is less than a token high.
    if columns * rows > max_tile_tokens:
        short = min(columns, rows, math.isqrt(max_tile_tokens))
        columns, rows = (max_tile_tokens // short, short) if columns > rows else (short, max_tile_tokens // short)
    tile = (columns * side, rows * side)
    return Layout([(tile,)], tile, Spelling(settings.opening + settings.placeholder + settings.closing, columns * rows))


def _grid(size: Size, side: int, least: int, most: int) -> tuple[int, int]:
    width, height = size
    columns, rows = round(width / side), round(height / side)
    area = columns * rows * side * side
    if area > most:
        shrink = math.sqrt(width * height / most)
        return max(math.floor(width / shrink / side), 1), max(math.floor(height / shrink / side), 1)
    if area < least:
        grow = math.sqrt(least / (width * height))
        return math.ceil(width * grow / side), math.ceil(height * grow / side)
    return columns, rows
