"""Seeded JPEG files that cost about as much to decode as photographs of their size."""

import io

import numpy as np
from PIL import Image, ImageChops

_GRAIN = 512  # pixels a side of the noise that is repeated


def jpeg(width: int, height: int, seed: int) -> bytes:
    """Smooth colours under a little grain: some 2 bits a pixel."""
    rng = np.random.default_rng(seed)
    colours = Image.fromarray(rng.integers(232, size=(9, 16, 3), dtype=np.uint8))
    picture = colours.resize((width, height), Image.Resampling.BILINEAR)
    grain = Image.fromarray(rng.integers(20, size=(_GRAIN, _GRAIN, 3), dtype=np.uint8))
    for left in range(0, width, _GRAIN):
        for top in range(0, height, _GRAIN):
            box = (left, top, left + _GRAIN, top + _GRAIN)
            picture.paste(ImageChops.add(picture.crop(box), grain), box[:2])
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=90)
    return file.getvalue()
