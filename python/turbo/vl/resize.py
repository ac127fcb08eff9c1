"""A picture to its tiles. The pixels are exactly those of Pillow's `resize`, and several cores make them."""

import hashlib
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from turbo.vl.layout import Layout, Size, View

_THREADS = min(len(os.sched_getaffinity(0)), 8)
_STRIP_PIXELS = 1 << 17  # take about a millisecond

_pool = ThreadPoolExecutor(_THREADS, "turbo resizing")


class Pixels(NamedTuple):
    values: NDArray[np.uint8]  # [height, width, 3]
    digest: bytes


def cut_tiles(picture: Image.Image, layout: Layout, resample: int) -> list[Pixels]:
    made: dict[View, Image.Image] = {(): picture}  # views may begin alike
    width, height = layout.tile
    tiles = []
    for view in layout.views:
        for steps in (view[: end + 1] for end in range(len(view))):
            if steps not in made:
                made[steps] = resized(made[steps[:-1]], steps[-1], resample)
        for top, left in itertools.product(range(0, view[-1][1], height), range(0, view[-1][0], width)):
            tiles.append(_pool.submit(_tile, made[view], (left, top, left + width, top + height)))
    return [tile.result() for tile in tiles]


def resized(picture: Image.Image, size: Size, resample: int, threads: int = _THREADS) -> Image.Image:
    """Pillow resizes the rows, rounds, and resizes the columns. Each row is independent, and then each column."""
    if size == picture.size:
        return picture
    strips = min(threads, max(picture.width * picture.height, size[0] * size[1]) // _STRIP_PIXELS)
    # Where the height shrinks by far the more, the order of the passes depends on Pillow's version.
    columns_first = picture.height - size[1] > max(2 * (picture.width - size[0]), 0) and picture.width != size[0]
    if strips < 2 or columns_first:
        return picture.resize(size, resample)
    for step in ((size[0], picture.height), size):
        if step != picture.size:
            picture = _one_pass(picture, step, resample, strips)
    return picture


def _one_pass(picture: Image.Image, size: Size, resample: int, strips: int) -> Image.Image:
    by_rows = size[1] == picture.height
    length = size[1] if by_rows else size[0]
    bounds = sorted({length * strip // strips for strip in range(strips + 1)})
    result = Image.new("RGB", size, None)

    def strip(start: int, end: int) -> None:
        box = (0, start, picture.width, end) if by_rows else (start, 0, end, picture.height)
        part = (size[0], end - start) if by_rows else (end - start, size[1])
        result.paste(picture.crop(box).resize(part, resample), box[:2])

    list(_pool.map(strip, bounds, bounds[1:]))
    return result


def _tile(view: Image.Image, box: tuple[int, int, int, int]) -> Pixels:
    tile = view if box == (0, 0, *view.size) else view.crop(box)
    data = tile.tobytes()
    return Pixels(np.frombuffer(data, np.uint8).reshape(tile.height, tile.width, 3), hashlib.sha256(data).digest())
