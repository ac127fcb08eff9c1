"""Reasoning and tool calls out of a model's output, however it is split."""

import itertools
import json
import random

import pytest
from support.agents import STYLES as STYLE_NAMES
from support.agents import record, template, tool
from support.vocabularies import write_byte_level

from turbo import ChatTemplateConfig, RequestError
from turbo.text.calls import merged
from turbo.text.prompt import PromptEncoder, PromptOptions
from turbo.text.reasoning import Thinking
from turbo.text.reply_parser import ReplyParser, Shape
from turbo.text.tokenizer import Tokenizer
from turbo.text.tools import STYLES, ToolUse

EDIT = record(
    id={"type": "string"},
    count={"type": "integer"},
    code={"type": "string"},
    ratio={"type": "number"},
    force={"type": "boolean"},
    note={"anyOf": [{"type": "string"}, {"type": "null"}]},
    lines={"type": "array"},
    options={"$ref": "#/$defs/options"},
    level={"enum": ["1", "2"]},
    free={},
) | {"$defs": {"options": {"type": "object"}}}
FUNCTIONS = {"edit": EDIT, "now": {}}
TOOLS = [tool(*function) for function in FUNCTIONS.items()]
ARGUMENTS = {
    "id": "007",
    "count": 5,
    "code": '\n  if a < b:\n\tprint("} </parameter> \\ 你好")\n',
    "ratio": -0.5,
    "force": True,
    "note": None,
    "lines": [1, "</tool_call>", {"a": None}],
    "options": {"deep": {"er": []}},
    "level": "2",
}
REAL = {
    "Llama-3.1-8B-Instruct": ("llama3", Thinking.OFF),
    "Qwen2.5-7B-Instruct": ("qwen", Thinking.OFF),
    "Qwen3-32B": ("qwen", Thinking.POSSIBLE),
    "Qwen3.5-27B": ("qwen3coder", Thinking.OPEN),
    "Qwen3.6-27B": ("qwen3coder", Thinking.OPEN),
}
OWN = {
    (style, ending): (style, thinking)
    for style in STYLE_NAMES
    for ending, thinking in {None: Thinking.OFF, "may": Thinking.POSSIBLE, "open": Thinking.OPEN}.items()
}
HELLO = [{"role": "user", "content": "Hi"}]


def calling(style, single=False, **fields):
    return Shape(tools=ToolUse(STYLES[style], FUNCTIONS, False, single), **fields)


def run(shape, pieces):
    """The reasoning, the text, each call's name and arguments, and whether the calls are whole."""
    parser, parts = ReplyParser(shape), []
    for piece in pieces:
        parser.push(piece)
        parts.append(parser.take())
    parser.finish()
    reasoning, text, deltas = zip(*parts, parser.take(), strict=True)
    deltas = list(itertools.chain(*deltas))
    calls = merged(deltas)
    assert [call["index"] for call in calls] == list(range(len(calls)))
    assert len({call["id"] for call in calls}) == len(calls) == sum("id" in delta for delta in deltas)
    functions = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
    return "".join(reasoning), "".join(text), functions, parser.made_calls


def parse(shape, output):
    whole = run(shape, [output])
    assert run(shape, output) == whole
    return whole


def decoded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


class Model:
    def __init__(self, folder, source, **parsers):
        self.library = write_byte_level(folder, chat_template=source)
        self.encoder = PromptEncoder(folder, Tokenizer(folder), ChatTemplateConfig(), **parsers)

    def shape(self, messages=HELLO, **options):
        return self.encoder.encode(messages, PromptOptions(**options)).shape

    def prompt(self, messages=HELLO, **options):
        ids = self.encoder.encode(messages, PromptOptions(**options)).ids
        return self.library.decode(ids, skip_special_tokens=False)


@pytest.fixture(params=[*OWN, *REAL], ids=str)
def model(request, tmp_path):
    if request.param in REAL:
        source = (request.getfixturevalue("shared") / "models" / request.param / "chat_template.jinja").read_text()
    else:
        source = template(*request.param)
    model = Model(tmp_path, source)
    model.style, model.thinking = (OWN | REAL)[request.param]
    return model


def test_the_parsers_are_chosen_from_the_template(model):
    shape = model.shape(tools=TOOLS)
    assert (shape.tools.style.name, shape.thinking) == (model.style, model.thinking)
    for off in ({"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}):
        assert not model.shape(**off).needs_parser
    assert model.shape(tools=TOOLS, tool_choice="none").tools is None
    assert "edit" not in model.prompt(tools=TOOLS, tool_choice="none")


def test_calls_read_back_as_the_template_writes_them(model):
    made = [("edit", ARGUMENTS), ("now", {})]
    for calls in [made[:1], made[1:]] if model.style == "llama3" else [made]:
        history = [{"function": {"name": name, "arguments": json.dumps(arguments)}} for name, arguments in calls]
        turn = [*HELLO, {"role": "assistant", "content": "", "tool_calls": history}]
        options = {"tools": TOOLS, "chat_template_kwargs": {"add_generation_prompt": False}}
        written = model.prompt(turn, **options).removeprefix(model.prompt(**options))
        output = written.partition("\n")[2].rpartition("<|")[0]  # between the role and the end of the turn
        shape = model.shape(tools=TOOLS)._replace(thinking=Thinking.POSSIBLE)
        reasoning, text, found, whole = parse(shape, output)
        assert (reasoning, text, decoded(found), whole) == ("", "", calls, True)


def test_a_named_parser_serves_a_template_that_shows_no_style(tmp_path, caplog):
    plain = "{{ tools }}{{ messages }}"
    for source, parser, style in [
        (plain, None, "qwen"),
        (plain, "internlm", "internlm"),
        (plain, "qwen3coder", "qwen3coder"),
        (template("qwen3coder"), "qwen3", "qwen3coder"),
        (template("qwen"), "llama3", "qwen"),
    ]:
        assert Model(tmp_path, source, tool_call_parser=parser).shape(tools=TOOLS).tools.style.name == style
    assert len(caplog.records) == 1
    assert Model(tmp_path, template(), tool_call_parser="none").shape(tools=TOOLS).tools is None
    assert Model(tmp_path, plain, reasoning_parser="deepseek-r1").shape().thinking is Thinking.POSSIBLE
    assert not Model(tmp_path, template("qwen", "open"), reasoning_parser="none").shape().needs_parser


@pytest.mark.parametrize(
    ("begun", "thinking"),
    [("<think>\nhm", Thinking.OPEN), ("<think>hm</think>So", Thinking.OFF), ("So", Thinking.OFF)],
)
def test_a_continued_message_reasons_if_it_was_left_reasoning(tmp_path, begun, thinking):
    model = Model(tmp_path, template("qwen", "may"))
    assert model.shape([*HELLO, {"role": "assistant", "content": begun}]).thinking is thinking


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["low", "medium", "xhigh"], {"high": "xhigh", "minimal": "low", "max": "xhigh", "LOW": "low", "odd": ""}),
        (["low", "high"], {"medium": "high", "xhigh": "high", "none": "low"}),
        (["none", "high"], {"minimal": "high", "off": "none"}),
        (["deep"], {"deep": "deep", "high": ""}),
    ],
)
def test_a_reasoning_effort_becomes_the_nearest_that_the_template_takes(tmp_path, words, expected):
    check = f"{{% if reasoning_effort is defined and reasoning_effort not in {words} %}}"
    model = Model(tmp_path, check + "{{ raise_exception('no') }}{% endif %}[{{ reasoning_effort }}]")
    for asked, taken in expected.items():
        assert model.prompt(reasoning_effort=asked) == f"[{taken}]"
        assert model.prompt(chat_template_kwargs={"reasoning_effort": asked}) == f"[{taken}]"


def test_no_reasoning_effort_is_an_error(model):
    assert {model.prompt(reasoning_effort=effort) for effort in ("high", "minimal", "odd", 3)} == {model.prompt()}


@pytest.mark.parametrize(
    ("thinking", "output", "reasoning", "text"),
    [
        (Thinking.POSSIBLE, "<think>\nHm.\n\nSo.\n</think>\n\n  Yes.\n", "Hm.\n\nSo.", "  Yes.\n"),
        (Thinking.POSSIBLE, "\n<think>\nCut o", "Cut o", ""),
        (Thinking.POSSIBLE, "<think>Cut </thi", "Cut </thi", ""),
        (Thinking.POSSIBLE, " Use <think> tags.</think>", "", " Use <think> tags.</think>"),
        (Thinking.POSSIBLE, "<thin", "", "<thin"),
        (Thinking.OPEN, "Hm.\n</think>\n\nYes </think>", "Hm.", "Yes </think>"),
        (Thinking.OPEN, "<think>Hm.</think>Yes", "Hm.", "Yes"),
        (Thinking.OPEN, "Cut o", "Cut o", ""),
        (Thinking.OFF, "<think>a</think>b", "", "<think>a</think>b"),
    ],
)
def test_reasoning_is_split_from_the_text_or_left_whole(thinking, output, reasoning, text):
    assert parse(Shape(thinking, split=True), output)[:2] == (reasoning, text)
    assert parse(calling("qwen", thinking=thinking), output)[:2] == ("", output)


def test_a_call_that_is_only_thought_of_is_not_made():
    call = '<tool_call>{"name": "now", "arguments": {}}</tool_call>'
    shape = calling("qwen", thinking=Thinking.OPEN, split=True)
    assert parse(shape, f"{call}</think>Now.\n{call}\n") == (call, "Now.", [("now", "{}")], True)


@pytest.mark.parametrize(
    ("style", "output"),
    [
        ("qwen", '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'),
        ("qwen", '<tool_call>{"name": "now"}</tool_call>'),
        ("qwen", '<tool_call>{"name": "now", "arguments": null}</tool_call>'),
        ("qwen", '<tool_call>{"name": "now", "arguments": ""}</tool_call>'),
        ("qwen", '<tool_call>{"name": "now", "arguments": "{}"}'),
        ("qwen", '<tool_call>{"arguments": {}, "name": "now"}</tool_call>'),
        ("qwen3coder", "<tool_call>\n<function=now>\n</function>\n</tool_call>"),
        ("qwen3coder", "<function=now>\n</function>\n</tool_call>"),
        ("internlm", '<|action_start|><|plugin|>\n{"name": "now", "parameters": {}}<|action_end|>'),
        ("llama3", '{"type": "function", "name": "now", "parameters": {}}'),
        ("llama3", '<|python_tag|>{"name": "now", "parameters": {}}<|eom_id|>'),
    ],
)
def test_a_call_with_no_arguments_has_an_empty_object(style, output):
    assert parse(calling(style), output) == ("", "", [("now", "{}")], True)


@pytest.mark.parametrize(
    ("style", "output"),
    [
        ("qwen", "Write <tool_call> and then JSON. </tool_call>\n"),
        ("qwen", '<tool_call>{"name": 5, "arguments": {}}</tool_call>'),
        ("qwen", '{"name": "now", "arguments": {}}'),
        ("qwen", '<tool_call>\n{"name": "no'),
        ("qwen3coder", "<function=unknown>\n</function> "),
        ("llama3", '{"name": "Ada", "parameters": {}}'),
        ("llama3", '{"name": "now"}'),
        ("llama3", 'Say {"name": "now", "parameters": {}}'),
        ("llama3", "<|python_tag|>print(1)"),
    ],
)
def test_what_is_no_call_stays_text(style, output):
    assert parse(calling(style), output) == ("", output, [], False)


def test_text_around_calls_is_kept_and_one_call_may_be_the_limit():
    call = '<tool_call>\n{"name": "edit", "arguments": {"id": "%s"}}\n</tool_call>'
    output, calls = f"First.\n\n{call % 1}\n{call % 2}\nDone.\n", [("edit", '{"id": "1"}'), ("edit", '{"id": "2"}')]
    _, text, found, whole = parse(calling("qwen"), output)
    assert (text.split(), found, whole) == (["First.", "Done."], calls, True)
    assert parse(calling("qwen", single=True), output) == ("", "First.", calls[:1], True)
    both = '{"name": "now", "parameters": {}}; {"name": "now", "parameters": {}}'
    assert parse(calling("llama3"), both) == ("", "", [("now", "{}")] * 2, True)


def xml(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=edit>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("key", "texts"),
    {
        "id": {"007": "007", "5": "5", "": "", "null": "null", '"a"': '"a"', " a \n\n": " a \n\n"},
        "count": {"5": 5, " -5 ": -5, "five": "five", "007": "007", "9" * 5000: "9" * 5000},
        "ratio": {"1": 1, "1e-3": 0.001, "NaN": "NaN"},
        "force": {"true": True, "False": False},
        "note": {"null": None, "None": None, "None at all": "None at all", "5": "5"},
        "lines": {"[1,\n 2]": [1, 2], "[" * 5000: "[" * 5000},
        "options": {'{"a": 1}': {"a": 1}},
        "level": {"1": "1"},
        "free": {"5": 5, "text": "text", '5" \\': '5" \\'},
        "unlisted": {"[]": [], "007": "007"},
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_xml_values_are_typed_by_the_schema(key, texts):
    for text, value in texts.items():
        ((_, arguments),) = decoded(parse(calling("qwen3coder"), xml(**{key: text}))[2])
        assert arguments == {key: value} and type(arguments[key]) is type(value)


@pytest.mark.parametrize("inner", ["</parameter></function>", '"</parameter><parameter=id>', "\\"])
def test_tags_inside_a_json_value_are_part_of_it(inner):
    output = xml(lines=json.dumps([inner]), count=1)
    assert decoded(parse(calling("qwen3coder"), output)[2]) == [("edit", {"lines": [inner], "count": 1})]


@pytest.mark.parametrize(
    ("style", "output", "end"),
    [
        ("qwen", '<tool_call>\n{"name": "edit", "arguments": {"id": "a}", "options": {}}}', "}"),
        ("qwen3coder", xml(id="abc", count=12), "\n</tool_call>"),
    ],
)
def test_a_call_that_is_cut_off_is_not_whole(style, output, end):
    for length in range(len(output) + 1):
        assert parse(calling(style), output[:length])[3] == (length >= len(output.removesuffix(end)))


def test_long_arguments_stream_before_they_end():
    for style, start in [
        ("qwen", '<tool_call>{"name": "edit", "arguments": {"code": "'),
        ("qwen3coder", "<tool_call>\n<function=edit>\n<parameter=code>\n"),
    ]:
        parser = ReplyParser(calling(style))
        parser.push(start + "print(1)")
        assert parser.take().calls[0]["function"] == {"name": "edit", "arguments": '{"code": "print(1)'}


def test_a_mark_in_a_formatted_answer_is_text():
    output = '{"a": "<tool_call>{\\"name\\": \\"now\\"}<function=now></function>"}'
    assert parse(calling("qwen", formatted=True), output) == ("", output, [], False)


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|action_start|>", "<|plugin|>", "<|action_end|>"),
    *("<|python_tag|>", "<|eom_id|>", "<function=edit>", "<function=", "</function>", "</parameter>", "<parameter="),
    *(f"<parameter={key}>" for key in EDIT["properties"]),
    *('{"name": "edit", "arguments": ', '"name"', '"now"', '"parameters":', '"type"', "null", "None", "\\ud800", "é😀"),
    *'{}[]":,;\\<>\n\n\t 0a',
]
OUTPUTS = [
    xml(id="a", note="None", lines="[1]", free=2),
    '<tool_call>\n{"name": "edit", "arguments": {"id": "\\"}"}}\n</tool_call>\n',
    '<|action_start|><|plugin|>\n{"parameters": {"a": [{}]}, "name": "edit"}<|action_end|>',
    '{"name": "now", "parameters": "{\\"a\\": 1}"};',
    "<think>\nhm\n</think>\n\n",
]


@pytest.mark.parametrize("style", STYLE_NAMES)
def test_any_output_parses_and_any_split_of_it_parses_alike(style):
    rng, with_calls = random.Random(style), 0
    for _ in range(1500):
        output = "".join(rng.choices(OUTPUTS, k=rng.randrange(4)))
        for _ in range(rng.randrange(5)):
            place, inserted = rng.randint(0, len(output)), "".join(rng.choices(FRAGMENTS, k=rng.randrange(5)))
            output = output[:place] + inserted + output[place + rng.choice([0, 0, 1, 9, 99]) :]
        flags = {name: rng.random() < 0.3 for name in ("single", "split", "formatted")}
        shape = calling(style, thinking=rng.choice([Thinking.OFF, Thinking.POSSIBLE] * 2 + [Thinking.OPEN]), **flags)
        cuts = sorted(rng.choices(range(len(output) + 1), k=rng.choice([1, 5, 100])))
        pieces = [output[start:end] for start, end in itertools.pairwise([0, *cuts, len(output)])]

        reasoning, text, calls, _ = whole = run(shape, [output])
        assert run(shape, pieces) == whole, (shape, pieces)
        json.dumps(whole, ensure_ascii=False).encode()  # no lone surrogate
        if not calls and not shape.split:
            assert (reasoning, text) == ("", output)
        with_calls += bool(calls)
    assert with_calls > 100


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"a": {"$ref": "#/properties/a"}}},
        {"properties": {"a": {"type": [[], {}], "enum": 3, "anyOf": [None, 1]}}},
        {"properties": {"a": {"allOf": [[], {"$ref": 7}], "const": {}}}},
        {"properties": [1], "type": {}, "$ref": "#/properties/0"},
    ],
)
def test_a_senseless_schema_does_not_stop_a_call(schema):
    shape = Shape(tools=ToolUse(STYLES["qwen3coder"], {"edit": schema}, False, False))
    assert decoded(parse(shape, xml(a="b"))[2]) == [("edit", {"a": "b"})]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": {"a": 1}}, "tools must be a list"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\].type"),
        ({"tools": [tool('a"')]}, r"tools\[0\].function.name"),
        ({"tools": TOOLS * 2}, "repeats 'edit'"),
        ({"tools": [tool("a", "{}")]}, "parameters must be a JSON schema"),
        ({"tool_choice": "required"}, "no tools were given"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": TOOLS, "tool_choice": tool("edits")}, "did you mean 'edit'"),
        ({"tools": TOOLS, "parallel_tool_calls": "no"}, "parallel_tool_calls"),
    ],
)
def test_bad_tools_are_refused_by_name(tmp_path, options, cause):
    with pytest.raises(RequestError, match=cause):
        Model(tmp_path, template()).shape(**options)
