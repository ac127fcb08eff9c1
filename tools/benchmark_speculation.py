"""Times speculation against plain decoding, on one stream.

`mtp` gives the cost of a step that drafts with the model's head and verifies, in plain steps. It does not depend on
how many drafts are right, so random weights will do. `ngram` gives the speed-up on a task that copies from its prompt,
and on free prose.
"""

import argparse
import statistics
import time
from typing import Any

import turbo

PASSAGE = (
    "The lighthouse on the northern cape was finished in 1871, after three winters in which storms had twice carried "
    "away the scaffolding. Its first keeper, a retired ship's carpenter, kept a diary of the weather, the birds and "
    "the vessels that passed, and complained in it mostly about the oil. The lamp was changed to paraffin in 1904 and "
    "to electricity in 1952, when a cable was laid across the moor. The last keeper left in 1989. Today the cottages "
    "are let to walkers, the foghorn is sounded once a year for visitors, and the light is watched from an office two "
    "hundred miles away by people who have never climbed its hundred and twelve steps."
)
OPENINGS = ["The history of bread begins", "My grandmother never trusted the sea, because"]
# Each has its prompts and its temperature. Greedy prose from a small model falls into loops, which flatter the lookup.
TASKS = {
    "copying": ([f"{PASSAGE}\n\n{PASSAGE}\n\n{PASSAGE.partition(',')[0]}"], 0.0),
    "prose": (OPENINGS, 0.8),
}


def decode(engine: turbo.Engine, prompt: str | list[int], new: int, temperature: float = 0) -> tuple[float, list[int]]:
    """The seconds from the first piece of the reply to the last, and the tokens that came in that time."""
    pieces = engine.stream_infer(
        prompt, max_new_tokens=new, ignore_eos=True, do_preprocess=False, temperature=temperature, random_seed=0
    )
    first = next(pieces)
    start = time.perf_counter()
    rest = list(pieces)
    seconds = time.perf_counter() - start
    if error := [first, *rest][-1].error_message:
        raise SystemExit(error)
    return seconds, [token for piece in rest for token in piece.token_ids]


def time_step(args: argparse.Namespace, **fields: Any) -> tuple[float, float]:
    """A step's seconds, and its drafts. It yields one token besides those that it accepts."""
    # A hybrid does not draft just before a snapshot, which would flatter the mean.
    with turbo.Engine(args.model, enable_prefix_caching=False, **fields) as engine:
        times = []
        for seed in range(1 + args.repeats):
            before = engine.stats()
            seconds, tokens = decode(engine, [(seed + 7 * index) % 250 for index in range(args.context)], args.tokens)
            after = engine.stats()
            steps = max(len(tokens) - (after.accepted_tokens - before.accepted_tokens), 1)
            times.append(seconds / steps)
    return statistics.median(times[1:]), (after.drafted_tokens - before.drafted_tokens) / steps


def time_mtp(args: argparse.Namespace, fields: dict[str, Any]) -> None:
    plain, _ = time_step(args, **fields)
    print(f"A plain step: {1000 * plain:.2f} ms", flush=True)
    drafting, drafts = time_step(args, speculative="mtp", speculative_num_draft_tokens=args.drafts, **fields)
    print(f"With {drafts:.1f} MTP drafts a step: {1000 * drafting:.2f} ms, or {drafting / plain:.2f} plain steps")


def time_ngram(args: argparse.Namespace, fields: dict[str, Any]) -> None:
    with turbo.Engine(args.model, **fields) as plain, turbo.Engine(args.model, speculative="ngram", **fields) as ngram:

        def speed(engine: turbo.Engine, prompts: list[str], temperature: float) -> float:
            runs = [decode(engine, prompt, args.tokens, temperature) for prompt in prompts]
            return sum(len(tokens) for _, tokens in runs) / sum(seconds for seconds, _ in runs)

        for name, task in TASKS.items():
            before = ngram.stats()
            pairs = [(speed(plain, *task), speed(ngram, *task)) for _ in range(args.repeats)]
            base, ratio = statistics.median(a for a, _ in pairs), statistics.median(b / a for a, b in pairs)
            after = ngram.stats()
            accepted, drafted = (
                after.accepted_tokens - before.accepted_tokens,
                after.drafted_tokens - before.drafted_tokens,
            )
            print(f"{name}: {ratio:.2f} times {base:.0f} tokens a second; {accepted} of {drafted} drafts accepted")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=("mtp", "ngram"))
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--drafts", type=int, default=3, help="for mtp")
    parser.add_argument("--context", type=int, default=512, help="for mtp: the prompt's tokens")
    parser.add_argument("--tokens", type=int, default=128, help="of each reply")
    parser.add_argument("--repeats", type=int, default=3, help="the median is reported")
    args = parser.parse_args()
    session_len = max(args.context, 512) + args.tokens
    fields = {"device": args.device, "threads": args.threads, "tp": args.tp, "max_batch_size": 1}
    fields |= {"session_len": session_len, "cache_tokens": 4 * session_len, "language_model_only": True}
    (time_mtp if args.source == "mtp" else time_ngram)(args, fields)


if __name__ == "__main__":
    main()
