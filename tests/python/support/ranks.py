"""Engines of several ranks."""

import os

import pytest

from turbo import _core

FULL = pytest.mark.skipif(os.environ.get("TURBO_FULL_GPU_TESTS") != "1", reason="slow: set TURBO_FULL_GPU_TESTS=1")


def ranks_on(device, tp, pp=1):
    """EngineConfig's fields: a card for each rank if there are enough, and otherwise the first for all."""
    shared = device == "cuda" and len(_core.find_cards().cards) < tp * pp
    return {"device": device, "tp": tp, "pp": pp, "devices": [0] * (tp * pp) if shared else None}
