"""InternVL: the grid of square tiles whose shape is nearest to the picture's, and then a thumbnail."""

from collections.abc import Mapping
from typing import Any

from turbo.convert.images import ImageSettings
from turbo.text.images import Spelling
from turbo.vl.layout import Layout, Size, View, count_option

_TILES_BY_DETAIL = {"low": 6, "medium": 12, "high": 24}  # LMDeploy's
_MAX_TILES = 128


def lay_out(settings: ImageSettings, size: Size, options: Mapping[str, Any], max_tile_tokens: int) -> Layout:
    usual = _TILES_BY_DETAIL.get(str(options.get("detail")), settings.most) if settings.most > 1 else 1
    most = count_option(options, "max_dynamic_patch", usual, _MAX_TILES)
    least = count_option(options, "min_dynamic_patch", min(settings.least, most), most)
    side = settings.tile
    columns, rows = _grid(size, side, least, most)

    views: list[View] = [((columns * side, rows * side),)]
    if settings.thumbnail and columns * rows > 1:
        views.append(((side, side),))
    text = settings.opening + settings.placeholder * (columns * rows + len(views) - 1) + settings.closing
    return Layout(views, (side, side), Spelling(text, (side // settings.token_side) ** 2, trailer="\n"))


def _grid(size: Size, side: int, least: int, most: int) -> tuple[int, int]:
    """Among grids that are equally near, a larger one wins if the picture has over half of its pixels."""
    width, height = size
    grids = [(c, count // c) for count in range(least, most + 1) for c in range(1, count + 1) if count % c == 0]
    errors = [abs(width / height - columns / rows) for columns, rows in grids]
    least_error = min(errors)
    nearest = [grid for grid, error in zip(grids, errors, strict=True) if error == least_error]
    filled = [(columns, rows) for columns, rows in nearest if 2 * width * height > columns * rows * side * side]
    return filled[-1] if filled else nearest[0]
