"""Measures a card's bandwidth and arithmetic peak, and counts what a checkpoint asks of each. It needs torch."""

import itertools
import json
import math
import multiprocessing
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from safetensors import safe_open

_ELEMENT_BYTES = {"F32": 4, "I32": 4, "F16": 2, "BF16": 2}  # and 1 for the rest


class Card(NamedTuple):
    name: str
    bytes_a_second: float
    flops: float  # of fp16 products with fp32 sums


def measure_card() -> Card:
    with multiprocessing.get_context("spawn").Pool(1) as pool:  # whose end leaves the whole card to the engines
        return pool.apply(_measure)


def _measure() -> Card:
    import torch

    def least_seconds(work: Callable[[], object]) -> float:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(21)]
        for mark in marks:
            work()
            mark.record()
        torch.cuda.synchronize()
        return min(first.elapsed_time(second) for first, second in itertools.pairwise(marks)) / 1000

    values, side = torch.randn(2**30, device="cuda"), 8192
    left, right = torch.randn(2, side, side, device="cuda", dtype=torch.float16)
    flops = 2 * side**3 / least_seconds(lambda: left @ right.T)
    return Card(torch.cuda.get_device_name(), values.nbytes / least_seconds(values.sum), flops)


class Demand:
    """The least that any engine must read and multiply for a Qwen-like checkpoint's text side."""

    def __init__(self, folder: Path) -> None:
        config = json.loads((folder / "config.json").read_text())
        text = config.get("text_config", config)
        layers = text["num_hidden_layers"]
        recurrent = text.get("layer_types", []).count("linear_attention")
        head_dim = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
        self._kv_bytes = (layers - recurrent) * text["num_key_value_heads"] * head_dim * 2 * 2
        self._flops_a_key = (layers - recurrent) * text["num_attention_heads"] * head_dim * 2 * 2
        state = math.prod(
            text.get(f"linear_{size}", 0) for size in ("num_value_heads", "key_head_dim", "value_head_dim")
        )
        self._state_bytes = recurrent * state * 4 * 2  # fp32, read and written
        self._chosen = text.get("num_experts_per_tok", 1) / text.get("num_experts", 1)

        head = "embed_tokens" if text.get("tie_word_embeddings") else "lm_head"
        self._bytes = dict.fromkeys(("layers", "experts", "head"), 0)
        self._weights = dict(self._bytes)
        for path in folder.glob("*.safetensors"):
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118 (it is no mapping)
                    if head not in name and (".layers." not in name or name.startswith("mtp.")):
                        continue
                    part = "head" if head in name else "experts" if ".experts." in name else "layers"
                    tensor = file.get_slice(name)
                    count = math.prod(tensor.get_shape())
                    self._bytes[part] += count * _ELEMENT_BYTES.get(tensor.get_dtype(), 1)
                    self._weights[part] += count * {"weight": 1, "qweight": 8}.get(name.rpartition(".")[2], 0)

    def decode_limit(self, card: Card, streams: int, depth: float) -> float:
        """Tokens a second, if each stream chooses its experts at random."""
        experts_read = 1 - (1 - self._chosen) ** streams
        weights = self._bytes["layers"] + self._bytes["head"] + experts_read * self._bytes["experts"]
        reading = (weights + streams * (depth * self._kv_bytes + self._state_bytes)) / card.bytes_a_second
        multiplying = streams * (self._flops(depth) + 2 * self._weights["head"]) / card.flops
        return streams / max(reading, multiplying)

    def prefill_limit(self, card: Card, tokens: int) -> float:
        return card.flops / self._flops(tokens / 2)

    def _flops(self, depth: float) -> float:
        return 2 * (self._weights["layers"] + self._chosen * self._weights["experts"]) + depth * self._flops_a_key
