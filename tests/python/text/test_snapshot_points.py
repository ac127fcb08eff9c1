import pytest
from support.templates import FORGETS_REASONING
from support.vocabularies import write_byte_level

from turbo import ChatTemplateConfig
from turbo.text.prompt import PromptEncoder, PromptOptions
from turbo.text.tokenizer import Tokenizer

SYSTEM = {"role": "system", "content": "You are terse. 简短。"}
QUESTION = {"role": "user", "content": "Will it rain?"}
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": {}}}
TOOL_USE = [
    {"role": "assistant", "content": "", "reasoning_content": "I must look.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "Sunny"},
]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]


class Cutter:
    def __init__(self, folder, template, **config):
        self.library = write_byte_level(folder, chat_template=template)
        self.encoder = PromptEncoder(folder, Tokenizer(folder), ChatTemplateConfig(**config))

    def text(self, ids):
        return self.library.decode(ids, skip_special_tokens=False)

    def rests(self, prompt, **options):
        """The text that follows each point."""
        encoded = self.encoder.encode(prompt, PromptOptions(**options))
        return [self.text(encoded.ids[point:]) for point in encoded.snapshot_points()]


@pytest.fixture(params=["small", "Qwen3.6"])
def cutter(request, tmp_path):
    if request.param == "small":
        return Cutter(tmp_path, FORGETS_REASONING)
    folder = request.getfixturevalue("shared") / "models" / "Qwen3.6-27B-AWQ"
    return Cutter(tmp_path, (folder / "chat_template.jinja").read_text())


OPENER = "<|im_start|>assistant\n<think>\n"


@pytest.mark.parametrize("repeats", [1, 200], ids=["short system prompt", "long system prompt"])
def test_points_follow_the_system_prompt_and_precede_the_generation_prompt(cutter, repeats):
    system = {**SYSTEM, "content": SYSTEM["content"] * repeats}
    assert cutter.rests([system, QUESTION]) == [f"Will it rain?<|im_end|>\n{OPENER}", OPENER]


def test_a_prompt_with_no_system_prompt_has_one_point(cutter):
    assert cutter.rests("Will it rain?") == [OPENER]


def test_tools_count_as_a_system_prompt(cutter):
    assert cutter.rests([QUESTION], tools=TOOLS) == [f"Will it rain?<|im_end|>\n{OPENER}", OPENER]


def test_in_a_run_of_tool_calls_a_point_marks_what_the_next_question_will_keep(cutter):
    now = cutter.encoder.encode([QUESTION, *TOOL_USE], PromptOptions())
    kept, last = now.snapshot_points()
    assert cutter.text(now.ids[kept:]).startswith(f"{OPENER}I must look.")
    assert cutter.text(now.ids[last:]) == OPENER

    answer = {"role": "assistant", "content": "No."}
    later = cutter.encoder.encode([QUESTION, *TOOL_USE, answer, QUESTION], PromptOptions())
    assert later.ids[:kept] == now.ids[:kept]
    assert later.ids[:last] != now.ids[:last]


def test_plain_text_and_token_ids_have_no_points(cutter):
    assert cutter.rests("Once upon", do_preprocess=False) == cutter.rests([1, 2, 3]) == []


def test_a_template_that_refuses_a_part_of_the_conversation_still_serves_the_whole(tmp_path):
    strict = "{{ raise_exception('no') if not add_generation_prompt }}" + FORGETS_REASONING
    assert Cutter(tmp_path, strict).rests([SYSTEM, QUESTION]) == ["", ""]


def test_role_marks_get_points_too(tmp_path):
    cutter = Cutter(tmp_path, None, system="<s>", eosys="\n", user="<u>", eoh="\n", assistant="<a>")
    assert cutter.rests([SYSTEM, QUESTION]) == ["Will it rain?\n<a>", ""]
