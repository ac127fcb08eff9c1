"""The settings of an engine, of a request and of a chat template. The names are LMDeploy's where it has them."""

import dataclasses
import json
import logging
import os
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from turbo import _core, files
from turbo import _fields as check
from turbo._fields import INT_MAX, Checked, option
from turbo.errors import Error, RequestError

logger = logging.getLogger(__name__)

MAX_IMAGES = 4096  # the most that max_images may be
_MAX_RANKS = 256

_COUNT = check.integer(1, INT_MAX)

# LMDeploy's names, and the style that each stands for.
TOOL_CALL_PARSERS = {
    **dict.fromkeys(("qwen", "qwen3", "qwen2d5"), "qwen"),
    **dict.fromkeys(("qwen3coder", "interns2-preview"), "qwen3coder"),
    **dict.fromkeys(("internlm", "intern-s1"), "internlm"),
    "llama3": "llama3",
}
# All of them read <think> and </think>.
_REASONING_PARSERS = (
    *("default", "qwen-qwq", "intern-s1"),
    *("deepseek-r1", "deepseek-v3", "deepseek-v32", "deepseek-v3.2", "deepseek-v4"),
)

# LMDeploy's names and numbers.
_QUANT_POLICIES = {"none": 0, "int4": 4, "int8": 8, "fp8": 16, "fp8_e4m3": 16, "fp8_e5m2": 17, "turbo_quant": 42}


def _quant_policy(value: Any) -> int:
    number = _QUANT_POLICIES.get(value.lower()) if isinstance(value, str) else value
    names = [name for name, known in _QUANT_POLICIES.items() if check.is_integer(number) and number == known]
    if names and number in (0, 4, 8):
        return int(number)
    lacking = f" (turbo does not support LMDeploy's {names[0]} KV cache)" if names else ""
    raise ValueError(f"0, 8 or 4, also written 'none', 'int8' and 'int4'{lacking}")


def _quantize_mode(value: Any) -> Any:
    if isinstance(value, str) and value == "awq":
        raise ValueError("'int8' or 'int4' (an AWQ checkpoint needs neither; `turbo convert --quantize awq` makes one)")
    return check.one_of("int8", "int4")(value)


def _memory_sizes(value: Any) -> int | list[int]:
    items = value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
    try:
        sizes = [check.byte_count(item) for item in items or [None]]
    except ValueError as problem:
        raise ValueError(f"{problem}, or a list of those") from None
    return sizes if len(sizes) > 1 else sizes[0]


def _response_format(value: Any) -> dict[str, Any] | None:
    """Only its outline: the schema is checked when it is compiled."""
    kind = value.get("type") if isinstance(value, Mapping) else None
    if kind == "structural_tag":
        raise ValueError("of another type (turbo does not support structural_tag)")
    if kind not in ("text", "json_object", "json_schema", "regex_schema", "regex"):
        raise ValueError("a dict whose type is 'text', 'json_object', 'json_schema', 'regex_schema' or 'regex'")
    inner = value.get(kind)
    if kind == "json_schema" and not (isinstance(inner, Mapping) and isinstance(inner.get("schema"), Mapping)):
        raise ValueError("like {'type': 'json_schema', 'json_schema': {'name': '...', 'schema': {...}}}")
    if kind in ("regex_schema", "regex") and not isinstance(inner, str):
        raise ValueError(f"like {{'type': {kind!r}, {kind!r}: '[0-9]+'}}")
    return None if kind == "text" else dict(value)


@dataclasses.dataclass(kw_only=True, slots=True)
class EngineConfig(Checked):
    """How an engine runs. A size that is left as None is chosen by the memory plan."""

    device: str = option("auto", check.one_of("auto", "cpu", "cuda"), "auto, cpu or cuda")
    tp: int = option(1, check.integer(1, _MAX_RANKS), "tensor parallelism: the ranks among which each layer is cut")
    pp: int = option(
        1, check.integer(1, _MAX_RANKS), "pipeline parallelism: the stages, each with some layers and tp ranks"
    )
    devices: list[int] | None = option(
        None, check.indices, "each rank's card, stage by stage, among the visible ones; one may repeat"
    )
    gpu_memory: int | str | list[int | str] | None = option(
        None, _memory_sizes, "the most that a rank may take, such as 22GiB; or a size for each, as in 22GiB,11GiB"
    )
    threads: int | None = option(None, check.integer(1, 1024), "threads of the CPU back end, over all ranks")
    session_len: int | None = option(None, _COUNT, "the most tokens in a prompt and its reply together")
    max_batch_size: int | None = option(None, _COUNT, "the most requests that run at once; others wait")
    max_prefill_token_num: int | None = option(None, _COUNT, "the most prompt tokens in one step")
    cache_max_entry_count: float | None = option(
        None, check.number(0, 1, "()"), "the KV cache's share of the memory that the weights leave free"
    )
    cache_tokens: int | None = option(None, _COUNT, "the KV cache's size in tokens, instead of a share")
    enable_prefix_caching: bool = option(True, check.flag, "reuse the KV cache of prompts that begin alike")
    quant_policy: int | str = option(0, _quant_policy, "keep the KV cache in 8 or 4 bits: 8 or 4; 0 for 16")
    quantize: str | None = option(None, _quantize_mode, "quantise weights while loading: int8 or int4")
    speculative: str | None = option(
        None,
        check.one_of("ngram", "mtp"),
        "decode several tokens a step, with the same answers: ngram (any model) or mtp (Qwen3.5 and 3.6's own head)",
    )
    speculative_num_draft_tokens: int | None = option(
        None, check.integer(1, _core.MAX_DRAFTS), "always draft this many, instead of as many as pay"
    )
    language_model_only: bool = option(False, check.flag, "leave the vision encoder out, and take no images")
    max_image_tokens: int | None = option(
        None, _COUNT, "the most tokens of a picture that is encoded whole, as Qwen's are; a larger one is scaled down"
    )
    model_format: str | None = option(
        None,
        check.one_of("hf", "awq", "gptq", "compressed-tensors", "fp8"),
        "the format that the checkpoint must have; it is detected anyway",
    )
    hf_overrides: dict[str, Any] | None = option(None, check.json_object, "values laid over config.json, as JSON")
    revision: str | None = option(None, check.text, "the branch, tag or commit of a hub model")
    download_dir: str | None = option(None, check.path, "where to keep hub models")
    async_: int = option(1, check.flag, "0 stops the host from preparing a step while the card runs the one before")
    cuda_graphs: bool = option(True, check.flag, "replay decode steps as CUDA graphs")
    step_timeout: float = option(
        _core.Settings().step_timeout,
        check.number(0, 1e6, "(]"),
        "seconds after which a step that has not ended counts as a device fault",
    )
    max_images: int = option(64, check.integer(0, MAX_IMAGES), "the most images in a prompt")
    max_image_bytes: int | str = option(64 << 20, check.byte_count, "the largest image file")
    max_image_pixels: int = option(1 << 27, _COUNT, "the most pixels in an image, before it is scaled")
    max_image_redirects: int = option(3, check.integer(0, 100), "the most redirects on the way to an image")
    image_timeout: float = option(10.0, check.number(0, 1e6, "(]"), "seconds in which an image must be fetched")
    tool_call_parser: str | None = option(
        None,
        check.one_of("auto", "none", *TOOL_CALL_PARSERS),
        "how the model writes tool calls: auto (as its chat template does), none, qwen, qwen3coder, internlm or llama3",
    )
    reasoning_parser: str | None = option(
        None,
        check.one_of("auto", "none", *_REASONING_PARSERS),
        "take reasoning out of the text: auto (if the chat template has it), none or default",
    )

    # LMDeploy's, which change nothing here.
    dtype: str = option("auto", check.one_of("auto", "float16", "bfloat16"))
    cache_block_seq_len: int = option(64, _COUNT)
    cache_chunk_size: int = option(-1, check.integer(-1))
    communicator: str = option("nccl", check.one_of("nccl", "cuda-ipc", "native"))
    num_tokens_per_iter: int = option(0, check.integer(0))
    max_prefill_iters: int = option(1, check.integer(1))
    enable_metrics: bool = option(True, check.flag)
    trust_remote_code: bool = option(False, check.flag)  # a checkpoint's code is never run

    # Refused unless they are left as they are.
    dp: int = option(1, check.only(1, "data parallelism"))
    cp: int = option(1, check.only(1, "context parallelism"))
    ep: int = option(1, check.only(1, "expert parallelism"))
    nnodes: int = option(1, check.only(1, "one model on several machines"))
    node_rank: int = option(0, check.only(0, "one model on several machines"))
    dist_init_addr: str | None = option(None, check.only(None, "one model on several machines"))
    rope_scaling_factor: float = option(0.0, check.only(0.0, "it; give rope_scaling in hf_overrides"))
    use_logn_attn: bool = option(False, check.only(False, "log-n attention"))

    def __post_init__(self) -> None:
        Checked.__post_init__(self)
        if self._ranks > _MAX_RANKS:
            raise Error(f"{self._layout} makes {self._ranks} ranks, and the most is {_MAX_RANKS}")
        if self.devices is not None and len(self.devices) != self._ranks:
            raise Error(f"devices must name one card for each of the {self._layout} ranks, not {self.devices}")
        if 1 < (sizes := len(self._rank_memory)) < self._ranks:
            raise Error(f"gpu_memory must be one size, or one for each of the {self._layout} ranks, not {sizes} sizes")
        if self.devices is not None and self.device == "cpu":
            raise Error("devices names cards, but device is 'cpu'")
        if self.speculative_num_draft_tokens and not self.speculative:
            raise Error("speculative_num_draft_tokens needs speculative to be 'ngram' or 'mtp'")

    @property
    def _ranks(self) -> int:
        return self.tp * self.pp

    @property
    def _rank_memory(self) -> list[int]:
        """gpu_memory in bytes: no size, one for all the ranks, or one for each."""
        sizes = [] if self.gpu_memory is None else _memory_sizes(self.gpu_memory)
        return sizes if isinstance(sizes, list) else [sizes]

    @property
    def _layout(self) -> str:
        """For messages."""
        return f"tp={self.tp}" if self.pp == 1 else f"pp={self.pp}" if self.tp == 1 else f"tp={self.tp} x pp={self.pp}"


TurbomindEngineConfig = EngineConfig


@dataclasses.dataclass(slots=True)
class VisionConfig(Checked):
    """LMDeploy's, which changes nothing: the plan sets how many tiles are encoded at once, and any thread may call."""

    max_batch_size: int = option(1, _COUNT)
    thread_safe: bool = option(False, check.flag)


@dataclasses.dataclass(kw_only=True, slots=True)
class GenerationConfig(Checked):
    """How a reply is generated.

    With `do_sample` left out, it samples if `temperature` > 0, `top_k`, `top_p` or `min_p` was given, and is greedy
    otherwise. When it samples, those left out are 0.8, 50, 1 and 0.
    """

    _error: ClassVar[type[Error]] = RequestError

    max_new_tokens: int | None = option(512, check.optional(check.integer(1)))  # None fills the session
    min_new_tokens: int | None = option(None, check.integer(0))

    # The bounds of a million keep the sampler's fp32 arithmetic finite.
    do_sample: bool | None = option(None, check.flag)
    temperature: float | None = option(None, check.number(0, 1e6))
    top_k: int | None = option(None, check.integer(0))  # 0 for all
    top_p: float | None = option(None, check.number(0, 1, "(]"))
    min_p: float | None = option(None, check.number(0, 1))
    random_seed: int | None = option(None, check.integer(-(2**63), 2**64 - 1))
    repetition_penalty: float = option(1.0, check.number(1e-6, 1e6))
    presence_penalty: float = option(0.0, check.number(-1e6, 1e6))
    frequency_penalty: float = option(0.0, check.number(-1e6, 1e6))
    logit_bias: dict[int, float] | None = option(None, check.biases)
    bad_words: list[str] | None = option(None, check.words)
    bad_token_ids: list[int] | None = option(None, check.indices)

    ignore_eos: bool = option(False, check.flag)
    stop_words: list[str] | None = option(None, check.words)
    stop_token_ids: list[int] | None = option(None, check.indices)
    include_stop_str_in_output: bool = option(False, check.flag)
    skip_special_tokens: bool = option(True, check.flag)
    spaces_between_special_tokens: bool = option(True, check.flag)  # no effect: tokens are never spaced out
    logprobs: int | None = option(None, check.integer(0, _core.MAX_LOGPROBS))
    response_format: dict[str, Any] | None = option(None, _response_format)

    # Refused unless they are left as they are.
    n: int = option(1, check.only(1, "several replies to one request; repeat the prompt"))
    repetition_ngram_size: int = option(0, check.only(0, "stopping at repeated n-grams"))
    repetition_ngram_threshold: int = option(0, check.only(0, "stopping at repeated n-grams"))
    logits_processors: list[Any] | None = option(None, check.only(None, "logits processors; see logit_bias"))
    output_logits: str | None = option(None, check.only(None, "logits in a reply; see Engine.logits"))
    output_last_hidden_state: str | None = option(None, check.only(None, "hidden states in a reply"))

    def __post_init__(self) -> None:
        Checked.__post_init__(self)
        if self.max_new_tokens is not None and (self.min_new_tokens or 0) > self.max_new_tokens:
            raise RequestError(
                f"min_new_tokens ({self.min_new_tokens}) must not exceed max_new_tokens ({self.max_new_tokens})"
            )

    @property
    def _samples(self) -> bool:
        if self.temperature == 0:
            return False
        if self.do_sample is not None:
            return self.do_sample
        return any(value is not None for value in (self.temperature, self.top_k, self.top_p, self.min_p))


@dataclasses.dataclass(slots=True)
class ChatTemplateConfig(Checked):
    """A chat template given as the text around each role's content.

    With no such text, the model's own template is used, and `meta_instruction` and `stop_words` are applied over it.
    """

    model_name: str | None = option(None, check.text)  # only a label, except for InternVL's in named_templates.py
    model_path: str | None = option(None, check.path)  # only a label
    system: str | None = option(None, check.text)
    meta_instruction: str | None = option(None, check.text)  # the system message, unless the first message is one
    eosys: str | None = option(None, check.text)
    user: str | None = option(None, check.text)
    eoh: str | None = option(None, check.text)
    assistant: str | None = option(None, check.text)
    eoa: str | None = option(None, check.text)
    tool: str | None = option(None, check.text)
    eotool: str | None = option(None, check.text)
    separator: str | None = option(None, check.text)  # follows eoa
    capability: str | None = option(None, check.one_of("chat", "completion"))
    stop_words: list[str] | None = option(None, check.words)

    @classmethod
    def from_json(cls, file_or_string: str | os.PathLike[str]) -> "ChatTemplateConfig":
        """Reads a JSON file, or the JSON itself."""
        if not (isinstance(file_or_string, str) and file_or_string.lstrip().startswith("{")):
            values = files.read_json(file_or_string, Error)
            try:
                return cls(**values)
            except Error as problem:
                raise type(problem)(f"{file_or_string}: {problem}") from None
        try:
            return cls(**json.loads(file_or_string))
        except json.JSONDecodeError as problem:
            raise Error(f"the chat template is not valid JSON: {problem}") from None

    def to_json(self, file_path: str | os.PathLike[str] | None = None) -> str:
        """Returns the JSON, and writes it to `file_path` if that is given."""
        text = json.dumps(dataclasses.asdict(self), ensure_ascii=False, indent=4)
        if file_path is not None:
            try:
                files.typed_path(file_path).write_text(text, encoding="utf-8")
            except OSError as cause:
                raise Error(f"cannot write {file_path}: {cause.strerror}") from None
        return text


def read_chat_template(text: str | None) -> ChatTemplateConfig:
    """Reads --chat-template: a JSON file, the JSON itself, or one of LMDeploy's names."""
    if not text:
        return ChatTemplateConfig()
    # A name has no folder and no suffix. A dot in one is part of a version, as in deepseek-v3.2.
    if re.fullmatch(r"[\w-]+(\.\d[\w-]*)*", text) and not os.path.isfile(text):  # noqa: PTH113 (Path's can raise)
        if not text.startswith("internvl"):
            logger.warning("--chat-template %s is not a file, so the model's own template is used", text)
        return ChatTemplateConfig(model_name=text)
    return ChatTemplateConfig.from_json(text)


def keeping_reasoning(config: EngineConfig) -> EngineConfig:
    """LMDeploy's default, which leaves reasoning in the text unless a parser is named."""
    return dataclasses.replace(config, reasoning_parser=config.reasoning_parser or "none")
