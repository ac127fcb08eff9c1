"""A folder in the engine format, and its turbo.json. docs/format.md is the contract: every release reads version 1."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from turbo.convert.fields import Fields
from turbo.convert.manifest import read_spec, spec_json
from turbo.convert.projection import FLOATS
from turbo.convert.schemes import FORMATS
from turbo.convert.sources import Source
from turbo.convert.spec import ModelSpec
from turbo.convert.tensors import Checkpoint, Tensor, Weights
from turbo.convert.workers import Array, Workers
from turbo.errors import ModelError

MANIFEST = "turbo.json"
WEIGHTS = "weights.safetensors"  # not model.safetensors, which transformers would load as a model without weights
FORMAT_VERSION = 1

# The optional parts have files of their own, in folders: a release from before them reads only the text model.
_PART_FILES = {part: f"{part}/{WEIGHTS}" for part in ("vision", "mtp")}


def file_of(tensor: str) -> str:
    return _PART_FILES.get(tensor.partition(".")[0], WEIGHTS)


@dataclass(frozen=True)
class ConvertedModel:
    spec: ModelSpec
    format: str  # of the checkpoint that it was made from
    files: list[str]  # all that the converter wrote beside turbo.json

    @classmethod
    def read(cls, manifest: Fields) -> "ConvertedModel":
        version = manifest.integer("format_version")
        if version > FORMAT_VERSION:
            raise ModelError(
                f"{manifest.file} has format version {version}, but this release reads up to {FORMAT_VERSION}: "
                "upgrade turbo, or convert the model again"
            )
        spec = read_spec(manifest.object("model"))
        return cls(spec, manifest.choice("source_format", FORMATS), manifest.texts("files"))

    def manifest(self) -> dict[str, Any]:
        model = spec_json(self.spec)
        return {"format_version": FORMAT_VERSION, "source_format": self.format, "files": self.files, "model": model}

    def keeping(self, *, vision: bool, mtp: bool) -> "ConvertedModel":
        spec = self.spec
        return replace(self, spec=replace(spec, vision=spec.vision if vision else None, mtp=spec.mtp if mtp else None))

    def estimated_spec(self) -> ModelSpec:
        return self.spec

    def weight_files(self, source: Source) -> list[str]:
        text = [name for name in self.files if name.endswith(".safetensors") and "/" not in name]
        return text + [file for part, file in _PART_FILES.items() if getattr(self.spec, part)]

    def weights(self, checkpoint: Checkpoint, workers: Workers) -> Weights:
        tensors: dict[str, Tensor] = {}

        def expect(name: str, shape: tuple[int, ...], *dtypes: str) -> None:
            tensors[name] = checkpoint.expect(name, shape, dtypes)

        for slot in self.spec.slots():
            stored = slot.projection
            if stored.bits and slot.columns % stored.group:
                raise checkpoint.error(slot.name, f"groups of {stored.group} do not divide its {slot.columns} columns")
            for part, (shape, dtype) in slot.parts().items():
                expect(f"{slot.name}.{part}", shape, dtype)
            if stored.fp8:
                tensors[f"{slot.name}.weight"] = checkpoint.fp8_codes(f"{slot.name}.weight")
            if stored.zeros:
                name = f"{slot.name}.zeros"
                tensors[name] = _within_bits(checkpoint, name, stored.bits)
            if stored.bias:
                expect(f"{slot.name}.bias", (slot.rows,), *FLOATS)
            if stored.column_order:
                expect(stored.column_order, (slot.columns,), "int32")
                if (np.sort(tensors[stored.column_order].read()) != np.arange(slot.columns)).any():
                    raise checkpoint.error(stored.column_order, "it does not name each column once")
        for name, table_shape in self.spec.tables():
            expect(name, table_shape, *FLOATS)
        checkpoint.refuse_unused(MANIFEST)
        return Weights(self.spec, tensors)


def _within_bits(checkpoint: Checkpoint, name: str, bits: int) -> Tensor:
    def check(zeros: Array) -> Array:
        if int(zeros.max()) >> bits:
            raise checkpoint.error(name, f"it holds {zeros.max()}, which is beyond {bits} bits")
        return zeros

    return checkpoint[name].then(check, checkpoint[name].shape)
