"""What a vision tower is, without its weights, and the tensors that go with it. It mirrors models/vision_spec.h."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from turbo import _core
from turbo.convert.images import ImageSettings
from turbo.convert.projection import Projection, Slot, whole_columns

COLOURS = 3
LARGEST_HEAD = 128


@dataclass(frozen=True)
class VisionLayer:
    MATRICES: ClassVar[dict[str, str]] = {  # the block that each belongs to
        **dict.fromkeys(("q", "k", "v", "o"), "attention"),
        **dict.fromkeys(("up", "down"), "feed_forward"),
    }

    q: Projection
    k: Projection
    v: Projection
    o: Projection
    up: Projection
    down: Projection

    def with_projections(self, name: str, by_slot: Mapping[str, Projection]) -> "VisionLayer":
        return VisionLayer(*(by_slot[f"{name}.{block}.{part}"] for part, block in self.MATRICES.items()))

    def to_core(self) -> "_core.VisionLayerSpec":
        return _core.VisionLayerSpec(**{part: getattr(self, part).to_core() for part in self.MATRICES})


@dataclass(frozen=True)
class Projector:
    """From a token's merged patches to its embedding: a LayerNorm, then down(gelu(up(x))), or `down` alone."""

    norm_merged: bool  # the norm is over a whole token, and not over each of its patches
    norm_epsilon: float
    width: int  # 0 for no `up`
    up: Projection
    down: Projection

    def to_core(self) -> "_core.ProjectorSpec":
        return _core.ProjectorSpec(
            norm_merged=self.norm_merged,
            norm_epsilon=self.norm_epsilon,
            width=self.width,
            up=self.up.to_core(),
            down=self.down.to_core(),
        )


@dataclass(frozen=True)
class Vision:
    images: ImageSettings
    mean: tuple[float, ...]  # of each colour, from 0 to 1
    deviation: tuple[float, ...]
    patch: int  # pixels a side
    patch_embedding: Projection
    position_side: int  # of the square table of positions
    hidden: int
    heads: int
    width: int
    norm_epsilon: float
    tanh_gelu: bool
    layers: tuple[VisionLayer, ...]
    projector: Projector
    by_columns: bool = False  # a tile's tokens go down its columns
    class_token: bool = False
    rms_norm: bool = False
    qk_norm: bool = False
    layer_scale: bool = False
    rope_theta: float = 0.0  # 0 for no RoPE
    rope_sections: tuple[int, int] = (0, 0)  # how many pairs of the decoder's RoPE follow a token's row, and its column

    @property
    def merge(self) -> int:
        """The patches along a side of a token."""
        return self.images.token_side // self.patch

    def slots(self, decoder_hidden: int) -> Iterator[Slot]:
        def slot(name: str, rows: int, columns: int, stored: Projection, source: str = "") -> Slot:
            return Slot(f"vision.{name}", rows, columns, stored, f"vision.{source or name}", stays_dense=True)

        hidden, projector, merged = self.hidden, self.projector, self.merge**2 * self.hidden
        yield slot("patch_embedding", hidden, whole_columns(COLOURS * self.patch**2), self.patch_embedding)
        for index, layer in enumerate(self.layers):
            attention, feed_forward = f"layers.{index}.attention", f"layers.{index}.feed_forward"
            yield from (slot(f"{attention}.{part}", hidden, hidden, getattr(layer, part), attention) for part in "qkv")
            yield slot(f"{attention}.o", hidden, hidden, layer.o)
            yield slot(f"{feed_forward}.up", self.width, hidden, layer.up)
            yield slot(f"{feed_forward}.down", hidden, self.width, layer.down)
        if projector.width:
            yield slot("projector.up", projector.width, merged, projector.up)
        yield slot("projector.down", decoder_hidden, projector.width or merged, projector.down)

    def tables(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """The name and shape of each tensor that is not part of a matrix."""
        yield "vision.positions", (self.position_side**2, self.hidden)
        if self.class_token:
            yield "vision.class_token", (self.hidden,)
        norms = ("attention_norm", "feed_forward_norm")
        vectors = [f"{norm}.weight" for norm in norms]
        if not self.rms_norm:
            vectors += [f"{norm}.bias" for norm in norms]
        if self.qk_norm:
            vectors += ["attention.q_norm.weight", "attention.k_norm.weight"]
        if self.layer_scale:
            vectors += ["attention.scale", "feed_forward.scale"]
        for index in range(len(self.layers)):
            yield from ((f"vision.layers.{index}.{vector}", (self.hidden,)) for vector in vectors)
        normed = self.hidden * (self.merge**2 if self.projector.norm_merged else 1)
        yield from ((f"vision.projector.norm.{part}", (normed,)) for part in ("weight", "bias"))

    def with_projections(self, by_slot: Mapping[str, Projection]) -> "Vision":
        layers = (layer.with_projections(f"vision.layers.{index}", by_slot) for index, layer in enumerate(self.layers))
        down = by_slot["vision.projector.down"]
        projector = replace(self.projector, up=by_slot.get("vision.projector.up", down), down=down)
        patch_embedding = by_slot["vision.patch_embedding"]
        return replace(self, patch_embedding=patch_embedding, layers=tuple(layers), projector=projector)

    def to_core(self) -> "_core.VisionSpec":
        pairs = self.hidden // self.heads // 4 if self.rope_theta else 0  # for each of the two axes
        return _core.VisionSpec(
            patch=self.patch,
            tile=self.images.tile,
            merge=self.merge,
            by_columns=self.by_columns,
            mean=list(self.mean),
            deviation=list(self.deviation),
            patch_embedding=self.patch_embedding.core_format(),
            position_side=self.position_side,
            class_token=self.class_token,
            hidden=self.hidden,
            heads=self.heads,
            width=self.width,
            rms_norm=self.rms_norm,
            norm_epsilon=self.norm_epsilon,
            qk_norm=self.qk_norm,
            layer_scale=self.layer_scale,
            tanh_gelu=self.tanh_gelu,
            rope_frequencies=(self.rope_theta ** -np.linspace(0, 1, pairs, endpoint=False)).tolist(),
            layers=[layer.to_core() for layer in self.layers],
            projector=self.projector.to_core(),
        )
