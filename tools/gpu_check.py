"""Runs all that needs a real GPU, with each CUDA library that the card can run, and prints a line for each part.

    pip install ".[test]" -C cmake.define.TURBO_CUDA=ON -C cmake.define.TURBO_TESTS=ON -C build-dir=build/gpu
    python tools/gpu_check.py build/gpu/out [--awq FOLDER] [--benchmark]

The C++ tests come from that folder, and the Python tests use the installed turbo.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-rPfEs", "-p", "no:cacheprovider"]
CUDA_TESTS, RANK_TESTS = "cuda/*", "cuda/GroupTest*:cuda/*Ranks*"
PARTS = ["ops", "kernels", "engine", "python", "memcheck", "racecheck", "ranks", "memory"]
ALONE = {"ranks", "memory"}  # these wait for one another on the card, or measure it, so nothing runs beside them


class Job(NamedTuple):
    part: str
    name: str
    command: list[str]
    variables: dict[str, str]


def runnable_architectures(build: Path) -> list[str]:
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    card = subprocess.check_output(query, text=True).splitlines()[0]
    print(card)
    capability = int(card.rsplit(",", 1)[1].replace(".", ""))
    built = sorted(path.stem.removeprefix("libturbo_cuda_") for path in build.glob("libturbo_cuda_*.so"))
    return [name for name in built if (capability == 90 if name == "sm_90a" else int(name[3:]) <= capability)]


def jobs_of(architecture: str, build: Path) -> Iterator[Job]:
    def gtest(program: str, tests: str = f"{CUDA_TESTS}-{RANK_TESTS}") -> list[str]:
        return [str(build / program), f"--gtest_filter={tests}"]

    checked = {"TURBO_ARCH": architecture, "TURBO_CHECK": "1"}
    yield Job("ops", f"{architecture} op suite", gtest("test_ops"), checked)
    yield Job("kernels", f"{architecture} every GEMM candidate", gtest("test_backends"), checked)
    yield Job("engine", f"{architecture} engine", gtest("test_engine"), checked)
    yield Job(
        "python", f"{architecture} Python tests", [*PYTEST, "-m", "cuda and not ranks and not whole_card"], checked
    )
    yield Job("ranks", f"{architecture} collectives", gtest("test_backends", RANK_TESTS), checked)
    yield Job("ranks", f"{architecture} engine of several ranks", gtest("test_engine", RANK_TESTS), checked)
    every_size = {**checked, "TURBO_FULL_GPU_TESTS": "1"}
    yield Job(
        "ranks", f"{architecture} several ranks", [*PYTEST, "-m", "cuda and ranks and not whole_card"], every_size
    )
    yield Job("memory", f"{architecture} a full card", [*PYTEST, "-m", "cuda and whole_card"], checked)

    # The guard tests overrun a buffer on purpose.
    subjects = {
        "op suite": gtest("test_ops", "cuda/*-*Guard*"),
        "every GEMM candidate": gtest("test_backends", "cuda/GemmCandidates*"),
        "goldens": [*PYTEST, "-m", "cuda and not ranks", "tests/python/test_goldens.py"],
    }
    for tool in ("memcheck", "racecheck"):
        sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
        for subject, command in subjects.items():
            name = f"{architecture} {tool} of {subject}"
            yield Job(tool, name, [*sanitizer, *command], {**checked, "TURBO_CHECK": "sanitizer"})


def run(job: Job, logs: Path, timeout: float) -> bool:
    log, start = logs / (job.name.replace(" ", "_") + ".log"), time.monotonic()
    with log.open("w") as file:
        options: dict[str, Any] = {"stdout": file, "stderr": file, "cwd": ROOT, "env": os.environ | job.variables}
        # In a group of its own, because compute-sanitizer's child would outlive it and keep the card busy.
        with subprocess.Popen(job.command, start_new_session=True, **options) as process:
            try:
                process.wait(timeout)
            except subprocess.TimeoutExpired:
                print(f"\nstopped after {timeout} seconds", file=file)
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
    output = log.read_text(errors="replace")
    counts = re.findall(r"\[  PASSED  \] [1-9]\d* test|[1-9]\d* passed", output)  # all skipped is no pass
    passed = process.returncode == 0 and bool(counts)
    summary = " ".join(re.findall(r"\d+ (?:tests?\.|passed|failed|skipped|errors?|hazards)", output)[-4:])
    print(f"{'ok    ' if passed else 'FAILED'} {job.name}: {summary} ({time.monotonic() - start:.0f} s)", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("build", type=Path, help="the folder that holds test_ops and the CUDA libraries")
    parser.add_argument("--archs", nargs="+", help="values of TURBO_ARCH; by default, all that the card can run")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--awq", type=Path, help="SmolLM2-135M-Instruct, as `turbo convert --quantize awq` writes it")
    parser.add_argument("--benchmark", action="store_true", help="then run benchmark.py, which needs lmdeploy")
    parser.add_argument(
        "--jobs", type=int, default=1, help="parts at once; they take turns on the card, so more than 3 is slower"
    )
    parser.add_argument("--timeout", type=float, default=3600, help="seconds for each part")
    parser.add_argument("--logs", type=Path)
    args = parser.parse_args()

    build, logs = args.build.resolve(), args.logs or Path(tempfile.mkdtemp(prefix="turbo-gpu-check-"))
    logs.mkdir(parents=True, exist_ok=True)
    if args.awq:
        os.environ["TURBO_AWQ_MODEL"] = str(args.awq.resolve())
    if {"memcheck", "racecheck"} & set(args.parts) and not shutil.which("compute-sanitizer"):
        parser.error("compute-sanitizer is not on PATH: install it, or leave its checks out with --parts")
    architectures = args.archs or runnable_architectures(build)
    if not architectures:
        parser.error(f"{build} holds no CUDA library that this card can run")
    jobs = [job for name in architectures for job in jobs_of(name, build) if job.part in args.parts]
    with ThreadPoolExecutor(args.jobs) as pool:
        results = list(pool.map(lambda job: run(job, logs, args.timeout), (j for j in jobs if j.part not in ALONE)))
    results += [run(job, logs, args.timeout) for job in jobs if job.part in ALONE]
    print(f"{sum(results)} of {len(results)} parts passed. Their output is in {logs}")
    if not all(results):
        return 1
    return subprocess.call([sys.executable, ROOT / "tools/benchmark.py"]) if args.benchmark else 0


if __name__ == "__main__":
    sys.exit(main())
