"""AWQ quantisation through auto-round, which scales each weight by how large its inputs are on a calibration text."""

import importlib.util
from pathlib import Path

from turbo.convert.model import Model
from turbo.convert.projection import GROUPS
from turbo.convert.spec import DeltaNet, ModelSpec
from turbo.errors import Error, ModelError
from turbo.files import read_text

DEFAULT_TEXT = Path(__file__).with_name("calibration.txt")

_SAMPLE_TOKENS = 512
_LEAST_TOKENS = 32
_MOST_SAMPLES = 128


def choose_group(spec: ModelSpec, asked: int | None) -> int:
    """Left out, it is the largest that divides every matrix of the layers."""
    widths = sorted({slot.columns for slot in spec.slots()})
    fitting = [group for group in GROUPS if all(width % group == 0 for width in widths)]
    if not fitting:
        raise ModelError(f"no group size divides the model's matrices of {widths} columns: use --quantize int4")
    if asked is not None and asked not in fitting:
        raise ModelError(
            f"--group-size {asked} does not divide the model's matrices of {widths} columns: use {fitting[0]}"
        )
    return asked or fitting[0]


def calibrate(model: Model, text: str, group: int | None, scratch: Path) -> Path:
    """Writes an AWQ checkpoint in Hugging Face's layout under `scratch`, and returns its folder."""
    if model.quantized or model.converted:
        state = "quantised" if model.quantized else "converted"
        raise ModelError(f"{model.folder} is already {state}, and AWQ needs the original dense checkpoint")
    spec = model.estimated_spec()
    if any(isinstance(layer.mixer, DeltaNet) for layer in spec.layers):
        raise ModelError(f"{model.folder} has DeltaNet layers, which turbo cannot calibrate: use --quantize int4")
    if model.images:
        raise ModelError(f"{model.folder} has a vision tower, which turbo cannot calibrate: use --quantize int4")
    group = choose_group(spec, group)
    if importlib.util.find_spec("auto_round") is None:
        raise Error("--quantize awq needs auto-round: install turbo's `awq` extra, or `pip install auto-round`")

    import torch
    from auto_round import AutoRound
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    source = scratch / "dense"
    _mirror(model, source)
    try:
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as cause:
        raise ModelError(
            f"AWQ runs the model in transformers, which cannot load {model.folder} as it is: "
            f"use --quantize int4 ({str(cause).splitlines()[0]})"
        ) from None
    samples = _samples(tokenizer(text, verbose=False)["input_ids"], min(_SAMPLE_TOKENS, model.context))
    with model.weights():
        _mirror(model, source)  # they are downloaded now, and their headers are good

    try:
        quantizer = AutoRound(
            AutoModelForCausalLM.from_pretrained(source, config=config, dtype="auto", trust_remote_code=False),
            tokenizer=tokenizer,
            scheme="W4A16",
            sym=False,
            group_size=group,
            alg_configs="awq",
            dataset=[torch.tensor([sample]) for sample in samples],
            nsamples=len(samples),
            seqlen=len(samples[0]),
            batch_size=1,
            device_map="cpu",
            enable_torch_compile=False,
            trust_remote_code=False,
        )
        quantizer.quantize_and_save(str(scratch / "awq"), format="auto_awq")
    except (RuntimeError, ValueError) as cause:
        raise ModelError(f"auto-round could not quantise {model.folder}: {cause}") from cause
    return next(scratch.glob("awq/**/config.json")).parent  # auto-round makes a folder of its own naming


def _mirror(model: Model, mirror: Path) -> None:
    """Links to the model's files, with its JSON rewritten as plain UTF-8: transformers reads no other."""
    mirror.mkdir(parents=True, exist_ok=True)
    for path in model.folder.iterdir():
        target = mirror / path.name
        if target.is_symlink() or target.exists():
            continue
        if path.suffix == ".json" and (path.name in model.companions or path.name.endswith(".index.json")):
            target.write_text(read_text(path), encoding="utf-8")
        else:
            target.symlink_to(path)


def _samples(ids: list[int], length: int) -> list[list[int]]:
    """Runs of equal length, spread evenly over the text."""
    if len(ids) < _LEAST_TOKENS:
        raise Error(f"the calibration text has {len(ids)} tokens, and needs at least {_LEAST_TOKENS}")
    length = min(length, len(ids))
    count = min(-(-len(ids) // length), _MOST_SAMPLES)
    starts = (index * (len(ids) - length) // max(count - 1, 1) for index in range(count))
    return [ids[start : start + length] for start in starts]
