"""InternVL 2, 2.5 and 3 in their original layout: InternViT over square tiles, beside a decoder of another family."""

from dataclasses import replace

from turbo.convert.families import tower
from turbo.convert.families.decoder import Origin, Place, Tower, Wrapper
from turbo.convert.fields import Fields
from turbo.convert.images import BICUBIC, ImageSettings
from turbo.convert.projection import Projection
from turbo.convert.spec import ModelSpec
from turbo.convert.vision import Projector, Vision

# ImageNet's. The model's own code has them, and never reads preprocessor_config.json.
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_MOST_TILES = 1024
_LAYERS = "vision_model.encoder.layers"


def _describe(config: Fields, processor: Fields, text: ModelSpec) -> Tower:
    """What vision_config leaves out is as in InternViT-6B."""
    vit, stored = config.object("vision_config"), Projection(text.embedding.dtype)
    tower.check_colours(vit, "num_channels")
    if vit.flag("use_moe", False):
        raise vit.unsupported("use_moe", "a tower without experts")
    hidden, patch = vit.integer("hidden_size", 3200), vit.integer("patch_size", 14, most=tower.LARGEST_PATCH)
    images = _read_images(config, patch)
    depth = vit.integer("num_hidden_layers", 48, most=tower.MOST_LAYERS)
    selected = config.integer("select_layer", -1, least=-depth, most=depth)  # among the input and each layer's output
    if selected == 0:
        raise config.unsupported("select_layer", "a layer's output")
    biased = replace(stored, bias=True)
    spec = Vision(
        images=images,
        mean=_MEAN,
        deviation=_DEVIATION,
        patch=patch,
        patch_embedding=tower.PATCH_EMBEDDING,
        position_side=images.tile // patch,
        hidden=hidden,
        heads=tower.read_heads(vit, "num_attention_heads", 25, hidden),
        width=vit.integer("intermediate_size", 12800),
        norm_epsilon=vit.number("layer_norm_eps", 1e-6),
        tanh_gelu=tower.read_tanh_gelu(vit, "gelu"),
        layers=tower.vision_layers(selected % (depth + 1), stored, vit.flag("qkv_bias", False)),
        projector=Projector(norm_merged=True, norm_epsilon=1e-5, width=text.hidden, up=biased, down=biased),
        by_columns=config.choice("ps_version", ["v1", "v2"], "v1") == "v1",
        class_token=True,
        rms_norm=vit.choice("norm_type", ["layer_norm", "rms_norm"], "rms_norm") == "rms_norm",
        qk_norm=vit.flag("qk_normalization", True),
        layer_scale=True,
    )
    return Tower(spec, _origins(spec), tuple(f"{_LAYERS}.{index}." for index in range(len(spec.layers), depth)))


def _read_images(config: Fields, patch: int) -> ImageSettings:
    merge = 1 / config.number("downsample_ratio", 0.5)
    if merge not in range(1, tower.LARGEST_MERGE + 1):
        raise config.unsupported("downsample_ratio", "1 over a whole number")
    token_side = patch * int(merge)
    tile = tower.read_tile(config.object("vision_config"), 224, token_side)
    if config.integer("force_image_size", tile) != tile:
        raise config.unsupported("force_image_size", f"the tower's own image_size, {tile}")
    if not config.flag("dynamic_image_size", False):
        return ImageSettings("internvl", token_side, tile, 1, 1, False, BICUBIC)
    most = config.integer("max_dynamic_patch", 6, most=_MOST_TILES)
    least = config.integer("min_dynamic_patch", 1, most=most)
    return ImageSettings("internvl", token_side, tile, least, most, config.flag("use_thumbnail", False), BICUBIC)


def _origins(spec: Vision) -> dict[str, Origin]:
    embeddings, table = "vision_model.embeddings", (1, 1 + spec.position_side**2, spec.hidden)
    layer = {
        **tower.layer_norm("attention_norm", ".norm1"),
        **tower.fused_qkv(".attn.qkv", spec.hidden),
        "attention.q_norm": Origin(".attn.q_norm"),
        "attention.k_norm": Origin(".attn.k_norm"),
        "attention.o": Origin(".attn.proj"),
        "attention.scale": Origin("", parameter="ls1"),
        **tower.layer_norm("feed_forward_norm", ".norm2"),
        "feed_forward.up": Origin(".mlp.fc1"),
        "feed_forward.down": Origin(".mlp.fc2"),
        "feed_forward.scale": Origin("", parameter="ls2"),
    }
    positions = Origin(embeddings, parameter="position_embedding", stored_shape=table)
    return {
        **tower.embedding_origins(spec, f"{embeddings}.patch_embedding", positions),
        "vision.class_token": replace(
            positions,
            convert=lambda positions, token: positions[0, 0] + token[0, 0],
            other=(f"{embeddings}.class_embedding", (1, 1, spec.hidden)),
        ),
        **tower.layer_origins(spec, _LAYERS, layer),
        **tower.layer_norm("vision.projector.norm", "mlp1.0"),
        "vision.projector.up": Origin("mlp1.1"),
        "vision.projector.down": Origin("mlp1.3"),
    }


INTERNVL = Wrapper(
    "InternVLChatModel",
    "internvl_chat",
    decoder_config=lambda config: config.object("llm_config"),
    nesting=("", "language_model."),
    tower=_describe,
    tower_place=Place(("vision_model.", "mlp1.")),
)
