"""Load never changes an answer."""

import functools
import random

import pytest
from support.checkpoints import TOKENS, Quantization, write_checkpoint
from support.engines import answer, is_idle, random_prompt, replay

from turbo import Engine, GenerationConfig

GREEDY = GenerationConfig(max_new_tokens=120, ignore_eos=True, logprobs=5)
SEEDED = GenerationConfig(
    max_new_tokens=120,
    ignore_eos=True,
    logprobs=5,
    temperature=1.2,
    top_p=0.95,
    random_seed=11,
    repetition_penalty=1.3,
    presence_penalty=0.4,
    frequency_penalty=0.2,
)
PROMPTS = [random_prompt(150, seed=1), random_prompt(140, seed=2)]
CONFIGS = [GREEDY, SEEDED]
# Of the checkpoint, and of the cache.
FORMATS = {
    "bf16": ({"dtype": "bfloat16"}, 0),
    "awq": ({"dtype": "float16", "quantization": Quantization("awq")}, 0),
    "8-bit cache": ({"dtype": "float16"}, 8),
    "4-bit cache": ({"dtype": "float16"}, 4),
}


def bits(replies):
    return [(reply.token_ids, reply.logprobs) for reply in replies]


def until_preempted(engine):
    """On a busy machine one request may end before the next is queued, so a round may have to be repeated."""
    for _ in range(20):
        yield
        if engine.stats().preemptions > 0:
            return
    pytest.fail("no request was preempted")


@pytest.fixture(scope="module", params=FORMATS)
def start(request, tmp_path_factory):
    """Starts an engine on the CPU."""
    weights, quant_policy = FORMATS[request.param]
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3", **weights).folder
    return functools.partial(Engine, folder, device="cpu", quant_policy=quant_policy)


@pytest.fixture(scope="module")
def alone(start):
    with start(threads=1, enable_prefix_caching=False) as engine:
        replies = [answer(engine, prompt, gen_config=config) for prompt, config in zip(PROMPTS, CONFIGS, strict=True)]
    assert [len(reply.logprobs) for reply in replies] == [120, 120]
    return bits(replies)


def test_the_cpu_is_bit_identical_among_64_others(start, alone):
    rng = random.Random(0)
    others = [random_prompt(rng.randint(1, 40), seed=100 + i) for i in range(64)]
    theirs = [GenerationConfig(max_new_tokens=rng.randint(5, 30), ignore_eos=True, top_k=i % 9) for i in range(64)]
    with start(threads=2, max_batch_size=66) as engine:
        replies = engine.infer(others[:31] + PROMPTS + others[31:], theirs[:31] + CONFIGS + theirs[31:])
    assert bits(replies[31:33]) == alone


@pytest.mark.parametrize("chunk", [1, 7, 64, 65])
def test_the_cpu_is_bit_identical_at_any_chunk_size(start, alone, chunk):
    with start(threads=1, max_prefill_token_num=chunk) as engine:
        assert bits(engine.infer(PROMPTS, CONFIGS)) == alone


@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize("step", [1, -1], ids=["seeded last", "greedy last"])
def test_the_cpu_is_bit_identical_after_preemption(start, alone, caching, step):
    """The pool holds both prompts, but not both replies, so the later request gives way."""
    with start(threads=1, cache_tokens=512, enable_prefix_caching=caching) as engine:
        for _ in until_preempted(engine):
            assert bits(engine.infer(PROMPTS[::step], CONFIGS[::step])) == alone[::step]
        assert is_idle(engine)


def test_the_cpu_is_bit_identical_on_a_cache_hit(start, alone):
    with start(threads=1) as engine:
        engine.infer([[*prompt[:135], 1, 2, 3] for prompt in PROMPTS], max_new_tokens=2)
        replies = engine.infer(PROMPTS, CONFIGS)
    assert [reply.cached_tokens for reply in replies] == [128, 128]
    assert bits(replies) == alone


def worst_gap(engine, prompt, tokens):
    """How far the worst of `tokens` is, in logprob, from the best choice when they are replayed alone."""
    logits = replay(engine, prompt, tokens)[:, :TOKENS]
    return max(row.max() - row[token] for row, token in zip(logits, tokens, strict=True))


@pytest.mark.parametrize("switches", [{}, {"cuda_graphs": False, "async_": 0}], ids=["default", "plain steps"])
def test_each_token_chosen_under_load_is_the_best_alone(tiny, device, switches):
    """Chunked prefills among decodes, cache hits, preemption and cancellations, all at once."""
    ending = random_prompt(4, seed=9)
    prompts = [random_prompt(length, seed=length) + ending for length in (58, 57, 3, 66)]
    prompts.append([*prompts[-1], 5])
    lengths = [72, 72, 8, 8, 8]  # the first two come to three pages each, of the pool's five
    small = {"session_len": 192, "max_batch_size": 4, "max_prefill_token_num": 48, "cache_tokens": 320}
    with Engine(tiny, device=device, threads=1, **small, **switches) as engine:
        for _ in until_preempted(engine):
            work = zip([[1], *prompts], [60, *lengths], strict=True)
            dropped, *streams = [engine.stream_infer(p, max_new_tokens=n, ignore_eos=True) for p, n in work]
            next(dropped)
            dropped.close()
            answers = [[token for piece in stream for token in piece.token_ids] for stream in streams]
            assert list(map(len, answers)) == lengths
            for prompt, tokens in zip(prompts, answers, strict=True):
                assert worst_gap(engine, prompt, tokens) <= 0.05
        assert is_idle(engine)

        # A request that read another's pages would give that one's answer, though they end alike. It must not pass.
        assert worst_gap(engine, prompts[0], answers[1]) > 0.05
