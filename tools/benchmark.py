"""Times turbo beside a peer on one GPU, each in a process of its own, and prints tokens a second and their ratios.

    python tools/benchmark.py [--model FOLDER] [turbomind turbo turbo:sm_75 ...]

Ratios are to the first engine. "turbo:sm_75" is turbo with TURBO_ARCH=sm_75, and "turbomind" needs lmdeploy.
Without --model, it writes random weights of Qwen3-32B-AWQ's size to a temporary folder.
Every engine is given token ids and decodes greedily, with a 16-bit cache and no prefix caching.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from random_checkpoint import write_checkpoint

Generate = Callable[[list[list[int]], int], list[list[int]]]  # prompts and a count of new tokens, to replies


class Workload(NamedTuple):
    name: str
    streams: int
    prompt_tokens: int
    new_tokens: int  # 0 times the prefill


WORKLOADS = [
    Workload("decode", 1, 128, 96),
    Workload("16 streams", 16, 128, 64),
    Workload("64 streams", 64, 64, 64),
    Workload("decode at 16k", 1, 16384, 96),
    Workload("prefill", 1, 4096, 0),
]
LIMITS: dict[str, Any] = {"session_len": 20000, "max_batch_size": 64, "enable_prefix_caching": False}


def start_turbo(model: str) -> Generate:
    import turbo

    engine = turbo.Engine(model, device="cuda", **LIMITS)
    return lambda prompts, new: [
        reply.token_ids for reply in engine.infer(prompts, max_new_tokens=new, ignore_eos=True)
    ]


def start_turbomind(model: str) -> Generate:
    """Drives TurboMind below LMDeploy's pipeline, so that it pays for no tokenising."""
    os.environ.setdefault("TM_LOG_LEVEL", "ERROR")
    import lmdeploy
    from lmdeploy.turbomind import TurboMind

    engine = TurboMind.from_pretrained(model, engine_config=lmdeploy.TurbomindEngineConfig(**LIMITS))
    instances = [engine.create_instance() for _ in range(LIMITS["max_batch_size"])]
    session_ids, loop = itertools.count(1), asyncio.new_event_loop()

    async def reply(instance: Any, prompt: list[int], new: int) -> list[int]:
        greedy = lmdeploy.GenerationConfig(max_new_tokens=new, ignore_eos=True, top_k=1, temperature=1.0)
        tokens: list[int] = []
        async for piece in instance.async_stream_infer(next(session_ids), prompt, gen_config=greedy):
            tokens += piece.token_ids
        return tokens

    def generate(prompts: list[list[int]], new: int) -> list[list[int]]:
        tasks = [loop.create_task(reply(instances[i], prompt, new)) for i, prompt in enumerate(prompts)]
        return loop.run_until_complete(asyncio.gather(*tasks))

    return generate


def tokens_a_second(generate: Generate, work: Workload, seed: int) -> float:
    """Decoding is timed as what `new_tokens` more tokens add to a run that stops after its first."""
    ids = random.Random(seed).choices(range(256, 30000), k=work.streams * work.prompt_tokens)
    prompts = [ids[stream :: work.streams] for stream in range(work.streams)]

    def seconds(new: int) -> float:
        start = time.perf_counter()
        lengths = {len(reply) for reply in generate(prompts, new)}
        if lengths != {new}:
            raise SystemExit(f"{work.name}: asked for {new} tokens, and got {sorted(lengths)}")
        return time.perf_counter() - start

    prefill = seconds(1)
    if not work.new_tokens:
        return len(ids) / prefill
    return work.streams * work.new_tokens / (seconds(1 + work.new_tokens) - prefill)


def measure(engine: str, model: str, workloads: list[Workload], repeats: int) -> dict[str, Any]:
    name, _, architecture = engine.partition(":")
    if architecture:
        os.environ["TURBO_ARCH"] = architecture
    start = time.perf_counter()
    generate = {"turbo": start_turbo, "turbomind": start_turbomind}[name](model)
    first_tokens = generate([list(range(1000, 1064))], 6)[0]
    startup = time.perf_counter() - start
    tokens_a_second(generate, Workload("warm-up", LIMITS["max_batch_size"], 64, 4), seed=0)
    speeds = {
        work.name: statistics.median(tokens_a_second(generate, work, seed) for seed in range(repeats))
        for work in workloads
    }
    return {"speeds": speeds, "startup": startup, "first_tokens": first_tokens}


def compare(engines: list[str], model: str, options: list[str]) -> None:
    """Prints a row as each engine finishes."""
    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"], check=True)
    baseline: dict[str, float] = {}
    for engine in engines:
        command = [sys.executable, __file__, engine, "--worker", "--model", model, *options]
        result = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
        if not baseline:
            baseline = result["speeds"]
            print("| Tokens a second |", " | ".join(baseline), "| start, s | first tokens |")
            print("|---" * (len(baseline) + 3) + "|")
        cells = [f"{speed:,.0f} ({speed / baseline[name]:.2f}x)" for name, speed in result["speeds"].items()]
        print(f"| {engine} |", " | ".join(cells), f"| {result['startup']:.0f} | {result['first_tokens']} |", flush=True)


def main() -> None:
    names = [work.name for work in WORKLOADS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engines", nargs="*", default=["turbomind", "turbo", "turbo:sm_75"])
    parser.add_argument("--model")
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--repeats", type=int, default=3, help="the median is reported")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()

    if args.worker:
        workloads = [work for work in WORKLOADS if work.name in args.workloads]
        print(json.dumps(measure(args.engines[0], args.model, workloads, args.repeats)), flush=True)
        os._exit(0)  # TurboMind takes long to shut down
    with tempfile.TemporaryDirectory() as folder:
        if not args.model:
            args.model = f"{folder}/model"
            write_checkpoint(Path(args.model))
        compare(args.engines, args.model, [f"--repeats={args.repeats}", "--workloads", *args.workloads])


if __name__ == "__main__":
    main()
