"""Overloads an engine as a busy server would, and checks that no answer and no page of the cache is lost.

    python tools/random_checkpoint.py /tmp/qwen3-32b --layers 8
    python tools/stress.py /tmp/qwen3-32b --tp 4 --devices 0,0,0,0
    python tools/stress.py /tmp/qwen3-32b --pp 3 --devices 0,0,0

Greedy requests of about ShareGPT's lengths compete for a cache that is too small for them. Now and then some long
replies come together, and a fifth of all are cancelled at random moments.
It takes every engine flag, and exits 1 if a check fails.
"""

import argparse
import asyncio
import dataclasses
import logging
import math
import os
import random
import sys
import threading
import time
from contextlib import aclosing, suppress

from verdicts import report
from workload import sharegpt_like

import turbo
from turbo.cli.flags import add_engine_arguments, engine_config

PAGE_TOKENS = 64
SAME = 0.05  # how far, in logprob, a token may be from the best when its request is replayed alone


@dataclasses.dataclass
class Request:
    prompt: list[int]
    length: int
    # A client that gives up does so after this many tokens, or this many seconds if those come first.
    patience: tuple[int, float] | None
    tokens: list[int] = dataclasses.field(default_factory=list)
    cached_tokens: int = 0
    outcome: str = "cancelled"


def make_requests(count: int, longest: int, cache_tokens: int, vocabulary: int, rng: random.Random) -> list[Request]:
    requests = []
    for index, (prompt, reply) in enumerate(sharegpt_like(count, longest, vocabulary, rng, cache_tokens)):
        patience = (rng.randint(1, reply - 1), rng.expovariate(0.5)) if index % 5 == 4 else None
        requests.append(Request(prompt, reply, patience))
    return requests


async def serve(engine: turbo.Engine, requests: list[Request], clients: int) -> None:
    async def read(request: Request, most: float) -> None:
        async with aclosing(
            engine.astream_infer(request.prompt, max_new_tokens=request.length, ignore_eos=True, temperature=0)
        ) as pieces:
            async for piece in pieces:
                request.tokens += piece.token_ids
                request.cached_tokens = piece.cached_tokens
                if piece.finish_reason:
                    whole = piece.finish_reason == "length" and len(request.tokens) == request.length
                    request.outcome = "complete" if whole else f"{piece.finish_reason}: {piece.error_message}"
                elif len(request.tokens) >= most:
                    return

    async def client() -> None:
        for request in queue:
            most, seconds = request.patience or (math.inf, None)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(read(request, most), seconds)

    queue = iter(requests)
    await asyncio.gather(*(client() for _ in range(clients)))


def worst_gap(engine: turbo.Engine, prompt: list[int], tokens: list[int]) -> float:
    """How far the worst of `tokens` is, in logprob, from the best choice when they are replayed alone."""
    logits = engine.logits(prompt + tokens[:-1])[len(prompt) - 1 :, : engine._runtime.token_limit]
    return float((logits.max(axis=1) - logits[range(len(logits)), tokens]).max())


def stress(engine: turbo.Engine, args: argparse.Namespace) -> bool:
    rng, vocabulary = random.Random(args.seed), engine._runtime.token_limit
    longest, cache_tokens = engine._runtime.plan.session_len // 2, engine.stats().pages_total * PAGE_TOKENS
    requests = make_requests(args.requests, longest, cache_tokens, vocabulary, rng)
    start = time.monotonic()
    asyncio.run(serve(engine, requests, args.clients))
    seconds = time.monotonic() - start
    while (stats := engine.stats()).running or stats.waiting:  # the last cancellations
        time.sleep(0.01)

    complete = [request for request in requests if request.outcome == "complete"]
    failures = [request.outcome for request in requests if request.outcome not in ("complete", "cancelled")]
    cancelled = len(requests) - len(complete) - len(failures)
    sample = rng.sample(complete, min(args.sample, len(complete)))
    gaps = [worst_gap(engine, request.prompt, request.tokens) for request in sample]
    gap = max(gaps, default=math.inf)
    tokens = sum(len(request.tokens) for request in requests)
    cached = sum(request.cached_tokens for request in requests)
    print(f"{stats.backend}: {len(complete)} requests complete and {cancelled} cancelled in {seconds:.1f} s")
    print(f"{tokens:,} tokens generated ({tokens / seconds:,.0f} a second), {cached:,} found in the cache")
    checks = {
        f"{len(failures)} requests failed {' '.join(sorted(set(failures)))}": not failures,
        f"{stats.preemptions} preemptions": stats.preemptions > 0,
        f"replayed alone, {len(gaps)} answers are within {gap:.4f} of the best logprob": gap <= SAME,
        f"{stats.pages_in_use} of {stats.pages_total} pages are still held": stats.pages_in_use == 0,
    }
    return report(checks)


def give_up(seconds: float) -> None:
    print(f"FAILED it did not finish in {seconds:g} s", flush=True)
    os._exit(1)  # an engine that hangs would not close


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_engine_arguments(parser)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=192, help="how many requests are open at once")
    parser.add_argument("--sample", type=int, default=24, help="how many answers are replayed alone")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=3600, help="seconds for the whole run")
    args = parser.parse_args()
    logging.basicConfig(level=args.log_level, format="%(message)s")
    timer = threading.Timer(args.timeout, give_up, [args.timeout])
    timer.daemon = True
    timer.start()

    try:
        config = engine_config(args)
        config.session_len = config.session_len or 2048
        if config.cache_max_entry_count is None:
            config.cache_tokens = config.cache_tokens or 6 * config.session_len
        with turbo.Engine(args.model, config) as engine:
            return 0 if stress(engine, args) else 1
    except turbo.Error as error:
        print(f"FAILED {error}")
        return 1


if __name__ == "__main__":
    sys.exit(main())
