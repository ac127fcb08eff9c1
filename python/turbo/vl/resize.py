"""A picture to its tiles. The pixels are exactly those of Pillow's `resize`, and several cores make them."""

import hashlib
import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from turbo.vl.layout import Layout, Size, View
from turbo.vl.parallel import in_parallel, strips


class Pixels(NamedTuple):
    values: NDArray[np.uint8]  # [height, width, 3]
    digest: bytes


def cut_tiles(picture: Image.Image, layout: Layout, resample: int) -> list[Pixels]:
    made: dict[View, Image.Image] = {(): picture}  # views may begin alike
    for depth in range(max(map(len, layout.views))):
        wanted = list({view[: depth + 1] for view in layout.views} - made.keys())
        pictures = in_parallel(lambda steps: resized(made[steps[:-1]], steps[-1], resample), wanted)
        made.update(zip(wanted, pictures, strict=True))

    width, height = layout.tile
    corners = [
        (made[view], left, top)
        for view in layout.views
        for top, left in itertools.product(range(0, view[-1][1], height), range(0, view[-1][0], width))
    ]
    return in_parallel(lambda corner: _tile(*corner, layout.tile), corners)


def resized(picture: Image.Image, size: Size, resample: int) -> Image.Image:
    """Pillow resizes the rows, rounds, and resizes the columns. Each row is independent, and then each column."""
    # Where the height shrinks by far the more, the order of the passes depends on Pillow's version.
    if picture.height - size[1] > max(2 * (picture.width - size[0]), 0) and picture.width != size[0]:
        return picture.resize(size, resample)
    for step in ((size[0], picture.height), size):
        if step != picture.size:
            picture = _one_pass(picture, step, resample)
    return picture


def _one_pass(picture: Image.Image, size: Size, resample: int) -> Image.Image:
    by_rows = size[1] == picture.height
    spans = strips(size[1] if by_rows else size[0], max(picture.width * picture.height, size[0] * size[1]))
    if len(spans) == 1:
        return picture.resize(size, resample)
    result = Image.new("RGB", size, None)

    def strip(span: tuple[int, int]) -> None:
        start, end = span
        box = (0, start, picture.width, end) if by_rows else (start, 0, end, picture.height)
        part = (size[0], end - start) if by_rows else (end - start, size[1])
        result.paste(picture.crop(box).resize(part, resample), box[:2])

    in_parallel(strip, spans)
    return result


def _tile(view: Image.Image, left: int, top: int, size: Size) -> Pixels:
    """In strips too, since a tile may be the whole picture. They follow from its size alone."""
    width, height = size
    values = np.empty((height, width, 3), np.uint8)

    def strip(span: tuple[int, int]) -> bytes:
        start, end = span
        data = view.crop((left, top + start, left + width, top + end)).tobytes()
        values[start:end] = np.frombuffer(data, np.uint8).reshape(-1, width, 3)
        return hashlib.sha256(data).digest()

    digests = in_parallel(strip, strips(height, width * height))
    return Pixels(values, hashlib.sha256(b"".join(digests)).digest())
