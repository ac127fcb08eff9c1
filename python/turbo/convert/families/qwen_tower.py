"""The vision tower of Qwen3.5 and 3.6, which takes a whole picture of any size."""

import math

from turbo.convert.families import tower
from turbo.convert.families.decoder import Origin, Place, Tower
from turbo.convert.fields import Fields
from turbo.convert.images import BICUBIC, ImageSettings
from turbo.convert.projection import Projection
from turbo.convert.spec import ModelSpec
from turbo.convert.vision import Projector, Vision

# transformers 5.5 saved it inside the language model.
PLACE = Place(("visual.",), roots=("model.", "", "model.language_model."))

_LEAST_PIXELS, _MOST_PIXELS = 256**2, 4096**2  # as every release's preprocessor_config.json has them
_EPSILON = 1e-6


def describe_tower(config: Fields, processor: Fields, text: ModelSpec) -> Tower:
    vit, stored = config.object("vision_config"), Projection(text.embedding.dtype, bias=True)
    tower.check_colours(vit, "in_channels")
    if vit.integers("deepstack_visual_indexes"):
        raise vit.unsupported("deepstack_visual_indexes", "none")
    hidden, patch = vit.integer("hidden_size", 1152), vit.integer("patch_size", 16, most=tower.LARGEST_PATCH)
    merge = vit.integer("spatial_merge_size", 2, most=tower.LARGEST_MERGE)
    mean, deviation = tower.read_normalization(processor)
    spec = Vision(
        images=_read_images(processor, patch * merge),
        mean=mean,
        deviation=deviation,
        patch=patch,
        patch_embedding=tower.PATCH_EMBEDDING,
        position_side=math.isqrt(vit.integer("num_position_embeddings", 2304)),
        hidden=hidden,
        heads=tower.read_heads(vit, "num_heads", 16, hidden),
        width=vit.integer("intermediate_size", 4304),
        norm_epsilon=_EPSILON,
        tanh_gelu=tower.read_tanh_gelu(vit, "gelu_pytorch_tanh"),
        layers=tower.vision_layers(vit.integer("depth", 27, most=tower.MOST_LAYERS), stored),
        projector=Projector(norm_merged=False, norm_epsilon=_EPSILON, width=merge**2 * hidden, up=stored, down=stored),
        rope_theta=vit.object("rope_parameters").number("rope_theta", 10_000),
        rope_sections=_read_sections(config.object("text_config")),
    )
    return Tower(spec, _origins(spec, vit.integer("temporal_patch_size", 2)))


def _read_images(processor: Fields, token_side: int) -> ImageSettings:
    """The "edges" are counts of pixels."""
    size = processor.object("size")
    most = processor.integer("max_pixels", size.integer("longest_edge", _MOST_PIXELS))
    least = processor.integer("min_pixels", size.integer("shortest_edge", _LEAST_PIXELS))
    most = max(most, token_side**2)
    return ImageSettings("qwen", token_side, 0, min(least, most), most, False, tower.read_resample(processor, BICUBIC))


def _read_sections(text: Fields) -> tuple[int, int]:
    places = (text.object(key) for key in ("rope_scaling", "rope_parameters"))
    if not (place := next((place for place in places if "mrope_section" in place), None)):
        return 11, 10
    match place.integers("mrope_section"):
        case [_, rows, columns] if rows >= 0 and columns >= 0:
            return rows, columns
    raise place.unsupported("mrope_section", "three counts of pairs")


def _origins(spec: Vision, frames: int) -> dict[str, Origin]:
    layer = {
        **tower.layer_norm("attention_norm", ".norm1"),
        **tower.fused_qkv(".attn.qkv", spec.hidden),
        "attention.o": Origin(".attn.proj"),
        **tower.layer_norm("feed_forward_norm", ".norm2"),
        "feed_forward.up": Origin(".mlp.linear_fc1"),
        "feed_forward.down": Origin(".mlp.linear_fc2"),
    }
    return {
        **tower.embedding_origins(spec, "visual.patch_embed.proj", Origin("visual.pos_embed"), frames),
        **tower.layer_origins(spec, "visual.blocks", layer),
        **tower.layer_norm("vision.projector.norm", "visual.merger.norm"),
        "vision.projector.up": Origin("visual.merger.linear_fc1"),
        "vision.projector.down": Origin("visual.merger.linear_fc2"),
    }
