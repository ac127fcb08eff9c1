"""One prompt's images as they were given: how each is found, read and measured, within the limits."""

import asyncio
import binascii
import contextlib
import os
import re
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import unquote, unquote_to_bytes

from turbo import files
from turbo._fields import byte_count, shown
from turbo.config import EngineConfig
from turbo.errors import RequestError
from turbo.text.images import Attachment
from turbo.vl.limits import Guard, Refusal, check_bytes

if TYPE_CHECKING:
    from PIL.Image import Image

_O = TypeVar("_O", bound="Originals")

MAX_SIDE = 65_535  # as in JPEG. Resizing takes memory by the row, however narrow the picture is
_DOWNLOADS = 8  # at once, for one prompt
_NAME_LENGTH = 200

_WEB_URL = re.compile(r"\s*https?:", re.IGNORECASE)
_DATA_URL = re.compile(r"\s*data:([^,]{0,255}),", re.IGNORECASE)
_FILE_URL = re.compile(r"file:(?://(?:localhost(?=/))?)?", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Originals:
    """With a guard they are a client's, and without one the caller's own. Any thread may close it."""

    def __init__(self, limits: EngineConfig, guard: Guard | None = None) -> None:
        self.attachments: Sequence[Attachment] = ()
        self.sizes: list[tuple[int, int]] = []  # upright
        self._limits, self._guard = limits, guard
        self._found: dict[int, bytes | Image] = {}
        self._download: Future[None] | None = None
        self._held_bytes = 0
        self._closed = False
        self._lock = threading.Lock()

    def fetch(self, attachments: Sequence[Attachment]) -> Future[None] | None:
        """Starts the downloads, if there are any, for a caller that would rather not block in `open`."""
        if not self.attachments:
            self.attachments = attachments
            if len(attachments) > (most := self._limits.max_images):
                with self.naming(most):
                    raise Refusal(f"is over the limit of {most} images in a prompt (--max-images)")
            urls = {i: image.source.strip() for i, image in enumerate(attachments) if _matches(_WEB_URL, image.source)}
            if urls:
                from turbo.vl.fetch import in_background

                with self._lock:
                    self._check_open()
                    self._download = in_background(self._download_all(urls))
        return self._download

    def open(self, attachments: Sequence[Attachment]) -> None:
        """Reads each image and its header, and decodes none."""
        from turbo.vl.decode import measure

        if download := self.fetch(attachments):
            download.result()
        for number, attachment in enumerate(attachments):
            with self.naming(number):
                if number not in self._found:
                    self._found[number] = self._read(attachment.source)
                self.sizes.append(self._checked(*measure(self._found[number])))

    def decode(self, number: int) -> "Image":
        """Only once, as it lets go of the file."""
        from turbo.vl.decode import decode

        self._check_open()
        original = self._found.pop(number)
        with self.naming(number):
            picture = decode(original)
        if isinstance(original, bytes):
            self.hold(-len(original))
        return picture

    def hold(self, count: int) -> None:
        """Counts bytes against the server's limit until the close. A negative count gives some back."""
        with self._lock:
            self._check_open()
            if self._guard:
                self._guard.hold(count)
            self._held_bytes += count

    @contextlib.contextmanager
    def naming(self, number: int) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            attachment = self.attachments[number]
            raise RequestError(f"{attachment.where}: image {number + 1}{_name(attachment.source)} {refusal}") from None

    def close(self) -> None:
        """Stops the downloads. Decoding stops after the image that it is at."""
        with self._lock:
            if self._guard and not self._closed:
                self._guard.hold(-self._held_bytes)
            self._closed = True
        if self._download:
            self._download.cancel()

    def __enter__(self: _O) -> _O:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise RequestError("the request was cancelled")

    async def _download_all(self, urls: dict[int, str]) -> None:
        from turbo.vl.fetch import fetch

        waiting = iter(urls.items())

        async def work() -> None:
            for number, url in waiting:
                with self.naming(number):
                    self._found[number] = await fetch(url, self._limits, self._guard, self.hold)

        workers = [asyncio.create_task(work()) for _ in range(min(len(urls), _DOWNLOADS))]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()

    def _read(self, source: Any) -> "bytes | Image":
        from PIL.Image import Image

        most = byte_count(self._limits.max_image_bytes)
        if start := _matches(_DATA_URL, source):
            data = _inline(source[start.end() :], is_base64=start[1].lower().endswith("base64"))
        elif self._guard:
            raise Refusal("must be an http, https or data: URL; the server reads no local files")
        elif isinstance(source, Image):
            return source
        elif isinstance(source, bytes | bytearray):
            data = bytes(source)
        elif isinstance(source, str | os.PathLike):
            data = _local(source, most + 1)
        else:
            raise Refusal(f"must be a URL, a path, a file's bytes or a PIL image, not {shown(source)}")
        check_bytes(len(data), most)
        self.hold(len(data))
        return data

    def _checked(self, width: int, height: int) -> tuple[int, int]:
        size, most = f"has {width}x{height} pixels", self._limits.max_image_pixels
        if width * height > most:
            raise Refusal(f"{size}, over the limit of {most} (--max-image-pixels)")
        if not 0 < min(width, height) <= max(width, height) <= MAX_SIDE:
            raise Refusal(f"{size}, and the limit for a side is 1 to {MAX_SIDE}")
        return width, height


def _matches(pattern: re.Pattern[str], source: Any) -> re.Match[str] | None:
    return pattern.match(source) if isinstance(source, str) else None


def _name(source: Any) -> str:
    if start := _matches(_DATA_URL, source):
        return f" ({start[0]}...)"
    text = str(source) if isinstance(source, str | os.PathLike) else str(getattr(source, "filename", ""))
    return text and f" ({text[:_NAME_LENGTH]}{'...' * (len(text) > _NAME_LENGTH)})"


def _inline(payload: str, *, is_base64: bool) -> bytes:
    """Clients wrap base64 in lines, drop its padding, escape it, or use the alphabet for URLs."""
    try:
        data = unquote_to_bytes(payload) if "%" in payload else payload.encode()
        if b"-" in data or b"_" in data:
            data = data.translate(_URL_SAFE) if is_base64 else data
        return binascii.a2b_base64(data if data.endswith(b"=") else data + b"==") if is_base64 else data
    except ValueError as cause:
        raise Refusal(f"is not valid base64: {cause}") from None


def _local(source: str | os.PathLike[str], most_bytes: int) -> bytes:
    if start := _matches(_FILE_URL, source):
        source = unquote(str(source)[start.end() :])
    try:
        with files.typed_path(source).open("rb") as file:
            return file.read(most_bytes)
    except (OSError, ValueError) as cause:
        raise Refusal(f"cannot be read: {getattr(cause, 'strerror', cause)}") from None
