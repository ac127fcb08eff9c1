"""What the vision towers share: the checks on their sizes, and the few tensors that the engine keeps differently."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from turbo.convert.families.decoder import Origin
from turbo.convert.fields import Fields
from turbo.convert.images import LAST_FILTER
from turbo.convert.projection import COLUMN_MULTIPLE, Projection, whole_columns
from turbo.convert.vision import COLOURS, LARGEST_HEAD, Vision, VisionLayer
from turbo.convert.workers import Array

MOST_LAYERS = 1024
LARGEST_PATCH = 256
LARGEST_MERGE = 16

PATCH_EMBEDDING = Projection("float32")  # Qwen's is a sum of two

_GELUS = {"gelu": False, "gelu_pytorch_tanh": True, "gelu_new": True}  # whether each is the tanh approximation


def read_heads(config: Fields, key: str, default: int, hidden: int) -> int:
    heads = config.integer(key, default)
    if hidden % (heads * COLUMN_MULTIPLE) or hidden // heads > LARGEST_HEAD:
        sizes = f"a multiple of {COLUMN_MULTIPLE} up to {LARGEST_HEAD}"
        raise config.error(key, f"is {heads}, but must cut the hidden size of {hidden} into heads of {sizes}")
    return heads


def read_tanh_gelu(config: Fields, default: str) -> bool:
    return _GELUS[config.choice("hidden_act", list(_GELUS), default)]


def read_tile(config: Fields, default: int, token_side: int) -> int:
    tile = config.integer("image_size", default)
    if tile % token_side:
        raise config.error("image_size", f"is {tile}, but must be a multiple of a token's {token_side} pixels")
    return tile


def check_colours(config: Fields, key: str) -> None:
    if config.integer(key, COLOURS) != COLOURS:
        raise config.unsupported(key, str(COLOURS))


def read_resample(processor: Fields, default: int) -> int:
    return processor.integer("resample", default, least=0, most=LAST_FILTER)


def read_normalization(processor: Fields) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and the deviation of colours from 0 to 1 that do what the processor's two steps do."""
    mean, deviation = (0.0,) * COLOURS, (1.0,) * COLOURS
    if processor.flag("do_normalize", True):
        mean = processor.numbers("image_mean", COLOURS, 0.5, zero=True)
        deviation = processor.numbers("image_std", COLOURS, 0.5)
    white = 255 * (processor.number("rescale_factor", 1 / 255) if processor.flag("do_rescale", True) else 1)
    return tuple(value / white for value in mean), tuple(value / white for value in deviation)


def vision_layers(count: int, stored: Projection, qkv_bias: bool = True) -> tuple[VisionLayer, ...]:
    qkv, biased = replace(stored, bias=qkv_bias), replace(stored, bias=True)
    return (VisionLayer(qkv, qkv, qkv, biased, biased, biased),) * count


def layer_origins(spec: Vision, layers: str, parts: Mapping[str, Origin]) -> dict[str, Origin]:
    """`parts` is for one layer, and names its modules from the dot after the layer's number."""
    return {
        f"vision.layers.{index}.{name}": replace(origin, module=f"{layers}.{index}{origin.module}")
        for index in range(len(spec.layers))
        for name, origin in parts.items()
    }


def fused_qkv(module: str, hidden: int) -> dict[str, Origin]:
    rows = np.arange(3 * hidden).reshape(3, hidden)
    return {f"attention.{part}": Origin(module, rows.size, own) for part, own in zip("qkv", rows, strict=True)}


def layer_norm(name: str, module: str) -> dict[str, Origin]:
    return {name: Origin(module), f"{name}.bias": Origin(module, parameter="bias")}


def embedding_origins(spec: Vision, convolution: str, positions: Origin, frames: int = 0) -> dict[str, Origin]:
    """The convolution becomes a matrix, and its bias goes into every patch's position.

    One that was made for video weighs several `frames`, which for a picture are all the same.
    """
    patches, columns = spec.position_side**2, COLOURS * spec.patch**2

    def flatten(kernel: Array) -> Array:
        matrix = (kernel.sum(2) if frames else kernel).reshape(spec.hidden, columns)
        return np.pad(matrix, [(0, 0), (0, whole_columns(columns) - columns)])

    def add_bias(table: Array, bias: Array) -> Array:
        total: Array = table.reshape(-1, spec.hidden)[-patches:] + bias
        return total

    kernel = (spec.hidden, COLOURS, *([frames] if frames else []), spec.patch, spec.patch)
    return {
        "vision.patch_embedding": Origin(convolution, stored_shape=kernel, convert=flatten),
        "vision.positions": replace(positions, convert=add_bias, other=(f"{convolution}.bias", (spec.hidden,))),
    }
