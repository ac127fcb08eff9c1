"""How likely a model finds a text."""

import numpy as np
from numpy.typing import NDArray

from turbo.engine import Engine
from turbo.errors import RequestError


def cross_entropy(engine: Engine, ids: list[int]) -> float:
    """The mean over all tokens but the first, in nats."""
    check_scorable(ids)
    return mean_loss(engine.logits(ids), ids)


def check_scorable(ids: list[int]) -> None:
    if len(ids) < 2:
        raise RequestError(f"get_ppl needs at least 2 tokens, not {len(ids)}")


def mean_loss(logits: NDArray[np.float32], ids: list[int]) -> float:
    """Overwrites `logits`, which may be too large to copy."""
    logits = logits[:-1]
    logits -= logits.max(axis=1, keepdims=True)
    chosen = logits[np.arange(len(logits)), ids[1:]]
    totals = np.exp(logits, out=logits).sum(axis=1, dtype=np.float64)
    return float(np.mean(np.log(totals) - chosen))
