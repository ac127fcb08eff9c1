"""Starts turbo or a peer behind one function, which takes token ids and decodes greedily.

All have a 16-bit cache, no prefix caching, and only the text side of a model.
"""

import asyncio
import itertools
import os
from collections.abc import Callable
from typing import Any

Generate = Callable[[list[list[int]], int], list[list[int]]]  # prompts and a count of new tokens, to replies

SESSION_LEN, BATCH = 20000, 64
LIMITS: dict[str, Any] = {"session_len": SESSION_LEN, "max_batch_size": BATCH, "enable_prefix_caching": False}
# Half of an 80 GB card is more than any workload takes, the states of a 27B hybrid included.
TURBO_MEMORY, VLLM_CACHE_BYTES, TURBOMIND_CACHE_SHARE = "35GiB", 14 * 2**30, 0.3


def start_turbo(model: str) -> Generate:
    import turbo

    engine = turbo.Engine(model, device="cuda", gpu_memory=TURBO_MEMORY, language_model_only=True, **LIMITS)
    return lambda prompts, new: [
        reply.token_ids for reply in engine.infer(prompts, max_new_tokens=new, ignore_eos=True)
    ]


def start_turbomind(model: str) -> Generate:
    """Drives TurboMind below LMDeploy's pipeline, so that it pays for no tokenising."""
    os.environ.setdefault("TM_LOG_LEVEL", "ERROR")
    import lmdeploy
    from lmdeploy.turbomind import TurboMind

    config = lmdeploy.TurbomindEngineConfig(cache_max_entry_count=TURBOMIND_CACHE_SHARE, **LIMITS)
    engine = TurboMind.from_pretrained(model, engine_config=config)
    instances = [engine.create_instance() for _ in range(BATCH)]
    session_ids, loop = itertools.count(1), asyncio.new_event_loop()

    async def reply(instance: Any, prompt: list[int], new: int) -> list[int]:
        greedy = lmdeploy.GenerationConfig(max_new_tokens=new, ignore_eos=True, top_k=1, temperature=1.0)
        tokens: list[int] = []
        async for piece in instance.async_stream_infer(next(session_ids), prompt, gen_config=greedy):
            tokens += piece.token_ids
        return tokens

    def generate(prompts: list[list[int]], new: int) -> list[list[int]]:
        tasks = [loop.create_task(reply(instances[i], prompt, new)) for i, prompt in enumerate(prompts)]
        return loop.run_until_complete(asyncio.gather(*tasks))

    return generate


def confine_vllm() -> None:
    """To this process and to loopback, with no kernels that it would have to fetch or build."""
    off = ("VLLM_ENABLE_V1_MULTIPROCESSING", "VLLM_USE_FLASHINFER_SAMPLER", "VLLM_USE_DEEP_GEMM")
    os.environ |= dict.fromkeys(off, "0") | dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


def start_vllm(model: str) -> Generate:
    confine_vllm()
    import vllm

    engine = vllm.LLM(
        model,
        max_model_len=SESSION_LEN,
        max_num_seqs=BATCH,
        enable_prefix_caching=False,
        language_model_only=True,
        gdn_prefill_backend="triton",  # the default needs FlashInfer, which builds kernels as it goes
        kv_cache_memory_bytes=VLLM_CACHE_BYTES,
        gpu_memory_utilization=0.5,  # with the cache's size given, only what must be free at the start
    )

    def generate(prompts: list[list[int]], new: int) -> list[list[int]]:
        greedy = vllm.SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
        requests = engine.generate([vllm.TokensPrompt(prompt_token_ids=ids) for ids in prompts], greedy, use_tqdm=False)
        return [list(request.outputs[0].token_ids) for request in requests]

    return generate


ENGINES = {"turbo": start_turbo, "turbomind": start_turbomind, "vllm": start_vllm}
