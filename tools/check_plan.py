"""Serves a model in part of a card's memory, and compares the driver's peak, loading included, with `turbo plan`.

    TURBO_ARCH=sm_70 python tools/check_plan.py MODEL --free 31.7GiB [flags of the server]

This process holds the rest of the card. It exits 1 if a request fails, or the peak is more than 2% from the plan.
"""

import argparse
import asyncio
import random
import sys
import time
from collections.abc import Sequence

from card_memory import hold_all_but, planned_bytes
from load_client import LETTERS, Client, Reply, Request, failures, spell
from server_process import api_server, print_end
from verdicts import exit_status, report

from turbo._fields import byte_count

TOLERANCE = 0.02


async def ask_all(client: Client, count: int, prompt_tokens: int) -> list[Reply]:
    rng = random.Random(0)
    prompts = [spell(rng.choices(range(len(LETTERS)), k=prompt_tokens)) for _ in range(count)]
    await client.warm_up()
    return await asyncio.gather(*(client.ask(Request(prompt, 16, stream=False)) for prompt in prompts))


def check(args: argparse.Namespace, flags: Sequence[str]) -> bool:
    with hold_all_but(byte_count(args.free)) as card:
        planned, start = planned_bytes(args.model, flags), time.monotonic()
        with api_server("turbo", args.model, flags) as server:
            started = time.monotonic()
            replies = asyncio.run(ask_all(server.client, args.requests, args.prompt_tokens))
            print(f"It started in {started - start:.0f} s, and answered in {time.monotonic() - started:.1f} s.")
            print_end(server.log)
    error = card.peak_bytes / planned - 1
    peak = (
        f"the driver's peak was {card.peak_bytes / 2**30:.2f} GiB, {error:+.2%} from the plan's {planned / 2**30:.2f}"
    )
    return report({failures(replies): not any(reply.failed for reply in replies), peak: abs(error) <= TOLERANCE})


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("--free", required=True, help="the memory to leave for the server")
    parser.add_argument("--requests", type=int, default=4, help="sent at once")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--timeout", type=int, default=3600, help="seconds for the whole run")
    args, flags = parser.parse_known_args()
    return exit_status(lambda: check(args, flags), args.timeout)


if __name__ == "__main__":
    sys.exit(main())
