"""Anthropic's Messages API through the official client, whose types are the oracle for every shape."""

import itertools
import json

import anthropic
import jsonschema
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent
from pydantic import TypeAdapter
from support.coders import CITY, SESSION_LEN, call, functions_in, post, prompt_of, serving_coder, spoiled
from support.engines import answer, wait_until
from support.servers import MODEL, endless, saying, send_raw, serving

PATH = "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
ASK = {"model": MODEL, "messages": HELLO, "max_tokens": 400}
TOOLS = [
    {"name": "weather", "description": "Looks outside.", "input_schema": CITY},
    {"name": "now", "type": "custom", "input_schema": {"type": "object"}},
]
EVENT = TypeAdapter(RawMessageStreamEvent)


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


HISTORY = [
    user(text("Hel"), {**text("lo"), "cache_control": {"type": "ephemeral"}}),
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "Hm.", "signature": "x"},
            {"type": "redacted_thinking", "data": "secret"},
            {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
            {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
            text("Looking."),
            {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}},
            {"type": "tool_use", "id": "b", "name": "now", "input": {}},
            {"type": "tool_use", "id": "c", "name": "now", "input": {}},
        ],
    },
    user(
        {"type": "tool_result", "tool_use_id": "a", "content": [text("Snow"), text("Wind")]},
        text("And?"),
        {"type": "tool_result", "tool_use_id": "b", "content": "no clock", "is_error": True},
        {"type": "tool_result", "tool_use_id": "c"},
        {"type": "document", "title": "Notes", "source": {"type": "text", "media_type": "text/plain", "data": "Cold"}},
        {"type": "document", "source": {"type": "content", "content": [text("Dark")]}},
        {"type": "search_result", "title": "Map", "source": "atlas", "content": [text("North")]},
    ),
]


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    with serving_coder(tmp_path_factory.mktemp("coder")) as server:
        yield server


def official(server, prefix="", key="none"):
    return anthropic.Anthropic(base_url=server.url + prefix, api_key=key, max_retries=0)


def both_ways(server, **request):
    """The message as it comes whole, and as the client gathers it from a stream."""
    with official(server) as client:
        whole = client.messages.with_raw_response.create(**ASK | request)
        with client.messages.stream(**ASK | request) as stream:
            return Message.model_validate(whole.http_response.json()), stream.get_final_message()


def contents(message):
    fields = {"thinking": ["thinking"], "text": ["text"], "tool_use": ["name", "input"]}
    return [(block.type, *(getattr(block, name) for name in fields[block.type])) for block in message.content]


def prompt(server, **fields):
    return prompt_of(server, PATH, **ASK | fields)


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0.0001}])
def test_a_reply_is_the_engines(server, cpu_engine, sampling):
    expected = answer(cpu_engine, HELLO, max_new_tokens=12)
    for message in both_ways(server, max_tokens=12, extra_body=sampling):
        assert (contents(message), message.stop_reason) == ([("text", expected.text)], "max_tokens")
        assert (message.usage.input_tokens, message.usage.output_tokens) == (expected.input_token_len, 12)


def test_thinking_text_and_calls_come_alike_both_ways(coder):
    said = f"<think>Hm.</think>\n\nLooking.\n{call('weather', city='Oslo')}\n{call('now')}"
    with saying(coder.service.engine, said):
        messages = both_ways(coder, tools=TOOLS)
    for message in messages:
        assert contents(message) == [
            ("thinking", "Hm."),
            ("text", "Looking."),
            ("tool_use", "weather", {"city": "Oslo"}),
            ("tool_use", "now", {}),
        ]
        assert message.stop_reason == "tool_use"
        assert message.content[0].signature
        assert message.content[2].id != message.content[3].id
        assert message.usage.output_tokens_details.thinking_tokens == len("<think>Hm.</think>")


def test_a_stream_closes_each_block_before_the_next(coder):
    with saying(coder.service.engine, f"<think>Hm.</think>Looking.{call('now')}"):
        response = coder.post(PATH, json={**ASK, "tools": TOOLS, "stream": True})
    steps = []
    for name, data in (event.split("\n") for event in response.text.split("\n\n")[:-1]):
        if name != "event: ping":
            event = EVENT.validate_json(data.removeprefix("data: "))
            assert name == f"event: {event.type}"
            steps.append((getattr(event, "index", None), event.delta.type if "block_delta" in name else event.type))
    start, stop = "content_block_start", "content_block_stop"
    assert [step for step, _ in itertools.groupby(steps)] == [
        (None, "message_start"),
        *((0, step) for step in (start, "thinking_delta", "signature_delta", stop)),
        *((1, step) for step in (start, "text_delta", stop)),
        *((2, step) for step in (start, "input_json_delta", stop)),
        (None, "message_delta"),
        (None, "message_stop"),
    ]


def test_text_between_calls_is_kept_and_splits_none(coder):
    with saying(coder.service.engine, f"{call('weather', city='Oslo')}Also{call('weather', city='Lima')}"):
        messages = both_ways(coder, tools=TOOLS)
    for message in messages:
        assert [block.input["city"] for block in message.content if block.type == "tool_use"] == ["Oslo", "Lima"]
        assert [block.text for block in message.content if block.type == "text"] == ["Also"]


@pytest.mark.parametrize(
    ("said", "fields", "expected", "reason", "sequence"),
    [
        ("", {}, [("text", "")], "end_turn", None),
        ("ABCDEF", {"stop_sequences": ["X", "CDE"]}, [("text", "AB")], "stop_sequence", "CDE"),
        ("ABCD", {"stop_sequences": ["CDE"]}, [("text", "ABCD")], "end_turn", None),
        ("<think>Hmmm", {"max_tokens": 9}, [("thinking", "Hm")], "max_tokens", None),
        (call("now", a=1, b="xyz"), {"max_tokens": 56}, [("tool_use", "now", {"a": 1})], "max_tokens", None),
        (
            call("now") * 2,
            {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
            [("tool_use", "now", {})],
            "tool_use",
            None,
        ),
        (call("now"), {"tool_choice": {"type": "none"}}, [("text", call("now"))], "end_turn", None),
    ],
    ids=range(7),
)
def test_each_way_to_end(coder, said, fields, expected, reason, sequence):
    with saying(coder.service.engine, said):
        for message in both_ways(coder, tools=TOOLS, **fields):
            assert (contents(message), message.stop_reason, message.stop_sequence) == (expected, reason, sequence)


def test_a_reply_that_fills_the_session_says_so(server, cpu_engine):
    with saying(cpu_engine, "a" * 600):
        for message in both_ways(server, max_tokens=600):
            assert message.stop_reason == "model_context_window_exceeded"


@pytest.mark.parametrize("arguments", ['{"a": oops}', '{"a": NaN}', '{"a": 1e999}'])
def test_arguments_that_are_not_json_are_handed_over(coder, arguments):
    with saying(coder.service.engine, f'<tool_call>{{"name": "now", "arguments": {arguments}}}</tool_call>'):
        assert coder.ask(PATH, **ASK, tools=TOOLS)["content"][0]["input"] == {"raw_arguments": arguments}


@pytest.mark.parametrize(
    "choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "weather"}]
)
def test_a_random_model_makes_the_call_that_is_demanded(coder, choice):
    fields = {"tools": TOOLS[:1], "thinking": {"type": "disabled"}, "extra_body": {"temperature": 0}}
    for message in both_ways(coder, tool_choice=choice, **fields):
        (block,) = message.content
        assert (block.name, message.stop_reason) == ("weather", "tool_use")
        jsonschema.validate(block.input, CITY)


def test_a_random_model_follows_an_output_format(server):
    output_format, greedy = {"type": "json_schema", "schema": CITY}, {"temperature": 0}
    messages = [
        *both_ways(server, output_config={"format": output_format}, extra_body=greedy),
        *both_ways(server, extra_body={"output_format": output_format, **greedy}),
    ]
    for message in messages:
        jsonschema.validate(json.loads(message.content[0].text), CITY)


def test_every_kind_of_block_reaches_the_prompt(coder):
    assert prompt(coder, system=[text("Be brief."), text("Be kind.")], messages=HISTORY) == (
        "[system]Be brief.\n\nBe kind.|[user]Hello|"
        "[assistant]<think>Hm.</think>Looking.(a weather city=Oslo)(b now)(c now)|"
        "[tool a]Snow\nWind|[tool b]Error: no clock|[tool c]|"
        "[user]And?\n\nNotes\n\nCold\n\nDark\n\nMap\n\natlas\n\nNorth|[assistant]"
    )


def test_a_streamed_message_can_be_sent_back(coder):
    with saying(coder.service.engine, f"<think>Hm.</think>{call('weather', city='Oslo')}") as prompts:
        _, message = both_ways(coder, tools=TOOLS)
        call_id = message.content[1].id
        result = user({"type": "tool_result", "tool_use_id": call_id, "content": "Snow"})
        both_ways(coder, messages=[*HELLO, {"role": "assistant", "content": message.content}, result])
    turns = f"[assistant]<think>Hm.</think>({call_id} weather city=Oslo)|[tool {call_id}]Snow|"
    assert prompts[2:] == [f"[user]Hello|{turns}[assistant]"] * 2


def test_a_final_assistant_turn_is_continued(coder):
    with saying(coder.service.engine, " two") as prompts:
        messages = both_ways(coder, messages=[*HELLO, {"role": "assistant", "content": [text("One,")]}])
    assert prompts == ["[user]Hello|[assistant]One,"] * 2
    assert list(map(contents, messages)) == [[("text", " two")]] * 2


def test_the_billing_header_is_left_out(coder):
    header = "x-anthropic-billing-header: cc_version=2.1; cch=5f3a1;"
    for system in ("Be brief.", [text(header), text("Be brief.")], f"{header}\nBe brief."):
        assert prompt(coder, system=system) == "[system]Be brief.|[user]Hello|[assistant]"
    assert prompt(coder, system=[text(header)]) == "[user]Hello|[assistant]"


def test_later_system_messages_stay_in_place(coder):
    turns = [("developer", "B"), ("user", "C"), ("assistant", "D"), ("user", "E"), ("system", [text("F")])]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert (
        prompt(coder, system="A", messages=messages) == "[system]A\n\nB|[user]C|[assistant]D|[user]E\n\nF|[assistant]"
    )


def test_anthropics_own_tools_are_left_out(coder):
    own = [{"type": "web_search_20250305", "name": "web_search"}, {"type": "bash_20250124", "name": "bash"}]
    assert functions_in(prompt(coder, tools=[*own, {**TOOLS[0], "strict": True}])) == [
        {"name": "weather", "description": "Looks outside.", "parameters": CITY, "strict": True}
    ]
    assert prompt(coder, tools=own) == "[user]Hello|[assistant]"


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "thinking=True"),
        ({"thinking": {"type": "disabled"}}, "thinking=False"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}, "thinking=True effort=xhigh"),
        ({"output_config": {"effort": "medium"}}, "effort=low"),
    ],
)
def test_thinking_and_effort_reach_the_template_in_its_own_words(coder, fields, variables):
    assert prompt(coder, **fields) == f"[user]Hello|[assistant {variables}]"


def test_counted_tokens_are_those_read_and_those_cached(coder):
    request = {"system": "A long preamble. " * 10, "messages": HISTORY, "tools": TOOLS[::-1]}
    with official(coder) as client:
        count = client.messages.count_tokens(model=MODEL, **request).input_tokens
    first, second = (message.usage for message in both_ways(coder, max_tokens=1, **request))
    assert count == len(prompt(coder, **request))  # a token a byte
    assert (first.input_tokens, first.cache_read_input_tokens) == (count, 0)
    assert (second.input_tokens, second.cache_read_input_tokens) == (count % 64, count - count % 64)


@pytest.mark.parametrize("stream", [False, True])
def test_a_conversation_that_outgrows_the_context_is_told_so(coder, stream):
    messages = [user(text("x" * SESSION_LEN))]
    with official(coder) as client:
        with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long.*{SESSION_LEN}") as caught:
            client.messages.create(**ASK | {"messages": messages}, stream=stream)
        assert client.messages.count_tokens(model=MODEL, messages=messages).input_tokens > SESSION_LEN
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_models_and_keys(cpu_engine):
    with serving(cpu_engine, keys=["sesame"]) as server:
        with official(server, "/anthropic", "sesame") as client:
            (model,) = (ModelInfo.model_validate(model.to_dict()) for model in client.models.list())
            assert (model.id, model.max_input_tokens) == (MODEL, 512)
        with official(server, key="sesame") as client, pytest.raises(anthropic.NotFoundError, match="'other' does not"):
            client.messages.create(**ASK | {"model": "other"})
        with official(server) as client, pytest.raises(anthropic.AuthenticationError):
            client.messages.create(**ASK)


def test_a_waiting_stream_gets_pings_and_a_failed_one_an_error(endless_engine, monkeypatch):
    monkeypatch.setattr("turbo.serve.exchange.KEEP_ALIVE_SECONDS", 0.01)
    with serving(endless_engine) as server, official(server) as client, send_raw(server, *endless(n=2)):
        wait_until(lambda: endless_engine.stats().running == 2)
        with server.stream("POST", PATH, json={**ASK, "stream": True}) as response:
            lines = filter(None, response.iter_lines())
            assert [next(lines) for _ in range(6)][2:] == ["event: ping", 'data: {"type":"ping"}'] * 2
        with client.messages.stream(**ASK) as stream:
            server.service.stop()
            server.service.stop()
            with pytest.raises(anthropic.APIStatusError) as caught:
                stream.until_done()
    assert caught.value.body["error"]["type"] == "overloaded_error"


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"messages": []}, "messages: "),
        ({"messages": [user()]}, "messages must hold something"),
        ({"messages": [{"role": "king", "content": "a"}]}, "messages[0].role must be user, assistant or system"),
        ({"messages": [{"role": "user"}]}, "messages[0].content is required"),
        ({"messages": [user("a")]}, "messages[0].content[0] must be an object, not 'a'"),
        ({"messages": [user(text(5))]}, "messages[0].content[0].text must be a string, not 5"),
        (
            {"messages": [user(text("a"), IMAGE)]},
            "messages[0].content[1] has the type 'image', and turbo supports only",
        ),
        ({"messages": [user(PDF)]}, "messages[0].content[0].source has the type 'base64', and turbo supports only"),
        (
            {"messages": [user({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]})]},
            "messages[0].content[0].content[0] has the type 'image'",
        ),
        ({"messages": [user({"type": "tool_result"})]}, "messages[0].content[0].tool_use_id is required"),
        ({"messages": [user({"type": "tool_use"})]}, "messages[0].content[0] has the type 'tool_use', which belongs"),
        ({"system": [5]}, "system[0]: "),
        ({"tools": [{"name": "a"}]}, "tools[0].input_schema is required"),
        ({"tools": [{"type": "bash_20250124"}, *TOOLS, TOOLS[0]]}, "tools[3].name repeats 'weather'"),
        ({"tool_choice": {"type": "some"}}, "tool_choice.type: "),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name is required"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "x"}}, "tool_choice names 'x'"),
        ({"thinking": {"type": "hard"}}, "thinking.type: "),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema: Field required"),
        ({"stop_sequences": [1]}, "stop_sequences[0]: "),
        ({"return_token_ids": True}, "return_token_ids works only on"),
    ],
)
def test_a_bad_field_is_named(coder, fields, named):
    response = coder.post(PATH, json=ASK | fields)
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(named)


def test_no_wrong_value_at_any_depth_is_a_500(coder):
    request = {"system": [text("a")], "messages": HISTORY, "tools": TOOLS[1:], "thinking": {"type": "adaptive"}}
    request |= {"tool_choice": {"type": "tool", "name": "now"}, "output_config": {"effort": "high"}}
    assert {post(coder, PATH + "/count_tokens", body).status_code for body in spoiled(request)} == {200, 400}
