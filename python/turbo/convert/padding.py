"""Widens a feed-forward block to a width that the kernels take. The added units are zero, and change no answer."""

from dataclasses import replace

import numpy as np

from turbo.convert.projection import whole_columns
from turbo.convert.spec import Experts, FeedForward, ModelSpec
from turbo.convert.tensors import Tensor, Weights


def padded_spec(spec: ModelSpec) -> ModelSpec:
    spec = spec.with_layers(lambda layer: replace(layer, feed_forward=_widened(layer.feed_forward)))
    return replace(spec, vision=spec.vision and replace(spec.vision, width=whole_columns(spec.vision.width)))


def padded_weights(weights: Weights) -> Weights:
    spec, tensors = padded_spec(weights.spec), dict(weights.tensors)
    for slot in spec.slots():
        shapes: dict[str, tuple[int, ...]] = {part: shape for part, (shape, _) in slot.parts().items()}
        if slot.projection.bias:
            shapes["bias"] = (slot.rows,)
        for part, shape in shapes.items():
            name = f"{slot.name}.{part}"
            tensors[name] = _padded(tensors[name], shape)
    return Weights(spec, tensors)


def _widened(block: FeedForward | Experts) -> FeedForward | Experts:
    if isinstance(block, Experts) and block.shared:
        block = replace(block, shared=replace(block.shared, width=whole_columns(block.shared.width)))
    return replace(block, width=whole_columns(block.width))


def _padded(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape == shape:
        return tensor
    margins = [(0, wanted - size) for wanted, size in zip(shape, tensor.shape, strict=True)]
    return tensor.then(lambda array: np.pad(array, margins), shape)
