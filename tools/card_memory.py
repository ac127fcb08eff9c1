"""Makes the first card stand in for a smaller one, and watches what other processes then take of it."""

import contextlib
import ctypes
import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence

_UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_SAMPLE_SECONDS = 0.005


class Card:
    """This process's context on it, through the driver."""

    def __init__(self) -> None:
        self._driver, self._context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        self.peak_bytes = 0  # the most that others have taken since `watch` began
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), 0)

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise OSError(f"{name} failed with CUDA error {status}")

    def free_bytes(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self.call("cuCtxSetCurrent", self._context)
        self.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value

    def watch(self, free_before: int, done: threading.Event) -> None:
        while not done.wait(_SAMPLE_SECONDS):
            self.peak_bytes = max(self.peak_bytes, free_before - self.free_bytes())


@contextlib.contextmanager
def hold_all_but(count: int) -> Iterator[Card]:
    card, block, done = Card(), ctypes.c_uint64(), threading.Event()
    if (excess := card.free_bytes() - count) > 0:
        card.call("cuMemAlloc_v2", ctypes.byref(block), ctypes.c_size_t(excess))
    watcher = threading.Thread(target=card.watch, args=(card.free_bytes(), done))
    watcher.start()
    try:
        yield card
    finally:
        done.set()
        watcher.join()
        if block:
            card.call("cuMemFree_v2", block)


def planned_bytes(model: str, flags: Sequence[str]) -> int:
    """Prints `turbo plan`'s table for the card as it is now, and returns all that it says the engine will take."""
    table = subprocess.check_output([sys.executable, "-m", "turbo", "plan", model, *flags], text=True)
    print(table, flush=True)
    rows = re.findall(r"^  (\S.*?) +([\d,.]+) ([KMG]iB)", table, re.MULTILINE)
    sizes = {name: float(size.replace(",", "")) * _UNITS[unit] for name, size, unit in rows}
    return round(sum(size for name, size in sizes.items() if name not in ("Other processes", "Margin", "Total")))
