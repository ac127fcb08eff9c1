"""How likely a model finds a text."""

import numpy as np

from turbo.engine import Engine
from turbo.errors import RequestError


def cross_entropy(engine: Engine, ids: list[int]) -> float:
    """The mean over all tokens but the first, in nats."""
    if len(ids) < 2:
        raise RequestError(f"get_ppl needs at least 2 tokens, not {len(ids)}")
    logits = engine.logits(ids)[:-1]
    logits -= logits.max(axis=1, keepdims=True)
    chosen = logits[np.arange(len(logits)), ids[1:]]
    totals = np.exp(logits, out=logits).sum(axis=1, dtype=np.float64)
    return float(np.mean(np.log(totals) - chosen))
