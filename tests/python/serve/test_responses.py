"""OpenAI's Responses API through the official client, whose types are the oracle for every shape."""

import itertools
import json

import jsonschema
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from support.coders import CITY, SESSION_LEN, call, functions_in, post, prompt_of, serving_coder, spoiled
from support.engines import answer, wait_until
from support.servers import MODEL, endless, saying, send_raw, serving

PATH = "/v1/responses"
ASK = {"model": MODEL, "input": "Hello"}
WEATHER = {"type": "function", "name": "weather", "description": "Looks outside.", "parameters": CITY}
PATCH = {
    "type": "custom",
    "name": "patch",
    "description": "Edits.",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
CLOCK = {
    "type": "namespace",
    "name": "mcp__clock__",
    "description": "Keeps time.",
    "tools": [{"type": "function", "name": "now"}, {"type": "custom", "name": "set"}],
}
TOOLS = [{"type": "web_search"}, WEATHER, PATCH, CLOCK]
HISTORY = [
    {"role": "user", "content": [{"type": "input_text", "text": "Hel"}, {"type": "input_text", "text": "lo"}]},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
    {"type": "web_search_call", "id": "s"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
    {"type": "function_call", "call_id": "a", "name": "weather", "arguments": '{"city": "Oslo"}'},
    {"type": "function_call", "call_id": "b", "name": "now", "namespace": "mcp__clock__", "arguments": ""},
    {"type": "function_call_output", "call_id": "a", "output": "Snow"},
    {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "Noon"}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "So."}], "encrypted_content": "x"},
    {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "+coat"},
    {"type": "custom_tool_call_output", "call_id": "c", "output": "Done"},
]
EVENT = TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    with serving_coder(tmp_path_factory.mktemp("coder")) as server:
        yield server


def official(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)


def checked(events):
    """Each has its type's shape and the next number, and an item's deltas add up to it."""
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert [item.id for item in done] == [item.id for item in events[-1].response.output]
    assert len({item.id for item in done}) == len(done)
    for index, item in enumerate(done):
        own = [event for event in events if getattr(event, "item_id", None) == item.id]
        assert {event.output_index for event in own} == {index}
        assert "".join(getattr(event, "delta", "") for event in own) == content(item)[-1]
    return events


def both_ways(server, **request):
    """The response as it comes whole, and as a stream ends with it."""
    with official(server) as client:
        whole = client.responses.with_raw_response.create(**ASK | request)
        with client.responses.stream(**ASK | request) as stream:
            events = checked(list(stream))
    return Response.model_validate(whole.http_response.json()), events[-1].response


def content(item):
    if item.type in ("reasoning", "message"):
        return item.type, *(part.text for part in item.content)
    return item.type, item.namespace, item.name, item.arguments if item.type == "function_call" else item.input


def prompt(server, **fields):
    return prompt_of(server, PATH, **ASK | fields)


@pytest.mark.parametrize(
    ("fields", "same"),
    [
        ({"temperature": 0}, {}),
        ({"extra_body": {"seed": 3, "top_k": 9}, "top_p": 0.9}, {"random_seed": 3, "top_k": 9, "top_p": 0.9}),
    ],
)
def test_a_reply_is_the_engines(server, cpu_engine, fields, same):
    expected = answer(cpu_engine, "Hello", max_new_tokens=12, **same)
    for response in both_ways(server, max_output_tokens=12, metadata={"a": "b"}, **fields):
        assert (response.output_text, response.metadata) == (expected.text, {"a": "b"})
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        usage, length = response.usage, expected.input_token_len
        assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (length, 12, length + 12)


def test_calls_go_back_in_their_tools_own_form(coder):
    calls = call("weather", city="Oslo") + call("patch", input='-"a"\n+b') + call("mcp__clock__now")
    said = f"<think>Hm.</think>\n\nLooking.\n{calls}{call('mcp__clock__set', input='noon')}{call('unheard_of')}"
    with saying(coder.service.engine, said):
        responses = both_ways(coder, tools=TOOLS)
    for response in responses:
        assert list(map(content, response.output)) == [
            ("reasoning", "Hm."),
            ("message", "Looking."),
            ("function_call", None, "weather", '{"city": "Oslo"}'),
            ("custom_tool_call", None, "patch", '-"a"\n+b'),
            ("function_call", "mcp__clock__", "now", "{}"),
            ("custom_tool_call", "mcp__clock__", "set", "noon"),
            ("function_call", None, "unheard_of", "{}"),
        ]
        assert {response.status, *(item.status for item in response.output)} == {"completed"}
        assert len({item.call_id for item in response.output[2:]}) == 5
        assert [tool.type for tool in response.tools] == ["function", "custom", "namespace"]
        assert response.usage.output_tokens_details.reasoning_tokens == len("<think>Hm.</think>")


def test_a_stream_has_every_event_in_order(coder):
    with saying(coder.service.engine, f"<think>Hm.</think>Hi{call('weather', city='Oslo')}{call('patch', input='a')}"):
        response = coder.post(PATH, json={**ASK, "tools": TOOLS, "stream": True})
    names, data = zip(*(event.split("\n") for event in response.text.split("\n\n")[:-1]), strict=True)
    events = checked([EVENT.validate_json(line.removeprefix("data: ")) for line in data])
    assert list(names) == [f"event: {event.type}" for event in events]

    def item(kind):
        steps = [f"{kind}.delta", f"{kind}.done"]
        steps = ["content_part.added", *steps, "content_part.done"] if kind.endswith("text") else steps
        return ["output_item.added", *steps, "output_item.done"]

    steps = [event.type.removeprefix("response.") for event in events]
    assert steps[:2] == ["created", "in_progress"]
    assert [step for step, _ in itertools.groupby(step for step in steps[2:] if step != "in_progress")] == [
        *item("reasoning_text"),
        *item("output_text"),
        *item("function_call_arguments"),
        *item("custom_tool_call_input"),
        "completed",
    ]


def test_the_client_parses_a_stream_into_its_own_types(coder):
    tool = {**WEATHER, "strict": True}
    with (
        saying(coder.service.engine, call("weather", city="Lima")),
        official(coder) as client,
        client.responses.stream(**ASK, tools=[tool]) as stream,
    ):
        assert stream.get_final_response().output[0].parsed_arguments == {"city": "Lima"}


def patch_call(arguments):
    return f'<tool_call>{{"name": "patch", "arguments": {arguments}}}</tool_call>'


@pytest.mark.parametrize(
    ("said", "fields", "expected", "status"),
    [
        ("", {}, ("message", ""), "completed"),
        ("ABCDEF", {"extra_body": {"stop": "CDE"}}, ("message", "AB"), "completed"),
        ("<think>Hmmm", {"max_output_tokens": 9}, ("reasoning", "Hm"), "incomplete"),
        (call("weather"), {"tool_choice": "none"}, ("message", call("weather")), "completed"),
        (call("weather") * 2, {"parallel_tool_calls": False}, ("function_call", None, "weather", "{}"), "completed"),
        (call("weather", a=1), {"max_output_tokens": 49}, ("function_call", None, "weather", '{"a"'), "incomplete"),
        (
            call("patch", input="rm a/b"),
            {"max_output_tokens": 58},
            ("custom_tool_call", None, "patch", ""),
            "incomplete",
        ),
        (patch_call('{"input": "a\nb", "n": 1}'), {}, ("custom_tool_call", None, "patch", "a\nb"), "completed"),
        (patch_call('{"diff": "a"}'), {}, ("custom_tool_call", None, "patch", "a"), "completed"),
    ],
    ids=range(9),
)
def test_each_way_to_end(coder, said, fields, expected, status):
    with saying(coder.service.engine, said):
        for response in both_ways(coder, tools=[WEATHER, PATCH], **fields):
            (item,) = response.output
            assert (content(item), item.status, response.status) == (expected, status, status)


@pytest.mark.parametrize(
    ("tools", "choice"),
    [
        ([WEATHER], "required"),
        (TOOLS, {"type": "function", "name": "weather"}),
        (TOOLS, {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]}),
    ],
)
def test_a_random_model_makes_the_call_that_is_demanded(coder, tools, choice):
    fields = {"parallel_tool_calls": False, "reasoning": {"effort": "none"}, "temperature": 0}
    for response in both_ways(coder, tools=tools, tool_choice=choice, **fields):
        (item,) = response.output
        assert item.name == "weather"
        jsonschema.validate(json.loads(item.arguments), CITY)


def test_a_custom_tool_can_be_demanded(coder):
    fields = {"reasoning": {"effort": "none"}, "temperature": 0, "max_output_tokens": 80}
    for response in both_ways(coder, tools=TOOLS, tool_choice={"type": "custom", "name": "patch"}, **fields):
        assert [(item.type, item.name) for item in response.output] == [("custom_tool_call", "patch")]


def test_a_random_model_follows_a_text_format(server):
    text = {"format": {"type": "json_schema", "name": "place", "schema": CITY, "strict": True}}
    for response in both_ways(server, text=text, temperature=0):
        jsonschema.validate(json.loads(response.output_text), CITY)
        assert (response.text.format.name, response.text.format.schema_) == ("place", CITY)
    for response in both_ways(server, text={"format": {"type": "json_object"}}, temperature=0, max_output_tokens=8):
        assert response.output_text.lstrip().startswith("{")


def test_every_kind_of_item_reaches_the_prompt(coder):
    assert prompt(coder, instructions="Be brief.", input=HISTORY) == (
        "[system]Be brief.|[user]Hello|[assistant]<think>Hm.</think>Looking.(a weather city=Oslo)(b mcp__clock__now)|"
        "[tool a]Snow|[tool b]Noon|[assistant]<think>So.</think>(c patch input=+coat)|[tool c]Done|[assistant]"
    )


def test_streamed_output_can_be_sent_back(coder):
    with saying(coder.service.engine, f"<think>Hm.</think>Hi{call('mcp__clock__set', input='noon')}") as prompts:
        _, response = both_ways(coder, tools=TOOLS)
        call_id = response.output[2].call_id
        result = {"type": "custom_tool_call_output", "call_id": call_id, "output": "Set"}
        both_ways(coder, input=[HISTORY[0], *response.output, result])
    turns = f"[assistant]<think>Hm.</think>Hi({call_id} mcp__clock__set input=noon)|[tool {call_id}]Set|"
    assert prompts[2:] == [f"[user]Hello|{turns}[assistant]"] * 2


def test_custom_and_namespace_tools_become_functions_and_hosted_ones_are_left_out(coder):
    one_string = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    grammar = "The string `input` must follow this lark grammar:\nstart: /.+/"
    expected = [
        {"name": "weather", "description": "Looks outside.", "parameters": CITY},
        {"name": "patch", "description": f"Edits.\n\n{grammar}", "parameters": one_string},
        {"name": "mcp__clock__now", "description": "Keeps time.", "parameters": {"type": "object", "properties": {}}},
        {"name": "mcp__clock__set", "description": "", "parameters": one_string},
    ]
    assert functions_in(prompt(coder, tools=TOOLS)) == expected
    added = {"type": "additional_tools", "role": "developer", "tools": TOOLS[2:]}
    assert functions_in(prompt(coder, tools=TOOLS[:2], input=[added, HISTORY[0]])) == expected
    allowed = {
        "type": "allowed_tools",
        "mode": "auto",
        "tools": [TOOLS[0], {"type": "namespace", "name": CLOCK["name"]}],
    }
    assert functions_in(prompt(coder, tools=TOOLS, tool_choice=allowed)) == expected[2:]
    assert prompt(coder, tools=TOOLS[:1]) == "[user]Hello|[assistant]"


def test_leading_developer_messages_merge_and_later_ones_stay_in_place(coder):
    turns = [("developer", "B"), ("system", "C"), ("user", "D"), ("assistant", "E"), ("developer", "F"), ("user", "G")]
    items = [{"role": role, "content": content} for role, content in turns]
    expected = "[system]A\n\nB\n\nC|[user]D|[assistant]E|[user]F\n\nG|[assistant]"
    assert prompt(coder, instructions="A", input=items) == expected


def test_the_billing_header_that_a_gateway_passes_on_is_left_out(coder):
    header = "x-anthropic-billing-header: cch=5f3a1;"
    system = {"role": "developer", "content": [{"type": "input_text", "text": text} for text in (header, "A")]}
    for fields in ({"instructions": f"{header}\nA"}, {"input": [system, HISTORY[0]]}):
        assert prompt(coder, **fields) == "[system]A|[user]Hello|[assistant]"


def test_a_final_assistant_message_is_not_continued(coder):
    assert prompt(coder, input=[HISTORY[0], HISTORY[3]]) == "[user]Hello|[assistant]Looking.|[assistant]"


@pytest.mark.parametrize(
    ("effort", "variables"),
    [("high", " effort=xhigh"), ("minimal", " effort=low"), ("none", " thinking=False effort=low"), ("unheard", "")],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(coder, effort, variables):
    assert prompt(coder, reasoning={"effort": effort, "summary": "auto"}) == f"[user]Hello|[assistant{variables}]"


def test_usage_counts_cached_tokens(coder):
    responses = both_ways(coder, input="a long question " * 10, max_output_tokens=1)
    assert [response.usage.input_tokens_details.cached_tokens for response in responses] == [0, 128]


@pytest.mark.parametrize("stream", [False, True])
def test_a_conversation_that_outgrows_the_context_is_told_so(coder, stream):
    with official(coder) as client, pytest.raises(openai.BadRequestError, match=str(SESSION_LEN)) as caught:
        client.responses.create(model=MODEL, input="x" * SESSION_LEN, stream=stream)
    assert caught.value.code == "context_length_exceeded"


def test_a_waiting_stream_gets_events_and_a_failed_one_says_so(endless_engine, monkeypatch):
    monkeypatch.setattr("turbo.serve.exchange.KEEP_ALIVE_SECONDS", 0.01)
    with serving(endless_engine) as server, official(server) as client, send_raw(server, *endless(n=2)):
        wait_until(lambda: endless_engine.stats().running == 2)
        with client.responses.stream(**ASK) as stream:
            events = [next(stream) for _ in range(5)]
            server.service.stop()
            server.service.stop()
            *waiting, last = checked([*events, *stream])
    assert {event.type for event in waiting[1:5]} == {"response.in_progress"}
    response = EVENT.validate_python(last.to_dict()).response
    assert (last.type, response.status, response.error.code) == ("response.failed", "failed", "server_error")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id cannot be used: turbo stores nothing"),
        ({"conversation": {"id": "conv_1"}}, "conversation cannot be used"),
        ({"background": True}, "background cannot be used"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt cannot be used"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0] is an item_reference, which cannot be used"),
        ({"input": None}, "input: Field required"),
        ({"input": []}, "input must hold something"),
        ({"input": [5]}, "input[0]: "),
        ({"input": [{"type": "computer_call"}]}, "input[0].type must be message, "),
        ({"input": [{"role": "king", "content": "a"}]}, "input[0].role must be user, "),
        ({"input": [{"role": "user", "content": 5}]}, "input[0].content must be a string or a list, not 5"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0] has the type 'input_image', and turbo supports only text",
        ),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input[0].call_id is required"),
        ({"tools": [TOOLS[0], {"type": "function", "function": {"name": "a"}}]}, "tools[1].name is required"),
        (
            {"tools": [{**CLOCK, "tools": [{"type": "function", "name": "<"}]}]},
            "tools[0].tools[0].name must be one line",
        ),
        ({"tools": [*TOOLS, {"type": "custom", "name": "weather"}]}, "tools[4].name repeats 'weather'"),
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice.type must be function, "),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "x"}}, "tool_choice names 'x'"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema is required"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format.type: "),
        ({"max_output_tokens": 0}, "max_output_tokens: "),
        ({"metadata": {"a": float("inf")}}, "metadata holds a number that is not finite"),
    ],
)
def test_a_bad_field_is_named(coder, fields, named):
    response = post(coder, PATH, ASK | fields)
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(named)


def test_no_wrong_value_at_any_depth_is_a_500(coder):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "patch"}]}
    text = {"format": {"type": "json_schema", "name": "a", "schema": {"type": "object"}}}
    requests = [
        {"input": HISTORY},
        {"input": "a", "tools": TOOLS, "tool_choice": choice},
        {"input": "a", "instructions": "b", "text": text, "reasoning": {"effort": "low"}, "metadata": {"a": "b"}},
    ]
    bodies = ({**body, "max_output_tokens": 1} for request in requests for body in spoiled(request))
    assert {post(coder, PATH, body).status_code for body in bodies} == {200, 400}
