"""Tiny random vision-language checkpoints in the real layouts, and transformers' answers for them.

    checkpoint = write_internvl(tmp_path)
    turbo.Engine(checkpoint.folder).infer([question(picture(90, 60))])  # should agree with checkpoint.logprobs(...)

Tiles are small, and writing needs no torch.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.checkpoints import (
    CHAT_TEMPLATE,
    Checkpoint,
    edit_tensors,
    write_checkpoint,
    write_json,
    write_tokenizer,
)
from support.engines import log_softmax
from support.hybrids import write_hybrid

QUESTION = "What is this?"

_QWEN_TEMPLATE = CHAT_TEMPLATE.replace(
    "{{ message.content }}",
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}{% endif %}",
)
_SMOLVLM_TEMPLATE = _QWEN_TEMPLATE.replace("<|vision_start|><|image_pad|><|vision_end|>", "<image>")


def picture(width, height, seed=0):
    """Smooth colours with some noise, so that both a patch's place and its pixels matter."""
    rng = np.random.default_rng([seed, width, height])
    smooth = Image.fromarray(rng.integers(256, size=(4, 5, 3), dtype=np.uint8)).resize((width, height))
    return Image.fromarray(np.clip(np.asarray(smooth) + rng.integers(-40, 40, (height, width, 3)), 0, 255).astype("u1"))


def question(*pictures, text=QUESTION):
    parts = [{"type": "image_url", "image_url": {"url": each}} for each in pictures]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


@dataclass
class VisionCheckpoint:
    folder: Path
    config: dict
    text: Checkpoint
    tower: dict  # float32, under the stored names

    def logprobs(self, pictures, reply):
        """For `question(*pictures)`: the prompt's length, and the logprobs from which each of `reply` was chosen."""
        torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(self.folder / "tokenizer.json"))
        marks, inputs = self.prepare(transformers, pictures)
        prompt = tokenizer.encode(f"<|im_start|>user\n{marks}{QUESTION}<|im_end|>\n<|im_start|>assistant\n")
        model, ids = self.oracle(), torch.tensor([[*prompt, *reply[:-1]]])
        if "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = (ids == model.config.image_token_id).int()
        return len(prompt), log_softmax(model(input_ids=ids, **inputs).logits[0, len(prompt) - 1 :].numpy())

    def oracle(self):
        """The same model in transformers, in float32."""
        torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
        text = self.text.oracle()
        config, decoder, tower = self.in_transformers(transformers, text.config)
        model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").float()
        weights = {name.replace("model.", decoder, 1): value for name, value in text.state_dict().items()}
        model.load_state_dict(weights | {name: torch.from_numpy(value.copy()) for name, value in tower.items()})
        return model.eval().requires_grad_(False)

    def token(self, text):
        added = json.loads((self.folder / "tokenizer.json").read_text())["added_tokens"]
        return next(token["id"] for token in added if token["content"] == text)


class _Weights(dict):
    """Sized so that every one of them moves the logits."""

    def __init__(self):
        self._rng = np.random.default_rng(7)

    def table(self, name, *shape, deviation=0.5, mean=0):
        self[name] = mean + deviation * self._rng.standard_normal(shape)

    def linear(self, module, rows, *columns, bias=True, gain=1):
        self.table(f"{module}.weight", rows, *columns, deviation=gain / np.prod(columns) ** 0.5)
        if bias:
            self.table(f"{module}.bias", rows, deviation=0.3 * gain)

    def norm(self, module, size, bias=True):
        self.table(f"{module}.weight", size, deviation=0.2, mean=1)
        if bias:
            self.table(f"{module}.bias", size, deviation=0.3)

    def feed_forward(self, up, down, vit):
        self.linear(up, vit["intermediate_size"], vit["hidden_size"])
        self.linear(down, vit["hidden_size"], vit["intermediate_size"])


def _save(text, config, tower, rename):
    """Puts the tower beside a text model that is already written. Returns the values that the file stands for."""
    tower = {name: value.astype(text.config["torch_dtype"]) for name, value in tower.items()}

    def edit(tensors):
        kept = {rename(name): tensors.pop(name) for name in list(tensors)}
        tensors |= {name: value for name, value in kept.items() if name} | tower

    edit_tensors(text.folder / "model.safetensors", edit)
    write_json(text.folder / "config.json", config)
    return {name: value.astype(np.float32) for name, value in tower.items()}


INTERN_VIT = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 192, "num_hidden_layers": 2}
INTERN_VIT |= {
    "image_size": 56,
    "patch_size": 14,
    "norm_type": "layer_norm",
    "qk_normalization": False,
    "qkv_bias": True,
}
INTERN_VIT_6B = {"hidden_size": 384, "num_attention_heads": 3, "norm_type": "rms_norm"}
INTERN_VIT_6B |= {"qk_normalization": True, "qkv_bias": False}


def write_internvl(folder, decoder="internlm2", *, dtype="float16", vit=None, outer=None, **options):
    """`vit` and `outer` override the tower's fields and the whole model's. `options` are write_checkpoint's."""
    text, vit = write_checkpoint(folder, decoder, dtype=dtype, **options), INTERN_VIT | (vit or {})
    config = {
        "architectures": ["InternVLChatModel"],
        "model_type": "internvl_chat",
        "llm_config": text.config,
        "vision_config": vit,
        "downsample_ratio": 0.5,
        "dynamic_image_size": True,
        "force_image_size": vit["image_size"],
        "min_dynamic_patch": 1,
        "max_dynamic_patch": 6,
        "use_thumbnail": True,
        "ps_version": "v2",
        "select_layer": -1,
    } | (outer or {})

    weights, hidden, patch, out = _Weights(), vit["hidden_size"], vit["patch_size"], text.config["hidden_size"]
    weights.linear("vision_model.embeddings.patch_embedding", hidden, 3, patch, patch)
    weights.table("vision_model.embeddings.class_embedding", 1, 1, hidden)
    weights.table("vision_model.embeddings.position_embedding", 1, 1 + (vit["image_size"] // patch) ** 2, hidden)
    for index in range(vit["num_hidden_layers"]):
        layer = f"vision_model.encoder.layers.{index}"
        for number in (1, 2):
            weights.norm(f"{layer}.norm{number}", hidden, bias=vit["norm_type"] == "layer_norm")
            weights.table(f"{layer}.ls{number}", hidden, deviation=0.3, mean=1)
        weights.linear(f"{layer}.attn.qkv", 3 * hidden, hidden, bias=vit["qkv_bias"])
        for part in "qk" if vit["qk_normalization"] else "":
            weights.norm(f"{layer}.attn.{part}_norm", hidden, bias=False)
        weights.linear(f"{layer}.attn.proj", hidden, hidden)
        weights.feed_forward(f"{layer}.mlp.fc1", f"{layer}.mlp.fc2", vit)
    merged = round(hidden / config["downsample_ratio"] ** 2)
    weights.norm("mlp1.0", merged)
    weights.linear("mlp1.1", out, merged)
    weights.linear("mlp1.3", out, out)

    write_tokenizer(text.folder, ["<img>", "</img>", "<IMG_CONTEXT>"])
    return _InternVL(text.folder, config, text, _save(text, config, weights, lambda name: f"language_model.{name}"))


_INTERNVL_NAMES = {
    r"^vision_model\.": "model.vision_tower.",
    r"class_embedding": "cls_token",
    r"position_embedding": "position_embeddings",
    r"patch_embedding": "patch_embeddings.projection",
    r"\.layers\.": ".layer.",
    r"\.attn\.proj": ".attention.projection_layer",
    r"\.attn\.": ".attention.",
    r"\.norm1": ".layernorm_before",
    r"\.norm2": ".layernorm_after",
    r"\.ls": ".lambda_",
    r"^mlp1\.0": "model.multi_modal_projector.layer_norm",
    r"^mlp1\.1": "model.multi_modal_projector.linear_1",
    r"^mlp1\.3": "model.multi_modal_projector.linear_2",
}


class _InternVL(VisionCheckpoint):
    """transformers has the same model under other names, and the same tiling as GOT-OCR2's."""

    def in_transformers(self, transformers, text):
        vit, tower = self.config["vision_config"], {}
        for name, value in self.tower.items():
            for old, new in _INTERNVL_NAMES.items():
                name = re.sub(old, new, name)
            parts = zip("qkv", np.split(value, 3), strict=True) if ".qkv." in name else [("", value)]
            tower |= {name.replace("qkv", f"{part}_proj"): rows for part, rows in parts}
        config = transformers.InternVLConfig(
            text_config=text,
            vision_config=vit | {"attention_bias": vit["qkv_bias"], "use_qk_norm": vit["qk_normalization"]},
            image_token_id=self.token("<IMG_CONTEXT>"),
            downsample_ratio=self.config["downsample_ratio"],
            vision_feature_layer=self.config["select_layer"],
            tie_word_embeddings=False,
        )
        return config, "model.language_model.", tower

    def oracle(self):
        model = super().oracle()
        if self.config["ps_version"] == "v1":  # which transformers lacks: each tile's tokens are transposed
            shuffle = model.model.pixel_shuffle
            model.model.pixel_shuffle = lambda *args, **named: shuffle(*args, **named).transpose(1, 2)
        return model

    def prepare(self, transformers, pictures):
        config, side = self.config, self.config["force_image_size"]
        tiles = transformers.GotOcr2ImageProcessorPil(
            size={"height": side, "width": side},
            crop_to_patches=config["dynamic_image_size"],
            min_patches=config["min_dynamic_patch"],
            max_patches=config["max_dynamic_patch"],
            image_mean=[0.485, 0.456, 0.406],
            image_std=[0.229, 0.224, 0.225],
        )(list(pictures), return_tensors="pt")
        each = round(side / config["vision_config"]["patch_size"] * config["downsample_ratio"]) ** 2
        marks = "".join(f"<img>{'<IMG_CONTEXT>' * each * int(count)}</img>\n" for count in tiles["num_patches"])
        return marks, {"pixel_values": tiles["pixel_values"]}


QWEN_VIT = {"hidden_size": 144, "num_heads": 2, "intermediate_size": 100, "depth": 2, "num_position_embeddings": 25}
QWEN_VIT |= {"patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}


def write_qwen_vl(folder, *, write_text=write_hybrid, vit=None, root="model.", most_pixels=256**2, **options):
    """`vit` overrides the tower's fields, whose tensors lie under `root`. `options` are `write_text`'s."""
    text = write_text(Path(folder), **options)
    vit = QWEN_VIT | {"out_hidden_size": text.config["hidden_size"]} | (vit or {})
    config = json.loads((text.folder / "config.json").read_text()) | {"vision_config": vit}

    weights, hidden, patch, visual = _Weights(), vit["hidden_size"], vit["patch_size"], f"{root}visual"
    weights.linear(f"{visual}.patch_embed.proj", hidden, 3, vit["temporal_patch_size"], patch, patch)
    weights.table(f"{visual}.pos_embed.weight", vit["num_position_embeddings"], hidden)
    for layer in (f"{visual}.blocks.{index}" for index in range(vit["depth"])):
        weights.norm(f"{layer}.norm1", hidden)
        weights.linear(f"{layer}.attn.qkv", 3 * hidden, hidden)
        weights.linear(f"{layer}.attn.proj", hidden, hidden)
        weights.norm(f"{layer}.norm2", hidden)
        weights.feed_forward(f"{layer}.mlp.linear_fc1", f"{layer}.mlp.linear_fc2", vit)
    merged = hidden * vit["spatial_merge_size"] ** 2
    weights.norm(f"{visual}.merger.norm", hidden)
    weights.linear(f"{visual}.merger.linear_fc1", merged, merged)
    weights.linear(f"{visual}.merger.linear_fc2", vit["out_hidden_size"], merged)

    write_tokenizer(text.folder, ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"], _QWEN_TEMPLATE)
    processor = {"size": {"shortest_edge": 64**2, "longest_edge": most_pixels}}
    processor |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.4, 0.3], "patch_size": patch}
    processor |= {"merge_size": vit["spatial_merge_size"], "temporal_patch_size": vit["temporal_patch_size"]}
    write_json(text.folder / "preprocessor_config.json", processor)
    return _QwenVL(text.folder, config, text, _save(text, config, weights, lambda name: "visual" not in name and name))


class _QwenVL(VisionCheckpoint):
    def in_transformers(self, transformers, text):
        config = transformers.AutoConfig.for_model(
            self.config["model_type"],
            text_config=text.to_dict(),
            vision_config=self.config["vision_config"],
            image_token_id=self.token("<|image_pad|>"),
        )
        tower = {f"model.visual{name.partition('visual')[2]}": value for name, value in self.tower.items()}
        return config, "model.language_model.", tower

    def prepare(self, transformers, pictures):
        processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(self.folder)
        inputs = dict(processor(list(pictures), return_tensors="pt"))
        counts = inputs["image_grid_thw"].prod(1) // processor.merge_size**2
        return "".join(f"<|vision_start|>{'<|image_pad|>' * int(count)}<|vision_end|>" for count in counts), inputs


SIGLIP = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 192, "num_hidden_layers": 2}
SIGLIP |= {"image_size": 64, "patch_size": 8}


def write_smolvlm(folder, *, dtype="float16", vit=None, processor=None, **options):
    """`vit` and `processor` override the fields of the tower and of its preprocessor_config.json."""
    text, vit = write_checkpoint(folder, dtype=dtype, vocab_size=304, **options), SIGLIP | (vit or {})
    config = {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "model_type": "idefics3",
        "scale_factor": 4,
        "text_config": text.config | {"architectures": ["VLlama3ForCausalLM"]},
        "vision_config": vit,
    }

    weights, hidden, patch, siglip = _Weights(), vit["hidden_size"], vit["patch_size"], "model.vision_model"
    weights.linear(f"{siglip}.embeddings.patch_embedding", hidden, 3, patch, patch)
    weights.table(f"{siglip}.embeddings.position_embedding.weight", (vit["image_size"] // patch) ** 2, hidden)
    for layer in (f"{siglip}.encoder.layers.{index}" for index in range(vit["num_hidden_layers"])):
        weights.norm(f"{layer}.layer_norm1", hidden)
        for part in ("q", "k", "v", "out"):
            weights.linear(f"{layer}.self_attn.{part}_proj", hidden, hidden)
        weights.norm(f"{layer}.layer_norm2", hidden)
        weights.feed_forward(f"{layer}.mlp.fc1", f"{layer}.mlp.fc2", vit)
    weights.norm(f"{siglip}.post_layernorm", hidden)
    weights.linear("model.connector.modality_projection.proj", text.config["hidden_size"], 16 * hidden, bias=False)

    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    marks = ["<fake_token_around_image>", "<image>", "<global-img>", *places]
    write_tokenizer(text.folder, marks, _SMOLVLM_TEMPLATE)
    sizes = {"max_image_size": {"longest_edge": vit["image_size"]}, "size": {"longest_edge": 3 * vit["image_size"]}}
    write_json(text.folder / "preprocessor_config.json", sizes | (processor or {}))
    tower = _save(text, config, weights, lambda name: re.sub(r"^model\.", "model.text_model.", name))
    return _SmolVLM(text.folder, config, text, tower)


class _SmolVLM(VisionCheckpoint):
    def in_transformers(self, transformers, text):
        fields = {key: self.config[key] for key in ("vision_config", "scale_factor")}
        config = transformers.Idefics3Config(text_config=text, image_token_id=self.token("<image>"), **fields)
        return config, "model.text_model.", self.tower

    def prepare(self, transformers, pictures):
        vit = self.config["vision_config"]
        processor = transformers.Idefics3Processor(
            transformers.Idefics3ImageProcessorPil.from_pretrained(self.folder),
            transformers.PreTrainedTokenizerFast(tokenizer_file=str(self.folder / "tokenizer.json")),
            image_seq_len=(vit["image_size"] // vit["patch_size"] // self.config["scale_factor"]) ** 2,
        )
        inputs = processor(text="<image>" * len(pictures), images=[list(pictures)], return_tensors="pt")
        return processor.tokenizer.decode(inputs["input_ids"][0]), {"pixel_values": inputs["pixel_values"]}


WRITERS = {"internvl": write_internvl, "qwen": write_qwen_vl, "idefics3": write_smolvlm}
