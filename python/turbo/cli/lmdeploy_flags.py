"""The flags of `lmdeploy serve api_server` that turbo does not act on."""

import argparse
import logging

from turbo.errors import Error

logger = logging.getLogger(__name__)

_PYTORCH = "it belongs to LMDeploy's PyTorch engine, and TurboMind ignores it too"
_IMAGES = "turbo takes no images yet"
_SCHEDULED = "turbo mixes prefill into each step; see --max-prefill-token-num"

# Each with how many values it takes, and why it changes nothing.
_IGNORED: dict[str, tuple[int | str | None, str]] = {
    "max_log_len": (None, "prompts are never logged"),
    "allowed_media_domains": ("+", _IMAGES),
    "vision_max_batch_size": (None, _IMAGES),
    "moe_a2a_backend": (None, "turbo has no expert parallelism"),
    **dict.fromkeys(("adapters", "cudagraph_capture_batch_sizes"), ("*", _PYTORCH)),
    **dict.fromkeys(("eager_mode", "enable_microbatch", "enable_eplb", "enable_return_routed_experts"), (0, _PYTORCH)),
    **dict.fromkeys(
        (
            *("speculative_algorithm", "speculative_draft_model", "speculative_num_draft_tokens"),
            *("dllm_block_length", "dllm_unmasking_strategy", "dllm_denoising_steps", "dllm_confidence_threshold"),
            *("prefix_cache_state_budget", "prefix_cache_decode_state_interval", "kernel_block_size"),
            *("distributed_executor_backend", "migration_backend", "logprobs_mode", "role"),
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
    "language_model_only": _IMAGES,
    "enable_metrics": "metrics are on unless there is --disable-metrics",
    "trust_remote_code": "a checkpoint's code is never run",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, (count, _) in _IGNORED.items():
        hidden = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
        parser.add_argument(_flag(name), **hidden, **({"action": "store_true"} if count == 0 else {"nargs": count}))  # type: ignore[arg-type]


def report(args: argparse.Namespace) -> None:
    """Logs a line for each that was given, and refuses those whose omission would change the answers."""
    if getattr(args, "role", "Hybrid") != "Hybrid":
        raise Error(f"turbo does not support --role {args.role}: one server does both prefill and decode")
    if getattr(args, "logprobs_mode", None) == "raw_logits":
        raise Error("turbo does not support --logprobs-mode raw_logits: it reports logprobs")
    if args.backend == "pytorch" and getattr(args, "adapters", None):
        raise Error("turbo does not support --adapters: merge the adapter into the model's weights")
    for name, reason in (_IGNORED_FIELDS | {name: reason for name, (_, reason) in _IGNORED.items()}).items():
        if getattr(args, name, None) is not None:
            logger.warning("%s has no effect: %s", _flag(name), reason)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
