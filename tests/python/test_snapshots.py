"""Prefix caching for hybrid models, through snapshots of their recurrent state."""

import shutil

import pytest
from support.checkpoints import TOKENS
from support.engines import answer, is_idle, random_prompt, replay
from support.experts import write_hybrid_experts
from support.hybrids import write_hybrid
from support.ranks import ranks_on
from support.templates import FORGETS_REASONING

from turbo import Engine

PAGE = 64
SAMPLING = {"max_new_tokens": 20, "ignore_eos": True, "logprobs": 5, "temperature": 1.2, "random_seed": 11}
SYSTEM = {"role": "system", "content": "Answer in as few words as you can. " * 4}
OPENER = len("_assistant\n<think>\n")  # the generation prompt: a special token, then a token for each byte


def bits(reply):
    return reply.token_ids, reply.logprobs


def whole_pages(tokens):
    return tokens // PAGE * PAGE


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_hybrid(tmp_path_factory.mktemp("hybrid"), max_position_embeddings=8192).folder


@pytest.fixture(params=["small template", "Qwen3.6's template"])
def thinker(request, hybrid, tmp_path):
    template = FORGETS_REASONING
    if request.param != "small template":
        template = (request.getfixturevalue("shared") / "models/Qwen3.6-27B-AWQ/chat_template.jinja").read_text()
    folder = shutil.copytree(hybrid, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.ranks)])
def test_the_cpu_is_bit_identical_on_a_cache_hit(hybrid, tp):
    start = random_prompt(140)
    prompts = [start, start, start + random_prompt(70, seed=1)]
    prompts += [start[:100] + random_prompt(40, seed=seed) for seed in (2, 3)]  # the first of these finds the fork
    with Engine(hybrid, device="cpu", threads=1, tp=tp, enable_prefix_caching=False) as engine:
        alone = [bits(answer(engine, prompt, **SAMPLING)) for prompt in prompts]
        assert engine.stats().pages_cached == 0
    with Engine(hybrid, device="cpu", threads=1, tp=tp) as engine:
        replies = [answer(engine, prompt, **SAMPLING) for prompt in prompts]
        assert is_idle(engine)
    assert [reply.cached_tokens for reply in replies] == [0, 128, 128, 0, 64]
    assert list(map(bits, replies)) == alone


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.ranks)])
def test_the_cpu_is_bit_identical_in_a_pool_that_evicts_and_preempts(hybrid, tp):
    """A state takes about 7 blocks, so the pool holds three at most, and not with their replies."""
    prompts = [random_prompt(70, seed=i % 2) + random_prompt(10 + 9 * i, seed=10 + i) for i in range(8)]
    sampling = SAMPLING | {"max_new_tokens": 150}
    with Engine(hybrid, device="cpu", threads=1, tp=tp, enable_prefix_caching=False) as engine:
        expected = list(map(bits, engine.infer(prompts, **sampling)))
    with Engine(hybrid, device="cpu", threads=1, tp=tp, cache_tokens=23 * PAGE, max_prefill_token_num=50) as engine:
        hits = 0
        for _ in range(20):  # on a busy machine, one request may end before the next is queued
            answer(engine, prompts[0], max_new_tokens=1)
            dropped = engine.stream_infer(prompts[0], **sampling)
            hits += next(dropped).cached_tokens > 0
            dropped.close()
            assert list(map(bits, engine.infer(prompts, **sampling))) == expected
            if engine.stats().preemptions:
                break
        assert hits > 0
        assert engine.stats().preemptions > 0
        assert is_idle(engine)


def test_states_share_the_pool_with_a_quantised_cache_in_a_model_with_experts(tmp_path):
    """A state takes 8 of the 24 blocks, so two requests fit with their prompts, but not with their replies."""
    folder = write_hybrid_experts(tmp_path, max_position_embeddings=512).folder
    prompts = [random_prompt(140, seed=seed) for seed in (1, 2)]
    sampling, fields = SAMPLING | {"max_new_tokens": 150}, {"device": "cpu", "threads": 1, "quant_policy": 4}
    with Engine(folder, **fields, enable_prefix_caching=False) as engine:
        alone = [bits(answer(engine, prompt, **sampling)) for prompt in prompts]
    with Engine(folder, **fields, cache_tokens=16 * PAGE) as engine:
        answer(engine, prompts[0], max_new_tokens=1)
        resumed = answer(engine, prompts[0], **sampling)
        assert (resumed.cached_tokens, bits(resumed)) == (2 * PAGE, alone[0])
        for _ in range(20):  # on a busy machine, one request may end before the next is queued
            assert list(map(bits, engine.infer(prompts, **sampling))) == alone
            if engine.stats().preemptions:
                break
        assert engine.stats().preemptions > 0
        assert is_idle(engine)


def test_a_long_prompt_leaves_snapshots_at_intervals(hybrid):
    document = random_prompt(4200)
    with Engine(hybrid, device="cpu", threads=1) as engine:
        answer(engine, document + random_prompt(100, seed=1), max_new_tokens=1)
        assert answer(engine, document + random_prompt(100, seed=2), max_new_tokens=1).cached_tokens == 4096


def test_each_of_ten_turns_reuses_the_last_though_its_reasoning_is_dropped(thinker):
    messages, reusable, inside_the_opener = [SYSTEM], 0, 0
    with Engine(thinker, device="cpu", threads=1) as engine:
        for turn in range(10):
            messages.append({"role": "user", "content": f"Question {turn}: what then{'?' * 3 * turn}"})
            reply = answer(engine, messages, chat_template_kwargs={"enable_thinking": True}, **SAMPLING)
            assert reply.cached_tokens == reusable
            reusable = whole_pages(reply.input_token_len - OPENER)
            inside_the_opener += whole_pages(reply.input_token_len - 1) > reply.input_token_len - len("<think>\n")
            messages.append({"role": "assistant", "content": f"Answer {turn}.", "reasoning_content": "Let me see."})
        assert inside_the_opener > 0  # where a snapshot near the prompt's end would have been of no use

        other = answer(engine, [SYSTEM, {"role": "user", "content": "Hello"}], max_new_tokens=1)
        assert other.cached_tokens == whole_pages(len(SYSTEM["content"])) > 0
        assert is_idle(engine)
    with Engine(thinker, device="cpu", threads=1, enable_prefix_caching=False) as engine:
        assert bits(answer(engine, messages[:-1], **SAMPLING)) == bits(reply)


@pytest.mark.ranks
def test_tokens_chosen_after_a_hit_are_the_best_alone(hybrid, device):
    """One token follows the snapshot, so on a card the step that restores it is a graph."""
    prompts = [[*random_prompt(PAGE, seed=seed), 7] for seed in (1, 2)]
    small = {"session_len": 128, "max_batch_size": 2, "cache_tokens": 4096, "threads": 1}
    with Engine(hybrid, **ranks_on(device, 2), **small) as engine:
        engine.infer(prompts, max_new_tokens=1)
        replies = engine.infer(prompts, max_new_tokens=4, ignore_eos=True)
        assert [reply.cached_tokens for reply in replies] == [PAGE, PAGE]

        def worst_gap(prompt, reply):
            rows = replay(engine, prompt, reply.token_ids)[:, :TOKENS]
            return (rows.max(1) - rows[range(len(rows)), reply.token_ids]).max()

        assert max(map(worst_gap, prompts, replies)) <= 0.05
        assert worst_gap(prompts[0], replies[1]) > 0.05  # the other's snapshot would not pass
        assert is_idle(engine)
