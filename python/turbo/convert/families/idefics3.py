"""SmolVLM and Idefics3: SigLIP over square tiles, beside a Llama."""

from dataclasses import replace

from turbo.convert.families import tower
from turbo.convert.families.decoder import Origin, Place, Tower, Wrapper
from turbo.convert.fields import Fields
from turbo.convert.images import LANCZOS, ImageSettings
from turbo.convert.projection import Projection
from turbo.convert.spec import ModelSpec
from turbo.convert.vision import Projector, Vision

# transformers may leave out of a nested config what is as in its default Llama.
_LLAMA = {"model_type": "llama", "vocab_size": 32000, "max_position_embeddings": 2048, "num_hidden_layers": 32}
_LLAMA |= {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32}
_LONGEST_SIDE = 1 << 14


def _decoder_config(config: Fields) -> Fields:
    """Its model_type says what it is: `architectures` names a class of the training code."""
    text = config.object("text_config")
    return text.overridden({key: _LLAMA[key] for key in _LLAMA if key not in text} | {"architectures": None})


def _describe(config: Fields, processor: Fields, text: ModelSpec) -> Tower:
    vit, stored = config.object("vision_config"), Projection(text.embedding.dtype)
    tower.check_colours(vit, "num_channels")
    hidden, patch = vit.integer("hidden_size", 1152), vit.integer("patch_size", 32, most=tower.LARGEST_PATCH)
    images = _read_images(vit, processor, patch * config.integer("scale_factor", 2, most=tower.LARGEST_MERGE))
    mean, deviation = tower.read_normalization(processor)
    epsilon = vit.number("layer_norm_eps", 1e-6)
    spec = Vision(
        images=images,
        mean=mean,
        deviation=deviation,
        patch=patch,
        patch_embedding=tower.PATCH_EMBEDDING,
        position_side=images.tile // patch,
        hidden=hidden,
        heads=tower.read_heads(vit, "num_attention_heads", 16, hidden),
        width=vit.integer("intermediate_size", 3072),
        norm_epsilon=epsilon,
        tanh_gelu=tower.read_tanh_gelu(vit, "gelu_pytorch_tanh"),
        layers=tower.vision_layers(vit.integer("num_hidden_layers", 12, most=tower.MOST_LAYERS), stored),
        projector=Projector(norm_merged=False, norm_epsilon=epsilon, width=0, up=stored, down=stored),
    )
    return Tower(spec, _origins(spec))


def _read_images(vit: Fields, processor: Fields, token_side: int) -> ImageSettings:
    tile, largest = tower.read_tile(vit, 224, token_side), processor.object("max_image_size")
    if largest.integer("longest_edge", tile) != tile:
        raise largest.unsupported("longest_edge", f"the tower's own image_size, {tile}")
    if not processor.flag("do_resize", True):
        raise processor.unsupported("do_resize", "true")
    side = processor.object("size").integer("longest_edge", 4 * tile, most=_LONGEST_SIDE)
    split, resample = processor.flag("do_image_splitting", True), tower.read_resample(processor, LANCZOS)
    return ImageSettings("idefics3", token_side, tile, side, side, split, resample)


def _origins(spec: Vision) -> dict[str, Origin]:
    layer = {
        **tower.layer_norm("attention_norm", ".layer_norm1"),
        **{f"attention.{part}": Origin(f".self_attn.{part}_proj") for part in "qkv"},
        "attention.o": Origin(".self_attn.out_proj"),
        **tower.layer_norm("feed_forward_norm", ".layer_norm2"),
        "feed_forward.up": Origin(".mlp.fc1"),
        "feed_forward.down": Origin(".mlp.fc2"),
    }
    positions = Origin("vision_model.embeddings.position_embedding")
    return {
        **tower.embedding_origins(spec, "vision_model.embeddings.patch_embedding", positions),
        **tower.layer_origins(spec, "vision_model.encoder.layers", layer),
        **tower.layer_norm("vision.projector.norm", "vision_model.post_layernorm"),
        "vision.projector.down": Origin("connector.modality_projection.proj"),
    }


IDEFICS3 = Wrapper(
    "Idefics3ForConditionalGeneration",
    "idefics3",
    decoder_config=_decoder_config,
    nesting=("model.", "model.text_model."),
    tower=_describe,
    tower_place=Place(("vision_model.", "connector."), roots=("model.",)),
)
SMOLVLM = replace(IDEFICS3, architecture="SmolVLMForConditionalGeneration", model_type="smolvlm")
