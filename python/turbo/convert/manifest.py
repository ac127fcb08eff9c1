"""A model's spec as turbo.json has it.

The keys are spelled out on both sides, so that renaming a field in the code cannot change the format.
"""

from typing import Any

from turbo.convert.fields import Fields
from turbo.convert.images import LAST_FILTER, MARKS, ImageSettings
from turbo.convert.projection import FLOATS, GROUPS, Projection
from turbo.convert.rope import KINDS, Rope, check_rope
from turbo.convert.spec import MOST_EXPERTS, Attention, DeltaNet, Experts, FeedForward, Layer, ModelSpec, Mtp
from turbo.convert.vision import COLOURS, Projector, Vision, VisionLayer

_MATRIX_BITS = {"dense": 0, "int4": 4, "int8": 8, "fp8": 8}  # by kind


def spec_json(spec: ModelSpec) -> dict[str, Any]:
    keys = {
        "vocabulary": spec.vocabulary,
        "hidden": spec.hidden,
        "context": spec.context,
        "norm": {"kind": "rms", "epsilon": spec.norm_epsilon},
        "rope": _rope_json(spec.rope),
        "embedding": _projection_json(spec.embedding),
        "head": "tied" if spec.head is None else _projection_json(spec.head),
        "layers": [_layer_json(layer) for layer in spec.layers],
    }
    if spec.vision:
        keys["vision"] = _vision_json(spec.vision)
    if spec.mtp:
        keys["mtp"] = _mtp_json(spec.mtp)
    return keys


def read_spec(model: Fields) -> ModelSpec:
    model.object("norm").choice("kind", ["rms"])
    layers = tuple(map(_read_layer, model.objects("layers")))
    if not layers:
        raise model.error("layers", "is missing")
    return ModelSpec(
        vocabulary=model.integer("vocabulary"),
        hidden=model.integer("hidden"),
        context=model.integer("context"),
        norm_epsilon=model.object("norm").number("epsilon"),
        rope=_read_rope(model.object("rope")),
        embedding=_read_projection(model.object("embedding")),
        head=None if model.values.get("head") == "tied" else _read_projection(model.object("head")),
        layers=layers,
        vision=_read_vision(model.object("vision")) if "vision" in model else None,
        mtp=_read_mtp(model.object("mtp")) if "mtp" in model else None,
    )


def _layer_json(layer: Layer) -> dict[str, Any]:
    return {"mixer": _mixer_json(layer.mixer), "feed_forward": _feed_forward_json(layer.feed_forward)}


def _read_layer(fields: Fields) -> Layer:
    return Layer(_read_mixer(fields.object("mixer")), _read_feed_forward(fields.object("feed_forward")))


def _mtp_json(mtp: Mtp) -> dict[str, Any]:
    keys = {"kind": "layer", "input": _projection_json(mtp.input), "layer": _layer_json(mtp.layer)}
    return keys | ({"head": _projection_json(mtp.head)} if mtp.head else {})


def _read_mtp(fields: Fields) -> Mtp:
    fields.choice("kind", ["layer"])
    head = _read_projection(fields.object("head")) if "head" in fields else None
    return Mtp(_read_projection(fields.object("input")), _read_layer(fields.object("layer")), head)


def _rope_json(rope: Rope) -> dict[str, Any]:
    return {
        "kind": rope.kind,
        "theta": rope.theta,
        "dimensions": rope.dimensions,
        "trained_context": rope.trained_context,
        "factor": rope.factor,
        "fast_turns": rope.fast_turns,
        "slow_turns": rope.slow_turns,
        "truncate": rope.truncate,
        "scale": rope.scale,
    }


def _read_rope(fields: Fields) -> Rope:
    rope = Rope(
        kind=fields.choice("kind", KINDS),
        theta=fields.number("theta"),
        dimensions=fields.integer("dimensions"),
        trained_context=fields.integer("trained_context"),
        factor=fields.number("factor"),
        fast_turns=fields.number("fast_turns", zero=True),
        slow_turns=fields.number("slow_turns", zero=True),
        truncate=fields.flag("truncate"),
        scale=fields.number("scale"),
    )
    return check_rope(rope, fields)


def _mixer_json(mixer: Attention | DeltaNet) -> dict[str, Any]:
    return _attention_json(mixer) if isinstance(mixer, Attention) else _delta_net_json(mixer)


def _read_mixer(fields: Fields) -> Attention | DeltaNet:
    kind = fields.choice("kind", ["attention", "gated_attention", "delta_net"])
    return _read_delta_net(fields) if kind == "delta_net" else _read_attention(fields, gated=kind == "gated_attention")


def _attention_json(mixer: Attention) -> dict[str, Any]:
    return {
        "kind": "gated_attention" if mixer.gate else "attention",
        "heads": mixer.heads,
        "kv_heads": mixer.kv_heads,
        "head_dim": mixer.head_dim,
        "qk_norm": mixer.qk_norm,
        "window": mixer.window,
        "q": _projection_json(mixer.q),
        "k": _projection_json(mixer.k),
        "v": _projection_json(mixer.v),
        "o": _projection_json(mixer.o),
    } | ({"gate": _projection_json(mixer.gate)} if mixer.gate else {})


def _read_attention(fields: Fields, gated: bool) -> Attention:
    heads, kv_heads, head_dim = (fields.integer(key) for key in ("heads", "kv_heads", "head_dim"))
    q, k, v, o = (_read_projection(fields.object(key)) for key in "qkvo")
    gate, window = _read_projection(fields.object("gate")) if gated else None, fields.integer("window", least=0)
    return Attention(heads, kv_heads, head_dim, fields.flag("qk_norm"), window, q, k, v, o, gate)


def _delta_net_json(mixer: DeltaNet) -> dict[str, Any]:
    return {
        "kind": "delta_net",
        "key_heads": mixer.key_heads,
        "value_heads": mixer.value_heads,
        "key_dim": mixer.key_dim,
        "value_dim": mixer.value_dim,
        **{key: _projection_json(getattr(mixer, key)) for key in DeltaNet.MATRICES},
    }


def _read_delta_net(fields: Fields) -> DeltaNet:
    key_heads, value_heads = fields.integer("key_heads"), fields.integer("value_heads")
    matrices = (_read_projection(fields.object(key)) for key in DeltaNet.MATRICES)
    return DeltaNet(key_heads, value_heads, fields.integer("key_dim"), fields.integer("value_dim"), *matrices)


def _feed_forward_json(feed_forward: FeedForward | Experts) -> dict[str, Any]:
    if isinstance(feed_forward, Experts):
        return _experts_json(feed_forward)
    return {
        "kind": "swiglu",
        "width": feed_forward.width,
        "gate": _projection_json(feed_forward.gate),
        "up": _projection_json(feed_forward.up),
        "down": _projection_json(feed_forward.down),
    }


def _read_feed_forward(fields: Fields) -> FeedForward | Experts:
    return _read_experts(fields) if fields.choice("kind", ["swiglu", "experts"]) == "experts" else _read_swiglu(fields)


def _read_swiglu(fields: Fields) -> FeedForward:
    fields.choice("kind", ["swiglu"])
    gate, up, down = (_read_projection(fields.object(key)) for key in ("gate", "up", "down"))
    return FeedForward(fields.integer("width"), gate, up, down)


def _experts_json(experts: Experts) -> dict[str, Any]:
    keys = {
        "kind": "experts",
        "count": experts.count,
        "chosen": experts.chosen,
        "width": experts.width,
        "normalize": experts.normalize,
        "router": _projection_json(experts.router),
        "gate_up": _projection_json(experts.gate_up),
        "down": _projection_json(experts.down),
    }
    if experts.shared:
        keys |= {"shared": _feed_forward_json(experts.shared), "shared_gate": _projection_json(experts.shared_gate)}
    return keys


def _read_experts(fields: Fields) -> Experts:
    router, gate_up, down = (_read_projection(fields.object(key)) for key in ("router", "gate_up", "down"))
    for key, stored in (("gate_up", gate_up), ("down", down)):
        if stored.bias or stored.column_order:
            raise fields.unsupported(key, "experts without a bias or a column order")
    count, shared = fields.integer("count", most=MOST_EXPERTS), "shared" in fields
    return Experts(
        count=count,
        chosen=fields.integer("chosen", most=count),
        width=fields.integer("width"),
        normalize=fields.flag("normalize"),
        router=router,
        gate_up=gate_up,
        down=down,
        shared=_read_swiglu(fields.object("shared")) if shared else None,
        shared_gate=_read_projection(fields.object("shared_gate")) if shared else router,
    )


def _vision_json(vision: Vision) -> dict[str, Any]:
    return {
        "kind": "vit",
        "images": _images_json(vision.images),
        "mean": vision.mean,
        "deviation": vision.deviation,
        "patch": vision.patch,
        "patch_embedding": _projection_json(vision.patch_embedding),
        "position_side": vision.position_side,
        "class_token": vision.class_token,
        "hidden": vision.hidden,
        "heads": vision.heads,
        "width": vision.width,
        "norm": {"kind": "rms" if vision.rms_norm else "layer", "epsilon": vision.norm_epsilon},
        "qk_norm": vision.qk_norm,
        "layer_scale": vision.layer_scale,
        "activation": "gelu_tanh" if vision.tanh_gelu else "gelu",
        "rope_theta": vision.rope_theta,
        "layers": [{key: _projection_json(getattr(layer, key)) for key in layer.MATRICES} for layer in vision.layers],
        "projector": _projector_json(vision.projector),
        "by_columns": vision.by_columns,
        "rope_sections": {"rows": vision.rope_sections[0], "columns": vision.rope_sections[1]},
    }


def _read_vision(fields: Fields) -> Vision:
    fields.choice("kind", ["vit"])
    images, norm, sections = (
        _read_images(fields.object("images")),
        fields.object("norm"),
        fields.object("rope_sections"),
    )
    if images.token_side % fields.integer("patch"):
        raise fields.error("patch", f"does not divide a token's {images.token_side} pixels")
    return Vision(
        images=images,
        mean=fields.numbers("mean", COLOURS, zero=True),
        deviation=fields.numbers("deviation", COLOURS),
        patch=fields.integer("patch"),
        patch_embedding=_read_projection(fields.object("patch_embedding")),
        position_side=fields.integer("position_side"),
        class_token=fields.flag("class_token"),
        hidden=fields.integer("hidden"),
        heads=fields.integer("heads"),
        width=fields.integer("width"),
        rms_norm=norm.choice("kind", ["rms", "layer"]) == "rms",
        norm_epsilon=norm.number("epsilon"),
        qk_norm=fields.flag("qk_norm"),
        layer_scale=fields.flag("layer_scale"),
        tanh_gelu=fields.choice("activation", ["gelu", "gelu_tanh"]) == "gelu_tanh",
        rope_theta=fields.number("rope_theta", zero=True),
        layers=tuple(
            VisionLayer(*(_read_projection(layer.object(key)) for key in VisionLayer.MATRICES))
            for layer in fields.objects("layers")
        ),
        projector=_read_projector(fields.object("projector")),
        by_columns=fields.flag("by_columns"),
        rope_sections=(sections.integer("rows", least=0), sections.integer("columns", least=0)),
    )


def _images_json(images: ImageSettings) -> dict[str, Any]:
    return {
        "kind": images.family,
        "token_side": images.token_side,
        "tile": images.tile,
        "least": images.least,
        "most": images.most,
        "thumbnail": images.thumbnail,
        "resample": images.resample,
    }


def _read_images(fields: Fields) -> ImageSettings:
    family, most = fields.choice("kind", list(MARKS)), fields.integer("most")
    return ImageSettings(
        family=family,
        token_side=fields.integer("token_side"),
        tile=fields.integer("tile", least=0, most=0) if family == "qwen" else fields.integer("tile"),
        least=fields.integer("least", most=most),
        most=most,
        thumbnail=fields.flag("thumbnail"),
        resample=fields.integer("resample", least=0, most=LAST_FILTER),
    )


def _projector_json(projector: Projector) -> dict[str, Any]:
    return {
        "norm_merged": projector.norm_merged,
        "epsilon": projector.norm_epsilon,
        "width": projector.width,
        "down": _projection_json(projector.down),
    } | ({"up": _projection_json(projector.up)} if projector.width else {})


def _read_projector(fields: Fields) -> Projector:
    width, down = fields.integer("width", least=0), _read_projection(fields.object("down"))
    up = _read_projection(fields.object("up")) if width else down
    return Projector(fields.flag("norm_merged"), fields.number("epsilon"), width, up, down)


def _projection_json(projection: Projection) -> dict[str, Any]:
    optional = {
        "group": projection.group,
        "zeros": projection.zeros,
        "bias": projection.bias,
        "column_order": projection.column_order,
    }
    kind = "fp8" if projection.fp8 else f"int{projection.bits}" if projection.bits else "dense"
    return {"kind": kind, "dtype": projection.dtype} | {key: value for key, value in optional.items() if value}


def _read_projection(fields: Fields) -> Projection:
    kind = fields.choice("kind", list(_MATRIX_BITS))
    bits = _MATRIX_BITS[kind]
    if bits and fields.integer("group") not in GROUPS:
        raise fields.unsupported("group", "32, 64 and 128")
    return Projection(
        dtype=fields.choice("dtype", FLOATS),
        bits=bits,
        group=fields.integer("group") if bits else 0,
        zeros=bool(bits) and fields.flag("zeros", False),
        bias=fields.flag("bias", False),
        column_order=fields.text("column_order", ""),
        fp8=kind == "fp8",
    )
