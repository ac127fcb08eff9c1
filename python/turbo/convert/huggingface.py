"""A checkpoint in Hugging Face's layout, seen as the engine format."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from turbo.convert.families import find_family
from turbo.convert.families.decoder import Family, Origin
from turbo.convert.fields import Fields
from turbo.convert.layouts import MatrixReader
from turbo.convert.padding import padded_spec, padded_weights
from turbo.convert.schemes import SIDE_FILES, Scheme, read_scheme
from turbo.convert.sources import Source
from turbo.convert.spec import FLOATS, ModelSpec, Projection, Slot
from turbo.convert.storage import shard_names
from turbo.convert.tensors import Checkpoint, Matrix, Tensor, Weights, renamed
from turbo.convert.workers import Workers
from turbo.errors import ModelError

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
    dense_spec: ModelSpec
    origins: dict[str, Origin]
    scheme: Scheme | None

    @classmethod
    def read(cls, source: Source, config: Fields) -> "HuggingFaceModel":
        family = find_family(config)
        spec = family.describe(config)
        return cls(family, spec, family.origins(spec), _find_scheme(source, config))

    @property
    def format(self) -> str:
        return self.scheme.method if self.scheme else "hf"

    def estimated_spec(self) -> ModelSpec:
        spec = padded_spec(self.dense_spec)
        if self.scheme is None:
            return spec
        slots = (slot for slot in spec.slots() if not slot.expert)  # the first expert speaks for all
        return spec.with_projections({slot.name: self.scheme.estimate(slot, *self._spellings(slot)) for slot in slots})

    def weight_files(self, source: Source) -> list[str]:
        name = _choose_weights(source.names)
        if name is None:
            raise source.missing("weights (model.safetensors, pytorch_model.bin, or an index of their shards)")
        return shard_names(source.fetch(name)) if name.endswith(".json") else [name]

    def weights(self, checkpoint: Checkpoint, workers: Workers) -> Weights:
        checkpoint = checkpoint.text_model(self.family.nested_prefix, self.family.left_out)
        reader = MatrixReader(checkpoint, self.scheme, workers)
        spec, origins = self._settle_tie(reader)
        tensors: dict[str, Tensor] = {}
        projections: dict[str, Projection] = {}
        orders: dict[tuple[str, bytes], str] = {}
        for slot in spec.slots():
            matrix = _read_slot(reader, slot, origins[slot.name])
            tensors |= {f"{slot.name}.{part}": tensor for part, tensor in matrix.parts.items()}
            projections[slot.name] = matrix.projection
            if matrix.column_order is not None:
                if slot.name == "embedding":
                    raise checkpoint.error(origins[slot.name].module, "an embedding in act-order is not supported")
                if slot.expert is not None:
                    raise checkpoint.error(origins[slot.name].module, "experts in act-order are not supported")
                name = orders.setdefault((slot.input, matrix.column_order.tobytes()), f"{slot.name}.column_order")
                tensors[name] = Tensor.of(matrix.column_order)
                projections[slot.name] = replace(matrix.projection, column_order=name)
        for name, shape in spec.tables():
            tensors[f"{name}.weight"] = _read_table(checkpoint, origins[name], shape)
        needless = _REDUNDANT + (_ACTIVATION_SCALES if self.scheme else ())
        if unused := [name for name in checkpoint.unused() if not name.endswith(needless)]:
            others = f", nor for {len(unused) - 1} more" if len(unused) > 1 else ""
            raise checkpoint.error(unused[0], f"the model in config.json has no place for this tensor{others}")
        spec = spec.with_projections(projections)
        if odd := next((slot for slot in spec.slots() if slot.projection != projections[slot.name]), None):
            problem = "it is not stored like the first expert of its layer: all need one type and one quantisation"
            raise checkpoint.error(origins[odd.name].module, problem)
        return padded_weights(Weights(spec, tensors))

    def _spellings(self, slot: Slot) -> tuple[str, str]:
        """A quantiser's list of dense modules may have either, whichever the tensors have."""
        module = self.origins[slot.name].module
        return module, renamed(module, "model.", self.family.nested_prefix)

    def _settle_tie(self, reader: MatrixReader) -> tuple[ModelSpec, dict[str, Origin]]:
        """A tied model may store its matrix under either name or both. Two that differ are both used."""
        spec, checkpoint, head = self.dense_spec, reader.checkpoint, self.origins["head"]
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


def _find_scheme(source: Source, config: Fields) -> Scheme | None:
    for key in ("quantization_config", "compression_config"):
        for place in (config, config.object("text_config")):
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


def _read_slot(reader: MatrixReader, slot: Slot, origin: Origin) -> Matrix:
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
    return tensor.then(lambda array: convert(array.astype(np.float32)), shape, "float32")


def _equal(first: Tensor, second: Tensor) -> bool:
    if first.dtype != second.dtype:
        return False
    left, right = (tensor.read().reshape(-1).view(np.uint8) for tensor in (first, second))
    step = 1 << 20  # the comparison's result is as large as its inputs
    return all(np.array_equal(left[at : at + step], right[at : at + step]) for at in range(0, left.size, step))
