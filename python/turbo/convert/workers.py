"""The threads and the memory with which tensors are read and converted."""

import math
import os
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
from numpy.typing import DTypeLike, NDArray

from turbo.errors import OutOfMemoryError

Array = NDArray[Any]

_MOST_THREADS = 16  # memory is saturated by then
_LEAST_SHARE = 1 << 20  # bytes that are worth waking a thread for
_MOST_SHARE = 16 << 20  # bytes that a thread gets through before Ctrl-C feels slow
_SPARE_BYTES = 384 << 20


class Workers:
    def __init__(self) -> None:
        self._threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
        self._pool = ThreadPoolExecutor(self._threads, "turbo-convert")
        self._spare: list[Array] = []

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._spare.clear()

    def split(self, count: int, total_bytes: int, work: Callable[[slice], object], multiple: int = 1) -> None:
        """Calls `work` on slices that cover range(count), and start at multiples of `multiple`."""
        share = min(max(total_bytes / self._threads, _LEAST_SHARE), _MOST_SHARE)
        if total_bytes <= share:
            work(slice(0, count))
            return
        step = math.ceil(count * share / total_bytes / multiple) * multiple
        list(self._pool.map(work, [slice(first, min(first + step, count)) for first in range(0, count, step)]))

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Like np.empty, but reuses dropped arrays: layers repeat their sizes, and page faults are slow."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if not _LEAST_SHARE <= size <= _SPARE_BYTES:
            return _allocate(size).view(dtype).reshape(shape)
        index = next((index for index, block in enumerate(self._spare) if block.size == size), None)
        block = _allocate(size) if index is None else self._spare.pop(index)
        while sum(spare.size for spare in self._spare) > _SPARE_BYTES:
            del self._spare[0]
        lease = np.frombuffer(block.data, np.uint8)  # every view of it keeps it alive
        weakref.finalize(lease, self._spare.append, block)
        return lease.view(dtype).reshape(shape)


def _allocate(size: int) -> Array:
    try:
        return np.empty(size, np.uint8)
    except MemoryError:
        raise OutOfMemoryError(f"the host has no memory left for a tensor of {size / 2**20:,.0f} MiB") from None
