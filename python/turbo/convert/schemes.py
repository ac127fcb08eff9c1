"""What a checkpoint's config says about its quantisation. The tensors have the last word on each matrix."""

import re
from dataclasses import dataclass, replace

from turbo.convert.fields import Fields
from turbo.convert.projection import GROUPS, Projection, Slot

FORMATS = ("hf", "awq", "gptq", "compressed-tensors", "fp8")  # a dense checkpoint's, and each Scheme.method

# Where tools put the settings before config.json had a place for them, and the method that each file stands for.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


@dataclass(frozen=True)
class Scheme:
    method: str
    group: int  # 0 for a whole row
    symmetric: bool
    dense: tuple[re.Pattern[str], ...]  # found in the names of modules that stay dense
    head: bool = False  # the head is quantised too
    zero_offset: int = 0  # GPTQ's first format stores each zero less one
    bits: int = 4
    fp8: bool = False
    block_rows: int = 1  # the rows that share a scale; 0 for all

    def estimate(self, slot: Slot, *modules: str) -> Projection:
        """How a matrix is likely to be stored, given the names that its module may go by."""
        group = engine_group(self.group or slot.columns, slot.columns)
        dense = slot.name == "embedding" or (slot.name == "head" and not self.head)
        if dense or group is None or any(pattern.search(module) for pattern in self.dense for module in modules):
            return slot.projection
        return replace(slot.projection, bits=self.bits, group=group, zeros=not self.symmetric, fp8=self.fp8)


def engine_group(stored_group: int, columns: int) -> int | None:
    """The largest group that the kernels take, and that no stored group ends within."""
    return next((group for group in GROUPS if stored_group % group == 0 and columns % group == 0), None)


def read_scheme(settings: Fields, default_method: str | None = None) -> Scheme:
    if "quant_method" not in settings:
        if settings.flag("load_in_4bit", False) or settings.flag("load_in_8bit", False):
            raise settings.error("quant_method", "is bitsandbytes, which is not supported")
        if "quant_algo" in settings:
            raise settings.error("quant_algo", "marks ModelOpt's quantisation, which is not supported")
    readers = {
        "awq": _read_awq,
        "gptq": _read_gptq,
        "compressed-tensors": _read_compressed_tensors,
        "fp8": _read_fp8,
        "fbgemm_fp8": _read_fp8,
    }
    return readers[settings.choice("quant_method", list(readers), default_method)](settings)


def _read_awq(settings: Fields) -> Scheme:
    _read_bits(settings, "w_bit" if "w_bit" in settings else "bits", (4,), "4-bit AWQ")
    for key in ("version", "format"):
        settings.choice(key, ["gemm"], "gemm")
    if settings.text("backend", "") == "llm-awq":
        raise settings.unsupported("backend", "AutoAWQ's layout")
    group = _read_group(settings, "q_group_size" if "q_group_size" in settings else "group_size")
    dense = _any_of(settings.texts("modules_to_not_convert"))
    return Scheme("awq", group, not settings.flag("zero_point", True), dense)


def _read_gptq(settings: Fields) -> Scheme:
    bits = _read_bits(settings, "bits")
    if settings.flag("is_marlin_format", False):
        raise settings.unsupported("is_marlin_format", "GPTQ's own layout")
    layout = settings.choice(
        "checkpoint_format" if "checkpoint_format" in settings else "format", _GPTQ_FORMATS, "gptq"
    )
    dense = list(_any_of(settings.texts("modules_to_not_convert")))
    overrides = settings.object("dynamic")
    for pattern in overrides.values:
        if pattern.startswith("-:"):
            dense.append(_pattern(settings, "dynamic", pattern[2:]))
        else:
            _read_bits(overrides.object(pattern), "bits")
    return Scheme(
        "gptq",
        _read_group(settings, "group_size"),
        settings.flag("sym", True),
        tuple(dense),
        head=settings.flag("lm_head", False),
        zero_offset=1 if layout == "gptq" else 0,
        bits=bits,
    )


_GPTQ_FORMATS = ("gptq", "gptq_v2")


def _read_fp8(settings: Fields) -> Scheme:
    settings.choice("fmt", ["e4m3"], "e4m3")
    settings.choice("scale_fmt", ["float", "ue8m0"], "float")
    settings.choice("expert_dtype", ["fp8"], "fp8")
    rows, columns = _read_block(settings, "weight_block_size") if "weight_block_size" in settings else (1, 0)
    # Whole parts of a name: these lists hold a router, mlp.gate, and do not mean mlp.gate_proj.
    names = settings.texts("modules_to_not_convert") + settings.texts("ignored_layers")
    dense = _any_of([name.strip(".") for name in names], r"(^|\.)", r"(\.|$)")
    return Scheme("fp8", columns, True, dense, bits=8, fp8=True, block_rows=rows)


_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


def _read_compressed_tensors(settings: Fields) -> Scheme:
    layout = settings.choice("format", [*_COMPRESSED_FORMATS, "mixed-precision"])
    if settings.values.get("transform_config"):
        raise settings.unsupported("transform_config", "weights that have not been rotated")
    settings.object("sparsity_config").choice("format", ["dense"], "dense")
    ignored = settings.texts("ignore")
    dense = _any_of([name for name in ignored if not name.startswith("re:")], "^", "$")
    dense += tuple(_pattern(settings, "ignore", name[3:]) for name in ignored if name.startswith("re:"))
    groups = settings.object("config_groups")
    default = "pack-quantized" if layout == "mixed-precision" else layout
    schemes = [_read_config_group(members, default, dense) for members in map(groups.object, groups.values)]
    if not schemes:
        raise settings.error("config_groups", "is missing")
    return min(schemes, key=lambda scheme: scheme.bits)  # an estimate that is too large could refuse a model that fits


def _read_config_group(members: Fields, default_layout: str, dense: tuple[re.Pattern[str], ...]) -> Scheme:
    layout = members.choice("format", _COMPRESSED_FORMATS, default_layout)
    weights = members.object("weights")
    packed = layout == "pack-quantized"
    fp8 = weights.choice("type", ["int"] if packed else ["int", "float"], "int") == "float"
    bits = _read_bits(weights, "num_bits") if packed else _read_bits(weights, "num_bits", (8,), f"8 bits in {layout}")
    for key in ("input_activations", "output_activations"):
        if key in members and bits != 8:
            raise members.unsupported(key, "4-bit weights with 16-bit activations")
    symmetric = weights.flag("symmetric", True)
    if fp8 and not symmetric:
        raise weights.unsupported("symmetric", "FP8 without zero points")
    strategies = ["group", "channel"] if packed else ["group", "channel", "tensor", "block"]
    strategy = weights.choice("strategy", strategies, "group")
    rows, columns = 0 if strategy == "tensor" else 1, 0
    if strategy == "group":
        columns = _read_group(weights, "group_size")
    elif strategy == "block":
        rows, columns = _read_block(weights, "block_structure")
    return Scheme("compressed-tensors", columns, symmetric, dense, head=True, bits=bits, fp8=fp8, block_rows=rows)


def _read_bits(settings: Fields, key: str, taken: tuple[int, ...] = (4, 8), in_words: str = "4 and 8 bits") -> int:
    bits = settings.number(key, taken[0])
    if bits not in taken:
        raise settings.unsupported(key, in_words)
    return int(bits)


def _read_block(settings: Fields, key: str) -> tuple[int, int]:
    match settings.values.get(key):
        case [int(rows), int(columns)] if rows > 0 and columns > 0 and columns % min(GROUPS) == 0:
            return rows, columns
    raise settings.unsupported(key, "[rows, columns], with a multiple of 32 columns")


def _read_group(settings: Fields, key: str) -> int:
    group = max(settings.integer(key, 128, least=-1), 0)
    if group % min(GROUPS):
        raise settings.unsupported(key, "multiples of 32, and -1")
    return group


def _any_of(names: list[str], before: str = "", after: str = "") -> tuple[re.Pattern[str], ...]:
    """One pattern for all, since Qwen's releases list about a thousand names."""
    return (re.compile(f"{before}(?:{'|'.join(map(re.escape, names))}){after}"),) if names else ()


def _pattern(settings: Fields, key: str, expression: str) -> re.Pattern[str]:
    """A regular expression that the tools match at the start of a name."""
    try:
        return re.compile(f"^(?:{expression})")
    except re.error as cause:
        raise settings.error(key, f"holds the invalid pattern {expression!r}: {cause}") from None
