"""Spreads work on a picture over several cores. Pillow and hashlib let go of the GIL."""

import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

THREADS = min(len(os.sched_getaffinity(0)), 16)
_STRIP_PIXELS = 1 << 17  # take about a millisecond
_MOST_STRIPS = 64  # each works out its filter's weights again

_pool = ThreadPoolExecutor(THREADS, "turbo pictures")


def in_parallel(work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """The caller works too, and waits only for helpers that have begun.

    So calls may nest, a small picture never queues behind a large one, and a forked child needs none of the threads.
    """
    results: dict[int, _Result] = {}
    waiting = enumerate(items)

    def drain() -> None:
        for index, item in waiting:
            results[index] = work(item)

    helpers = []
    try:
        for _ in range(min(THREADS, len(items)) - 1):
            helpers.append(_pool.submit(drain))
    except RuntimeError:  # the main thread has ended, or the process may start no more threads
        pass
    try:
        drain()
    finally:
        for helper in [helper for helper in helpers if not helper.cancel()]:
            helper.result()
    return [results[index] for index in range(len(items))]


def strips(length: int, pixels: int) -> list[tuple[int, int]]:
    """Where to cut a side of a picture that has so many pixels: each strip's start and end."""
    count = max(min(pixels // _STRIP_PIXELS, _MOST_STRIPS, length), 1)
    return list(itertools.pairwise(length * strip // count for strip in range(count + 1)))
