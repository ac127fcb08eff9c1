"""Times turbo's server under streaming clients, beside its engine in one process and beside LMDeploy's server.

    python tools/benchmark_server.py [--model FOLDER] [--device cpu] [in-process turbo lmdeploy]

Each client sends its next request as one ends. All three get the same text, and decode greedily with no prefix caching.
Without --model, it writes random weights of Qwen3-32B-AWQ's size to a temporary folder.
It exits 1 if turbo's server misses a target.
"""

import argparse
import asyncio
import functools
import importlib.util
import itertools
import multiprocessing
import random
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from load_client import LETTERS, BadReply, Reply, Request, failures, spell
from random_checkpoint import given_or_random
from server_process import api_server
from verdicts import exit_status, report

import turbo

SUBJECTS = ["in-process", "turbo", "lmdeploy"]
TARGETS = {"in-process": 0.9, "lmdeploy": 1.0}  # the least share of each one's speed for turbo's server
SESSION_LEN = 4096

Ask = Callable[[Request], Awaitable[Reply]]


class Result(NamedTuple):
    tokens_a_second: float
    first_token_seconds: list[float]

    @property
    def mean_first_token(self) -> float:
        return statistics.mean(self.first_token_seconds)


def make_scripts(clients: int, requests: int, prompt_tokens: int, new_tokens: int) -> list[list[Request]]:
    """Each client's requests. Their replies add up alike, so the batch stays full to the end, but they end apart."""
    rng = random.Random(0)

    def prompt() -> str:
        return spell(rng.choices(range(len(LETTERS)), k=prompt_tokens))

    def script() -> list[Request]:
        ends = [new_tokens * index + rng.randint(-new_tokens // 3, new_tokens // 3) for index in range(1, requests)]
        lengths = [end - start for start, end in itertools.pairwise([0, *ends, new_tokens * requests])]
        return [Request(prompt(), length, stream=True) for length in lengths]

    return [script() for _ in range(clients)]


async def measure(ask: Ask, args: argparse.Namespace) -> Result:
    async def client(script: list[Request]) -> list[Reply]:
        return [await ask(request) for request in script]

    async def run(requests: int, new_tokens: int) -> Result:
        scripts, start = make_scripts(args.clients, requests, args.prompt_tokens, new_tokens), time.monotonic()
        replies = list(itertools.chain(*await asyncio.gather(*map(client, scripts))))
        seconds = time.monotonic() - start
        if any(reply.failed for reply in replies):
            raise BadReply(failures(replies))
        firsts = [reply.first_token_seconds for reply in replies if reply.first_token_seconds is not None]
        return Result(sum(reply.request.length for reply in replies) / seconds, firsts)

    await run(1, 8)  # warms up
    return await run(args.requests, args.new_tokens)


async def ask_engine(engine: turbo.Engine, request: Request) -> Reply:
    reply, start = Reply(request), time.monotonic()
    fields = {"do_preprocess": False, "max_new_tokens": request.length, "ignore_eos": True}
    async for piece in engine.astream_infer(request.prompt, **fields):
        if piece.text and reply.first_token_seconds is None:
            reply.first_token_seconds = time.monotonic() - start
    reply.outcome = "complete" if piece.finish_reason == "length" else f"{piece.finish_reason}: {piece.error_message}"
    return reply


def measure_engine(args: argparse.Namespace) -> Result:
    limits = {"session_len": SESSION_LEN, "max_batch_size": args.clients, "enable_prefix_caching": False}
    with turbo.Engine(args.model, device=args.device, **limits) as engine:
        return asyncio.run(measure(functools.partial(ask_engine, engine), args))


def measure_server(package: str, args: argparse.Namespace) -> Result:
    flags = ["--session-len", str(SESSION_LEN), "--max-batch-size", str(args.clients)]
    flags += ["--device", args.device, "--no-enable-prefix-caching"] if package == "turbo" else []
    with api_server(package, args.model, flags) as server:
        asyncio.run(server.client.warm_up())
        return asyncio.run(measure(server.client.ask, args))


def measure_subject(subject: str, args: argparse.Namespace) -> Result:
    if subject != "in-process":
        return measure_server(subject, args)
    with multiprocessing.get_context("spawn").Pool(1) as pool:  # whose end leaves the whole card to the next
        return pool.apply(measure_engine, [args])


def compare(args: argparse.Namespace) -> bool:
    """Prints a row as each subject finishes."""
    print(f"| {args.clients} streams | Tokens a second | First token, mean s | median | longest |")
    print("|---" * 5 + "|", flush=True)
    results = {}
    for subject in args.subjects:
        result = results[subject] = measure_subject(subject, args)
        firsts = [f"{of(result.first_token_seconds):.3f}" for of in (statistics.mean, statistics.median, max)]
        print(f"| {subject} | {result.tokens_a_second:,.0f} |", " | ".join(firsts), "|", flush=True)

    ours, checks = results.pop("turbo", None), {}
    for subject, theirs in results.items() if ours else ():
        ratio, target = ours.tokens_a_second / theirs.tokens_a_second, TARGETS[subject]
        checks[f"turbo's server has {ratio:.2f} of the speed of {subject}; the target is {target}"] = ratio >= target
        if subject == "lmdeploy":
            ratio = ours.mean_first_token / theirs.mean_first_token
            checks[f"its first token takes {ratio:.2f} of the mean time of {subject}; the target is 1.0"] = ratio <= 1
    return report(checks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("subjects", nargs="*", help="by default all, or the first two where lmdeploy cannot run")
    parser.add_argument("--model")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--requests", type=int, default=3, help="of each client")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=192, help="in a reply, on average")
    parser.add_argument("--timeout", type=int, default=3600, help="seconds for the whole run")
    args = parser.parse_args()
    if not set(args.subjects) <= set(SUBJECTS):
        parser.error(f"the subjects are {', '.join(SUBJECTS)}")
    has_peer = args.device == "cuda" and importlib.util.find_spec("lmdeploy")
    args.subjects = args.subjects or (SUBJECTS if has_peer else SUBJECTS[:2])

    with given_or_random(args.model, "Qwen3-32B-AWQ") as args.model:
        return exit_status(lambda: compare(args), args.timeout)


if __name__ == "__main__":
    sys.exit(main())
