"""Widens a feed-forward block to a width that the kernels take. The added units are zero, and change no answer."""

from dataclasses import replace

import numpy as np

from turbo.convert.spec import COLUMN_MULTIPLE, Experts, FeedForward, ModelSpec
from turbo.convert.tensors import Tensor, Weights


def padded_spec(spec: ModelSpec) -> ModelSpec:
    return replace(
        spec, layers=tuple(replace(layer, feed_forward=_widened(layer.feed_forward)) for layer in spec.layers)
    )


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
    def whole(width: int) -> int:
        return width + -width % COLUMN_MULTIPLE

    if isinstance(block, Experts) and block.shared:
        block = replace(block, shared=replace(block.shared, width=whole(block.shared.width)))
    return replace(block, width=whole(block.width))


def _padded(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape == shape:
        return tensor
    margins = [(0, wanted - size) for wanted, size in zip(shape, tensor.shape, strict=True)]
    return tensor.then(lambda array: np.pad(array, margins), shape)
