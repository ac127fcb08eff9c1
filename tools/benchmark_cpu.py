"""Times turbo and llama.cpp by turns on the same threads, and compares their quantised models' size and accuracy.

    pip install --no-binary llama-cpp-python llama-cpp-python gguf safetensors torch transformers
    python tools/benchmark_cpu.py [--folder FOLDER]

That compiles llama.cpp for this processor: a generic build is several times slower, and no peer. The models take 6 GB,
and are kept only if --folder is given. It exits with 1 if a target is missed. To compare AVX2 alone on a newer
processor, install with CMAKE_ARGS=-DGGML_NATIVE=OFF, and run with TURBO_ISA=avx2.
"""

import argparse
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cpu_engines import CHUNK, HISTORY, STREAMS, LlamaCpp, Turbo, llama_features, quantize_gguf
from cpu_models import write_gguf, write_random_qwen3
from huggingface_hub import snapshot_download
from kv_quality import TEXTS

from turbo.convert.cli import main as convert

TRAINED, SHAPED = "SmolLM2-135M", "Qwen3-0.6B"
PAIRS = {"bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
SCORED_CHUNKS, LEAST_KEPT_WHEN_BUSY = 4, 0.35


class Workload(NamedTuple):
    name: str
    streams: int
    history: list[int]
    prompt_tokens: int
    new_tokens: int  # 0 times the prefill
    target: float  # for quantised weights; in 16 bits it is 1


DECODE = Workload("decode", 1, [], 4, 48, 1.1)
WORKLOADS = [
    DECODE,
    Workload("prefill", 1, [], CHUNK, 0, 1.5),
    Workload("16 streams", STREAMS, [], 2, 12, 1.5),
    Workload("depth 4,096", 1, HISTORY, 1, 12, 1.5),
]


def tokens_a_second(engine: Turbo | LlamaCpp, work: Workload, longer: int = 1) -> float:
    """Decoding is timed as what more tokens add to a run that stops after its first."""

    def seconds(new: int) -> float:
        prompts = [work.history + random.choices(range(256, 30000), k=work.prompt_tokens) for _ in range(work.streams)]
        time.sleep(0.02)  # for the other engine's threads to stop spinning
        return engine.seconds(prompts, new)

    if not work.new_tokens:
        return work.prompt_tokens / seconds(1)
    new = longer * work.new_tokens
    return work.streams * new / (seconds(1 + new) - seconds(1))


class Model:
    """Makes each of a model's files when it is first needed."""

    def __init__(self, name: str, folder: Path, threads: int) -> None:
        self.name, self._folder, self._threads = name, folder, threads
        self.longer = 3 if name == TRAINED else 1  # so that runs take about as long

    def source(self) -> Path:
        if self.name == SHAPED:
            return self._made("", write_random_qwen3)
        return Path(
            snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
        )

    def ours(self, kind: str) -> Path:
        if kind == "bf16":
            return self.source()
        return self._made(f"-{kind}", lambda out: convert([str(self.source()), str(out), "--quantize", kind]))

    def theirs(self, kind: str) -> Path:
        if kind == "bf16":
            return self._made("-BF16.gguf", lambda out: write_gguf(self.source(), out))
        return self._made(f"-{PAIRS[kind]}.gguf", lambda out: quantize_gguf(self.theirs("bf16"), out, PAIRS[kind]))

    @contextmanager
    def engines(self, kind: str) -> Iterator[tuple[Turbo, LlamaCpp]]:
        peer = LlamaCpp(self.theirs(kind), self._threads, self._folder / f"{self.name}.history")
        with closing(peer), closing(Turbo(self.ours(kind), self._threads)) as ours:
            for engine in ours, peer:
                engine.seconds([[1000]], 4)  # touches all of the weights
            yield ours, peer

    def _made(self, suffix: str, make: Callable[[Path], object]) -> Path:
        path, unfinished = self._folder / f"{self.name}{suffix}", self._folder / f"{os.getpid()}{suffix}.partial"
        if not path.exists():
            make(unfinished)
            unfinished.rename(path)
        return path


class Report:
    def __init__(self) -> None:
        self.missed = 0

    def mark(self, met: bool) -> str:
        self.missed += not met
        return "" if met else " MISSED"

    def heading(self, *cells: str) -> None:
        print(f"\n| {' | '.join(cells)} |\n{'|---' * len(cells)}|", flush=True)

    def row(self, *cells: str) -> None:
        print(f"| {' | '.join(cells)} |", flush=True)


def best_speeds(engines: tuple[Turbo, LlamaCpp], work: Workload, model: Model, repeats: int) -> list[float]:
    """Other work on the machine only ever slows a run."""
    return np.max([[tokens_a_second(engine, work, model.longer) for engine in engines] for _ in range(repeats)], axis=0)


def compare_speed(report: Report, models: list[Model], args: argparse.Namespace) -> None:
    workloads = [work for work in WORKLOADS if work.name in args.workloads]
    report.heading("Tokens a second: turbo / llama.cpp", *(work.name for work in workloads))
    for model in models:
        for kind in args.weights:
            cells = []
            with model.engines(kind) as engines:
                for work in workloads:
                    ours, theirs = best_speeds(engines, work, model, args.repeats)
                    mark = report.mark(ours / theirs >= (1 if kind == "bf16" else work.target))
                    cells.append(f"{ours:,.1f} / {theirs:,.1f} ({ours / theirs:.2f}){mark}")
            report.row(f"{model.name}, {kind} / {PAIRS[kind]}", *cells)
    print(f"\n{engines[0].name} on {args.threads} threads; llama.cpp was built for {llama_features()}")


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True, dtype=np.float64)).astype(np.float32)


def compare_quality(report: Report, model: Model, args: argparse.Namespace) -> None:
    import torch
    import transformers

    ids = transformers.AutoTokenizer.from_pretrained(model.source()).encode("\n".join(map(Path.read_text, TEXTS)))
    starts = np.linspace(0, len(ids) - CHUNK, SCORED_CHUNKS, dtype=int)
    chunks = [ids[start : start + CHUNK] for start in starts]
    oracle = transformers.AutoModelForCausalLM.from_pretrained(model.source(), dtype=torch.float32).requires_grad_(
        False
    )
    exact = [log_softmax(oracle(torch.tensor([chunk])).logits[0].numpy()) for chunk in chunks]

    def divergence(engine: Turbo | LlamaCpp) -> float:
        pairs = zip(exact, (log_softmax(engine.logits(chunk)) for chunk in chunks), strict=True)
        return np.mean([(np.exp(p) * (p - q)).sum(axis=1, dtype=np.float64) for p, q in pairs])

    report.heading(f"{model.name}: turbo / llama.cpp", "MB of weights", "KL divergence from fp32")
    for kind in args.weights:
        sizes = [
            sum(file.stat().st_size for file in model.ours(kind).glob("*.safetensors")),
            model.theirs(kind).stat().st_size,
        ]
        with model.engines(kind) as engines:
            ours, theirs = map(divergence, engines)
        report.row(
            f"{kind} / {PAIRS[kind]}",
            f"{sizes[0] / 1e6:.1f} / {sizes[1] / 1e6:.1f}{report.mark(kind == 'bf16' or sizes[0] <= sizes[1])}",
            f"{ours:.5f} / {theirs:.5f}{report.mark(kind == 'bf16' or ours <= theirs)}",
        )


@contextmanager
def busy_process() -> Iterator[None]:
    """It also ends by itself, if this one does."""
    spin = f"import os\nprint(flush=True)\nwhile os.getppid() == {os.getpid()}: pass"
    with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.kill()


def compare_when_busy(report: Report, model: Model, args: argparse.Namespace) -> None:
    report.heading(f"{model.name}, decode beside a busy process", "Alone", "Beside it", "Kept")
    with model.engines(args.weights[-1]) as engines:
        for engine in engines:
            ours = isinstance(engine, Turbo)
            longer = model.longer if ours else 1
            alone = max(tokens_a_second(engine, DECODE, longer) for _ in range(args.repeats))
            with busy_process():
                beside = np.median([tokens_a_second(engine, DECODE, longer) for _ in range(3 if ours else 1)])
            mark = report.mark(not ours or beside / alone >= LEAST_KEPT_WHEN_BUSY)
            report.row(engine.name, f"{alone:.1f}", f"{beside:.1f}", f"{beside / alone:.0%}{mark}")


def separate_cores(count: int) -> list[int]:
    """Processors that this process may use, taking a core's second thread only when every core has one taken."""

    def is_sibling(cpu: int) -> bool:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return siblings.exists() and int(re.split("[,-]", siblings.read_text())[0]) != cpu

    return sorted(sorted(os.sched_getaffinity(0)), key=is_sibling)[:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, help="where the models are made, or were")
    parser.add_argument("--threads", type=int, default=2, help="the process is confined to as many processors")
    parser.add_argument("--repeats", type=int, default=3, help="the best is reported")
    choices = {
        "parts": ["speed", "quality", "busy"],
        "models": [TRAINED, SHAPED],
        "weights": list(PAIRS),
        "workloads": [work.name for work in WORKLOADS],
    }
    for flag, names in choices.items():
        parser.add_argument(f"--{flag}", nargs="+", choices=names, default=names)
    args = parser.parse_args()

    for name in ("TURBO_CHECK", "OMP_NUM_THREADS", "OMP_WAIT_POLICY"):  # each would hold one engine back
        os.environ.pop(name, None)
    os.sched_setaffinity(0, separate_cores(args.threads))
    report = Report()
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.folder or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        trained = Model(TRAINED, folder, args.threads)
        if "speed" in args.parts:
            compare_speed(report, [Model(name, folder, args.threads) for name in args.models], args)
        if "busy" in args.parts:
            compare_when_busy(report, trained, args)
        if "quality" in args.parts:
            compare_quality(report, trained, args)
    sys.exit(report.missed > 0)


if __name__ == "__main__":
    main()
