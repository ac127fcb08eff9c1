"""Rotary position embeddings: every spelling in config.json, and the frequencies that they stand for."""

import logging
import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from turbo.convert.fields import LARGEST_INTEGER, Fields

KINDS = ("default", "linear", "dynamic", "llama3", "yarn")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rope:
    kind: str
    theta: float
    dimensions: int  # of a head, that are turned
    trained_context: int  # before scaling
    factor: float = 1.0
    # llama3 and yarn keep a pair that turns this often in the trained context, and slow one that turns this seldom.
    fast_turns: float = 0.0
    slow_turns: float = 0.0
    truncate: bool = True  # yarn's blend starts and ends on whole pairs
    scale: float = 1.0  # of cos and sin

    def frequencies(self, session_len: int) -> NDArray[np.float32]:
        """Radians a position, for each pair. Rounded as in transformers: far positions magnify the last bit."""
        theta = self.theta
        if self.kind == "dynamic" and session_len > self.trained_context:
            stretch = self.factor * session_len / self.trained_context - (self.factor - 1)
            theta *= stretch ** (self.dimensions / (self.dimensions - 2))
        exponents = np.arange(0, self.dimensions, 2, dtype=np.float32) / self.dimensions
        periods = (theta ** exponents.astype(np.float64)).astype(np.float32)
        plain = 1 / periods
        if self.kind == "llama3":
            turns = self.trained_context / (2 * math.pi / plain)
            kept = np.clip((turns - self.slow_turns) / (self.fast_turns - self.slow_turns), 0, 1)
            return np.asarray((1 - kept) * plain / self.factor + kept * plain, np.float32)
        if self.kind == "yarn":
            unscaled = 1 - self._yarn_ramp()
            return np.asarray(1 / (self.factor * periods) * (1 - unscaled) + plain * unscaled, np.float32)
        return np.asarray(plain / self.factor if self.kind == "linear" else plain, np.float32)

    def _yarn_ramp(self) -> NDArray[np.float32]:
        first, last = (
            self.dimensions * math.log(self.trained_context / (turns * 2 * math.pi)) / (2 * math.log(self.theta))
            for turns in (self.fast_turns, self.slow_turns)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.dimensions - 1)
        pairs = np.arange(self.dimensions // 2, dtype=np.float32)
        return np.asarray(np.clip((pairs - first) / (last - first or 0.001), 0, 1), np.float32)


def check_rope(rope: Rope, fields: Fields) -> Rope:
    """Refuses what the formulas are not defined for."""
    if not 1 < rope.theta < 1e30:
        raise fields.error("theta", f"of RoPE must be above 1 and below 1e30, but is {rope.theta}")
    if not 1e-6 < rope.factor < 1e6:
        raise fields.error("factor", f"of RoPE must be between 1e-6 and 1e6, but is {rope.factor}")
    if rope.dimensions % 2 or rope.dimensions < 4:
        raise fields.error("head_dim", f"must be even and at least 4, but is {rope.dimensions}")
    if rope.kind in ("llama3", "yarn") and not rope.fast_turns > rope.slow_turns > 0:
        raise fields.error(
            rope.kind, f"RoPE needs its high bound ({rope.fast_turns}) above its low ({rope.slow_turns})"
        )
    return rope


def read_rope(
    config: Fields, head_dim: int, default_theta: float | None, default_turned: float | None = None
) -> tuple[Rope, int]:
    """The model's RoPE, and the longest context that it allows.

    Only a family that has a `default_turned` share of a head may turn less than the whole.
    """
    parameters = _of_every_layer(config.object("rope_parameters"))
    scaling = config.object("rope_scaling")
    if not scaling.values:
        scaling = parameters
    dimensions = _turned_dimensions((scaling, parameters, config), head_dim, default_turned)
    kind = scaling.choice("type" if "type" in scaling and "rope_type" not in scaling else "rope_type", KINDS, "default")
    if "factor" in scaling and "type" not in scaling and "rope_type" not in scaling:
        raise scaling.error("rope_type", "is missing")

    if places := [place for place in (scaling, parameters, config) if "rope_theta" in place]:
        theta = places[0].number("rope_theta")
    elif default_theta is None or parameters.values or kind == "llama3":
        raise config.error("rope_theta", "is missing, and a guess would spoil the model's answers")
    else:
        theta = default_theta
        _log.warning("%s has no rope_theta: taking %g, as the first models of its family did", config.file, theta)

    positions = config.integer("max_position_embeddings")
    rope = Rope(kind, theta, dimensions, positions)
    if kind in ("llama3", "yarn"):
        key = "original_max_position_embeddings"
        rope = replace(rope, trained_context=config.integer(key, scaling.integer(key, positions)))
    if kind == "yarn":
        implied = positions / rope.trained_context if positions != rope.trained_context else None
        rope = _read_yarn(scaling, replace(rope, factor=scaling.number("factor", implied)))
    elif kind != "default":
        rope = replace(rope, factor=scaling.number("factor"))
    if kind == "llama3":
        rope = replace(
            rope, fast_turns=scaling.number("high_freq_factor"), slow_turns=scaling.number("low_freq_factor")
        )
    check_rope(rope, scaling)
    # Llama 3's factor is not the ratio of its contexts.
    stretched = positions if kind == "llama3" else int(rope.trained_context * rope.factor)
    return rope, min(max(positions, stretched), LARGEST_INTEGER)


def _turned_dimensions(places: tuple[Fields, ...], head_dim: int, default_share: float | None) -> int:
    key = "partial_rotary_factor"
    if default_share is None:
        for place in places:
            if place.number(key, 1) != 1:
                raise place.unsupported(key, "1")
        return head_dim
    place = next((place for place in places if key in place), places[-1])
    share = place.number(key, default_share)
    dimensions = int(head_dim * min(share, 1))
    if share > 1 or dimensions % 2 or dimensions < 4:
        raise place.error(key, f"is {share}, but must turn an even number of a head's {head_dim} dimensions, 4 or more")
    return dimensions


def _of_every_layer(parameters: Fields) -> Fields:
    """transformers 5 may give parameters for each type of layer."""
    nested = [parameters.object(key) for key in ("full_attention", "sliding_attention") if key in parameters]
    if len(nested) == 2 and nested[0].values != nested[1].values:
        raise parameters.error("sliding_attention", "differs from full_attention, which is not supported")
    return nested[0] if nested else parameters


def _read_yarn(scaling: Fields, rope: Rope) -> Rope:
    def magnitude(weight: float) -> float:
        return 0.1 * weight * math.log(max(rope.factor, 1)) + 1

    mscale, mscale_all = (scaling.number(key, 0, zero=True) for key in ("mscale", "mscale_all_dim"))
    scale = magnitude(mscale) / magnitude(mscale_all) if mscale and mscale_all else magnitude(1)
    return replace(
        rope,
        fast_turns=scaling.number("beta_fast", 0, zero=True) or 32.0,
        slow_turns=scaling.number("beta_slow", 0, zero=True) or 1.0,
        truncate=scaling.flag("truncate", True),
        scale=scaling.number("attention_factor", scale),
    )
