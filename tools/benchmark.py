"""Times turbo beside its peers on one GPU, each in a process of its own, and prints tokens a second.

    python tools/benchmark.py [--model FOLDER] [--profile] [turbomind vllm turbo turbo:sm_75 ...]

Beside each figure stand its ratio to the fastest peer's, and its share of what the card allows.
"turbo:sm_75" is turbo with TURBO_ARCH=sm_75. The peers need lmdeploy and vllm, and measuring the card needs torch.
Without --model, it writes random weights of Qwen3-32B-AWQ's size to a temporary folder.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import kernel_profile
from card_limits import Card, Demand, measure_card
from engines import BATCH, ENGINES, Generate
from random_checkpoint import given_or_random


class Workload(NamedTuple):
    name: str
    streams: int
    prompt_tokens: int
    new_tokens: int  # 0 times the prefill

    def prompts(self, seed: int) -> list[list[int]]:
        ids = random.Random(seed).choices(range(256, 30000), k=self.streams * self.prompt_tokens)
        return [ids[stream :: self.streams] for stream in range(self.streams)]

    def limit(self, demand: Demand, card: Card) -> float:
        if not self.new_tokens:
            return demand.prefill_limit(card, self.prompt_tokens)
        return demand.decode_limit(card, self.streams, self.prompt_tokens + self.new_tokens / 2)


WORKLOADS = [
    Workload("decode", 1, 128, 96),
    Workload("16 streams", 16, 128, 64),
    Workload("64 streams", 64, 64, 64),
    Workload("decode at 16k", 1, 16384, 96),
    Workload("prefill", 1, 4096, 0),
]


def tokens_a_second(generate: Generate, work: Workload, seed: int) -> float:
    """Decoding is timed as what `new_tokens` more tokens add to a run that stops after its first."""
    prompts = work.prompts(seed)

    def seconds(new: int) -> float:
        start = time.perf_counter()
        lengths = {len(reply) for reply in generate(prompts, new)}
        if lengths != {new}:
            raise SystemExit(f"{work.name}: asked for {new} tokens, and got {sorted(lengths)}")
        return time.perf_counter() - start

    prefill = seconds(1)
    if not work.new_tokens:
        return work.streams * work.prompt_tokens / prefill
    return work.streams * work.new_tokens / (seconds(1 + work.new_tokens) - prefill)


def print_profile(generate: Generate, engine: str, work: Workload) -> None:
    events = kernel_profile.trace(lambda: generate(work.prompts(0), 24 if work.new_tokens else 1))
    step = kernel_profile.late_step(events) if work.new_tokens else events
    print(f"\n{engine}, {work.name}: {kernel_profile.table(step)}", file=sys.stderr, flush=True)


def measure(engine: str, args: argparse.Namespace) -> dict[str, Any]:
    name, _, architecture = engine.partition(":")
    if architecture:
        os.environ["TURBO_ARCH"] = architecture
    start = time.perf_counter()
    generate = ENGINES[name](args.model)
    first_tokens = generate([list(range(1000, 1064))], 6)[0]
    startup = time.perf_counter() - start
    print(f"{engine} has started", file=sys.stderr, flush=True)
    tokens_a_second(generate, Workload("warm-up", BATCH, 64, 4), seed=0)
    speeds = {
        work.name: statistics.median(tokens_a_second(generate, work, seed) for seed in range(args.repeats))
        for work in args.workloads
    }
    print(engine, {name: round(speed) for name, speed in speeds.items()}, file=sys.stderr, flush=True)
    for work in args.workloads if args.profile and name == "turbo" else ():
        print_profile(generate, engine, work)
    return {"speeds": speeds, "startup": startup, "first_tokens": first_tokens}


def run_worker(engine: str, args: argparse.Namespace) -> dict[str, Any]:
    command = [sys.executable, __file__, engine, "--worker", "--model", args.model, f"--repeats={args.repeats}"]
    command += [*["--profile"] * args.profile, "--workloads", *(work.name for work in args.workloads)]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def compare(args: argparse.Namespace) -> None:
    results = {engine: run_worker(engine, args) for engine in args.engines}
    card, demand = measure_card(), Demand(Path(args.model))
    limits = {work.name: work.limit(demand, card) for work in args.workloads}
    peers = [result["speeds"] for engine, result in results.items() if engine.partition(":")[0] != "turbo"]

    def cell(name: str, speed: float) -> str:
        ratio = f"{speed / max(peer[name] for peer in peers):.2f}x, " if peers else ""
        return f"{speed:,.0f} ({ratio}{speed / limits[name]:.0%})"

    print(f"{card.name}: {card.bytes_a_second / 1e9:,.0f} GB/s and {card.flops / 1e12:,.0f} TFLOP/s")
    print("| Tokens a second |", " | ".join(limits), "| start, s | first tokens |")
    print("|---" * (len(limits) + 3) + "|")
    print("| the limit |", " | ".join(f"{limit:,.0f}" for limit in limits.values()), "| | |")
    for engine, result in results.items():
        cells = [cell(name, speed) for name, speed in result["speeds"].items()]
        print(f"| {engine} |", " | ".join(cells), f"| {result['startup']:.0f} | {result['first_tokens']} |")


def main() -> None:
    names = [work.name for work in WORKLOADS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engines", nargs="*", default=["turbomind", "turbo", "turbo:sm_75"])
    parser.add_argument("--model")
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--repeats", type=int, default=3, help="the median is reported")
    parser.add_argument("--profile", action="store_true", help="also list the kernels of a step of each workload")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not {engine.partition(":")[0] for engine in args.engines} <= set(ENGINES):
        parser.error(f"the engines are {', '.join(ENGINES)}")
    args.workloads = [work for work in WORKLOADS if work.name in args.workloads]

    if args.worker:
        print(json.dumps(measure(args.engines[0], args)), flush=True)
        os._exit(0)  # the peers take long to shut down
    with given_or_random(args.model, "Qwen3-32B-AWQ") as args.model:
        compare(args)


if __name__ == "__main__":
    main()
