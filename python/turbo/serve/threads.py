"""The threads that keep slow work off the event loop. Each kind has its own, so that quick work waits for no other."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from turbo.serve.settings import LARGE_BODY_BYTES
from turbo.vl.album import Album

_T = TypeVar("_T")

_LARGE_PIXELS = 1 << 24  # more than a phone's usual photograph


class Pool(ThreadPoolExecutor):
    async def run(self, function: Callable[..., _T], *arguments: Any) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self, function, *arguments)


class Threads:
    def __init__(self) -> None:
        self.small = Pool(8, "turbo prompts")
        self.large = Pool(2, "turbo large prompts")
        self.grammars = Pool(4, "turbo grammars")  # a short one too may take seconds
        self.images = Pool(4, "turbo images")
        self.large_images = Pool(2, "turbo large images")  # each may take a gigabyte to decode

    def for_prompt(self, size: int, album: Album | None = None, *, guided: bool = False) -> Pool:
        """`size` is in bytes."""
        if album and album.sizes:
            pixels = sum(width * height for width, height in album.sizes)
            return self.large_images if pixels >= _LARGE_PIXELS else self.images
        return self.large if size >= LARGE_BODY_BYTES else self.grammars if guided else self.small

    def close(self) -> None:
        for pool in (self.small, self.large, self.grammars, self.images, self.large_images):
            pool.shutdown(wait=False, cancel_futures=True)
