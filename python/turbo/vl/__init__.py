"""Images, from a URL or a file to the tiles that a vision encoder takes.

Only `decode`, `resize` and `fetch` need Pillow or httpx, and they are imported when the first image comes.
"""

import base64
import io
import os
from typing import TYPE_CHECKING

from turbo.config import EngineConfig
from turbo.text.images import IMAGE_TOKEN, Attachment
from turbo.vl.originals import Originals

if TYPE_CHECKING:
    from PIL.Image import Image

__all__ = ["IMAGE_TOKEN", "encode_image_base64", "load_image"]


def load_image(image_url: "str | os.PathLike[str] | bytes | Image") -> "Image":
    """An upright RGB image, from a path or an http(s), `data:` or `file:` URL. Raises RequestError."""
    with Originals(EngineConfig()) as originals:
        originals.open([Attachment(image_url, "load_image")])
        return originals.decode(0)


def encode_image_base64(image: "str | os.PathLike[str] | bytes | Image", format: str = "PNG") -> str:
    """What follows `data:image/png;base64,` in a URL of the image."""
    file = io.BytesIO()
    load_image(image).save(file, format)
    return base64.b64encode(file.getbuffer()).decode()
