import warnings

import numpy as np
import pytest
from support.checkpoints import START_OF_TURN
from support.engines import log_softmax, random_prompt, write_long_winded

from turbo import ChatTemplateConfig, Engine, GenerationConfig, RequestError, Response, TurbomindEngineConfig, pipeline

CPU = TurbomindEngineConfig(device="cpu", threads=1)
SHORT = GenerationConfig(max_new_tokens=8, ignore_eos=True)


@pytest.fixture(scope="module")
def pipe(tiny):
    with pipeline(tiny, backend_config=CPU) as pipe:
        yield pipe


def user(text):
    return {"role": "user", "content": text}


def test_one_prompt_gives_a_response_and_a_list_gives_a_list(pipe):
    single = pipe("Hi", SHORT)
    assert isinstance(single, Response)
    assert pipe([user("Hi")], gen_config=SHORT) == single
    assert pipe(["Hi"], SHORT) == pipe.infer([[user("Hi")]], [SHORT]) == [single]
    assert pipe([]) == []


def test_a_batch_may_be_any_iterable(pipe):
    texts, ids = ["a", "b"], [[1, 2], [3, 4]]
    assert pipe(tuple(texts), SHORT) == pipe(iter(texts), SHORT) == pipe(texts, SHORT, True, False)
    assert pipe(np.array(ids), SHORT) == pipe(ids, SHORT)
    assert pipe(np.array(ids[0]), SHORT) == pipe(ids, SHORT)[0]
    assert pipe.get_ppl(tuple(map(tuple, ids))) == pipe.get_ppl(ids)
    assert {piece.index for piece in pipe.stream_infer(texts, [SHORT, SHORT])} == {0, 1}


def test_a_failed_request_is_a_response(pipe):
    assert [reply.error_code for reply in pipe(["", "Hi"], SHORT)] == ["invalid_request", None]
    assert pipe(("Hi", object())).finish_reason == "error"
    assert [reply.finish_reason for reply in pipe(["", "Hi", ("Hi", object())], SHORT)] == ["error", "length", "error"]
    assert [piece.finish_reason for piece in pipe.stream_infer("x" * 2000)] == ["error"]


def test_streamed_pieces_are_told_apart_by_index(pipe):
    prompts, texts = ["a", "b", "c"], ["", "", ""]
    for piece in pipe.stream_infer(prompts, gen_config=SHORT):
        texts[piece.index] += piece.text
    assert texts == [reply.text for reply in pipe(prompts, SHORT)]


def test_a_session_sends_its_history(pipe):
    session = pipe.chat("One", gen_config=SHORT)
    first = session.response.text
    pieces = list(pipe.chat("Two", session, SHORT, stream_response=True))
    expected = pipe([user("One"), {"role": "assistant", "content": first}, user("Two")], SHORT)
    assert "".join(piece.text for piece in pieces) == expected.text
    assert (session.prompt, session.response.token_ids) == ("Two", expected.token_ids)
    assert session.history == [("One", first), ("Two", expected.text)]


def test_a_failed_turn_is_left_out_of_the_history(pipe):
    session = pipe.chat("x" * 2000, pipe.session())
    assert (session.response.finish_reason, session.history) == ("error", [])


@pytest.mark.parametrize("started", [False, True])
def test_a_session_aborts_its_reply(tmp_path, started):
    with pipeline(write_long_winded(tmp_path), CPU) as pipe:
        session = pipe.session()
        pieces = pipe.chat("Hi", session, GenerationConfig(max_new_tokens=None, ignore_eos=True), stream_response=True)
        if started:
            next(pieces)
        session.abort()
        assert list(pieces)[-1].finish_reason == session.response.finish_reason == "abort"


def test_get_ppl_is_the_mean_cross_entropy(pipe, tiny):
    ids = random_prompt(20)
    logprobs = log_softmax(Engine(tiny, CPU).logits(ids))
    losses = -logprobs[np.arange(19), ids[1:]]
    assert pipe.get_ppl([ids, ids[:2]]) == pytest.approx([losses.mean(), losses[0]], abs=1e-5)
    assert pipe.get_ppl(ids) == pipe.get_ppl([ids])
    with pytest.raises(RequestError, match="2 tokens"):
        pipe.get_ppl([1])


def test_a_chat_template_config_is_applied(pipe, tiny):
    template = ChatTemplateConfig("internvl-internlm2")
    template.meta_instruction, template.stop_words = "你是助手", ["<|im_start|>"]
    with pipeline(tiny, chat_template_config=template, backend_config=CPU) as custom:
        assert custom("Hi", SHORT) == pipe([{"role": "system", "content": "你是助手"}, user("Hi")], SHORT)
        assert custom("Hi", logit_bias={START_OF_TURN: 100}).finish_reason == "stop"


def test_it_warns_once_where_lmdeploy_would_have_been_greedy(tiny):
    with pipeline(tiny, CPU) as pipe, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pipe("Hi", GenerationConfig(do_sample=True, top_k=40, max_new_tokens=1))
        assert not caught
        for _ in range(2):
            pipe.chat("Hi", gen_config=GenerationConfig(top_k=40, max_new_tokens=1))
    assert [(warning.filename, "greedy" in str(warning.message)) for warning in caught] == [(__file__, True)]
