"""Times the first token of an answer about a 1920x1080 JPEG, in turbo and its peers on one GPU.

    python tools/benchmark_vision.py [--model FOLDER] [turbomind vllm turbo turbo:sm_80 ...]

Each engine runs in a process of its own, and is given the same chat messages, with a new picture in a data: URL each
time. So the time includes decoding and resizing it. Ratios are to the quickest peer that has run.
Without --model, it writes random weights of InternVL2-8B's size to a temporary folder.
"""

import argparse
import base64
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

from card_limits import measure_card
from engines import TURBO_MEMORY, TURBOMIND_CACHE_SHARE, VLLM_CACHE_BYTES, confine_vllm
from random_checkpoint import given_or_random
from random_pictures import jpeg

Messages = list[dict[str, Any]]
Ask = Callable[[Messages], int]  # generates one token, and returns the prompt's length
Prompt = TypeVar("Prompt")

WIDTH, HEIGHT = 1920, 1080
SESSION_LEN, BATCH, WARM_UPS = 8192, 8, 3
TEMPLATE_TOKENS = 16  # by which two engines' prompts may differ, and still hold the same picture


def question(seed: int) -> Messages:
    url = "data:image/jpeg;base64," + base64.b64encode(jpeg(WIDTH, HEIGHT, seed)).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is in this picture?"}]
    return [{"role": "user", "content": parts}]


def start_turbomind(model: str) -> Ask:
    import lmdeploy
    from peer_configs import register_internvl

    register_internvl()
    config = lmdeploy.TurbomindEngineConfig(
        session_len=SESSION_LEN, max_batch_size=BATCH, cache_max_entry_count=TURBOMIND_CACHE_SHARE
    )
    pipe = lmdeploy.pipeline(model, backend_config=config, log_level="ERROR")
    if pipe.async_engine.backend != "turbomind":
        raise SystemExit("LMDeploy chose its PyTorch engine")

    def ask(messages: Messages) -> int:
        reply = pipe(messages, lmdeploy.GenerationConfig(max_new_tokens=1, ignore_eos=True))
        if reply.finish_reason != "length":
            raise SystemExit(f"TurboMind did not answer: {reply}")
        return int(reply.input_token_len)

    return ask


def start_vllm(model: str) -> Ask:
    confine_vllm()
    import vllm
    from peer_configs import register_internvl

    register_internvl()
    engine = vllm.LLM(
        model,
        max_model_len=SESSION_LEN,
        max_num_seqs=BATCH,
        limit_mm_per_prompt={"image": 1, "video": 0},
        kv_cache_memory_bytes=VLLM_CACHE_BYTES,
        gpu_memory_utilization=0.5,
    )
    greedy = vllm.SamplingParams(temperature=0, max_tokens=1, ignore_eos=True)
    return lambda messages: len(engine.chat(messages, greedy, use_tqdm=False)[0].prompt_token_ids)


PEERS = {"turbomind": start_turbomind, "vllm": start_vllm}


def median_seconds(ask: Callable[[Prompt], int], prompts: list[Prompt]) -> float:
    def seconds(prompt: Prompt) -> float:
        start = time.perf_counter()
        ask(prompt)
        return time.perf_counter() - start

    return statistics.median(map(seconds, prompts))


def time_pictures(ask: Ask, repeats: int) -> dict[str, float]:
    tokens = max(ask(question(repeats + index)) for index in range(WARM_UPS))
    return {"tokens": tokens, "seconds": median_seconds(ask, [question(seed) for seed in range(repeats)])}


def time_turbo(model: str, repeats: int) -> dict[str, float]:
    """A repeated prompt is cached, so it costs only its intake. Text of its length costs only the decoder."""
    import turbo

    engine = turbo.Engine(model, session_len=SESSION_LEN, max_batch_size=BATCH, gpu_memory=TURBO_MEMORY)

    def ask(prompt: Messages | list[int]) -> int:
        (reply,) = engine.infer([prompt], max_new_tokens=1, ignore_eos=True)
        if reply.error_message:
            raise SystemExit(reply.error_message)
        return reply.input_token_len

    result = time_pictures(ask, repeats)
    tiles = engine.stats().encoded_tiles // (WARM_UPS + repeats)
    pictures_again = median_seconds(ask, [question(seed) for seed in range(repeats)])
    texts = [random.Random(seed).choices(range(256), k=int(result["tokens"])) for seed in range(repeats)]
    decoder, texts_again = median_seconds(ask, texts), median_seconds(ask, texts)
    intake = pictures_again - texts_again
    parts = {"intake": intake, "encoder": result["seconds"] - intake - decoder, "decoder": decoder}
    return result | parts | {"encoder_flops": tiles * flops_a_tile(model)}


def flops_a_tile(model: str) -> float:
    from turbo.convert.model import open_model

    spec = open_model(model, vision=True).estimated_spec()
    tower = spec.vision
    assert tower
    side, tile = tower.images.token_side, tower.images.tile
    tokens = (tile // side) ** 2 if tile else round(WIDTH / side) * round(HEIGHT / side)
    rows = tokens * tower.merge**2 + tower.class_token
    products = sum(
        slot.rows * slot.columns * (tokens if ".projector." in slot.name else rows) for slot in tower.slots(spec.hidden)
    )
    return 2 * (products + 2 * len(tower.layers) * rows**2 * tower.hidden)


def measure(engine: str, model: str, repeats: int) -> dict[str, float]:
    name, _, architecture = engine.partition(":")
    if architecture:
        os.environ["TURBO_ARCH"] = architecture
    return time_turbo(model, repeats) if name == "turbo" else time_pictures(PEERS[name](model), repeats)


def compare(engines: list[str], model: str, repeats: int) -> bool:
    """Prints a row as each engine finishes. One that fails does not stop the others."""
    card, peers, passed = measure_card(), [], True
    print(f"{card.name}: {card.flops / 1e12:.0f} TFLOP/s in fp16")
    print(
        "| | Prompt tokens | First token, ms | Ratio | Intake, encoder and decoder, ms | Encoder's share of the peak |"
    )
    print("|---" * 6 + "|", flush=True)
    for engine in engines:
        command = [sys.executable, __file__, engine, "--worker", "--model", model, f"--repeats={repeats}"]
        worker = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if worker.returncode:
            print(*worker.stdout.splitlines()[-20:], f"| {engine} | failed |", sep="\n", flush=True)
            passed = False
            continue
        result, cells = json.loads(worker.stdout.splitlines()[-1]), ["", "", ""]
        if engine in PEERS:
            peers.append(result)
        else:
            if alike := [peer for peer in peers if abs(peer["tokens"] - result["tokens"]) <= TEMPLATE_TOKENS]:
                cells[0] = f"{result['seconds'] / min(peer['seconds'] for peer in alike):.2f}"
            cells[1] = " + ".join(f"{1000 * result[part]:.1f}" for part in ("intake", "encoder", "decoder"))
            cells[2] = f"{result['encoder_flops'] / result['encoder'] / card.flops:.0%}"
        print(f"| {engine} | {result['tokens']} | {1000 * result['seconds']:.1f} |", " | ".join(cells), "|", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engines", nargs="*", default=[*PEERS, "turbo"])
    parser.add_argument("--model")
    parser.add_argument("--repeats", type=int, default=11, help="the median is reported")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not {engine.partition(":")[0] for engine in args.engines} <= {*PEERS, "turbo"}:
        parser.error(f"the engines are {', '.join(PEERS)} and turbo")

    if args.worker:
        print(json.dumps(measure(args.engines[0], args.model, args.repeats)), flush=True)
        os._exit(0)  # TurboMind takes long to shut down
    with given_or_random(args.model, "InternVL2-8B") as model:
        return 0 if compare(args.engines, model, args.repeats) else 1


if __name__ == "__main__":
    sys.exit(main())
