"""A calibrated 4-bit SmolLM2, which takes minutes to make, so TURBO_AWQ_MODEL names one:

turbo convert HuggingFaceTB/SmolLM2-135M-Instruct FOLDER --quantize awq
"""

import os

import pytest
from support.engine_format import load, meant_weights
from support.engines import answer, log_softmax
from support.rounding import unrounded

from turbo import Engine

FOLDER = os.environ.get("TURBO_AWQ_MODEL")


@pytest.mark.skipif(not FOLDER, reason="TURBO_AWQ_MODEL names no AWQ quantisation of SmolLM2")
def test_it_answers_sensibly_and_as_transformers_does_on_the_same_weights(device):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    spec, arrays = load(FOLDER)
    assert {(slot.projection.bits, slot.projection.group) for slot in spec.slots() if "layers" in slot.name} == {
        (4, 64)
    }
    config = transformers.AutoConfig.from_pretrained(FOLDER)
    vars(config).pop("quantization_config", None)
    oracle = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).requires_grad_(False)
    weights = {name: torch.from_numpy(values) for name, values in meant_weights(spec, arrays).items()}
    oracle.load_state_dict({"lm_head.weight": weights["model.embed_tokens.weight"], **weights})

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    with unrounded(), Engine(FOLDER, device=device, session_len=256, max_batch_size=1) as engine:
        reply = answer(engine, messages, max_new_tokens=32, logprobs=5)
        backend = engine.stats().backend

    expected = log_softmax(oracle(torch.tensor([prompt + reply.token_ids[:-1]])).logits[0, len(prompt) - 1 :].numpy())
    rows = zip(reply.logprobs, expected, strict=True)
    error = max(abs(logprob - full[token]) for best, full in rows for token, logprob in best.items())
    print(f"{backend}: {reply.text!r}; logprobs within {error:.4f}")
    assert "Paris" in reply.text
    assert error < 0.05
