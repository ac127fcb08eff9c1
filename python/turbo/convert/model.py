"""Opens a model, wherever it is and however it is stored."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from turbo.convert.converted import MANIFEST, ConvertedModel
from turbo.convert.families.internvl import INTERNVL
from turbo.convert.fields import Fields
from turbo.convert.huggingface import NESTED_CONFIGS, HuggingFaceModel
from turbo.convert.images import ImageSettings
from turbo.convert.quantize import MODES, quantized_spec, quantized_weights
from turbo.convert.sources import TEMPLATES, Source, find_source
from turbo.convert.spec import ModelSpec
from turbo.convert.storage import open_checkpoint
from turbo.convert.tensors import Weights
from turbo.convert.workers import Workers
from turbo.errors import ModelError

_log = logging.getLogger(__name__)

# The small files that go wherever the model goes.
_COMPANIONS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
_OLDER_TOKENIZERS = ("tokenizer.model", "vocab.json", "merges.txt")  # needed only without tokenizer.json


class Model:
    """A model whose small files have been read and found good. Its weights may not have been downloaded yet."""

    def __init__(
        self, source: Source, quantize: str | None, overrides: Mapping[str, Any], *, vision: bool, mtp: bool
    ) -> None:
        self._source, self._quantize = source, quantize
        if "config.json" not in source.names:
            raise source.missing("config.json")
        config = _overridden(Fields.read(source.fetch("config.json")), overrides)
        self._stored: ConvertedModel | HuggingFaceModel
        if MANIFEST in source.names:
            if overrides:
                raise ModelError(f"hf_overrides cannot change {source.folder}, which is converted: use its original")
            self._stored = ConvertedModel.read(Fields.read(source.fetch(MANIFEST))).keeping(vision=vision, mtp=mtp)
        else:
            self._stored = HuggingFaceModel.read(source, config, vision=vision, mtp=mtp)
        spec = self._stored.estimated_spec()

        self.folder: Path = source.folder
        self.format: str = self._stored.format
        self.converted: bool = isinstance(self._stored, ConvertedModel)
        self.quantized: bool = any(slot.projection.bits for slot in replace(spec, mtp=None).slots())
        self.context: int = spec.context
        self.images: ImageSettings | None = spec.vision.images if spec.vision else None
        self.optional_tower: bool = bool(self.images and self.images.family == "qwen")  # many use it for text alone
        if quantize and self.quantized:
            raise ModelError(f"{self.folder} is already quantised, and quantize={quantize} is for dense models")

        wanted = _COMPANIONS + (() if "tokenizer.json" in source.names else _OLDER_TOKENIZERS)
        self.companions: dict[str, Path] = {
            name: source.fetch(name)
            for name in sorted(source.names)
            if name in wanted or name.startswith(f"{TEMPLATES}/")
        }
        path = self.folder / "generation_config.json"
        generation = Fields.read(path) if path.name in self.companions else Fields({}, path)
        self.generation_defaults: dict[str, Any] = generation.values
        places = (config, *map(config.object, NESTED_CONFIGS), generation)
        ends = [end for place in places for end in place.token_ids("eos_token_id")]
        self.end_token_ids: list[int] = sorted({end for end in ends if 0 <= end < spec.vocabulary})
        # By their texts. InternVL's own code stops at this one, which not every release's files name.
        self.end_tokens: list[str] = ["<|im_end|>"] if config.text("model_type", "") == INTERNVL.model_type else []

    def estimated_spec(self) -> ModelSpec:
        """The spec as far as config.json shows it."""
        spec = self._stored.estimated_spec()
        return quantized_spec(spec, self._quantize) if self._quantize else spec

    def stored_spec(self) -> ModelSpec | None:
        """The spec as the tensors' headers show it, if their files are here and sound. No weights are downloaded."""
        try:
            if all(map(self._source.holds, self._stored.weight_files(self._source))):
                with self.weights() as weights:
                    return weights.spec
        except ModelError as problem:
            _log.info("the weights cannot be read: %s", problem)
        return None

    def smaller_specs(self, spec: ModelSpec) -> dict[str, ModelSpec]:
        """What each stronger value of `quantize` would make of this model, whose spec is now `spec`."""
        if self.quantized:
            return {}
        if not self._quantize:
            return {mode: quantized_spec(spec, mode) for mode in MODES}
        dense = self._stored.estimated_spec()
        return {mode: quantized_spec(dense, mode) for mode in MODES[MODES.index(self._quantize) + 1 :]}

    @contextmanager
    def weights(self) -> Iterator[Weights]:
        """Downloads the weights if need be, and checks every header. Nothing refers to the files afterwards."""
        names = self._stored.weight_files(self._source)
        for name in names:
            self._source.fetch(name)
        with ExitStack() as files, closing(Workers()) as workers:
            weights = self._stored.weights(open_checkpoint(self.folder, names, files, workers), workers)
            yield quantized_weights(weights, self._quantize, workers) if self._quantize else weights


def _overridden(config: Fields, changes: Mapping[str, Any]) -> Fields:
    """A nested text model gets the changes too, or one such as rope_scaling would be ignored."""
    inner = {key: changes[key] for key in changes if key not in NESTED_CONFIGS}
    config = config.overridden({key: inner for key in NESTED_CONFIGS if key in config})
    return config.overridden(changes)


def open_model(
    model: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    revision: str | None = None,
    download_dir: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,  # of config.json
    vision: bool = False,
    mtp: bool = False,
) -> Model:
    """`model` is a hub id, a Hugging Face folder or a converted folder. `quantize` is one of quantize.MODES.

    Its vision tower and its multi-token-prediction head, if it has them, are read only when they are asked for.
    """
    return Model(find_source(model, revision, download_dir), quantize, overrides or {}, vision=vision, mtp=mtp)
