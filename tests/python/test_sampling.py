"""Each field of GenerationConfig, from the call to the reply."""

import math
from collections import Counter

import numpy as np
import pytest
import tokenizers
from support.checkpoints import (
    END_OF_TEXT,
    END_OF_TURN,
    START_OF_TURN,
    TOKENS,
    VOCABULARY,
    edit_json,
    write_checkpoint,
    write_json,
)
from support.engines import answer, is_idle, log_softmax, random_prompt, replay

from turbo import Engine, GenerationConfig

PROMPT = random_prompt(5)
SOME = {"max_new_tokens": 8, "ignore_eos": True}
WILD = {"temperature": 5.0, "top_k": 0}


@pytest.fixture(scope="module")
def tolerance(device):
    """Between a decode step and its replay in a prefill. The CPU's logits are the same; only the softmax rounds."""
    return {"cpu": 1e-5, "cuda": 0.05}[device]


@pytest.fixture(scope="module")
def library(tiny):
    return tokenizers.Tokenizer.from_file(str(tiny / "tokenizer.json"))


@pytest.fixture(scope="module")
def letters(library):
    """Fields that make the reply "ABCDEFGHIJKL": each letter is preferred to the next, and used once."""
    bias = {library.token_to_id(letter): 5000 - 100 * i for i, letter in enumerate("ABCDEFGHIJKL")}
    return {"logit_bias": bias, "presence_penalty": 10_000, "max_new_tokens": 12}


def tokens(engine, **fields):
    return answer(engine, PROMPT, **SOME | fields).token_ids


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0, "top_k": 40},
        {"do_sample": False, **WILD},
        {"temperature": 0.0001},
        {"temperature": 1e-300},
        {"top_p": 0.0001, **WILD},
        {"top_p": 1e-300, **WILD},
        {"min_p": 1, **WILD},
        {"temperature": 5, "top_k": 1},
    ],
)
def test_settings_that_mean_greedy(engine, fields):
    assert tokens(engine, random_seed=0, **fields) == tokens(engine)


@pytest.mark.parametrize(
    "fields", [{"do_sample": True}, {"temperature": 1}, {"top_k": 9}, {"top_p": 0.9}, {"min_p": 0}]
)
def test_settings_that_mean_sampling(engine, fields):
    assert tokens(engine, random_seed=0, **fields) != tokens(engine)


def test_a_seed_repeats_an_answer_and_no_seed_does_not(engine):
    assert tokens(engine, random_seed=-7, **WILD) == tokens(engine, random_seed=-7, **WILD)
    assert tokens(engine, random_seed=1, **WILD) != tokens(engine, random_seed=1 + 2**32, **WILD)
    assert tokens(engine, **WILD) != tokens(engine, **WILD)


def test_samples_follow_the_filtered_distribution(tiny):
    draws, temperature, top_k, top_p = 2000, 1.5, 12, 0.8
    with Engine(tiny, device="cpu") as engine:
        logits = engine.logits([7])[0, :TOKENS]
        configs = [GenerationConfig(random_seed=seed) for seed in range(draws)]
        fields = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "max_new_tokens": 1, "ignore_eos": True}
        counts = Counter(reply.token_ids[0] for reply in engine.infer([[7]] * draws, configs, **fields))
    best = np.argsort(-logits)[:top_k]
    shares = np.exp(log_softmax(logits[best] / temperature))
    kept = np.searchsorted(np.cumsum(shares), top_p) + 1
    assert set(counts) == set(best[:kept])
    for token, share in zip(best[:kept], shares[:kept] / shares[:kept].sum(), strict=True):
        assert abs(counts[token] - draws * share) < 4 * math.sqrt(draws * share * (1 - share))


@pytest.mark.parametrize("fields", [{"top_k": 3}, {"top_p": 0.02}, {"min_p": 0.8}])
def test_a_filter_keeps_only_the_likeliest_tokens(engine, fields):
    def ranks(**given):
        reply = answer(engine, PROMPT, logprobs=20, random_seed=3, **SOME | WILD | given)
        return [
            sum(p > row[token] for p in row.values())
            for token, row in zip(reply.token_ids, reply.logprobs, strict=True)
        ]

    assert max(ranks(**fields)) < fields.get("top_k", 20) <= max(ranks())


def test_logprobs_are_the_models_own(engine, tolerance):
    reply = answer(engine, PROMPT, logprobs=3, random_seed=0, repetition_penalty=2, **SOME, **WILD)
    expected = log_softmax(replay(engine, PROMPT, reply.token_ids))
    for token, row, full in zip(reply.token_ids, reply.logprobs, expected, strict=True):
        assert token in row
        assert len(row) in (3, 4)
        assert row == pytest.approx({i: full[i] for i in row}, abs=tolerance)
        assert sorted(row.values())[-3:] == pytest.approx(np.sort(full[:TOKENS])[-3:], abs=tolerance)
    chosen_only = answer(engine, PROMPT, logprobs=0, **SOME)
    assert [list(row) for row in chosen_only.logprobs] == [[token] for token in chosen_only.token_ids]
    assert answer(engine, PROMPT, **SOME).logprobs is None


@pytest.mark.parametrize(("repetition", "presence", "frequency"), [(0.3, 0, 0), (1, -4, 0), (1, 0, -3), (3, -5, 0.5)])
def test_penalties_follow_their_formulas(engine, tolerance, repetition, presence, frequency):
    chosen = tokens(engine, repetition_penalty=repetition, presence_penalty=presence, frequency_penalty=frequency)
    assert chosen != tokens(engine)
    for step, logits in enumerate(replay(engine, PROMPT, chosen)[:, :TOKENS]):
        counts = np.bincount(np.array(chosen[:step], int), minlength=TOKENS)
        seen = np.isin(np.arange(TOKENS), PROMPT + chosen[:step])
        logits = np.where(seen, np.where(logits > 0, logits / repetition, logits * repetition), logits)
        logits -= presence * (counts > 0) + frequency * counts
        assert logits.max() - logits[chosen[step]] <= tolerance / min(repetition, 1)


def test_banned_tokens_are_never_chosen(engine, library, letters):
    first = tokens(engine)[0]
    assert first not in tokens(engine, bad_token_ids=[first])
    assert first not in tokens(engine, logit_bias={first: -math.inf})
    assert answer(engine, PROMPT, **letters | {"bad_words": ["B"], "max_new_tokens": 3}).text == "ACD"


def test_the_padding_of_the_vocabulary_is_never_sampled(engine):
    padding = dict.fromkeys(range(TOKENS, VOCABULARY), 100)
    assert max(tokens(engine, logit_bias=padding)) < TOKENS
    reply = answer(
        engine, PROMPT, temperature=1000, top_k=0, logprobs=1024, random_seed=0, max_new_tokens=60, ignore_eos=True
    )
    assert all(sorted(row) == list(range(TOKENS)) for row in reply.logprobs)


def test_a_stop_token_is_left_out_unless_asked_for(engine, library, letters):
    fields = {**letters, "stop_token_ids": [library.token_to_id("C")], "logprobs": 0}
    for include, text in ((False, "AB"), (True, "ABC")):
        reply = answer(engine, PROMPT, include_stop_str_in_output=include, **fields)
        assert (reply.text, reply.token_ids, reply.finish_reason) == (text, library.encode(text).ids, "stop")
        assert reply.generate_token_len == len(reply.logprobs) == len(text)


def test_end_tokens_obey_their_fields(engine):
    eager = {"logit_bias": {END_OF_TURN: 100}, "max_new_tokens": 5}
    reply = answer(engine, PROMPT, **eager)
    assert (reply.text, reply.token_ids, reply.finish_reason) == ("", [], "stop")
    assert answer(engine, PROMPT, include_stop_str_in_output=True, **eager).text == "<|im_end|>"
    reply = answer(engine, PROMPT, min_new_tokens=3, **eager)
    assert (reply.generate_token_len, reply.finish_reason) == (3, "stop")
    reply = answer(engine, PROMPT, ignore_eos=True, **eager)
    assert (reply.text, reply.token_ids, reply.finish_reason) == ("", [END_OF_TURN] * 5, "length")
    assert answer(engine, PROMPT, ignore_eos=True, skip_special_tokens=False, **eager).text == "<|im_end|>" * 5


def test_any_end_token_that_the_checkpoint_names_stops_a_reply(tmp_path):
    folder = write_checkpoint(tmp_path).folder
    edit_json(folder / "config.json", eos_token_id=END_OF_TEXT)
    write_json(folder / "generation_config.json", {"eos_token_id": [5, 6]})
    with Engine(folder, device="cpu") as engine:
        for token in (END_OF_TEXT, 5, 6, END_OF_TURN, 7):
            reply = answer(engine, PROMPT, logit_bias={token: 100}, max_new_tokens=1)
            assert reply.finish_reason == ("length" if token == 7 else "stop")


@pytest.mark.parametrize(
    ("fields", "text", "count", "reason"),
    [
        ({"stop_words": ["DEFGHIJ"]}, "ABC", 10, "stop"),
        ({"stop_words": ["DEFGHIJ", "F"]}, "ABCDE", 6, "stop"),
        ({"stop_words": ["CD"], "include_stop_str_in_output": True}, "ABCD", 4, "stop"),
        ({"stop_words": ["KL"]}, "ABCDEFGHIJ", 12, "stop"),
        ({"stop_words": ["BCx", "KLM"]}, "ABCDEFGHIJKL", 12, "length"),
        ({"stop_words": ["B", "E"], "min_new_tokens": 3}, "ABCD", 5, "stop"),
    ],
)
def test_stop_words_match_across_tokens(engine, letters, fields, text, count, reason):
    whole = answer(engine, PROMPT, **letters, **fields)
    assert (whole.text, len(whole.token_ids), whole.generate_token_len, whole.finish_reason) == (
        text,
        count,
        count,
        reason,
    )
    pieces = list(engine.stream_infer(PROMPT, **letters, **fields))
    assert ("".join(piece.text for piece in pieces), pieces[-1].finish_reason) == (text, reason)
    assert is_idle(engine)


def test_a_special_token_works_as_a_stop_word(engine):
    reply = answer(engine, PROMPT, logit_bias={START_OF_TURN: 100}, stop_words=["<|im_start|>"], max_new_tokens=3)
    assert (reply.token_ids, reply.finish_reason) == ([], "stop")


def test_stray_bytes_stream_as_the_library_decodes_them(engine, library):
    pieces = list(engine.stream_infer(PROMPT, random_seed=5, max_new_tokens=30, ignore_eos=True, **WILD))
    text = "".join(piece.text for piece in pieces)
    assert text == library.decode([token for piece in pieces for token in piece.token_ids])
    assert "\ufffd" in text
