"""A trained vision-language model, fetched by its hub id, on photographs."""

import base64
import os
from pathlib import Path

import numpy as np
import openai
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image
from support.engines import answer, log_softmax
from support.rounding import unrounded
from support.servers import serving
from support.vision_models import question

from turbo import Engine

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTOGRAPHS = Path(__file__).with_name("photographs")

# One tile, unless the variable is set. The model's own size, 2048, gives 13, which take minutes on two cores.
SIZE = {"longest_edge": int(os.environ.get("TURBO_SMOLVLM_EDGE", 512))}


@pytest.fixture(scope="module")
def engine():
    try:
        hf_hub_download(MODEL, "config.json")
    except OSError as problem:
        pytest.skip(f"{MODEL} is not cached and cannot be fetched: {problem}")
    with unrounded(four_bits=False):
        engine = Engine(MODEL, device="cpu", session_len=2048, max_batch_size=2)
    with engine:
        yield engine


def test_its_logprobs_agree_with_transformers(engine):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    photograph, text = Image.open(PHOTOGRAPHS / "cat.jpg"), "Describe this picture."
    messages = question(photograph, text=text)
    messages[0]["content"][0]["image_url"]["size"] = SIZE
    reply = answer(engine, messages, max_new_tokens=16, logprobs=5)

    processor = transformers.AutoProcessor.from_pretrained(MODEL, backend="pil")
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}
    prompt = processor.apply_chat_template([turn], add_generation_prompt=True)
    inputs = processor(text=prompt, images=[photograph], size=SIZE, return_tensors="pt")
    ids = torch.tensor([inputs["input_ids"][0].tolist() + reply.token_ids[:-1]])
    assert reply.input_token_len == inputs["input_ids"].shape[1]

    oracle = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    logits = oracle(input_ids=ids, pixel_values=inputs["pixel_values"], logits_to_keep=len(reply.token_ids)).logits
    expected = log_softmax(logits[0].numpy())
    errors = [row[token] - full[token] for row, full in zip(reply.logprobs, expected, strict=True) for token in row]
    assert np.abs(errors).max() < 0.05  # keys and values are rounded to fp16, so the bound is that of an fp16 model


@pytest.mark.parametrize("subject", ["cat", "coffee"])
def test_it_says_what_a_photograph_shows_to_the_openai_client(engine, subject):
    url = "data:image/jpeg;base64," + base64.b64encode((PHOTOGRAPHS / f"{subject}.jpg").read_bytes()).decode()
    messages = question(url, text="What is in this picture?")
    messages[0]["content"][0]["image_url"]["size"] = SIZE
    with serving(engine) as server, openai.OpenAI(base_url=f"{server.base_url}/v1", api_key="none") as client:
        model = client.models.list().data[0].id
        reply = client.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=24)
    assert subject in reply.choices[0].message.content.lower()
