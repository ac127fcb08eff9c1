"""A reply's logprobs, in the orders that several routes give them."""

from turbo._reply import Response


def ranked(logprobs: dict[int, float], count: int) -> list[tuple[int, float]]:
    """The `count` best tokens, best first."""
    return sorted(logprobs.items(), key=lambda entry: -entry[1])[:count]


def chosen_logprobs(reply: Response) -> list[tuple[float, int]]:
    """LMDeploy's form."""
    return [(row[token], token) for token, row in zip(reply.token_ids, reply.logprobs or (), strict=False)]
