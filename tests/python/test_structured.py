"""Structured output from random models, which write nothing valid unaided. jsonschema and re are the oracles."""

import contextlib
import functools
import json
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from support.agents import MARKS, STYLES, json_format, record, regex_format, template, tool, write_agent
from support.checkpoints import ABSENT, END_OF_TEXT, END_OF_TURN, VOCABULARY, edit_json, write_checkpoint
from support.engines import answer, is_idle, wait_until
from support.servers import serving
from support.vocabularies import write_byte_fallback, write_byte_level, write_sentencepiece

from turbo import Engine, Error, GenerationConfig, RequestError
from turbo._reply import joined
from turbo._request import Order
from turbo.text import trial
from turbo.text.jinja import compile_template
from turbo.text.prompt import PromptOptions
from turbo.vl.album import Album

SHORT = {"type": "string", "maxLength": 6}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
PERSON = record(
    "tags",
    name=SHORT,
    age={"type": "integer", "minimum": 18, "maximum": 120},
    tags={"type": "array", "items": {"enum": ["a", "你好", 3, None]}, "maxItems": 3},
    code={"type": "string", "pattern": "^[A-Z]{2}\\d$"},
)
CHAIN = {"$ref": "#/$defs/link", "$defs": {"link": record("next", value=DIGIT, next={"$ref": "#/$defs/link"})}}
FUNCTIONS = {
    "person": PERSON,
    "chain": CHAIN,
    "now": None,
    "mixed": record(
        "either",
        "anything",
        text={"type": "string"},
        maybe={"anyOf": [{"type": "string", "minLength": 4, "maxLength": 5}, {"type": "null"}]},
        either={"type": ["string", "integer", "boolean"], "maxLength": 2, "minimum": 50, "maximum": 60},
        anything={"enum": ["007", "null", 5, True]},
        unit={"$ref": "#/$defs/unit"},
        digits={"type": "array", "items": {"$ref": "#/$defs/digit"}, "maxItems": 2},
    )
    | {"$defs": {"unit": {"type": "string", "enum": ["°C", "a\nb", ""]}, "digit": DIGIT}},
}
TOOLS = [tool(*function) for function in FUNCTIONS.items()]


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """Gives an engine for each style and way of thinking."""
    with contextlib.ExitStack() as engines:

        @functools.cache
        def start(style="qwen", thinking=None, **fields):
            folder = write_agent(tmp_path_factory.mktemp(style), template(style, thinking))
            return engines.enter_context(Engine(folder, device="cpu", threads=1, cache_tokens=8192, **fields))

        yield start


def ids(engine, text):
    return engine._runtime.tokenizer.encode(text, add_bos=False)


def samples(engine, count=8, favour="", **fields):
    """Hot ones. The tokens of `favour` are made likelier, so that what is unbounded ends soon."""
    fields = {"temperature": 2, "top_k": 0, "max_new_tokens": 2000, **fields}
    fields["logit_bias"] = dict.fromkeys(ids(engine, favour), 7) | fields.get("logit_bias", {})
    streams = [engine.stream_infer("Hi", random_seed=seed, **fields) for seed in range(count)]
    replies = [joined(list(stream)) for stream in streams]
    assert {reply.finish_reason for reply in replies} <= {"stop", "tool_calls"}, replies
    return replies


def check_calls(reply):
    assert reply.finish_reason == "tool_calls"
    for call in reply.tool_calls:
        schema = FUNCTIONS[call["function"]["name"]] or {"const": {}}
        jsonschema.validate(json.loads(call["function"]["arguments"]), schema)
    return [call["function"]["name"] for call in reply.tool_calls]


def test_each_device_obeys_a_grammar_beside_a_free_request(engine):
    fields = {"temperature": 2, "random_seed": 0, "max_new_tokens": 8}
    guided = engine.stream_infer([1, 2], response_format=regex_format("[a-f]{2}-[0-9]"), **fields)
    assert answer(engine, [3], max_new_tokens=3, ignore_eos=True).generate_token_len == 3
    reply = joined(list(guided))
    assert re.fullmatch("[a-f]{2}-[0-9]", reply.text) and reply.finish_reason == "stop"


@pytest.mark.parametrize("schema", [PERSON, CHAIN, DIGIT, {"type": "array", "items": SHORT, "maxItems": 4}])
def test_answers_obey_a_json_schema(agent, schema):
    replies = samples(agent(), response_format=json_format(schema))
    for reply in replies:
        jsonschema.validate(json.loads(reply.text), schema)
    assert len({reply.text for reply in replies}) > 2


def test_json_object_gives_an_object(agent):
    for reply in samples(agent(), favour='"}]', response_format={"type": "json_object"}):
        assert isinstance(json.loads(reply.text), dict)


@pytest.mark.parametrize(
    "pattern", [r"\d{3}/\w{1,4}", "^(你好|😀){2}$", "(?s).{5}", "a?", "", ' "\\\\\n<\\|im_end\\|>']
)
@pytest.mark.parametrize("kind", ["regex_schema", "regex"])
def test_answers_match_a_regular_expression(agent, kind, pattern):
    for reply in samples(agent(), response_format={"type": kind, kind: pattern}):
        assert re.fullmatch(pattern, reply.text)


def test_guided_and_free_requests_in_one_batch_get_the_answers_that_they_get_alone(tiny):
    formats = [None, json_format(PERSON), None, regex_format("[a-z ]{30}")] * 3
    configs = [
        GenerationConfig(response_format=each, temperature=2, random_seed=i, max_new_tokens=60, logprobs=2)
        for i, each in enumerate(formats)
    ]
    prompts = [f"Question {i}" * 4 for i in range(len(configs))]
    with Engine(tiny, device="cpu", threads=1, session_len=256, cache_tokens=512) as engine:
        together = engine.infer(prompts, configs)
        for prompt, config, reply in zip(prompts, configs, together, strict=True):
            alone = answer(engine, prompt, gen_config=config)
            assert (reply.token_ids, reply.logprobs) == (alone.token_ids, alone.logprobs)
        assert is_idle(engine)


def test_a_model_that_loves_whitespace_still_finishes(agent):
    spaces = dict.fromkeys(ids(agent(), " \t\r\n"), 100)
    schema = record(a=DIGIT, b={"type": "array", "items": DIGIT, "maxItems": 2})
    for reply in samples(agent(), logit_bias=spaces, response_format=json_format(schema | {"x-guidance": {}})):
        jsonschema.validate(json.loads(reply.text), schema)
        assert max(map(len, re.findall(r"\s+", reply.text))) <= 41


def test_special_and_padding_tokens_stay_out_of_an_answer(tiny):
    loved = dict.fromkeys(range(END_OF_TEXT, VOCABULARY), 100)
    with Engine(tiny, device="cpu", threads=1) as engine:
        for reply in samples(engine, logit_bias=loved, response_format=regex_format("(?s).{12,40}")):
            assert len(reply.text) == 12 and max(reply.token_ids) < END_OF_TEXT


@pytest.mark.parametrize("end", [END_OF_TEXT, END_OF_TURN])
@pytest.mark.parametrize(
    ("fields", "length"), [({}, 2), ({"min_new_tokens": 4}, 4), ({"min_new_tokens": 50}, 6), ({"ignore_eos": True}, 6)]
)
def test_any_end_token_ends_an_answer_once_it_is_whole(agent, end, fields, length):
    (reply,) = samples(agent(), 1, logit_bias={end: 100}, response_format=regex_format("a{2,6}"), **fields)
    assert reply.text == "a" * length


def test_a_requests_own_limits_cut_an_answer_short(agent):
    engine, letters = agent(), regex_format("abcdef")
    for fields, expected in [
        ({"stop_words": ["cd"]}, ("ab", "stop")),
        ({"stop_token_ids": ids(engine, "e")}, ("abcd", "stop")),
        ({"stop_words": ["<|im_start|>"], "logit_bias": {257: 100}}, ("abcdef", "stop")),
        ({"max_new_tokens": 3}, ("abc", "length")),
    ]:
        reply = answer(engine, "Hi", response_format=letters, **fields)
        assert (reply.text, reply.finish_reason) == expected
    (reply,) = engine.infer(["Hi"], response_format=letters, bad_words=["c"])
    assert (reply.text, reply.finish_reason) == ("ab", "error") and "every token is banned" in reply.error_message


@pytest.mark.parametrize(
    "write", [write_byte_level, write_byte_fallback, functools.partial(write_sentencepiece, dummy_prefix=True)]
)
def test_every_kind_of_tokenizer_is_guided(tmp_path, write):
    folder = write_checkpoint(tmp_path, vocab_size=384, num_hidden_layers=1).folder
    for name in ("tokenizer.json", "generation_config.json"):
        (folder / name).unlink()
    edit_json(folder / "config.json", eos_token_id=ABSENT)
    write(folder, chat_template=template())
    with Engine(folder, device="cpu", threads=1) as engine:
        assert engine._runtime._lexicon is None
        for reply in samples(engine, response_format=regex_format(" the [a-z]{3} 你😀")):
            assert re.fullmatch(" the [a-z]{3} 你😀", reply.text)
        lexicon = engine._runtime._lexicon
        for reply in samples(engine, response_format=json_format(PERSON)):
            jsonschema.validate(json.loads(reply.text), PERSON)
        assert engine._runtime._lexicon is lexicon


@pytest.mark.parametrize("style", STYLES)
def test_required_calls_obey_their_tools_schemas(agent, style):
    replies = samples(agent(style), 32, favour='"\n</parameter>\n', tools=TOOLS, tool_choice="required")
    made = [check_calls(reply) for reply in replies]
    assert {name for names in made for name in names} == set(FUNCTIONS)
    assert (max(map(len, made)) > 1) == (style != "llama3")
    assert {reply.text for reply in replies} == {""}


@pytest.mark.parametrize("style", STYLES)
def test_a_named_function_is_called_once(agent, style):
    fields = {"favour": '"\n</parameter>\n', "tools": TOOLS}
    for reply in samples(agent(style), tool_choice={"type": "function", "function": {"name": "mixed"}}, **fields):
        assert check_calls(reply) == ["mixed"]
    for reply in samples(agent(style), tool_choice="required", parallel_tool_calls=False, **fields):
        assert len(check_calls(reply)) == 1


@pytest.mark.parametrize("style", STYLES)
def test_with_a_format_and_tools_a_reply_is_one_or_the_other(agent, style):
    replies = samples(agent(style), 16, tools=TOOLS[:3], response_format=json_format(PERSON))
    for reply in replies:
        if reply.tool_calls:
            assert check_calls(reply) and not reply.text
        else:
            jsonschema.validate(json.loads(reply.text), PERSON)
    assert {reply.finish_reason for reply in replies} == {"stop", "tool_calls"}


@pytest.mark.parametrize("thinking", ["may", "open"])
@pytest.mark.parametrize("parser", [None, "none"])
def test_a_thinking_model_reasons_freely_and_then_obeys(agent, thinking, parser):
    engine = agent("qwen", thinking, reasoning_parser=parser)
    # It would end its turn at once, if it could.
    bias = {MARKS["<think>"]: 6, MARKS["</think>"]: 5, END_OF_TURN: 100}
    fields = {"logit_bias": bias, "chat_template_kwargs": {"enable_thinking": True}}
    replies = samples(engine, response_format=regex_format("\n?[a-c]{3}"), **fields)
    assert all(re.fullmatch("\n?[a-c]{3}", reply.text) for reply in replies)
    assert any(re.search("[^a-c\n]", reply.reasoning_content or "") for reply in replies)
    for reply in samples(engine, tools=TOOLS[:3], tool_choice="required", **fields):
        assert check_calls(reply)

    fields["chat_template_kwargs"] = {"enable_thinking": False}
    for reply in samples(engine, response_format=regex_format("[a-c]{3}"), **fields):
        assert (len(reply.token_ids), reply.reasoning_content) == (3, None)


def allows(engine, tokens, **fields):
    """Whether a guided reply may be these tokens, and end there."""
    options = PromptOptions(**{name: fields.pop(name) for name in ("tools", "tool_choice") if name in fields})
    order = Order(engine._runtime, "Hi", GenerationConfig(**fields), options, Album(engine._runtime.intake))
    guide = order.jobs()[0].guide
    for token in [*tokens, END_OF_TURN]:
        if not guide.mask()[token // 32] >> token % 32 & 1:
            return False
        guide.advance(token)
    return True


@pytest.mark.parametrize(
    ("pattern", "pieces", "allowed"),
    [
        ("ok", ["ok"], True),
        ("ok", ["<think>", "a</th<", "</think>", "\n\nok"], True),
        ("ok", [*"<think>a<</think>\n\nok"], True),
        ("ok", [*"<think>a</think", ">\n\n", "ok"], False),
        ("ok", [*"<think>a", ">\n\n", *"</think>\n\nok"], True),
        ("ok", ["<think>", "ok"], False),
        ("ok", ["<think>", "</think>", "\n\n"], False),
        ("ok", [*"<thiok"], False),
        ("<t", [*"<t"], True),
        ("<t", [*"<think></think>\n\n<t"], True),
        ("(?s).{9}", [*" <think>a"], False),
        ("(?s).{9}", [*" <think>a</think>\n\n123456789"], True),
    ],
)
def test_reasoning_is_found_however_its_marks_are_spelt(agent, pattern, pieces, allowed):
    engine = agent("qwen", "may", reasoning_parser=None)
    tokens = [token for piece in pieces for token in ids(engine, piece)]
    assert allows(engine, tokens, response_format=regex_format(pattern)) == allowed


def test_a_call_is_allowed_as_the_models_own_template_writes_it(agent, shared):
    arguments = {"text": "if a < b:\n    pass\n", "maybe": None, "either": 55, "unit": "°C", "digits": [1, 2]}
    call = {"function": {"name": "mixed", "arguments": arguments}}
    for name, style in {"Qwen3-32B": "qwen", "Qwen3.5-27B": "qwen3coder", "Llama-3.1-8B-Instruct": "llama3"}.items():
        source = (shared / "models" / name / "chat_template.jinja").read_text()
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        text = re.search(
            r'(?s)<tool_call>.*</tool_call>|{"name.*}', compile_template(source).render(messages=messages)
        )[0]
        assert allows(agent(style), ids(agent(style), text), tools=TOOLS, tool_choice="required"), text


def test_a_demanded_call_makes_up_no_parameter_unless_its_schema_invites_one(agent):
    listed = {"type": "object", "properties": {"a": DIGIT}}
    call = ids(agent(), '<tool_call>\n{"name": "f", "arguments": {"a": 1, "b": 2}}\n</tool_call>')
    for schema, allowed in [
        (listed, False),
        (listed | {"additionalProperties": True}, True),
        (listed | {"required": ["b"]}, True),
        ({"type": "object"}, True),
    ]:
        assert allows(agent(), call, tools=[tool("f", schema)], tool_choice="required") == allowed


def references(count):
    links = {str(i): record(next={"$ref": f"#/$defs/{i + 1}"}) for i in range(count)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(count): DIGIT}}


def nested(depth):
    return functools.reduce(lambda inner, _: {"items": inner}, range(depth), {})


@pytest.mark.parametrize(
    ("response_format", "cause"),
    [
        ({"type": "structural_tag"}, "does not support structural_tag"),
        (json_format({"type": "strin"}), "Invalid type: strin$"),
        (json_format({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}), "uniqueItems"),
        (json_format({"type": "integer", "minimum": 3, "maximum": 1}), r"minimum \(3\) is greater"),
        (json_format({"$ref": "other.json"}), "other.json"),
        (json_format({"$ref": "#"}), "no text matches it"),
        (json_format({"const": float("nan")}), "not JSON"),
        (json_format({"const": {1}}), "not JSON: it holds {1}"),
        (json_format(nested(200)), "recursion limit"),
        (json_format(nested(5000)), "nested too deeply"),
        (json_format(references(5000)), "too complex"),
        (json_format({"enum": ["a" * 1000] * 2000}), "1048576 characters"),
        (json_format(record(a={"type": "string", "pattern": "a?" * 5001})), "limit is 10000"),
        (regex_format("a?" * 5001), "limit is 10000"),
        (regex_format("a?" * 2000), "too many expressions"),
        (regex_format("("), "unclosed group"),
        (regex_format("(?=a)a"), "look-around"),
    ],
)
def test_a_format_that_cannot_be_enforced_is_refused_with_the_cause(agent, response_format, cause):
    with pytest.raises(RequestError, match=f"^response_format.*{cause}"):
        agent().stream_infer("Hi", response_format=response_format)
    assert is_idle(agent()) and answer(agent(), "Hi", max_new_tokens=2).finish_reason


@pytest.mark.parametrize(
    ("style", "parameters", "cause"),
    [
        ("qwen", record(a={"type": "strin"}), "Invalid type: strin"),
        ("qwen", {"type": "array"}, "type must be 'object'"),
        ("qwen3coder", record(a={"type": "array", "uniqueItems": True}), "uniqueItems"),
        ("qwen3coder", record(a={"type": "string", "not": {"const": "x"}}), "'a' cannot use not"),
        ("qwen3coder", record(a={"allOf": [SHORT, {"maxLength": 9}]}), "overlap"),
        ("qwen3coder", record(a={"$ref": "#/$defs/lost"}), "lead nowhere"),
        ("qwen3coder", record(a={"type": "string", "minLength": "1"}), "minLength '1'"),
        ("qwen3coder", record(a={"type": "string", "pattern": "("}), "unclosed group"),
        ("qwen3coder", record(**{"a>": SHORT}), "named 'a>'"),
        ("qwen3coder", {"anyOf": [PERSON, record(a=SHORT)]}, "several sets"),
        ("qwen3coder", {"type": "object", "minProperties": 1}, "minProperties"),
        ("qwen3coder", {"properties": []}, "properties must be an object"),
    ],
)
def test_a_tool_that_cannot_be_enforced_is_named_if_a_call_is_demanded(agent, style, parameters, cause):
    tools = [TOOLS[0], tool("bad", parameters), TOOLS[1]]
    with pytest.raises(RequestError, match=f"^tools: the schema of 'bad' cannot be enforced: .*{cause}"):
        agent(style).stream_infer("Hi", tools=tools, tool_choice="required")
    assert answer(agent(style), "Hi", tools=tools, max_new_tokens=1).finish_reason


def test_a_grammar_that_proves_too_complex_midway_fails_its_request_alone(agent):
    formats = [regex_format("x{100}" + "a?" * 4990), regex_format("x{120}")]
    bad, good = agent().infer(["Hi"] * 2, [GenerationConfig(response_format=each) for each in formats])
    assert bad.finish_reason == "error" and "grammar failed" in bad.error_message
    assert good.text == "x" * 120


def test_a_server_answers_plain_requests_while_grammars_are_checked(agent, monkeypatch):
    checked, check = threading.Event(), trial.problem_with
    monkeypatch.setattr(trial, "problem_with", lambda grammar: checked.wait(120) and check(grammar))
    ask = {"prompt": "Hi", "max_tokens": 8, "temperature": 0}
    with serving(agent()) as server, ThreadPoolExecutor(12) as threads:
        slow = [
            threads.submit(server.ask, "/v1/completions", response_format=regex_format("slow"), **ask)
            for _ in range(12)
        ]
        wait_until(lambda: len(server.service._generations) == 12)
        assert server.ask("/v1/completions", **ask)["choices"] and not any(request.done() for request in slow)
        checked.set()
        assert {request.result()["choices"][0]["text"] for request in slow} == {"slow"}


def test_a_check_that_cannot_run_is_not_blamed_on_the_grammar(agent, monkeypatch, tmp_path):
    with monkeypatch.context() as patch, pytest.raises(Error, match="cannot run the process") as caught:
        patch.setattr(sys, "executable", str(tmp_path / "absent"))
        agent().stream_infer("Hi", response_format=regex_format("unseen"))
    assert not isinstance(caught.value, RequestError)
    assert answer(agent(), "Hi", response_format=regex_format("unseen")).text == "unseen"


def test_a_model_with_no_tokenizer_refuses_a_format(tmp_path):
    folder = write_checkpoint(tmp_path, num_hidden_layers=1).folder
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    with Engine(folder, device="cpu", threads=1) as engine, pytest.raises(RequestError, match="needs a tokenizer"):
        engine.stream_infer([1], response_format={"type": "json_object"})
