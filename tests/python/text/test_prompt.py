import copy
import datetime
import json

import numpy as np
import pytest
from support.vocabularies import write_byte_level

from turbo import ChatTemplateConfig, ModelError, RequestError
from turbo.text.messages import normalize
from turbo.text.prompt import PromptEncoder, PromptOptions, token_ids
from turbo.text.tokenizer import Tokenizer

PLAIN = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}[/]{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
)
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}" + PLAIN
)
FORGETFUL = "{% set messages = messages | selectattr('role', 'in', ['user', 'assistant']) | list %}" + PLAIN
REAL = ["Llama-3.1-8B-Instruct", "Qwen2.5-7B-Instruct", "Qwen3-0.6B", "Qwen3-32B", "Qwen3.5-27B", "Qwen3.6-27B-AWQ"]
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "天气 <b>", "parameters": {"z": 1, "a": 2}}}
]


def turns(*roles_and_texts):
    pairs = zip(roles_and_texts[::2], roles_and_texts[1::2], strict=True)
    return [{"role": role, "content": text} for role, text in pairs]


def tool_use(arguments, content=""):
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Sunny"},
    ]


def renderer(folder, template=None, **config):
    """Returns a function from a prompt to the text that the model gets."""
    library = write_byte_level(folder, chat_template=template)
    encoder = PromptEncoder(folder, Tokenizer(folder), ChatTemplateConfig(**config))

    def render(prompt, **options):
        return library.decode(encoder.encode(prompt, PromptOptions(**options)).ids, skip_special_tokens=False)

    return render


@pytest.fixture(params=REAL)
def real_template(request, shared):
    return (shared / "models" / request.param / "chat_template.jinja").read_text()


def test_real_templates_render_as_in_transformers(tmp_path, real_template):
    transformers = pytest.importorskip("transformers")
    render = renderer(tmp_path, real_template)
    oracle = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    chats = [
        turns("user", "你好 <&>"),
        turns("system", "Be brief.", "user", "a", "assistant", "<think>\nhm\n</think>\n\nb", "user", "c"),
        tool_use({"city": "Köln", "days": [1, 2]}),
    ]
    for messages in chats:
        for tools, variables in ((None, {}), (TOOLS, {}), (None, {"enable_thinking": False})):
            expected = oracle.apply_chat_template(
                messages, tools=tools, add_generation_prompt=True, tokenize=False, **variables
            )
            assert render(messages, tools=tools, chat_template_kwargs=variables) == expected


def test_clients_spellings_give_the_same_prompt(tmp_path, real_template):
    render = renderer(tmp_path, real_template)
    parts = [{"type": "text", "text": "Hello, "}, {"type": "text", "text": "world"}]
    assert render(turns("user", parts)) == render("Hello, world")
    assert render(turns("developer", "A", "system", "B", "user", "C")) == render(turns("system", "A\n\nB", "user", "C"))
    assert render(tool_use('{"city": "Köln"}', content=None)) == render(tool_use({"city": "Köln"}))
    assert render(tool_use("")) == render(tool_use({}))
    history = turns("user", "A", "assistant", "B", "user", "C")
    assert render([message | {"tool_calls": None, "name": None} for message in history]) == render(history)


def check_later_system_messages(render):
    first = turns("system", "RULES", "user", "ONE", "system", "NOTE1")
    second = first + turns("assistant", "REPLY", "system", "NOTE2", "user", "TWO")
    places = [render(second).index(message["content"]) for message in second]
    assert places == sorted(places)
    assert render(second).startswith(render(first).partition("NOTE1")[0] + "NOTE1")


def test_later_system_messages_stay_in_place_in_real_templates(tmp_path, real_template):
    check_later_system_messages(renderer(tmp_path, real_template))


@pytest.mark.parametrize("template", [PLAIN, ALTERNATING, FORGETFUL])
def test_no_template_loses_text(tmp_path, template):
    render = renderer(tmp_path, template)
    check_later_system_messages(render)
    assert "Sunny" in render(tool_use({}))


def test_a_final_assistant_message_is_left_open(tmp_path, real_template):
    assert renderer(tmp_path, real_template)(turns("user", "Count", "assistant", "1, 2,")).endswith("1, 2,")


def test_the_callers_messages_are_not_changed(tmp_path):
    messages = turns("system", "A", "developer", "B") + tool_use("{}", content=None) + turns("assistant", "C")
    before = copy.deepcopy(messages)
    renderer(tmp_path, ALTERNATING, meta_instruction="D")(messages)
    assert messages == before


def test_only_the_template_writes_a_chats_bos(tmp_path):
    assert renderer(tmp_path, "{{ bos_token }}" + PLAIN)("hi") == "<s>[user]hi[/][assistant]"
    assert renderer(tmp_path, PLAIN)("hi") == "[user]hi[/][assistant]"
    assert renderer(tmp_path, PLAIN)("hi", do_preprocess=False) == "<s>hi"


def test_templates_have_transformers_extensions(tmp_path):
    template = (
        "{% for i in range(9) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}"
        "{% generation %}{{ {'b': '<é>', 'a': 1} | tojson(separators=(',', ':')) }}{% endgeneration %}"
        "{{ strftime_now('%Y')[:2] }}"
    )
    assert renderer(tmp_path, template)("hi") == '01{"b":"<é>","a":1}' + str(datetime.date.today())[:2]


def test_templates_are_found_wherever_checkpoints_keep_them(tmp_path):
    named = [{"name": "tool_use", "template": "with tools"}, {"name": "default", "template": "without"}]
    render = renderer(tmp_path, named)
    assert (render("hi"), render("hi", tools=TOOLS)) == ("without", "with tools")
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "processor's"}))
    assert renderer(tmp_path)("hi") == "processor's"
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfown\r\nfile")
    assert renderer(tmp_path, named)("hi") == "own\nfile"


@pytest.mark.parametrize("template", ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}"])
def test_templates_are_sandboxed(tmp_path, template):
    with pytest.raises(RequestError, match="unsafe"):
        renderer(tmp_path, template)("hi")


def test_a_templates_own_refusal_is_passed_on(tmp_path):
    with pytest.raises(RequestError, match="roles must alternate"):
        renderer(tmp_path, ALTERNATING)(turns("user", "a", "user", "b"))


def test_a_broken_template_leaves_plain_text_working(tmp_path):
    render = renderer(tmp_path, "{% if %}")
    with pytest.raises(ModelError, match="line 1"):
        render("hi")
    assert render("hi", do_preprocess=False) == "<s>hi"


def test_a_model_with_no_template_takes_text_but_no_conversation(tmp_path):
    render = renderer(tmp_path)
    assert render("hi") == render(turns("user", "hi")) == "<s>hi"
    with pytest.raises(RequestError, match="no chat template"):
        render(turns("system", "a", "user", "b"))


def test_a_config_with_no_marks_is_applied_over_the_models_template(tmp_path):
    render = renderer(tmp_path, PLAIN, model_name="internvl-internlm2", meta_instruction="你是助手")
    assert render("hi") == "[system]你是助手[/][user]hi[/][assistant]"
    assert render(turns("system", "mine", "user", "hi")) == "[system]mine[/][user]hi[/][assistant]"


def test_a_configs_marks_replace_the_models_template(tmp_path):
    marks = {"system": "S:", "eosys": ";", "user": "U:", "eoh": ",", "assistant": "A:", "eoa": ".", "separator": "\n"}
    render = renderer(tmp_path, PLAIN, meta_instruction="m", **marks)
    assert render(turns("user", "a", "assistant", "b", "user", "c")) == "<s>S:m;U:a,A:b.\nU:c,A:"
    assert render(turns("user", "a", "assistant", "b")) == "<s>S:m;U:a,A:b"
    assert renderer(tmp_path, PLAIN, capability="completion", meta_instruction="m", **marks)("hi") == "<s>hi"


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "empty"),
        (None, {}, "must be a string"),
        (b"hi", {}, "must be a string"),
        ([1, 2.0], {}, "integer token ids"),
        ([True], {}, "integer token ids"),
        (np.zeros((2, 2), int), {}, "flat"),
        ([{"content": "a"}], {}, r"messages\[0\].role"),
        (turns("robot", "a"), {}, r"messages\[0\].role"),
        ([*turns("user", "a"), "b"], {}, r"messages\[1\]"),
        (turns("user", None), {}, r"messages\[0\].content"),
        (turns("user", [{"type": "text"}]), {}, r"content\[0\]"),
        (turns("user", [{"type": "image_url", "image_url": {"url": "a.png"}}]), {}, "image_url"),
        ([{"role": "assistant", "tool_calls": [{}]}], {}, r"tool_calls\[0\]"),
        ("hi", {"tools": "weather"}, "tools"),
        ([1, 2], {"tools": TOOLS}, "tools"),
        ("hi", {"chat_template_kwargs": [1]}, "chat_template_kwargs"),
    ],
)
def test_a_malformed_prompt_is_refused_by_name(tmp_path, prompt, options, cause):
    with pytest.raises(RequestError, match=cause):
        renderer(tmp_path, PLAIN)(prompt, **options)


@pytest.mark.parametrize("ids", [(1, 2), range(1, 3), np.array([1, 2], np.uint16), [np.int64(1), np.int32(2)]])
def test_any_sequence_of_integers_is_token_ids(ids):
    assert [(type(token), token) for token in token_ids(ids)] == [(int, 1), (int, 2)]


def two_calls(*answered):
    calls = [{"id": name, "function": {"name": name, "arguments": {}}} for name in ("first", "second")]
    results = [{"role": "tool", "tool_call_id": name, "content": f"from {name}"} for name in answered]
    return [*turns("user", "Go"), {"role": "assistant", "tool_calls": calls}, *results]


@pytest.mark.parametrize(
    ("answered", "expected"),
    [
        (("second", "first"), "Go;first();from first;second();from second;"),
        (("a", "b", "c"), "Go;first();from a;second();from b;from c;"),
    ],
)
def test_a_template_that_takes_one_call_a_turn_gets_several_turns(tmp_path, answered, expected):
    template = (
        "{% for m in messages %}{{ raise_exception('one call') if m.tool_calls | length > 1 }}"
        "{{ m.tool_calls[0].function.name + '()' if m.tool_calls else m.content }};{% endfor %}"
    )
    assert renderer(tmp_path, template)(two_calls(*answered)) == expected


def test_real_templates_show_every_call_and_result(tmp_path, real_template):
    text = renderer(tmp_path, real_template)(two_calls("first", "second"))
    assert [text.count(word) for word in ("first", "second", "from ")] == [2, 2, 2]


@pytest.mark.parametrize("role", ["tool", "function", "ipython", "environment"])
def test_a_tools_result_may_have_another_role_or_no_content_and_a_refusal_is_text(role):
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]}
    given = [refusal, {"role": role, "content": "Sunny"}, {"role": role, "content": None}]
    assert normalize(given) == turns("assistant", "No", "tool", "Sunny", "tool", "")
