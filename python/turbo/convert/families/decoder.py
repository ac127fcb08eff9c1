"""What the families share: a Llama-like decoder, and the names that transformers gives its parts."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from turbo.convert.fields import Fields
from turbo.convert.projection import COLUMN_MULTIPLE, FLOATS, Projection
from turbo.convert.rope import read_rope
from turbo.convert.spec import LARGEST_HEAD, Attention, FeedForward, Layer, ModelSpec
from turbo.convert.vision import Vision
from turbo.convert.workers import Array

_MOST_LAYERS = 4096


@dataclass(frozen=True)
class Stack:
    """One dense tensor that holds a matrix for each expert."""

    name: str
    shape: tuple[int, int, int]


@dataclass(frozen=True)
class Origin:
    """Where a checkpoint keeps one of the engine's matrices or norms."""

    module: str
    # If the module holds several matrices: how many rows it has, and which are this one's.
    stored_rows: int | None = None
    rows: Array | None = None
    # Of what is not a matrix: its name in the module, and how its float32 values become the engine's, if they differ.
    parameter: str = "weight"
    stored_shape: tuple[int, ...] | None = None
    convert: Callable[..., Array] | None = None
    other: tuple[str, tuple[int, ...]] | None = None  # the name and shape of a second tensor for `convert`
    # If the checkpoint has this tensor, the matrix is its rows from `stack_row` on, and there is no such module.
    stack: Stack | None = None
    stack_row: int = 0


class Place(NamedTuple):
    """Where a checkpoint keeps a part that is not the text model: in these modules, under any one of these roots."""

    modules: tuple[str, ...] = ()
    roots: tuple[str, ...] = ("",)


_NOWHERE = Place()


class Tower(NamedTuple):
    spec: Vision  # as if it were dense
    origins: dict[str, Origin]
    unused_layers: tuple[str, ...] = ()  # stored, but past the one whose output is taken


DescribeTower = Callable[[Fields, Fields, ModelSpec], Tower]  # from config.json, the image processor's, and the decoder


@dataclass(frozen=True)
class Family:
    architecture: str
    model_type: str
    describe: Callable[[Fields], ModelSpec]  # as if it were dense, and without a tower
    origins: Callable[[ModelSpec], dict[str, Origin]]  # by the engine's names, less a final ".weight"
    # Of a family whose checkpoints hold more than a text model:
    text_only: tuple[str, str] | None = None  # the architecture and model type of that one alone
    nesting: tuple[str, str] = ("", "")  # how its origins begin, and what its tensors' names may have instead
    tower: DescribeTower | None = None
    tower_place: Place = _NOWHERE
    mtp_place: Place = _NOWHERE


@dataclass(frozen=True)
class Wrapper:
    """A vision tower beside a decoder of any family. The fields are as a Family's."""

    architecture: str
    model_type: str
    decoder_config: Callable[[Fields], Fields]
    nesting: tuple[str, str]
    tower: DescribeTower
    tower_place: Place
    text_only = None

    def around(self, decoder: Family) -> Family:
        def describe(config: Fields) -> ModelSpec:
            return decoder.describe(inherit(self.decoder_config(config), config))

        return replace(decoder, describe=describe, nesting=self.nesting, tower=self.tower, tower_place=self.tower_place)


def inherit(text: Fields, config: Fields) -> Fields:
    """A nested text model's fields, with those that only the whole model's may give."""
    outer = {key: config.values[key] for key in ("dtype", "torch_dtype") if key in config and key not in text}
    tied = config.flag("tie_word_embeddings", False) or text.flag("tie_word_embeddings", False)
    return text.overridden(outer | {"tie_word_embeddings": tied})


def describe_decoder(
    config: Fields,
    *,
    biases: Collection[str] = (),
    qk_norm: bool = False,
    window: int = 0,
    full_layers: int = 0,
    default_head_dim: int | None = None,
    default_theta: float | None = None,
    default_turned: float | None = None,
) -> ModelSpec:
    """`window` applies after the first `full_layers`, unless the config lists its layers' types."""
    config.choice("hidden_act", ["silu", "swish"], "silu")
    hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.error("num_key_value_heads", f"is {kv_heads}, which does not divide the {heads} attention heads")
    if hidden % COLUMN_MULTIPLE:
        raise config.error("hidden_size", f"is {hidden}, but must be a multiple of {COLUMN_MULTIPLE}")
    head_dim = config.integer("head_dim", least=0) if "head_dim" in config else default_head_dim or hidden // heads
    if head_dim % COLUMN_MULTIPLE or not 0 < head_dim <= LARGEST_HEAD:
        key = "head_dim" if "head_dim" in config else "hidden_size / num_attention_heads"
        raise config.error(key, f"is {head_dim}, but must be a multiple of {COLUMN_MULTIPLE} up to {LARGEST_HEAD}")
    rope, context = read_rope(config, head_dim, default_theta, default_turned)

    named = config.text("dtype", config.text("torch_dtype", ""))
    dtype = named if named in FLOATS else "float16"
    q, k, v, o, gate, up, down = (
        Projection(dtype, bias=part in biases) for part in ("q", "k", "v", "o", "gate", "up", "down")
    )
    feed_forward = FeedForward(config.integer("intermediate_size"), gate, up, down)
    return ModelSpec(
        vocabulary=config.integer("vocab_size"),
        hidden=hidden,
        context=context,
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        rope=rope,
        embedding=Projection(dtype),
        head=None if config.flag("tie_word_embeddings", False) else Projection(dtype),
        layers=tuple(
            Layer(Attention(heads, kv_heads, head_dim, qk_norm, window if slides else 0, q, k, v, o), feed_forward)
            for slides in _sliding_layers(config, full_layers)
        ),
    )


def read_window(config: Fields) -> int:
    """A null means no window, but transformers gives one to a config that says nothing."""
    return config.integer("sliding_window", 0, least=0) if "sliding_window" in config.values else 4096


def read_layer_types(config: Fields, known: Collection[str]) -> list[str]:
    """Empty if the config does not list them."""
    if "layer_types" not in config:
        return []
    types, count = config.texts("layer_types"), config.integer("num_hidden_layers", most=_MOST_LAYERS)
    if unknown := set(types) - set(known):
        raise config.error("layer_types", f"holds {min(unknown)}, which is not supported")
    if len(types) != count:
        raise config.error("layer_types", f"lists {len(types)} layers, but num_hidden_layers is {count}")
    return types


def _sliding_layers(config: Fields, full_layers: int) -> list[bool]:
    if types := read_layer_types(config, ["full_attention", "sliding_attention"]):
        return [kind == "sliding_attention" for kind in types]
    return [index >= full_layers for index in range(config.integer("num_hidden_layers", most=_MOST_LAYERS))]


_LAYER_MODULES = {
    "mixer_norm": "input_layernorm",
    "attention.q": "self_attn.q_proj",
    "attention.k": "self_attn.k_proj",
    "attention.v": "self_attn.v_proj",
    "attention.o": "self_attn.o_proj",
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "feed_forward_norm": "post_attention_layernorm",
    "feed_forward.gate": "mlp.gate_proj",
    "feed_forward.up": "mlp.up_proj",
    "feed_forward.down": "mlp.down_proj",
}


def stored_layers(spec: ModelSpec) -> Iterator[tuple[str, str, Layer]]:
    """Each layer, after its name in the engine and its module in transformers."""
    yield from ((f"layers.{index}", f"model.layers.{index}", layer) for index, layer in enumerate(spec.layers))
    if spec.mtp:
        yield "mtp.layer", "mtp.layers.0", spec.mtp.layer


def decoder_origins(spec: ModelSpec) -> dict[str, Origin]:
    origins = {"embedding": Origin("model.embed_tokens"), "norm": Origin("model.norm"), "head": Origin("lm_head")}
    for name, module, _ in stored_layers(spec):
        origins |= {f"{name}.{part}": Origin(f"{module}.{stored}") for part, stored in _LAYER_MODULES.items()}
    return origins
