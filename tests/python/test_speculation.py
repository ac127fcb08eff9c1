"""Drafts change no answer. The model mostly follows its last token, so both sources are often right and often wrong."""

import functools
import json

import pytest
from support.agents import json_format, record, regex_format
from support.drafts import write_with_head
from support.engines import answer, is_idle, log_softmax, random_prompt, replay
from support.experts import write_hybrid_experts
from support.ranks import ranks_on
from support.servers import command
from support.vision_models import picture, question, write_qwen_vl

from turbo import Engine, GenerationConfig, ModelError
from turbo.cli import main

LONG = {"max_new_tokens": 90, "ignore_eos": True, "logprobs": 3}
PENALTIES = {"repetition_penalty": 1.02, "presence_penalty": 0.05, "frequency_penalty": 0.04}
LETTERS = dict.fromkeys(range(64, 71), 20)  # a to g, so the head mostly drafts what the grammar allows
LIST = {"type": "array", "items": record(name={"enum": ["abc", "abd"]}), "minItems": 6, "maxItems": 6}
CONFIGS = [
    GenerationConfig(**LONG),
    GenerationConfig(**LONG, temperature=0.2, top_p=0.95, random_seed=11),
    GenerationConfig(**LONG, **PENALTIES, logit_bias={5: 1.5, 77: -2}),
    GenerationConfig(max_new_tokens=None, ignore_eos=True),  # to the end of the session
    GenerationConfig(max_new_tokens=90, logprobs=1, logit_bias=LETTERS, response_format=regex_format("[a-f]{60}")),
    GenerationConfig(max_new_tokens=120, response_format=json_format(LIST), temperature=0.2, random_seed=3),
]
PROMPTS = [random_prompt(70 + index, seed=index % 4) for index in range(len(CONFIGS))]
SOURCES = ["ngram", "mtp"]


def bits(replies):
    return [(reply.token_ids, reply.logprobs, reply.text, reply.finish_reason) for reply in replies]


def assert_some_were_right_and_some_wrong(engine):
    stats = engine.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert is_idle(engine)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_with_head(tmp_path_factory.mktemp("model"), memory=0.03, nested=False).folder


@pytest.fixture(scope="module")
def start(folder):
    return functools.partial(Engine, folder, device="cpu", session_len=200, max_batch_size=8, threads=2)


@pytest.fixture(scope="module")
def plain(start):
    @functools.cache
    def answers(**fields):
        with start(**fields) as engine:
            return bits(engine.infer(PROMPTS, CONFIGS))

    return answers


@pytest.mark.parametrize("source", SOURCES)
def test_each_kind_of_request_drafts_and_keeps_its_answer_alone_and_on_a_cache_hit(start, plain, source):
    with start(speculative=source) as engine:
        for prompt, config, expected in zip(PROMPTS, CONFIGS, plain(), strict=True):
            before = engine.stats().accepted_tokens
            replies = [answer(engine, prompt, gen_config=config) for _ in range(2)]
            assert bits(replies) == [expected] * 2 and replies[1].cached_tokens == 64
            assert engine.stats().accepted_tokens > before or config is CONFIGS[-1]  # a random head writes no JSON
        assert_some_were_right_and_some_wrong(engine)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("fields", [{}, {"quant_policy": 4}, {"tp": 2}], ids=["alone", "4-bit cache", "two ranks"])
def test_a_batch_keeps_its_answers(start, plain, source, fields):
    with start(speculative=source, speculative_num_draft_tokens=5, max_prefill_token_num=33, **fields) as engine:
        assert bits(engine.infer(PROMPTS, CONFIGS)) == plain(**fields)
        assert_some_were_right_and_some_wrong(engine)


@pytest.mark.parametrize("source", SOURCES)
def test_preempted_requests_keep_their_answers(start, source):
    fields = {"speculative": source, "speculative_num_draft_tokens": 3}
    with start(**fields) as engine:
        state_tokens = 64 * engine._runtime.plan.state_blocks
    with start() as engine:
        expected = bits(engine.infer(PROMPTS[:2], CONFIGS[3]))
    with start(cache_tokens=state_tokens + 6 * 64, **fields) as engine:
        for _ in range(20):  # one may end before the other is queued
            assert bits(engine.infer(PROMPTS[:2], CONFIGS[3])) == expected
            if engine.stats().preemptions:
                break
        assert engine.stats().preemptions > 0
        assert_some_were_right_and_some_wrong(engine)


@pytest.mark.parametrize("source", SOURCES)
def test_every_kind_of_end_falls_on_the_same_token(start, plain, source):
    tokens, *_ = plain()[0]
    _, _, letters, _ = plain()[4]
    ends = [{"max_new_tokens": count} for count in range(60, 69)]
    ends += [{"stop_token_ids": [tokens[-1]], "min_new_tokens": count} for count in range(60, 69)]
    requests = [(PROMPTS[0], GenerationConfig(**LONG | end)) for end in ends]
    for count in range(40, 49):
        end = {"stop_words": [letters[-3:]], "min_new_tokens": count, "response_format": CONFIGS[4].response_format}
        requests.append((PROMPTS[4], GenerationConfig(logprobs=0, logit_bias=LETTERS, **end)))
    with start() as engine:
        expected = engine.infer(*map(list, zip(*requests, strict=True)))
    assert any(reply.stop_word for reply in expected)
    with start(speculative=source, speculative_num_draft_tokens=7) as engine:
        assert bits(answer(engine, prompt, gen_config=config) for prompt, config in requests) == bits(expected)
        assert_some_were_right_and_some_wrong(engine)


@pytest.mark.parametrize("source", SOURCES)
def test_a_next_turn_finds_only_what_was_accepted_in_the_cache(tiny, folder, source):
    """A model with no state can resume inside an answer, so one of those is tried too."""
    model, fields = folder if source == "mtp" else tiny, {"device": "cpu", "session_len": 400, "max_batch_size": 1}
    config = GenerationConfig(**LONG | {"max_new_tokens": 150}, logit_bias=dict.fromkeys((1, 2), 100))

    def turns(**more):
        with Engine(model, **fields, **more) as engine:
            first = answer(engine, PROMPTS[0], gen_config=config)
            second = answer(engine, PROMPTS[0] + first.token_ids, gen_config=CONFIGS[0])
            if more:
                assert_some_were_right_and_some_wrong(engine)
        return bits([first, second]), second.cached_tokens

    assert turns(speculative=source, speculative_num_draft_tokens=7) == turns()


def test_a_head_with_experts_in_4_bits_keeps_the_answers(tmp_path):
    write_with_head(tmp_path, memory=0.03, write=write_hybrid_experts, dtype="bfloat16")
    fields = {"device": "cpu", "session_len": 200, "max_batch_size": 2, "quantize": "int4"}
    with Engine(tmp_path, **fields) as engine:
        expected = bits(engine.infer(PROMPTS[:3], CONFIGS[:3]))
    with Engine(tmp_path, speculative="mtp", **fields) as engine:
        assert bits(answer(engine, PROMPTS[i], gen_config=CONFIGS[i]) for i in range(3)) == expected
        assert engine.stats().drafted_tokens > 0


def test_text_after_a_picture_keeps_its_answer(tmp_path):
    write_qwen_vl(tmp_path, write_text=functools.partial(write_with_head, memory=0.03))
    prompt, fields = question(picture(96, 64)), {"device": "cpu", "session_len": 400, "max_batch_size": 2}
    with Engine(tmp_path, **fields) as engine:
        expected = bits(answer(engine, prompt, gen_config=config) for config in CONFIGS[:2])
    with Engine(tmp_path, speculative="mtp", speculative_num_draft_tokens=3, **fields) as engine:
        assert bits(engine.infer([prompt] * 2, CONFIGS[:2])) == expected
        assert_some_were_right_and_some_wrong(engine)


@pytest.mark.parametrize(("source", "tp"), [("ngram", 1), ("mtp", 1), pytest.param("mtp", 2, marks=pytest.mark.ranks)])
def test_on_any_device_each_token_is_the_best_when_replayed(start, device, source, tp):
    with start(speculative=source, speculative_num_draft_tokens=3, max_batch_size=3, **ranks_on(device, tp)) as engine:
        replies = engine.infer(PROMPTS[:3], **LONG | {"max_new_tokens": 50})
        for prompt, reply in zip(PROMPTS, replies, strict=False):
            logprobs = log_softmax(replay(engine, prompt, reply.token_ids))
            for token, reported, row in zip(reply.token_ids, reply.logprobs, logprobs, strict=True):
                assert max(reported.values()) - reported[token] == 0 and abs(reported[token] - row[token]) < 0.05
        assert_some_were_right_and_some_wrong(engine)


def test_a_model_without_the_head_is_refused_with_the_remedy(tiny):
    with pytest.raises(ModelError, match=r"no multi-token-prediction head.*ngram"):
        Engine(tiny, device="cpu", speculative="mtp")


def test_the_plan_counts_the_head_its_pages_and_the_drafts_state(folder, capsys):
    def plan(*flags):
        assert main(["plan", str(folder), "--gpu", "v100-16gb", *flags]) == 0
        return capsys.readouterr().out

    plain, ngram, mtp = (json.loads(plan("--json", *flags)) for flags in ([], *(["--speculative", s] for s in SOURCES)))
    assert mtp["weights_bytes"] > ngram["weights_bytes"] == plain["weights_bytes"]
    assert mtp["kv_bytes_per_token"] == 2 * ngram["kv_bytes_per_token"] == 2 * plain["kv_bytes_per_token"]
    assert ngram["state_bytes_per_sequence"] > plain["state_bytes_per_sequence"]
    assert "MTP head" in plan("--speculative", "mtp")


def test_lmdeploys_flags_turn_it_on_and_the_metrics_give_its_rate(folder, tmp_path):
    flags = ["--speculative-algorithm", "qwen3_5_mtp", "--speculative-num-draft-tokens", "2", "--device", "cpu"]
    with command(tmp_path / "log", "api_server", folder, *flags, "--session-len", "256", "--threads", "1") as server:
        server.ask("/v1/completions", prompt="Once", max_tokens=100, temperature=0, ignore_eos=True)
        metrics = server.metrics()
        assert "no effect" not in server.log()
    drafted, accepted = (metrics[f"lmdeploy:spec_decode_num_{kind}_tokens_total"] for kind in ("draft", "accepted"))
    assert 0 < accepted < drafted and metrics["lmdeploy:spec_decode_mean_accept_rate"] == accepted / drafted
