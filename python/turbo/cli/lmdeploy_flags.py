"""The flags of `lmdeploy serve api_server`: how they may be spelt, and those that turbo does not act on."""

import argparse
import json
import logging
from typing import Any

from turbo.errors import Error

logger = logging.getLogger(__name__)

_PYTORCH = "it belongs to LMDeploy's PyTorch engine, and TurboMind ignores it too"
_MTP = "qwen3_5_mtp"
_SCHEDULED = "turbo mixes prefill into each step; see --max-prefill-token-num"

# Each with how many values it takes, and why it changes nothing.
_IGNORED: dict[str, tuple[int | str | None, str]] = {
    "max_log_len": (None, "prompts are never logged"),
    "vision_max_batch_size": (None, "the memory plan sets how many tiles are encoded at once"),
    "speculative_algorithm": (None, f"turbo has only {_MTP}, and --speculative ngram for any model"),
    "speculative_draft_model": (None, "turbo drafts with no second model"),
    "moe_a2a_backend": (None, "turbo has no expert parallelism"),
    **dict.fromkeys(("adapters", "cudagraph_capture_batch_sizes"), ("*", _PYTORCH)),
    **dict.fromkeys(("eager_mode", "enable_microbatch", "enable_eplb", "enable_return_routed_experts"), (0, _PYTORCH)),
    "empty_init": (0, _PYTORCH),
    **dict.fromkeys(
        (
            *("dllm_block_length", "dllm_unmasking_strategy", "dllm_denoising_steps", "dllm_confidence_threshold"),
            *("prefix_cache_state_budget", "prefix_cache_decode_state_interval", "kernel_block_size"),
            *("distributed_executor_backend", "migration_backend", "logprobs_mode", "role"),
            *(
                "num_gpu_blocks",
                "piecewise_cudagraph_max_tokens",
                "speculative_dflash_block_size",
                "kv_transfer_config",
            ),
        ),
        (None, _PYTORCH),
    ),
}

# These have flags already, as fields of EngineConfig.
_IGNORED_FIELDS = {
    "backend": "there is one engine",
    "dtype": "cards compute in fp16, with fp32 sums, and are safe for bf16 checkpoints",
    "cache_block_seq_len": "a page always holds 64 tokens",
    "cache_chunk_size": "the whole cache is allocated at the start",
    "communicator": "ranks always talk through NCCL",
    "num_tokens_per_iter": _SCHEDULED,
    "max_prefill_iters": _SCHEDULED,
    "enable_metrics": "metrics are on unless there is --disable-metrics",
    "trust_remote_code": "a checkpoint's code is never run",
}

# With the two tables above, every flag that LMDeploy has.
_HONOURED = (
    *("server_name", "server_port", "allow_origins", "allow_credentials", "allow_methods", "allow_headers", "ssl"),
    *("proxy_url", "max_concurrent_requests", "log_level", "api_keys", "model_name", "disable_fastapi_docs", "help"),
    *("allow_terminate_by_client", "enable_abort_handling", "chat_template", "tool_call_parser", "reasoning_parser"),
    *("revision", "download_dir", "generation_config", "device", "tp", "dp", "ep", "cp", "nnodes", "node_rank"),
    *("session_len", "max_batch_size", "cache_max_entry_count", "enable_prefix_caching", "max_prefill_token_num"),
    *("quant_policy", "model_format", "hf_overrides", "disable_metrics", "rope_scaling_factor", "async"),
    *("dist_init_addr", "allowed_media_domains", "language_model_only", "speculative_num_draft_tokens"),
)
_NOT_FLAGS = ("cache_chunk_size", "enable_metrics")  # there, only fields of the engine's config
_SINCE_0_18 = (
    *("empty_init", "num_gpu_blocks", "piecewise_cudagraph_max_tokens", "speculative_dflash_block_size"),
    *("kv_transfer_config", "moe_a2a_backend"),
)


def respelt(arguments: list[str]) -> list[str]:
    """Spells out each prefix that is unique among LMDeploy's flags, which turbo's own could make ambiguous.

    Also gathers `--hf-overrides.a.b 1` and its like into `--hf-overrides '{"a": {"b": 1}}'`.
    """
    result: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    rest = iter(arguments)
    for argument in rest:
        if argument == "--":
            result += [argument, *rest]
        elif not argument.startswith("--"):
            result.append(argument)
        else:
            name, equals, value = argument.partition("=")
            flag, *keys = name.split(".")
            if keys:
                _put(objects.setdefault(_spelt_out(flag), {}), keys, value if equals else next(rest, None), name)
            else:
                result.append(_spelt_out(flag) + equals + value)
    return [f"{flag}={json.dumps(value)}" for flag, value in objects.items()] + result


def _spelt_out(given: str) -> str:
    names = {*_HONOURED, *_IGNORED, *_IGNORED_FIELDS}.difference(_NOT_FLAGS)
    for release in (names.difference(_SINCE_0_18), names):
        matches = [flag for flag in map(_flag, release) if flag.startswith(given.replace("_", "-"))]
        if len(matches) == 1:
            return matches[0]
    return given


def _put(tree: dict[str, Any], keys: list[str], text: str | None, flag: str) -> None:
    if text is None:
        raise Error(f"{flag} needs a value")
    for key in keys[:-1]:
        if not isinstance(tree.get(key), dict):
            tree[key] = {}
        tree = tree[key]
    try:
        tree[keys[-1]] = json.loads(text)
    except ValueError:
        tree[keys[-1]] = text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, (count, _) in _IGNORED.items():
        hidden = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
        parser.add_argument(_flag(name), **hidden, **({"action": "store_true"} if count == 0 else {"nargs": count}))  # type: ignore[arg-type]


def report(args: argparse.Namespace) -> None:
    """Logs a line for each that was given, and refuses those whose omission would change the answers.

    The one algorithm for drafts that both have becomes `args.speculative`.
    """
    if getattr(args, "role", "Hybrid") != "Hybrid":
        raise Error(f"turbo does not support --role {args.role}: one server does both prefill and decode")
    if getattr(args, "logprobs_mode", None) == "raw_logits":
        raise Error("turbo does not support --logprobs-mode raw_logits: it reports logprobs")
    if args.backend == "pytorch" and getattr(args, "adapters", None):
        raise Error("turbo does not support --adapters: merge the adapter into the model's weights")
    if getattr(args, "speculative_algorithm", None) == _MTP:
        args.speculative, args.speculative_algorithm = getattr(args, "speculative", "mtp"), None
    if "speculative" not in args and vars(args).pop("speculative_num_draft_tokens", None) is not None:
        logger.warning("--speculative-num-draft-tokens has no effect: there is no --speculative")
    for name, reason in (_IGNORED_FIELDS | {name: reason for name, (_, reason) in _IGNORED.items()}).items():
        if getattr(args, name, None) is not None:
            logger.warning("%s has no effect: %s", _flag(name), reason)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
