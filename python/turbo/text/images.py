"""Images in a prompt's text: marks hold their places through the chat template, and then become their tokens."""

import itertools
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from turbo.convert.images import ImageSettings
from turbo.errors import RequestError
from turbo.text.tokenizer import Tokenizer

IMAGE_TOKEN = "<IMAGE_TOKEN>"  # LMDeploy's way for a user to say where an image goes

# A mark is a key that no user can guess, the image's number, and "!" if IMAGE_TOKEN placed it.
MARK_KEY = secrets.token_hex(12)
_MARK = re.compile(MARK_KEY + r"(\d{1,9})([.!])")
_PLACED_MARKS = rf"(?:{MARK_KEY}\d+!)+"


class Attachment(NamedTuple):
    """An image as a request gives it. Nothing but its place has been checked."""

    source: Any  # a URL; offline also a path, a file's bytes or a PIL image
    where: str  # as in `messages[2].content[0]`
    kind: str = "image"  # the request's name for such a part
    options: Mapping[str, Any] = {}  # such as `detail`


class Attachments(list[Attachment]):
    def mark(self, attachment: Attachment) -> str:
        """Adds an image, and returns the text that stands for it."""
        self.append(attachment)
        return _mark(len(self) - 1)


class Spelling(NamedTuple):
    """How an image is written in a prompt."""

    text: str  # with the model's placeholder once for each tile
    tile_tokens: int  # how many tokens each placeholder becomes
    trailer: str = ""  # follows the text, unless the user placed the image


TilePositions = Sequence[tuple[int, list[int]]]  # an image's number, and where each of its tiles' tokens begin


class Spliced(NamedTuple):
    ids: list[int]
    tile_positions: TilePositions = ()


def placed(text: str, where: str) -> str:
    """If a text has both images and IMAGE_TOKENs, moves each image to its token."""
    if IMAGE_TOKEN not in text or not (marks := _MARK.findall(text)):
        return text
    first, *rest = _MARK.sub("", text).split(IMAGE_TOKEN)
    if len(rest) != len(marks):
        raise RequestError(f"{where} has {len(marks)} images and {len(rest)} {IMAGE_TOKEN}: give one for each, or none")
    return first + "".join(_mark(number, "!") + after for (number, _), after in zip(marks, rest, strict=True))


def as_parts(text: str) -> list[dict[str, str]]:
    """Content as a template for images takes it. Each image's mark follows it, as text."""
    first, *rest = text.split(MARK_KEY)
    parts = [{"type": "text", "text": first}] if first or not rest else []
    for after in rest:
        parts += [{"type": "image"}, {"type": "text", "text": MARK_KEY + after}]
    return parts


class Splicer:
    """Tokenises text that holds the marks of one prompt's images."""

    def __init__(self, tokenizer: Tokenizer, settings: ImageSettings, spellings: Sequence[Spelling]) -> None:
        self._tokenizer, self._settings, self._spellings = tokenizer, settings, spellings
        self._placeholder = tokenizer.find(settings.placeholder)
        if spellings and self._placeholder is None:
            raise RequestError(f"the model cannot take images: its tokenizer has no {settings.placeholder}")
        self._opening, self._closing = re.escape(settings.opening), re.escape(settings.closing)

    def chat(self, text: str, add_bos: bool) -> Spliced:
        """The model's image tokens can be here only because someone typed them. Cut in two, they stay text."""
        if self._spellings:  # but LMDeploy's users may put a pair around IMAGE_TOKEN
            text = re.sub(f"{self._opening}({_PLACED_MARKS}){self._closing}", r"\1", text)
        tokens = (self._settings.placeholder, self._settings.opening, self._settings.closing)
        cuts = [f"(?<={re.escape(token[0])})(?={re.escape(token[1:])})" for token in tokens if token in text]
        pieces = re.split("|".join(cuts), text) if cuts else [text]
        ids = []
        for i, piece in enumerate(pieces):
            ids += self._tokenizer.encode(_MARK.sub(self._spell, piece), add_bos=add_bos and i == 0)
        return self._expand(ids, [int(number) for number, _ in _MARK.findall(text)])

    def plain(self, text: str) -> Spliced:
        """With no template, the user may write the model's own tokens for an image. Otherwise the images go first."""
        run = f"(?:{self._opening})?(?:{re.escape(self._settings.placeholder)})+(?:{self._closing})?"
        marks = "".join(map(_mark, range(len(self._spellings))))
        return self.chat(placed(marks + re.sub(run, IMAGE_TOKEN, text), "the prompt"), add_bos=True)

    def token_ids(self, given: list[int]) -> Spliced:
        """Each run of placeholders stands for an image, whatever its length."""
        opening, closing = self._tokenizer.find(self._settings.opening), self._tokenizer.find(self._settings.closing)
        ids: list[int] = []
        runs = 0
        for is_image, group in itertools.groupby(given, lambda token: token == self._placeholder):
            if not is_image:
                text = list(group)
                ids += text[1:] if runs and text[0] == closing else text
            elif (runs := runs + 1) <= len(self._spellings):
                if ids[-1:] == [opening]:
                    ids.pop()
                ids += self._tokenizer.encode(self._spellings[runs - 1].text, add_bos=False)
        if runs != len(self._spellings):
            raise RequestError(
                f"the prompt has {len(self._spellings)} images and {runs} runs of the token {self._placeholder} "
                f"({self._settings.placeholder}): give one for each"
            )
        return self._expand(ids, range(runs))

    def _spell(self, mark: re.Match[str]) -> str:
        spelling = self._spellings[int(mark[1])]
        return spelling.text if mark[2] == "!" else spelling.text + spelling.trailer

    def _expand(self, ids: list[int], images: Sequence[int]) -> Spliced:
        """`ids` has one placeholder for each tile of `images`."""
        expanded: list[int] = []
        tile_positions, start = [], 0
        for image in images:
            spelling, positions = self._spellings[image], []
            for _ in range(spelling.text.count(self._settings.placeholder)):
                assert self._placeholder is not None
                found = ids.index(self._placeholder, start)
                expanded += ids[start:found]
                positions.append(len(expanded))
                expanded += [self._placeholder] * spelling.tile_tokens
                start = found + 1
            tile_positions.append((image, positions))
        return Spliced(expanded + ids[start:], tile_positions)


def _mark(number: int | str, end: str = ".") -> str:
    return f"{MARK_KEY}{number}{end}"
