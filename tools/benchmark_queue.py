"""Times the steps of a full batch while many more requests wait, on the CPU.

Give it a tiny model, so that the scheduler's part of a step shows.
"""

import argparse
import statistics
import time

import turbo
from turbo import _core

BATCH, REPLY = 16, 64


def seconds_a_step(model: str, queued: int, seconds: float) -> float:
    """The queue is topped up as requests leave it. The time is that which the engine's own threads compute for."""
    request, outbox = _core.Request(), _core.Outbox()
    request.prompt, request.max_new_tokens = [1, 2, 3], REPLY
    with turbo.Engine(model, device="cpu", threads=1, max_batch_size=BATCH, session_len=2 * REPLY) as engine:

        def top_up() -> int:
            """Returns the tokens that have come since the last call."""
            for _ in range(queued - engine.stats().waiting):
                engine._runtime.submit(request, outbox)
            time.sleep(0.05)
            return sum(len(update.tokens) for update in outbox.take())

        top_up()
        start, tokens = time.process_time() - time.thread_time(), 0
        while (spent := time.process_time() - time.thread_time() - start) < seconds:
            tokens += top_up()
    return spent * BATCH / tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--queued", type=int, nargs="+", default=[100, 1000, 10000])
    parser.add_argument("--seconds", type=float, default=1, help="of each run")
    parser.add_argument("--repeats", type=int, default=3, help="the median is reported")
    args = parser.parse_args()

    rounds = [[seconds_a_step(args.model, count, args.seconds) for count in args.queued] for _ in range(args.repeats)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for count, median in zip(args.queued, medians, strict=True):
        print(f"{count:,} queued: {median * 1e6:.0f} µs a step of {BATCH}, {median / medians[0]:.2f}x the first")


if __name__ == "__main__":
    main()
