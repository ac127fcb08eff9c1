"""/v1/chat/completions through the official client. The engine's own answers are the oracle."""

import json
from unittest import mock

import jsonschema
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support.checkpoints import edit_json, write_checkpoint
from support.engines import answer
from support.servers import MODEL, saying, serving

import turbo
from turbo.text import trial

PATH = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
TEMPLATE = (
    '{% if tools %}{{ tools | tojson }}Write <tool_call>{"name": ..., "arguments": ...}</tool_call>{% endif %}'
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{{ extra }}"
)
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "now"}},
]


def official(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def chat(server):
    with official(server) as client:
        yield client.chat.completions


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """A server whose model has tools and reasoning."""
    folder = write_checkpoint(tmp_path_factory.mktemp("agent")).folder
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    with turbo.Engine(folder, device="cpu", threads=1) as engine, serving(engine) as server:
        yield server


def both_ways(server, **request):
    """The message as it comes whole, and as the client gathers it from a stream."""
    with official(server) as client:
        whole = client.chat.completions.create(model=MODEL, messages=HELLO, **request)
        with client.chat.completions.stream(model=MODEL, messages=HELLO, **request) as stream:
            return whole.choices[0], stream.until_done().current_completion_snapshot.choices[0]


def test_a_reply_is_the_engines(server, cpu_engine):
    expected = answer(cpu_engine, HELLO, max_new_tokens=12)
    reply = ChatCompletion.model_validate(server.ask(PATH, model=MODEL, messages=HELLO, temperature=0, max_tokens=12))
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (expected.text, "length")
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (expected.input_token_len, 12)
    assert usage.total_tokens == expected.input_token_len + 12


def test_a_stream_of_several_replies_equals_the_whole(server):
    request = {"messages": HELLO, "n": 3, "seed": 7, "temperature": 2, "max_tokens": 40, "logprobs": True}
    whole = ChatCompletion.model_validate(server.ask(PATH, **request))
    events = server.events(PATH, **request, stream_options={"include_usage": True})
    *chunks, last = map(ChatCompletionChunk.model_validate, events)
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({chunk.id for chunk in chunks}) == 1
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        streamed = [entry.model_dump() for part in own[1:] for entry in part.logprobs.content]
        assert streamed == [entry.model_dump() for entry in choice.logprobs.content]
    assert len({choice.message.content for choice in whole.choices}) == 3


def test_logprobs_are_the_engines_best_first(chat, cpu_engine):
    expected = answer(cpu_engine, HELLO, max_new_tokens=4, logprobs=3)
    reply = chat.create(model=MODEL, messages=HELLO, temperature=0, max_tokens=4, logprobs=True, top_logprobs=3)
    entries = reply.choices[0].logprobs.content
    assert [[top.logprob for top in entry.top_logprobs] for entry in entries] == [
        sorted(row.values(), reverse=True) for row in expected.logprobs
    ]
    assert bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace") == expected.text


@pytest.mark.parametrize(
    "fields",
    [
        {"presence_penalty": 2, "frequency_penalty": 1},
        {"repetition_penalty": 3.0},
        {"temperature": 1.5, "top_k": 3, "seed": 1},
        {"temperature": 1.5, "top_p": 0.3, "min_p": 0.1, "seed": -5},
        {"logit_bias": {"65": 100}},
    ],
)
def test_sampling_fields_reach_the_sampler(server, cpu_engine, fields):
    def ids(**fields):
        reply = server.ask(PATH, messages=HELLO, max_tokens=48, ignore_eos=True, return_token_ids=True, **fields)
        return reply["choices"][0]["output_ids"]

    fields = {"temperature": 0, **fields}
    same = {"random_seed" if name == "seed" else name: value for name, value in fields.items()}
    assert ids(**fields) == answer(cpu_engine, HELLO, max_new_tokens=48, ignore_eos=True, **same).token_ids
    assert ids(**fields) != ids(temperature=0)


@pytest.mark.parametrize("nearly_greedy", [{"temperature": 0.0001}, {"top_p": 0.0001}])
def test_tiny_temperature_or_top_p_is_greedy(server, nearly_greedy):
    def text(**fields):
        return server.ask(PATH, messages=HELLO, max_tokens=8, **fields)["choices"][0]["message"]["content"]

    assert text(**nearly_greedy) == text(temperature=0)


def test_sampling_left_out_comes_from_the_defaults(cpu_engine):
    with serving(cpu_engine, defaults={"top_k": 1}) as server:
        texts = [server.ask(PATH, messages=HELLO, max_tokens=16, **more) for more in ({}, {"top_k": 0, "seed": 1})]
    greedy = answer(cpu_engine, HELLO, max_new_tokens=16).text
    assert [text["choices"][0]["message"]["content"] == greedy for text in texts] == [True, False]


@pytest.mark.parametrize("limit", [{}, {"max_tokens": 512}, {"max_completion_tokens": 10**9}, {"max_tokens": None}])
def test_a_reply_may_fill_the_session(server, limit):
    assert server.ask(PATH, messages=HELLO, ignore_eos=True, **limit)["usage"]["total_tokens"] == 512


def test_a_flag_caps_the_reply(cpu_engine):
    with serving(cpu_engine, max_new_tokens=5) as server:
        asked = ({}, {"max_tokens": 9, "min_new_tokens": 9}, {"max_tokens": 3})
        replies = [server.ask(PATH, messages=HELLO, ignore_eos=True, **fields) for fields in asked]
    assert [reply["usage"]["completion_tokens"] for reply in replies] == [5, 5, 3]


def test_usage_counts_cached_tokens(chat):
    messages = [{"role": "user", "content": "a long question " * 10}]
    first, second = (chat.create(model=MODEL, messages=messages, max_tokens=1).usage for _ in range(2))
    assert (first.prompt_tokens_details.cached_tokens, second.prompt_tokens_details.cached_tokens) == (0, 128)


@pytest.mark.parametrize(
    ("stop", "content", "reason"),
    [("DEFGHIJ", "ABC", "stop"), (["", "\n\n"], "ABCDEFGHIJ", "stop"), ("Z!", "ABCDEFGHIJ\n\nZ", "stop")],
)
def test_stop_strings_of_several_tokens(server, cpu_engine, stop, content, reason):
    with saying(cpu_engine, "ABCDEFGHIJ\n\nZ"):
        choices = both_ways(server, stop=stop)
    assert [(choice.message.content, choice.finish_reason) for choice in choices] == [(content, reason)] * 2


def test_an_emoji_cut_in_two_is_valid_json(server, cpu_engine):
    with saying(cpu_engine, "a\u2028b\x85😀"):
        request = {"messages": HELLO, "max_tokens": 9}
        assert server.ask(PATH, **request)["choices"][0]["message"]["content"] == "a\u2028b\x85\ufffd"
        deltas = [event["choices"][0]["delta"] for event in server.events(PATH, **request)]
    assert "".join(delta.get("content", "") for delta in deltas) == "a\u2028b\x85\ufffd"


def test_each_form_of_prompt(server, cpu_engine):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]}]
    forms = [
        {"messages": HELLO},
        {"messages": parts},
        {"messages": "Hello"},
        {"messages": HELLO, "do_preprocess": False},
        {"messages": [], "input_ids": cpu_engine._runtime.tokenizer.encode("Hello", add_bos=False)},
    ]
    with saying(cpu_engine, "") as prompts:
        for form in forms:
            server.ask(PATH, **form)
    assert prompts == ["<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"] * 2 + ["Hello"] * 3


def test_reasoning_and_several_calls_come_alike_both_ways(agent):
    said = (
        '<think>\nHm.\n</think>\n\nLooking.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n'
        '</tool_call>\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    )
    with saying(agent.service.engine, said):
        choices = both_ways(agent, tools=TOOLS)
    for choice in choices:
        message = choice.message
        assert (message.reasoning_content.strip(), message.content.strip()) == ("Hm.", "Looking.")
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
        assert calls == [("weather", {"city": "Oslo"}), ("now", {})]
        assert (len({call.id for call in message.tool_calls}), choice.finish_reason) == (2, "tool_calls")


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "function": {"name": "weather"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[:1]}},
    ],
)
def test_a_random_model_makes_the_call_that_is_demanded(agent, choice):
    fields = {"parallel_tool_calls": False, "enable_thinking": False, "seed": 0}
    reply = agent.ask(PATH, messages=HELLO, tools=TOOLS, tool_choice=choice, **fields)
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"] == "weather"
    jsonschema.validate(json.loads(call["function"]["arguments"]), CITY)


def test_a_random_model_follows_a_response_format(server):
    for choice in both_ways(
        server, seed=0, response_format={"type": "json_schema", "json_schema": {"name": "c", "schema": CITY}}
    ):
        jsonschema.validate(json.loads(choice.message.content), CITY)
    reply = server.ask(PATH, messages=HELLO, response_format={"type": "regex_schema", "regex_schema": "(yes|no)!"})
    assert reply["choices"][0]["message"]["content"] in ("yes!", "no!")


def test_the_replies_to_a_prompt_share_its_tokens_and_grammar_and_are_those_of_the_next_seeds(server, cpu_engine):
    request = {"messages": HELLO, "response_format": {"type": "regex", "regex": "[a-z]{8}"}, "temperature": 2}
    prompts = cpu_engine._runtime.prompts
    with (
        mock.patch.object(prompts, "encode", wraps=prompts.encode) as encode,
        mock.patch.object(trial, "problem_with", wraps=trial.problem_with) as check_grammar,
    ):
        together = [choice["message"]["content"] for choice in server.ask(PATH, **request, n=3, seed=-1)["choices"]]
    assert (encode.call_count, check_grammar.call_count, len(set(together))) == (1, 1, 3)
    assert together == [server.ask(PATH, **request, seed=i)["choices"][0]["message"]["content"] for i in (-1, 0, 1)]


def test_template_arguments_have_defaults_that_a_request_overrides(agent):
    engine = agent.service.engine
    requests = [{}, {"enable_thinking": True}, {"reasoning_effort": "high"}, {"chat_template_kwargs": {"extra": "B"}}]
    with (
        serving(engine, chat_template_kwargs={"enable_thinking": False, "extra": "A"}) as server,
        saying(engine, "") as prompts,
    ):
        for request in requests:
            server.ask(PATH, messages=HELLO, **request)
    off = "<think>\n\n</think>\n\n"
    assert [prompt.partition("assistant\n")[2] for prompt in prompts] == [off + "A", "A", "A", off + "B"]


def test_errors_reach_the_official_client(server, chat):
    with pytest.raises(openai.BadRequestError, match=r"too long.*6\d\d tokens.*512") as caught:
        chat.create(model=MODEL, messages=[{"role": "user", "content": "x" * 600}], stream=True)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError, match="'other' does not exist"):
        chat.create(model="other", messages=HELLO)
    with official(server) as client:
        assert [(model.id, model.max_model_len) for model in client.models.list()] == [(MODEL, 512)]
        assert client.models.retrieve(MODEL).id == MODEL
