"""Overloads `turbo serve api_server` over HTTP, and checks that no request, answer or page of the cache is lost.

    python tools/random_checkpoint.py /tmp/qwen3-32b --layers 8
    python tools/stress_server.py /tmp/qwen3-32b --devices 0,0,0,0

The server has the flags of a deployment of Qwen3-32B on four cards, with a cache that is too small for the load.
Flags that are not listed here go to it too, and override those: `--tp 1`, for one.
LMDeploy's load client's requests are sent twice: unstreamed, and then with half streamed and a fifth vanishing.
Afterwards a new engine replays them alone. It exits 1 if a check fails.
"""

import argparse
import asyncio
import logging
import math
import random
import sys
import time
from collections.abc import Sequence

from load_client import Reply, Request, failures, make_requests, summary, with_vanishing
from server_process import Server, api_server, print_end
from stress import SAME, worst_gap
from verdicts import exit_status, report

import turbo
from turbo.cli.flags import add_engine_arguments, engine_config
from turbo.text.prompt import PromptOptions

DEPLOYMENT = [
    *("--model-name", "Qwen3-32B", "--backend", "turbomind", "--tool-call-parser", "qwen", "--log-level", "INFO"),
    *("--enable-prefix-caching", "--tp", "4", "--session-len", "32000", "--cache-max-entry-count", "0.7"),
]
RUNNING, WAITING, OPEN = (
    f"lmdeploy:num_{name}" for name in ("requests_running", "requests_waiting", "api_requests_routed")
)
PREEMPTIONS, PAGES_IN_USE = "lmdeploy:num_preemptions_total", "turbo:cache_pages_in_use"
PROGRESS_SECONDS, SETTLE_SECONDS = 5, 60


async def overload(server: Server, requests: Sequence[Request], rate: float, rng: random.Random) -> list[Reply]:
    replies, start = [Reply(request) for request in requests], time.monotonic()
    sending = asyncio.create_task(server.client.send_all(replies, rate, rng))
    while not (await asyncio.wait([sending], timeout=PROGRESS_SECONDS))[0]:
        now, ended = await server.metrics(), sum(reply.outcome != "open" for reply in replies)
        print(f"       {ended} have ended, {now[RUNNING]:.0f} run and {now[WAITING]:.0f} wait", flush=True)
    sending.result()
    print("      ", summary(replies, time.monotonic() - start), flush=True)
    return replies


async def settled_metrics(server: Server) -> dict[str, float]:
    """Once the last clients that vanished have been noticed."""
    deadline = time.monotonic() + SETTLE_SECONDS
    while True:
        now = await server.metrics()
        if not any(now[name] for name in (RUNNING, WAITING, OPEN, PAGES_IN_USE)) or time.monotonic() > deadline:
            return now
        await asyncio.sleep(0.05)


async def run_round(
    server: Server, requests: Sequence[Request], rate: float, rng: random.Random
) -> tuple[list[Reply], dict[str, bool]]:
    """Returns the replies, and the checks that need no replay."""
    before = await server.metrics()
    replies = await overload(server, requests, rate, rng)
    after = await settled_metrics(server)
    preemptions, left = after[PREEMPTIONS] - before[PREEMPTIONS], max(after[OPEN], after[RUNNING] + after[WAITING])
    return replies, {
        failures(replies): not any(reply.failed for reply in replies),
        f"{preemptions:.0f} preemptions": preemptions > 0,
        f"{left:.0f} requests and {after[PAGES_IN_USE]:.0f} pages are still held": not (left or after[PAGES_IN_USE]),
    }


def gap_of(engine: turbo.Engine, request: Request, tokens: list[int]) -> float:
    prompt = engine._runtime.prompts.encode(request.prompt, PromptOptions(do_preprocess=False)).ids
    return worst_gap(engine, prompt, tokens) if len(tokens) == request.length else math.inf


def check_sample(engine: turbo.Engine, replies: Sequence[Reply]) -> dict[str, bool]:
    """A card's rounding varies with the batch, so there a token need only be near the best."""
    sample = [reply for reply in replies if reply.request.wants_ids and reply.outcome == "complete"]
    gap = max((gap_of(engine, reply.request, reply.token_ids) for reply in sample), default=math.inf)
    allowed = 0 if on_cpu(engine) else SAME
    return {f"replayed alone, {len(sample)} answers are within {gap:.4f} of the best logprob": gap <= allowed}


def solo_answers(engine: turbo.Engine, requests: Sequence[Request]) -> list[str | None]:
    """They are drafted in batches, which is far quicker, and a draft counts if each token is the best one alone."""
    configs = [turbo.GenerationConfig(max_new_tokens=request.length, ignore_eos=True) for request in requests]
    drafts = engine.infer([request.prompt for request in requests], configs, do_preprocess=False)
    pairs = zip(requests, drafts, strict=True)
    return [draft.text if gap_of(engine, request, draft.token_ids) == 0 else None for request, draft in pairs]


def check_all(engine: turbo.Engine, rounds: Sequence[Sequence[Reply]]) -> dict[str, bool]:
    """The CPU's answers must be identical. A client that vanished must have had the start of its own."""

    def same(reply: Reply, solo: str | None) -> bool:
        return solo is not None and (reply.text == solo if reply.outcome == "complete" else solo.startswith(reply.text))

    solos = solo_answers(engine, [reply.request for reply in rounds[0]])
    verdicts = [same(reply, solo) for replies in rounds for reply, solo in zip(replies, solos, strict=True)]
    return {f"{verdicts.count(False)} of {len(verdicts)} answers differ from their solo answers": all(verdicts)}


def on_cpu(engine: turbo.Engine) -> bool:
    return engine.stats().backend.startswith("cpu")


def replaying_engine(model: str, flags: Sequence[str]) -> turbo.Engine:
    """As the server's, but it keeps nothing from one request to the next."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add_engine_arguments(parser)
    config = engine_config(parser.parse_known_args([model, *flags])[0])
    return turbo.Engine(model, config, enable_prefix_caching=False, cuda_graphs=False, reasoning_parser="none")


def make_rounds(args: argparse.Namespace, rng: random.Random) -> dict[str, list[Request]]:
    requests = make_requests(args.requests, args.longest, False, rng, args.cache_tokens)
    for index in rng.sample(range(len(requests)), min(args.sample, len(requests))):
        requests[index] = requests[index]._replace(wants_ids=True)
    mixed = [request._replace(stream=index % 2 == 0) for index, request in enumerate(requests)]
    return {"unstreamed": requests, "half streamed, and a fifth vanishing": with_vanishing(mixed, rng)}


def stress(args: argparse.Namespace, flags: Sequence[str]) -> bool:
    rng, rounds, passed = random.Random(args.seed), [], True
    print("turbo serve api_server", args.model, *flags, flush=True)
    with api_server("turbo", args.model, flags) as server:
        asyncio.run(server.client.warm_up())
        for name, requests in make_rounds(args, rng).items():
            print(f"{len(requests)} requests, {name}", flush=True)
            replies, checks = asyncio.run(run_round(server, requests, args.request_rate, rng))
            rounds.append(replies)
            passed &= report(checks)
        status = server.terminate()
        passed &= report({f"after SIGTERM the server exits with {status}": status == 0})
        if not passed:
            print_end(server.log)
    print("A new engine replays them", flush=True)
    with replaying_engine(args.model, flags) as engine:
        passed &= report(check_sample(engine, [reply for replies in rounds for reply in replies]))
        if on_cpu(engine):
            passed &= report(check_all(engine, rounds))
    return passed


def parse(arguments: Sequence[str] | None = None) -> tuple[argparse.Namespace, list[str]]:
    """Returns this tool's settings, and the server's flags."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--request-rate", type=float, default=500, help="a second")
    parser.add_argument("--longest", type=int, default=1024, help="tokens in a prompt or reply; all scale with it")
    parser.add_argument("--cache-tokens", type=int, help="by default one session of 32,000, which scales too")
    parser.add_argument("--sample", type=int, default=24, help="requests that ask for their token ids, to be replayed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=int, default=3600, help="seconds for the whole run")
    args, others = parser.parse_known_args(arguments)
    args.cache_tokens = args.cache_tokens or 32000 * args.longest // 1024
    return args, [*DEPLOYMENT, "--cache-tokens", str(args.cache_tokens), *others]


def main() -> int:
    args, flags = parse()
    logging.basicConfig(level=logging.ERROR)  # the second engine would repeat the server's warnings
    return exit_status(lambda: stress(args, flags), args.timeout)


if __name__ == "__main__":
    sys.exit(main())
