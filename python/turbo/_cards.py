"""What can be known of a card without making a CUDA context on it."""

import ctypes
from typing import NamedTuple

MIB, GIB = 2**20, 2**30

NCCL_BYTES = 256 * MIB  # an estimate of a rank's buffers, and of NCCL's kernels
# Estimates of a context with turbo's kernels loaded. Most of it is stacks, so it follows the card's resident threads.
_CONTEXT_MIB = {70: 320, 75: 256, 80: 448, 86: 320, 89: 448}
_LATER_CONTEXT_MIB = 576


class KnownCard(NamedTuple):
    name: str
    architecture: int
    sold_as_gib: int
    usable_gib: float  # what CUDA reports as its total; the lower figure where drivers differ


KNOWN_CARDS = {
    "v100-16gb": KnownCard("V100 16 GB", 70, 16, 15.77),
    "v100-32gb": KnownCard("V100 32 GB", 70, 32, 31.73),
    "titan-v": KnownCard("Titan V", 70, 12, 11.77),
    "2080ti": KnownCard("RTX 2080 Ti", 75, 11, 10.57),
    "2080ti-22gb": KnownCard("RTX 2080 Ti 22 GB", 75, 22, 21.48),
    "titan-rtx": KnownCard("Titan RTX", 75, 24, 23.46),
    "t4": KnownCard("T4", 75, 16, 14.56),
    "3090": KnownCard("RTX 3090", 86, 24, 23.56),
    "4090": KnownCard("RTX 4090", 89, 24, 23.52),
    "a100-40gb": KnownCard("A100 40 GB", 80, 40, 39.38),
    "a100-80gb": KnownCard("A100 80 GB", 80, 80, 79.14),
    "h100": KnownCard("H100", 90, 80, 79.10),
    "h200": KnownCard("H200", 90, 141, 139.72),
}
KNOWN_CARDS["a100"] = KNOWN_CARDS["a100-80gb"]


def context_bytes(architecture: int) -> int:
    return _CONTEXT_MIB.get(architecture, _LATER_CONTEXT_MIB) * MIB


def free_bytes(bus_id: str) -> int | None:
    """What other processes leave of a card, from the driver's management library. None if that cannot say."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() != 0:
            return None
    except (OSError, AttributeError):
        return None
    try:
        card, memory = ctypes.c_void_p(), (ctypes.c_ulonglong * 3)()  # total, free, used
        if nvml.nvmlDeviceGetHandleByPciBusId_v2(bus_id.encode(), ctypes.byref(card)) != 0:
            return None
        return int(memory[1]) if nvml.nvmlDeviceGetMemoryInfo(card, memory) == 0 else None
    finally:
        nvml.nvmlShutdown()
