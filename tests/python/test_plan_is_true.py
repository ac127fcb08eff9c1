"""An engine takes what its plan says, and no more, whatever the load."""

import ctypes
import os
from functools import partial

import numpy as np
import pytest
from support.checkpoints import write_checkpoint
from support.drafts import write_with_head
from support.engines import random_prompt
from support.experts import quantized, write_experts
from support.hybrids import PARTLY_AWQ, write_hybrid
from support.ranks import ranks_on
from support.vision_models import write_qwen_vl

from turbo import Engine, OutOfMemoryError, _core

pytestmark = [pytest.mark.cuda, pytest.mark.parametrize("device", ["cuda"], indirect=True)]

MIB = 2**20
# Not planned: the 4 MiB that TURBO_CHECK adds for guard bytes, and the driver's rounding of two pools up to 2 MiB.
SLACK = 8 * MIB
SESSION, BATCH = 160, 4
SETTINGS = {"session_len": SESSION, "max_batch_size": BATCH, "max_prefill_token_num": 144}

MODELS = {
    "dense": partial(write_checkpoint, family="qwen3", dtype="float16"),
    "fp8 mixture": partial(write_experts, quantization=quantized("fp8", 128, block_rows=128)),
    "hybrid": partial(write_hybrid, quantization=PARTLY_AWQ),
}
PIPELINED = {
    "deep and tied": partial(MODELS["dense"], num_hidden_layers=5, tie_word_embeddings=True),
    "tower and head": partial(write_qwen_vl, write_text=write_with_head),
}


class SimulatedCards:
    """The simulator's driver takes no memory for graphs, so its cards can do without the plan's margin too."""

    def __init__(self):
        self._cuda, self._held = ctypes.CDLL("libcudart.so.12"), []

    def free_bytes(self, card):
        free, current = ctypes.c_size_t(), ctypes.c_int()
        assert self._cuda.cudaGetDevice(ctypes.byref(current)) == self._cuda.cudaSetDevice(card) == 0
        assert self._cuda.cudaMemGetInfo(ctypes.byref(free), None) == self._cuda.cudaSetDevice(current) == 0
        return free.value

    def leave(self, card, count):
        excess, block = self.free_bytes(card) - count, ctypes.c_void_p()
        assert self._cuda.cudaSetDevice(card) == 0
        assert self._cuda.cudaMalloc(ctypes.byref(block), ctypes.c_size_t(excess // (2 * MIB) * 2 * MIB)) == 0
        self._held.append(block)

    def release(self):
        assert all(self._cuda.cudaFree(block) == 0 for block in self._held)


@pytest.fixture
def cards():
    if "GPUSIM_ARCH" not in os.environ:
        pytest.skip("needs the simulator, whose driver takes no memory of its own")
    cards = SimulatedCards()
    yield cards
    cards.release()


def planned_bytes(plan):
    return plan.weights_bytes + plan.workspace_bytes + plan.cache_bytes


def on_ranks(name, tp, pp, layers=None, **fields):
    """`layers` is what each stage must get."""
    marks = [pytest.mark.ranks] if tp * pp > 1 else []
    return pytest.param(name, {"tp": tp, "pp": pp} | fields, layers, marks=marks, id=f"{name}, tp={tp}, pp={pp}")


@pytest.mark.parametrize(
    ("name", "fields", "layers"),
    [
        *(on_ranks(name, 1, 1) for name in MODELS),
        on_ranks("dense", 2, 1),
        on_ranks("deep and tied", 1, 3, [1, 3, 1], gpu_memory="190MiB,400MiB,190MiB"),
        on_ranks("deep and tied", 2, 2, [4, 1], gpu_memory="400MiB,300MiB,400MiB,174MiB"),
        on_ranks("hybrid", 1, 3),  # of whose four layers only the last attends
        on_ranks("tower and head", 1, 2, speculative="mtp"),
    ],
)
def test_the_worst_load_runs_on_cards_that_hold_only_the_plan(
    tmp_path, device, cards, monkeypatch, name, fields, layers
):
    tp, ranks = fields["tp"], range(fields["tp"] * fields["pp"])
    if len(_core.find_cards().cards) < len(ranks):
        pytest.skip(f"needs {len(ranks)} cards")
    start = _core.Engine

    def start_on_full_cards(spec, plan, *rest):
        assert layers in (None, [stage.layers for stage in plan.stages])
        for card in ranks:
            cards.leave(card, planned_bytes(plan.stages[card // tp]) + SLACK)
        return start(spec, plan, *rest)

    monkeypatch.setattr(_core, "Engine", start_on_full_cards)
    folder = (MODELS | PIPELINED)[name](tmp_path).folder
    with Engine(folder, device=device, cache_tokens=32768, **fields, **SETTINGS) as engine:
        free = [cards.free_bytes(card) for card in ranks]
        assert max(free[::tp]) <= SLACK  # nor does it take less
        # More than a batch of the longest prompts, with every buffer that sampling can use.
        prompts = [random_prompt(SESSION - 3, seed) for seed in range(BATCH + 1)]
        replies = engine.infer(
            prompts, max_new_tokens=3, ignore_eos=True, logprobs=20, repetition_penalty=1.1, top_p=0.9
        )
        assert [reply.generate_token_len for reply in replies] == [3] * (BATCH + 1)
        assert np.isfinite(engine.logits(prompts[0])).all()
        assert [cards.free_bytes(card) for card in ranks] == free


@pytest.mark.parametrize(("tp", "quantize"), [(1, None), pytest.param(2, "int8", marks=pytest.mark.ranks)])
def test_an_embedding_in_host_memory_gives_the_same_answers(tmp_path, device, tp, quantize):
    folder = write_checkpoint(tmp_path, dtype="bfloat16", num_hidden_layers=1).folder
    fields = ranks_on(device, tp) | {"session_len": 64, "max_batch_size": 2, "max_prefill_token_num": 64}
    fields |= {"cache_tokens": 128, "quantize": quantize}

    def run(**more):
        with Engine(folder, **fields, **more) as engine:  # decoding replays a graph, whose ids stay on the card
            (reply,) = engine.infer([random_prompt(9)], max_new_tokens=8, ignore_eos=True, logprobs=1)
            return engine._runtime.plan, reply.logprobs

    roomy, expected = run()
    tight, found = run(gpu_memory=planned_bytes(roomy) + roomy.margin_bytes - 1)
    assert roomy.host_embedding_bytes == 0
    assert tight.host_embedding_bytes == roomy.weights_bytes - tight.weights_bytes > 0
    assert found == expected


@pytest.mark.ranks
def test_a_pipelines_first_stage_may_keep_even_a_tied_embedding_in_host_memory(tmp_path, device):
    folder = write_checkpoint(tmp_path, tie_word_embeddings=True, num_hidden_layers=2).folder
    fields = {"device": device, "pp": 2, "devices": [0, 0], "session_len": 64, "max_batch_size": 2}
    fields |= {"max_prefill_token_num": 64, "cache_tokens": 128}

    def run(**more):
        with Engine(folder, **fields, **more) as engine:
            (reply,) = engine.infer([random_prompt(9)], max_new_tokens=4, ignore_eos=True, logprobs=1)
            return engine._runtime.plan.stages, reply.logprobs

    roomy, expected = run()
    first, last = (planned_bytes(stage) + stage.margin_bytes for stage in roomy)
    tight, found = run(gpu_memory=[first - 1, last])
    assert [stage.host_embedding_bytes > 0 for stage in tight] == [True, False]
    assert found == expected


def test_a_tied_embedding_stays_on_the_card(tmp_path, device):
    folder = write_checkpoint(tmp_path, tie_word_embeddings=True, num_hidden_layers=1).folder
    fields = {"device": device, "session_len": 64, "max_batch_size": 1, "max_prefill_token_num": 64, "cache_tokens": 64}
    with Engine(folder, **fields) as engine:
        plan = engine._runtime.plan
    with pytest.raises(OutOfMemoryError):
        Engine(folder, **fields, gpu_memory=planned_bytes(plan) + plan.margin_bytes - 1)
