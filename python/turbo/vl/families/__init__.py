"""How each family of models lays out a picture, as its own processor does."""

from collections.abc import Callable, Mapping
from typing import Any

from turbo.convert.images import ImageSettings
from turbo.vl.families import idefics3, internvl, qwen
from turbo.vl.layout import Layout, Size

# The arguments are the model's settings, the picture's size, the request's options, and the most tokens in one tile.
LAYOUTS: dict[str, Callable[[ImageSettings, Size, Mapping[str, Any], int], Layout]] = {
    "idefics3": idefics3.lay_out,
    "internvl": internvl.lay_out,
    "qwen": qwen.lay_out,
}
