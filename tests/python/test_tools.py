"""Reasoning and tool calls as a Python caller gets them, from a model that is made to say a given text."""

import asyncio
import json

import pytest
from support.agents import record, template, tool, write_agent
from support.engines import answer, is_idle
from support.servers import saying

import turbo
from turbo._reply import joined

TOOLS = [tool("weather", record(city={"type": "string"}, days={"type": "integer"})), tool("now")]
WEATHER = ("weather", {"city": "Köln 😀", "days": 2})
JSON = json.dumps(WEATHER[1], ensure_ascii=False)
CALLS = {
    "qwen": (
        f'<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    ),
    "qwen3coder": (
        "<tool_call>\n<function=weather>\n<parameter=city>\nKöln 😀\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>"
    ),
    "internlm": (
        f'<|action_start|><|plugin|>\n{{"name": "weather", "parameters": {JSON}}}<|action_end|>'
        '<|action_start|><|plugin|>\n{"name": "now", "parameters": {}}<|action_end|>'
    ),
    "llama3": f'<|python_tag|>{{"name": "weather", "parameters": {JSON}}}; {{"name": "now", "parameters": {{}}}}'
    "<|eom_id|>",
}


@pytest.fixture(scope="module", params=CALLS)
def agent(request, tmp_path_factory):
    folder = write_agent(tmp_path_factory.mktemp("agent"), template(request.param, "open"))
    with turbo.Engine(folder, device="cpu", threads=1, cache_tokens=2048) as engine:
        engine.calls = CALLS[request.param]
        yield engine


def calls_of(reply):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in reply.tool_calls]


def test_reasoning_and_calls_arrive_whole_or_streamed(agent):
    async def gather():
        return [piece async for piece in agent.astream_infer("Rain?", tools=TOOLS)]

    with saying(agent, "Hm.\n</think>\n\n" + agent.calls):
        streams = list(agent.stream_infer("Rain?", tools=TOOLS)), asyncio.run(gather())
        for reply in answer(agent, "Rain?", tools=TOOLS), *map(joined, streams):
            assert (reply.reasoning_content, reply.text, reply.finish_reason) == ("Hm.", "", "tool_calls")
            assert calls_of(reply) == [WEATHER, ("now", {})]
            assert [call["index"] for call in reply.tool_calls] == [0, 1]
            assert len({call["id"] for call in reply.tool_calls}) == 2
            assert reply.reasoning_token_len == 5  # four bytes and the mark


def test_one_call_ends_the_reply_unless_parallel_calls_are_allowed(agent):
    with saying(agent, "</think>" + agent.calls):
        reply = answer(agent, "Rain?", tools=TOOLS, parallel_tool_calls=False)
    assert (calls_of(reply), reply.finish_reason) == ([WEATHER], "tool_calls") and is_idle(agent)


def test_a_reply_that_is_cut_off_ends_with_length(agent):
    start = len(agent._runtime.tokenizer.encode(agent.calls.partition("öln")[0], add_bos=False))
    with saying(agent, "Well</think>" + agent.calls):
        thought = answer(agent, "Rain?", tools=TOOLS, max_new_tokens=3)
        call = answer(agent, "Rain?", tools=TOOLS, max_new_tokens=5 + start)
    assert (thought.reasoning_content, thought.text, thought.finish_reason) == ("Wel", "", "length")
    assert (call.tool_calls[0]["function"]["arguments"], call.finish_reason) == ('{"city": "K', "length")


def test_with_thinking_off_and_no_tools_all_is_text(agent):
    with saying(agent, "a</think><tool_call>"):
        reply = answer(agent, "Rain?", chat_template_kwargs={"enable_thinking": False})
    assert (reply.text, reply.reasoning_content, reply.tool_calls) == ("a</think><tool_call>", None, None)


def test_a_reply_goes_back_into_the_conversation_as_it_is(agent):
    with saying(agent, "</think>" + agent.calls) as prompts:
        reply = answer(agent, "Rain?", tools=TOOLS)
        turn = {"role": "assistant", "content": reply.text, "tool_calls": reply.tool_calls}
        answer(agent, [{"role": "user", "content": "Rain?"}, turn, {"role": "tool", "content": "Dry"}], tools=TOOLS)
    assert "Köln 😀" in prompts[1] and "Dry" in prompts[1]
