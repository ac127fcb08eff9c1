"""/v1/completions, and the routes that only LMDeploy has."""

import numpy as np
import openai
import pytest
from openai.types import Completion
from support.engines import answer, log_softmax
from support.servers import MODEL, saying

PATH = "/v1/completions"


def plain(engine, prompt, **fields):
    return answer(engine, prompt, do_preprocess=False, **fields)


@pytest.mark.parametrize("prompt", ["Hi", [5, 6], ["Hi", "Ho"], [[5, 6], [7]]])
def test_each_prompt_gets_n_replies_in_order(server, cpu_engine, prompt):
    prompts = prompt if isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt]
    expected = [plain(cpu_engine, one, max_new_tokens=6) for one in prompts]
    request = {"model": MODEL, "prompt": prompt, "n": 2, "max_tokens": 6, "temperature": 0, "best_of": 1}
    whole = Completion.model_validate(server.ask(PATH, **request))
    assert [choice.text for choice in whole.choices] == [reply.text for reply in expected for _ in range(2)]
    assert whole.usage.prompt_tokens == sum(reply.input_token_len for reply in expected)

    texts = [""] * len(whole.choices)
    with openai.OpenAI(base_url=server.url + "/v1", api_key="none") as client:
        for chunk in client.completions.create(**request, stream=True):
            texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in whole.choices]


def test_logprobs_name_tokens_and_their_places(server, cpu_engine):
    with saying(cpu_engine, "aéb"):
        logprobs = server.ask(PATH, prompt="Hi", logprobs=2)["choices"][0]["logprobs"]
    assert logprobs["tokens"] == ["a", r"bytes:\xc3", r"bytes:\xa9", "b"]
    assert logprobs["text_offset"] == [0, 1, 2, 2]
    ids = cpu_engine._runtime.tokenizer.encode("Hiaéb", add_bos=False)
    rows = log_softmax(cpu_engine.logits(ids)[1:-1])
    np.testing.assert_allclose(logprobs["token_logprobs"], rows[range(4), ids[2:]], atol=1e-4)
    best = -np.sort(-rows[:, : cpu_engine._runtime.token_limit])[:, :2]
    np.testing.assert_allclose([list(top.values())[:2] for top in logprobs["top_logprobs"]], best, atol=1e-4)


def test_echo_puts_the_prompt_first(server, cpu_engine):
    ids = cpu_engine._runtime.tokenizer.encode("Hé", add_bos=False)
    with saying(cpu_engine, "llo"):
        assert server.ask(PATH, prompt=ids, echo=True)["choices"][0]["text"] == "Héllo"
        assert "".join(event["choices"][0]["text"] for event in server.events(PATH, prompt="Hé", echo=True)) == "Héllo"


def test_generate(server, cpu_engine):
    expected = plain(cpu_engine, "Hi", max_new_tokens=128, ignore_eos=True, logprobs=0)
    request = {"prompt": "Hi", "temperature": 0, "ignore_eos": True, "return_logprob": True}
    assert server.ask("/generate", **request) == {
        "text": expected.text,
        "output_ids": expected.token_ids,
        "meta_info": {
            "prompt_tokens": 2,
            "completion_tokens": 128,
            "finish_reason": {"type": "length"},
            "output_token_logprobs": [
                [row[id], id] for id, row in zip(expected.token_ids, expected.logprobs, strict=True)
            ],
        },
    }
    assert [id for event in server.events("/generate", **request) for id in event["output_ids"]] == expected.token_ids


def test_generate_gives_the_best_tokens_of_each_step(server, cpu_engine):
    reply = server.ask(
        "/generate", input_ids=[1, 2], max_tokens=1, return_logprob=True, top_logprobs_num=3, ignore_eos=True
    )
    logprobs = log_softmax(cpu_engine.logits([1, 2])[-1])[: cpu_engine._runtime.token_limit]
    best = np.argsort(-logprobs)[:3]
    (row,) = reply["meta_info"]["output_top_logprobs"]
    assert np.array(row) == pytest.approx(np.stack([logprobs[best], best], axis=1), abs=1e-4)


def test_encode_and_score(server, cpu_engine):
    encoded = server.ask("/v1/encode", input="Hello")
    ids = encoded["input_ids"]
    assert encoded["length"] == len(ids) == 5
    assert server.ask("/v1/encode", input=["Hello", ""]) == {"input_ids": [ids, []], "length": [5, 0]}
    templated = server.ask("/v1/encode", input="Hello", do_preprocess=True)
    assert templated["length"] == answer(cpu_engine, "Hello", max_new_tokens=1).input_token_len

    expected = -log_softmax(cpu_engine.logits(ids))[range(4), ids[1:]].mean()
    assert [server.ask("/get_ppl", input=form)["ppl"] for form in ("Hello", ids)] == pytest.approx([expected] * 2)


def test_routes_that_are_off_or_absent_say_so(server):
    assert server.get("/is_sleeping").json() == {"is_sleeping": False}
    assert "--allow-terminate-by-client" in server.get("/terminate").json()["message"]
    assert "--enable-abort-handling" in server.post("/abort_request", json={"abort_all": True}).json()["message"]
    assert "does not support /v1/embeddings" in server.post("/v1/embeddings", json={}).json()["message"]
    assert server.get("/health").json()["status"] == "healthy"
