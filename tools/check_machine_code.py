"""Checks CUDA libraries' machine code: GEMM, attention and DeltaNet's prefill use tensor cores, and no kernel spills.

This is the compiler's word on cards that the code has not run on. It needs cuobjdump and nvdisasm on PATH.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

# Kernels that must use tensor cores, by a part of their demangled names.
FAMILIES = ["gemm<turbo::cuda::Streaming<", "gemm<turbo::cuda::Tiled<", "::gemm<", "grouped_gemm<", "decode", "prefill"]
FAMILIES += [f"delta_net::(anonymous namespace)::{kernel}" for kernel in ("prepare", "scan")]


def demangled(*command: str | Path) -> str:
    return subprocess.check_output(["c++filt"], input=subprocess.check_output(command, text=True), text=True)


def faults(library: Path) -> list[str]:
    usage = re.findall(r"Function (.+):\n.*STACK:(\d+).*LOCAL:(\d+)", demangled("cuobjdump", "-res-usage", library))
    found = [f"{name} uses local memory" for name, stack, local in usage if int(stack) + int(local)]
    kernels = dict(part.split("\n", 1) for part in demangled("cuobjdump", "-sass", library).split("Function : ")[1:])
    if len(usage) != len(kernels):
        found.append(f"cuobjdump gave the registers of {len(usage)} kernels, and the code of {len(kernels)}")
    for family in FAMILIES:
        members = [name for name in kernels if family in name]
        found += [f"{name} has no HMMA" for name in members if "HMMA" not in kernels[name]]
        if not members:
            found.append(f"no kernel is named like {family}")
    print(f"{library.name}: {len(kernels)} kernels, {len(found)} faults")
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="+", type=Path)
    sys.exit("\n".join(fault for library in parser.parse_args().libraries for fault in faults(library)) or 0)
