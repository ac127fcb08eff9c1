"""Times one stream's decoding on the CPU, in turbo and in transformers by turns, on the same threads."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import transformers

import turbo

PROMPT, NEW_TOKENS = list(range(1000, 1032)), 64


def tokens_a_second(generate: Callable[[int], int]) -> float:
    """`generate` is asked for a number of tokens, and says how many it made."""

    def seconds(new: int) -> float:
        start = time.perf_counter()
        if generate(new) != new:
            raise SystemExit(f"a reply did not have {new} tokens")
        return time.perf_counter() - start

    prefill = seconds(1)
    return NEW_TOKENS / (seconds(1 + NEW_TOKENS) - prefill)


def in_transformers(model: str, dtype: torch.dtype) -> Callable[[int], int]:
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)

    def generate(new: int) -> int:
        ids = network.generate(torch.tensor([PROMPT]), min_new_tokens=new, max_new_tokens=new, do_sample=False)
        return ids.shape[1] - len(PROMPT)

    return generate


def in_turbo(model: str, threads: int, quantize: str | None) -> Callable[[int], int]:
    engine = turbo.Engine(model, device="cpu", threads=threads, quantize=quantize, session_len=256)
    return lambda new: engine.infer([PROMPT], max_new_tokens=new, ignore_eos=True)[0].generate_token_len


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3, help="the median is reported")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    peers = {f"transformers, {dtype}": in_transformers(args.model, dtype) for dtype in (torch.float32, torch.bfloat16)}
    ours = {
        f"turbo, {kind or 'as stored'}": in_turbo(args.model, args.threads, kind) for kind in (None, "int8", "int4")
    }
    engines = peers | ours
    rounds = [{name: tokens_a_second(generate) for name, generate in engines.items()} for _ in range(args.repeats)]
    speeds = {name: statistics.median(speeds[name] for speeds in rounds) for name in engines}
    for name, speed in speeds.items():
        print(
            f"{name}: {speed:.0f} tokens a second, {speed / max(speeds[peer] for peer in peers):.1f}x the faster peer"
        )


if __name__ == "__main__":
    main()
