"""How a model wants its pictures cut and resized, and the tokens that stand for them in a prompt."""

from dataclasses import dataclass

# By family: the token that an embedding replaces, and those before and after a picture.
MARKS = {
    "internvl": ("<IMG_CONTEXT>", "<img>", "</img>"),
    "qwen": ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>"),
    "idefics3": ("<image>", "<fake_token_around_image>", "<fake_token_around_image>"),
}

# Pillow's numbers for its filters, which are transformers' too.
LANCZOS, BICUBIC, LAST_FILTER = 1, 3, 5


@dataclass(frozen=True)
class ImageSettings:
    """`least` and `most` count tiles for internvl, pixels for qwen, and the longer side's pixels for idefics3."""

    family: str
    token_side: int  # the pixels along a side of what becomes one token
    tile: int  # the pixels along a side of a tile, or 0 if a picture of any size is one tile
    least: int
    most: int
    thumbnail: bool  # the whole picture follows its tiles, as one more. Without it, idefics3 cuts none
    resample: int

    @property
    def placeholder(self) -> str:
        return MARKS[self.family][0]

    @property
    def opening(self) -> str:
        return MARKS[self.family][1]

    @property
    def closing(self) -> str:
        return MARKS[self.family][2]
