import asyncio
import inspect
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.checkpoints import VOCABULARY
from support.engines import answer, is_idle, random_prompt

from turbo import Engine, GenerationConfig, RequestError

SHORT = {"max_new_tokens": 6, "ignore_eos": True}


def test_streamed_pieces_add_up_to_the_whole_reply(engine):
    fields = {"max_new_tokens": 12, "ignore_eos": True, "logprobs": 2, "temperature": 1.5, "random_seed": 1}
    whole = answer(engine, "Hello", **fields)
    stream = engine.stream_infer("Hello", **fields)
    assert inspect.isgenerator(stream)
    pieces = list(stream)
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
    assert [row for piece in pieces for row in piece.logprobs] == whole.logprobs
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    assert (pieces[-1].generate_token_len, pieces[-1].input_token_len) == (12, 24)
    assert is_idle(engine)


def test_every_form_of_a_prompt_gets_the_same_answer(engine):
    assert answer(engine, "Hi", **SHORT) == answer(engine, [{"role": "user", "content": "Hi"}], **SHORT)
    plain = answer(engine, "!#", do_preprocess=False, **SHORT)
    assert plain == answer(engine, [0, 2], **SHORT) == answer(engine, np.array([0, 2], np.uint8), **SHORT)


def test_fields_are_laid_over_the_config_without_changing_it(engine):
    config = GenerationConfig(**SHORT)
    assert answer(engine, [1], gen_config=config, max_new_tokens=2).generate_token_len == 2
    assert config == GenerationConfig(**SHORT)


@pytest.mark.parametrize("limit", [None, 256, 10**30])
def test_a_reply_is_clamped_to_what_the_session_has_left(engine, limit):
    reply = answer(engine, random_prompt(253), max_new_tokens=limit, ignore_eos=True)
    assert (reply.generate_token_len, reply.finish_reason) == (3, "length")


@pytest.mark.parametrize(
    ("prompt", "fields", "cause"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([1, VOCABULARY], {}, f"{VOCABULARY}, out of range"),
        ([-1], {}, "-1, out of range"),
        ([2**70], {}, "out of range"),
        ([10**5000], {}, "out of range"),
        ([1] * 300, {}, "300 tokens.*256"),
        ([1] * 256, {}, "256 tokens.*256"),
        ([1], {"temperature": math.nan}, "temperature"),
        ([1], {"stop_token_ids": [VOCABULARY]}, "stop_token_ids"),
        ([1], {"logit_bias": {VOCABULARY: 1}}, "logit_bias"),
        ([1], {"bad_words": ["several"]}, "bad_words"),
        ([1], {"max_tokens": 1}, "did you mean"),
        ([1], {"gen_config": {"top_k": 1}}, "GenerationConfig"),
    ],
)
def test_bad_input_is_refused_at_the_call_and_the_engine_goes_on(engine, prompt, fields, cause):
    with pytest.raises(RequestError, match=cause):
        engine.stream_infer(prompt, **fields)
    assert is_idle(engine)
    assert answer(engine, [1], max_new_tokens=1, ignore_eos=True).generate_token_len == 1


def test_infer_keeps_order_and_loses_no_row_to_a_bad_one(engine):
    prompts = [random_prompt(1 + i % 5, seed=i) for i in range(20)]
    configs = [GenerationConfig(max_new_tokens=1 + -i % 3) for i in range(20)]
    prompts[3], prompts[19], configs[7].top_p = [], None, 5
    prompts[9:17] = [[VOCABULARY]] * 8  # as many as it admits at once
    replies = engine.infer(prompts, configs, ignore_eos=True)
    assert [reply.index for reply in replies] == list(range(20))
    for i, reply in enumerate(replies):
        if i in (3, 7, 19) or 9 <= i < 17:
            assert (reply.finish_reason, bool(reply.error_message)) == ("error", True)
        else:
            assert (reply.input_token_len, reply.generate_token_len) == (len(prompts[i]), configs[i].max_new_tokens)


def test_infer_refuses_a_call_that_is_wrong_as_a_whole(engine):
    assert engine.infer([]) == []
    with pytest.raises(RequestError, match="list of prompts"):
        engine.infer("Hello")
    with pytest.raises(RequestError, match=r"list of 1.*2 prompts"):
        engine.infer(["a", "b"], [GenerationConfig()])
    with pytest.raises(RequestError, match="top_k"):
        engine.infer(["a"], top_k=-2)


def test_infer_admits_lazily(tiny):
    with Engine(tiny, device="cpu", max_batch_size=2) as engine:
        queued = []

        class Watching(list):
            def tolist(self):
                stats = engine.stats()
                queued.append(stats.running + stats.waiting)
                return list(self)

        engine.infer([Watching([1, 2])] * 30, max_new_tokens=20, ignore_eos=True)
    assert (len(queued), max(queued) < 4) == (30, True)


def test_infer_shows_progress_when_asked(engine, capsys):
    engine.infer([[1], [2]], max_new_tokens=1, use_tqdm=True)
    assert "2/2" in capsys.readouterr().err


def test_logits_has_a_row_for_each_token(engine):
    logits = engine.logits(np.array(random_prompt(5)))
    assert (logits.shape, logits.dtype) == ((5, VOCABULARY), np.float32)
    for bad in ([], [VOCABULARY], "text", [1] * 257):
        with pytest.raises(RequestError):
            engine.logits(bad)


def test_stats_name_the_back_end(engine, device):
    stats = engine.stats()
    assert stats.backend.startswith(device + " ")
    assert stats.pages_total > 0 == stats.drafted_tokens == stats.accepted_tokens


def test_threads_and_event_loops_share_an_engine(tiny):
    prompts = [random_prompt(3 + i, seed=i) for i in range(12)]
    with Engine(tiny, device="cpu", max_batch_size=4) as engine:

        async def stream(prompt):
            return [token async for piece in engine.astream_infer(prompt, **SHORT) for token in piece.token_ids]

        async def gather():
            return await asyncio.gather(*map(stream, prompts))

        def streams():
            return [[t for piece in engine.stream_infer(p, **SHORT) for t in piece.token_ids] for p in prompts]

        expected = [reply.token_ids for reply in engine.infer(prompts, **SHORT)]
        with ThreadPoolExecutor(6) as pool:
            runs = [pool.submit(work) for work in [streams, lambda: asyncio.run(gather())] * 3]
        assert [run.result() for run in runs] == [expected] * 6
        assert is_idle(engine)


def test_astream_infer_refuses_bad_input(engine):
    async def first():
        return await anext(engine.astream_infer([VOCABULARY]))

    with pytest.raises(RequestError, match="out of range"):
        asyncio.run(first())


def test_a_request_that_fails_while_running_fails_alone(engine):
    good, bad = engine.infer([[1, 2], [1, 2]], [None, GenerationConfig(bad_token_ids=range(VOCABULARY))], **SHORT)
    assert (good.finish_reason, bad.finish_reason) == ("length", "error")
    assert "banned" in bad.error_message
    assert bad.error_code == "internal_error"
