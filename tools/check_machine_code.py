"""Checks CUDA libraries' machine code: GEMM, attention and DeltaNet's prefill use tensor cores, and no kernel spills.

For a V100, it also counts what the main loops of decoding load. This is the compiler's word on cards that the code has
not run on, the V100 and the 2080 Ti. It needs cuobjdump and nvdisasm on PATH.
"""

import argparse
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

# Kernels that must use tensor cores, by a part of their demangled names.
FAMILIES = ["gemm<turbo::cuda::Streaming<", "gemm<turbo::cuda::Tiled<", "::gemm<", "grouped_gemm<"]
FAMILIES += ["decode_attention<", "flash_attention"]
FAMILIES += [f"delta_net::(anonymous namespace)::{kernel}" for kernel in ("prepare", "scan")]

# The product of one token, with the bits and group of its weights unless they are dense.
ONE_TOKEN = re.compile(r"Streaming<turbo::cuda::(?:Dense|Quantized<(\d), (\d+)>), 1, ")
# A quantised cache has too few bytes a key for wide loads.
DECODE_ATTENTION = re.compile(r"decode_attention<\d+, 16\b")
MOST_BYTES = 1.05  # for each byte of the weights
LEAST_WIDE = 0.8  # of the bytes, in 16-byte loads: a group of 32 has 4 bytes of scale and zero for its 16
# A V100's 900 GB/s over 80 multiprocessors, for half a microsecond, and twice that since half the strips are in use.
LEAST_IN_FLIGHT = 2 * 900e9 / 80 * 0.5e-6


@dataclass(frozen=True)
class Kernel:
    name: str
    registers: int
    local_bytes: int
    code: str

    def main_loop(self) -> list[str]:
        """The instructions of the shortest loop that holds both MMAs and loads from global memory."""
        lines = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.+?) ?;", self.code)}
        branches = {at: re.fullmatch(r"@\S+ BRA\S* (?:\S+, )?0x(\w+)", text) for at, text in lines.items()}
        spans = [(int(branch[1], 16), at) for at, branch in branches.items() if branch]
        loops = [[lines[at] for at in range(first, last, 16)] for first, last in spans]
        return min((loop for loop in loops if {"HMMA", "LDG"} <= set(re.findall(r"\w+", " ".join(loop)))), key=len)

    def resident_warps(self) -> int:
        """Each quarter of a multiprocessor has 512 registers for a lane, and gives them out in eights."""
        return 4 * min(16, 512 // ((self.registers + 7) // 8 * 8))


def demangled(*command: str | Path) -> str:
    return subprocess.check_output(["c++filt"], input=subprocess.check_output(command, text=True), text=True)


def read_kernels(library: Path) -> list[Kernel]:
    usage = re.findall(
        r"Function (.+):\n.*REG:(\d+) STACK:(\d+).*LOCAL:(\d+)", demangled("cuobjdump", "-res-usage", library)
    )
    code = dict(part.split("\n", 1) for part in demangled("cuobjdump", "-sass", library).split("Function : ")[1:])
    if len(usage) != len(code):
        sys.exit(f"{library}: cuobjdump gave the registers of {len(usage)} kernels, and the code of {len(code)}")
    return [Kernel(name, int(regs), int(stack) + int(local), code[name]) for name, regs, stack, local in usage]


def load_widths(loop: list[str]) -> list[int]:
    """The bytes that a lane gets from each load."""
    widths = (re.search(r"\.[US]?(\d+)", load) for load in re.findall(r"\bLDG\S*", " ".join(loop)))
    return [int(bits[1]) // 8 if bits else 4 for bits in widths]


def volta_faults(kernel: Kernel) -> list[str]:
    product = ONE_TOKEN.search(kernel.name)
    if not product and not DECODE_ATTENTION.search(kernel.name):
        return []
    loop = kernel.main_loop()
    loads = load_widths(loop)
    found = []
    if product:
        # A tile is 32 weights a lane, and eight MMAs of four steps. Its one load of x comes from the caches.
        tiles = sum("HMMA" in line for line in loop) // 32
        for _ in range(tiles):
            loads.remove(16)
        bits, group = (int(product[1]), int(product[2])) if product[1] else (16, None)
        ratio = sum(loads) / (tiles * 32 * (bits / 8 + (4 / group if group else 0)))
        if ratio > MOST_BYTES:
            found.append(f"loads {ratio:.2f} times its weights' bytes")
    if (wide := 16 * loads.count(16) / sum(loads)) < LEAST_WIDE:
        found.append(f"has only {wide:.0%} of its bytes in 16-byte loads")
    if (in_flight := kernel.resident_warps() * 32 * sum(loads)) < LEAST_IN_FLIGHT:
        found.append(f"keeps only {in_flight} bytes in flight, with {kernel.registers} registers")
    return [f"{kernel.name} {fault}" for fault in found]


def faults(library: Path) -> list[str]:
    kernels = read_kernels(library)
    found = [f"{kernel.name} uses local memory" for kernel in kernels if kernel.local_bytes]
    for family in FAMILIES:
        members = [kernel for kernel in kernels if family in kernel.name]
        found += [f"{kernel.name} has no HMMA" for kernel in members if "HMMA" not in kernel.code]
        if not members:
            found.append(f"no kernel is named like {family}")
    if "sm_70" in library.name:
        found += [fault for kernel in kernels for fault in volta_faults(kernel)]
        for pattern in (ONE_TOKEN, DECODE_ATTENTION):
            if not any(pattern.search(kernel.name) for kernel in kernels):
                found.append(f"no kernel is named like {pattern.pattern}")
    print(f"{library.name}: {len(kernels)} kernels, {len(found)} faults")
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="+", type=Path)
    sys.exit("\n".join(fault for library in parser.parse_args().libraries for fault in faults(library)) or 0)
