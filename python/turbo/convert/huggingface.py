"""A checkpoint in Hugging Face's layout, seen as the engine format."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np

from turbo.convert.families import find_family
from turbo.convert.families.decoder import Family, Origin, Tower
from turbo.convert.fields import Fields
from turbo.convert.layouts import MatrixReader
from turbo.convert.padding import padded_spec, padded_weights
from turbo.convert.projection import FLOATS, Projection, Slot
from turbo.convert.quantize import drafting_spec, drafting_weights
from turbo.convert.schemes import SIDE_FILES, Scheme, read_scheme
from turbo.convert.sources import Source
from turbo.convert.spec import ModelSpec, Mtp
from turbo.convert.storage import shard_names
from turbo.convert.tensors import Checkpoint, Matrix, Tensor, Weights, renamed
from turbo.convert.vision import Vision
from turbo.convert.workers import Workers
from turbo.errors import ModelError

_log = logging.getLogger(__name__)

NESTED_CONFIGS = ("text_config", "llm_config")  # where config.json may keep the text model's fields

# Stored by some tools, but implied by the config.
_REDUNDANT = (".rotary_emb.inv_freq", ".rotary_emb.cos_cached", ".rotary_emb.sin_cached", ".weight_shape")
# For rounding activations and the cache to 8 bits. turbo keeps the first in 16, and scales the second by itself.
_ACTIVATION_SCALES = (
    *(".input_scale", ".input_scale_ub", ".input_zero_point", ".activation_scale", ".output_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale"),
)


@dataclass(frozen=True)
class HuggingFaceModel:
    family: Family
    dense_spec: ModelSpec  # without the tower
    origins: dict[str, Origin]
    tower: Tower | None
    scheme: Scheme | None

    @classmethod
    def read(cls, source: Source, config: Fields, *, vision: bool, mtp: bool) -> "HuggingFaceModel":
        family = find_family(config)
        spec, tower = family.describe(config), None
        spec = spec if mtp else replace(spec, mtp=None)
        if vision and family.tower and config.object("vision_config").values:
            try:
                tower = family.tower(config, _read_processor(source), spec)
            except ModelError as problem:
                _do_without_tower(family, problem)
        return cls(family, spec, family.origins(spec), tower, _find_scheme(source, config))

    @property
    def format(self) -> str:
        return self.scheme.method if self.scheme else "hf"

    def estimated_spec(self) -> ModelSpec:
        spec = padded_spec(replace(self.dense_spec, vision=self.tower.spec if self.tower else None))
        if self.scheme:
            slots = (slot for slot in spec.slots() if not slot.expert)  # the first expert speaks for all
            spec = spec.with_projections({slot.name: self._estimate(self.scheme, slot) for slot in slots})
        return drafting_spec(spec)

    def weight_files(self, source: Source) -> list[str]:
        name = _choose_weights(source.names)
        if name is None:
            raise source.missing("weights (model.safetensors, pytorch_model.bin, or an index of their shards)")
        return shard_names(source.fetch(name)) if name.endswith(".json") else [name]

    def weights(self, checkpoint: Checkpoint, workers: Workers) -> Weights:
        """A tower or a head of which the checkpoint has no tensor at all is left out."""
        family = self.family
        tower, rest = checkpoint.split(*family.tower_place)
        head, rest = rest.split(*family.mtp_place)
        text = self._read_text(MatrixReader(rest.nested(*family.nesting), self.scheme, workers))
        vision, tower_tensors = self._read_tower(MatrixReader(tower, self.scheme, workers))
        mtp, head_tensors = self._read_mtp(MatrixReader(head, self.scheme, workers))
        whole = Weights(replace(text.spec, vision=vision, mtp=mtp), text.tensors | tower_tensors | head_tensors)
        return drafting_weights(padded_weights(whole), workers)

    def _read_text(self, reader: MatrixReader) -> Weights:
        spec, origins = self._settle_tie(replace(self.dense_spec, mtp=None), reader)
        projections, tensors = _read_part(reader, spec.slots(), spec.tables(), origins)
        return Weights(spec.with_projections(projections), tensors)

    def _read_tower(self, reader: MatrixReader) -> tuple[Vision | None, dict[str, Tensor]]:
        if not self.tower:
            return None, {}
        if not reader.checkpoint:
            _log.warning("%s lacks the tensors of its vision tower, so it takes no images", reader.checkpoint.folder)
            return None, {}
        spec, origins, unused_layers = self.tower
        reader = replace(reader, checkpoint=reader.checkpoint.without(unused_layers))
        try:
            projections, tensors = _read_part(reader, spec.slots(self.dense_spec.hidden), spec.tables(), origins)
        except ModelError as problem:
            _do_without_tower(self.family, problem)
            return None, {}
        return spec.with_projections(projections), tensors

    def _read_mtp(self, reader: MatrixReader) -> tuple[Mtp | None, dict[str, Tensor]]:
        """No answer depends on this head, so a fault in it costs only the head."""
        spec, hidden, vocabulary = self.dense_spec.mtp, self.dense_spec.hidden, self.dense_spec.vocabulary
        if not spec or not reader.checkpoint:
            return None, {}
        try:
            projections, tensors = _read_part(reader, spec.slots(hidden, vocabulary), spec.tables(hidden), self.origins)
        except ModelError as problem:
            _log.warning("the multi-token-prediction head is left out: %s", problem)
            return None, {}
        return spec.with_projections(projections), tensors

    def _estimate(self, scheme: Scheme, slot: Slot) -> Projection:
        """A quantiser's list of dense modules may have either spelling, whichever the tensors have."""
        if slot.stays_dense:
            return slot.projection
        module = self.origins[slot.name].module
        return scheme.estimate(slot, module, renamed(module, *self.family.nesting))

    def _settle_tie(self, spec: ModelSpec, reader: MatrixReader) -> tuple[ModelSpec, dict[str, Origin]]:
        """A tied model may store its matrix under either name or both. Two that differ are both used."""
        checkpoint, head = reader.checkpoint, self.origins["head"]
        embedding_name, head_name = f"{self.origins['embedding'].module}.weight", f"{head.module}.weight"
        if spec.head is not None:
            return spec, self.origins
        if not reader.is_quantized(head.module):
            if head_name not in checkpoint:
                return spec, self.origins
            if embedding_name not in checkpoint:
                return spec, self.origins | {"embedding": head}
            shape = (spec.vocabulary, spec.hidden)
            if _equal(checkpoint.expect(embedding_name, shape, FLOATS), checkpoint.expect(head_name, shape, FLOATS)):
                return spec, self.origins
        return replace(spec, head=spec.embedding), self.origins


def _do_without_tower(family: Family, problem: ModelError) -> None:
    """A family that is also published for text alone is of use without its tower. Any other is refused."""
    if not family.text_only:
        raise ModelError(f"{problem}; language_model_only leaves the vision tower out") from None
    _log.warning("the vision tower is left out, so the model takes no images: %s", problem)


def _read_processor(source: Source) -> Fields:
    """transformers 5 keeps the image processor's settings within the whole processor's."""
    if "processor_config.json" in source.names:
        nested = Fields.read(source.fetch("processor_config.json")).object("image_processor")
        if nested.values:
            return nested
    name = "preprocessor_config.json"
    return Fields.read(source.fetch(name)) if name in source.names else Fields({}, source.folder / name)


def _find_scheme(source: Source, config: Fields) -> Scheme | None:
    for key in ("quantization_config", "compression_config"):
        for place in (config, *map(config.object, NESTED_CONFIGS)):
            if place.object(key).values:
                return read_scheme(place.object(key))
    if config.values.get("quantization"):
        raise config.error("quantization", "marks one of MLX's checkpoints, which are not supported")
    for name, method in SIDE_FILES.items():
        if name in source.names:
            return read_scheme(Fields.read(source.fetch(name)), method)
    if "hf_quant_config.json" in source.names:
        raise ModelError(f"{source.folder / 'hf_quant_config.json'}: ModelOpt's quantisation is not supported")
    return None


def _choose_weights(names: Collection[str]) -> str | None:
    """In the order that transformers prefers. Quantisers have named a lone file in many ways."""
    lone = [name for name in names if name.endswith(".safetensors") and "-of-" not in name]
    choices = ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"]
    return next((name for name in choices if name in names), lone[0] if len(lone) == 1 else None)


def _read_part(
    reader: MatrixReader,
    slots: Iterable[Slot],
    tables: Iterable[tuple[str, tuple[int, ...]]],
    origins: dict[str, Origin],
) -> tuple[dict[str, Projection], dict[str, Tensor]]:
    """How each matrix of a decoder, a tower or a head is stored, and the tensors. None may be left over."""
    checkpoint = reader.checkpoint
    tensors: dict[str, Tensor] = {}
    projections: dict[str, Projection] = {}
    orders: dict[tuple[str, bytes], str] = {}
    first_experts: dict[str, Projection] = {}
    for slot in slots:
        matrix, module = _read_slot(reader, slot, origins[slot.name]), origins[slot.name].module
        tensors |= {f"{slot.name}.{part}": tensor for part, tensor in matrix.parts.items()}
        projections[slot.name] = matrix.projection
        if matrix.column_order is not None:
            if slot.name in ("embedding", "mtp.input"):
                raise checkpoint.error(module, "an embedding in act-order is not supported")
            if slot.expert is not None:
                raise checkpoint.error(module, "experts in act-order are not supported")
            name = orders.setdefault((slot.input, matrix.column_order.tobytes()), f"{slot.name}.column_order")
            tensors[name] = Tensor.of(matrix.column_order)
            projections[slot.name] = replace(matrix.projection, column_order=name)
        if slot.expert is not None:
            alike = slot.name.rpartition(".")[0].replace("experts.up", "experts.gate")
            if first_experts.setdefault(alike, matrix.projection) != matrix.projection:
                problem = "it is not stored like the first expert of its layer: all need one type and one quantisation"
                raise checkpoint.error(module, problem)
    for name, shape in tables:
        tensors[name] = _read_table(checkpoint, origins[name.removesuffix(".weight")], shape)
    checkpoint.refuse_unused("config.json", _REDUNDANT + (_ACTIVATION_SCALES if reader.scheme else ()))
    return projections, tensors


def _read_slot(reader: MatrixReader, slot: Slot, origin: Origin) -> Matrix:
    if origin.convert:
        weight = _read_table(reader.checkpoint, origin, (slot.rows, slot.columns))
        return Matrix(Projection(weight.dtype), {"weight": weight})
    if origin.stack and origin.stack.name in reader.checkpoint:
        stack = reader.checkpoint.expect(origin.stack.name, origin.stack.shape, FLOATS)
        return Matrix(Projection(stack.dtype), {"weight": stack.rows(origin.stack_row, slot.rows)})
    matrix = reader.read(origin.module, origin.stored_rows or slot.rows, slot.columns, slot.projection.bias)
    if origin.rows is None:
        return matrix
    return replace(matrix, parts={name: part.take(origin.rows, 0) for name, part in matrix.parts.items()})


def _read_table(checkpoint: Checkpoint, origin: Origin, shape: tuple[int, ...]) -> Tensor:
    tensor = checkpoint.expect(f"{origin.module}.{origin.parameter}", origin.stored_shape or shape, FLOATS)
    if (convert := origin.convert) is None:
        return tensor
    inputs = [tensor, checkpoint.expect(*origin.other, FLOATS)] if origin.other else [tensor]
    return Tensor("float32", shape, lambda: convert(*(each.read().astype(np.float32) for each in inputs)))


def _equal(first: Tensor, second: Tensor) -> bool:
    if first.dtype != second.dtype:
        return False
    left, right = (tensor.read().reshape(-1).view(np.uint8) for tensor in (first, second))
    step = 1 << 20  # the comparison's result is as large as its inputs
    return all(np.array_equal(left[at : at + step], right[at : at + step]) for at in range(0, left.size, step))
