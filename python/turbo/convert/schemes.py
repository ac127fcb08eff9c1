"""What a checkpoint's config says about its quantisation. The tensors have the last word on each matrix."""

import re
from dataclasses import dataclass, replace

from turbo.convert.fields import Fields
from turbo.convert.spec import GROUPS, Projection, Slot

METHODS = ("awq", "gptq", "compressed-tensors")

# Where tools put the settings before config.json had a place for them, and the method that each file stands for.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


@dataclass(frozen=True)
class Scheme:
    method: str
    group: int  # 0 for a whole row
    symmetric: bool
    dense: tuple[str, ...]  # patterns that are found in the names of modules that stay dense
    head: bool = False  # the head is quantised too
    zero_offset: int = 0  # GPTQ's first format stores each zero less one

    def estimate(self, slot: Slot, module: str) -> Projection:
        """How a matrix is likely to be stored."""
        group = engine_group(self.group or slot.columns, slot.columns)
        dense = slot.name == "embedding" or (slot.name == "head" and not self.head)
        if dense or group is None or any(re.search(pattern, module) for pattern in self.dense):
            return slot.projection
        return replace(slot.projection, bits=4, group=group, zeros=not self.symmetric)


def engine_group(stored_group: int, columns: int) -> int | None:
    """The largest group that the kernels take, and that no stored group ends within."""
    return next((group for group in GROUPS if stored_group % group == 0 and columns % group == 0), None)


def read_scheme(settings: Fields, default_method: str | None = None) -> Scheme:
    if "quant_method" not in settings and (
        settings.flag("load_in_4bit", False) or settings.flag("load_in_8bit", False)
    ):
        raise settings.error("quant_method", "is bitsandbytes, which is not supported")
    method = settings.choice("quant_method", METHODS, default_method)
    return {"awq": _read_awq, "gptq": _read_gptq, "compressed-tensors": _read_compressed_tensors}[method](settings)


def _read_awq(settings: Fields) -> Scheme:
    _require_four_bits(settings, "w_bit" if "w_bit" in settings else "bits")
    for key in ("version", "format"):
        settings.choice(key, ["gemm"], "gemm")
    if settings.text("backend", "") == "llm-awq":
        raise settings.unsupported("backend", "AutoAWQ's layout")
    group = _read_group(settings, "q_group_size" if "q_group_size" in settings else "group_size")
    dense = tuple(re.escape(name) for name in settings.texts("modules_to_not_convert"))
    return Scheme("awq", group, not settings.flag("zero_point", True), dense)


def _read_gptq(settings: Fields) -> Scheme:
    _require_four_bits(settings, "bits")
    if settings.flag("is_marlin_format", False):
        raise settings.unsupported("is_marlin_format", "GPTQ's own layout")
    layout = settings.choice(
        "checkpoint_format" if "checkpoint_format" in settings else "format", _GPTQ_FORMATS, "gptq"
    )
    dense = [re.escape(name) for name in settings.texts("modules_to_not_convert")]
    overrides = settings.object("dynamic")
    for pattern in overrides.values:
        if pattern.startswith("-:"):
            dense.append(_pattern(settings, "dynamic", pattern[2:]))
        else:
            _require_four_bits(overrides.object(pattern), "bits")
    return Scheme(
        "gptq",
        _read_group(settings, "group_size"),
        settings.flag("sym", True),
        tuple(dense),
        head=settings.flag("lm_head", False),
        zero_offset=1 if layout == "gptq" else 0,
    )


_GPTQ_FORMATS = ("gptq", "gptq_v2")


def _read_compressed_tensors(settings: Fields) -> Scheme:
    if settings.text("format", "") != "mixed-precision":
        settings.choice("format", ["pack-quantized"])
    for key in ("kv_cache_scheme", "transform_config"):
        if settings.values.get(key):
            raise settings.unsupported(key, "quantised weights alone")
    settings.object("sparsity_config").choice("format", ["dense"], "dense")
    dense = tuple(
        _pattern(settings, "ignore", name[3:]) if name.startswith("re:") else f"^{re.escape(name)}$"
        for name in settings.texts("ignore")
    )
    schemes = []
    groups = settings.object("config_groups")
    for members in map(groups.object, groups.values):
        members.choice("format", ["pack-quantized"], "pack-quantized")
        for key in ("input_activations", "output_activations"):
            if key in members:
                raise members.unsupported(key, "quantised weights alone")
        weights = members.object("weights")
        weights.choice("type", ["int"], "int")
        _require_four_bits(weights, "num_bits")
        grouped = weights.choice("strategy", ["group", "channel"], "group") == "group"
        group = _read_group(weights, "group_size") if grouped else 0
        schemes.append(Scheme("compressed-tensors", group, weights.flag("symmetric", True), dense, head=True))
    if not schemes:
        raise settings.error("config_groups", "is missing")
    return schemes[0]


def _require_four_bits(settings: Fields, key: str) -> None:
    if settings.number(key, 4) != 4:
        raise settings.unsupported(key, "4-bit AWQ, GPTQ and compressed-tensors")


def _read_group(settings: Fields, key: str) -> int:
    group = max(settings.integer(key, 128, least=-1), 0)
    if group % min(GROUPS):
        raise settings.unsupported(key, "multiples of 32, and -1")
    return group


def _pattern(settings: Fields, key: str, expression: str) -> str:
    """A regular expression that the tools match at the start of a name."""
    try:
        return re.compile(f"^(?:{expression})").pattern
    except re.error as cause:
        raise settings.error(key, f"holds the invalid pattern {expression!r}: {cause}") from None
