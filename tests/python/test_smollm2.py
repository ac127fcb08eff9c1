"""A trained model, fetched by its hub id."""

import json

import jsonschema
import pytest
from huggingface_hub import hf_hub_download
from support.agents import json_format, record, tool
from support.engines import answer, log_softmax
from support.rounding import unrounded

from turbo import Engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def engine():
    try:
        hf_hub_download(MODEL, "config.json")
    except OSError as problem:
        pytest.skip(f"{MODEL} is not cached and cannot be fetched: {problem}")
    with unrounded(four_bits=False):
        engine = Engine(MODEL, device="cpu", session_len=512)
    with engine:
        yield engine


def test_it_streams_a_sensible_answer(engine):
    pieces = list(engine.stream_infer("What is the capital of France?", max_new_tokens=64))
    assert "".join(piece.text for piece in pieces).startswith("The capital of France is Paris.")
    assert pieces[-1].finish_reason == "stop"


def test_its_logprobs_agree_with_transformers(engine):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    messages = [{"role": "user", "content": "Why is the sky blue? 😀"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    reply = answer(engine, messages, max_new_tokens=24, logprobs=5)
    assert (reply.input_token_len, reply.text) == (len(prompt), tokenizer.decode(reply.token_ids))

    oracle = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    expected = log_softmax(oracle(torch.tensor([prompt + reply.token_ids[:-1]])).logits[0, len(prompt) - 1 :].numpy())
    errors = [
        abs(logprob - full[i]) for row, full in zip(reply.logprobs, expected, strict=True) for i, logprob in row.items()
    ]
    assert max(errors) < 0.05  # keys and values are rounded to fp16, so the bound is that of an fp16 model


def test_it_fills_in_a_schema_and_makes_the_call_that_is_demanded(engine):
    schema = record(capital={"type": "string"}, in_europe={"type": "boolean"})
    question = "Answer in JSON: what is the capital of France?"
    reply = answer(engine, question, response_format=json_format(schema), max_new_tokens=64)
    jsonschema.validate(json.loads(reply.text), schema)
    assert json.loads(reply.text)["capital"] == "Paris"

    reply = answer(engine, question, tools=[tool("tell", schema)], tool_choice="required", parallel_tool_calls=False)
    jsonschema.validate(json.loads(reply.tool_calls[0]["function"]["arguments"]), schema)
