"""Random requests of about the lengths that LMDeploy's load client takes from ShareGPT."""

import math
import random
from collections.abc import Iterator


def sharegpt_like(
    count: int, longest: int, vocabulary: int, rng: random.Random, cache_tokens: int = 0
) -> Iterator[tuple[list[int], int]]:
    """Yields prompts, each with the length of its reply. Given `cache_tokens`, they overfill a cache of that size."""

    def length(median: int) -> int:
        """For `longest` = 1,024, prompts average about 210 tokens and replies 220, with long tails."""
        return min(max(round(rng.lognormvariate(math.log(median * longest / 1024), 1.1)), 4), longest)

    openings = [rng.choices(range(vocabulary), k=longest // 4) for _ in range(4)]  # as system prompts are shared
    for index in range(count):
        prompt, reply = rng.choices(range(vocabulary), k=length(125)), length(135)
        if rng.random() < 0.25:
            prompt = (rng.choice(openings) + prompt)[:longest]
        # Admission leaves room for a steady load to grow, so it takes a run of long replies to overfill the cache.
        if index % 250 < min(2 * cache_tokens // longest, 50):
            prompt, reply = prompt[: longest // 16 + 1], longest
        yield prompt, reply
