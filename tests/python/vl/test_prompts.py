"""Where images go in a prompt, whatever the template and the form of the request."""

import re

import pytest
from PIL import Image
from support.checkpoints import CHAT_TEMPLATE, write_tokenizer
from support.templates import FORGETS_REASONING

from turbo import ChatTemplateConfig, EngineConfig, RequestError
from turbo.convert.images import BICUBIC, MARKS, ImageSettings
from turbo.text.images import Attachment
from turbo.text.prompt import PromptEncoder, PromptOptions
from turbo.text.tokenizer import Tokenizer
from turbo.vl.album import Album, Intake

SETTINGS = {
    "internvl": ImageSettings("internvl", 28, 56, 1, 6, True, BICUBIC),
    "qwen": ImageSettings("qwen", 32, 0, 1, 2**20, False, BICUBIC),
    "idefics3": ImageSettings("idefics3", 32, 64, 64, 64, True, BICUBIC),
}
SQUARE, WIDE = Image.new("RGB", (64, 64)), Image.new("RGB", (128, 64))
ONLY_PARTS = (  # as SmolVLM's is published
    "{% for m in messages %}{{ m.role }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' }}{{ '<image>' if part.type == 'image' }}"
    "{% endfor %};{% endfor %}"
)


class Prompts:
    """Gives the text that the model gets, with each tile as its number of tokens in braces."""

    def __init__(self, folder, family="internvl", template=CHAT_TEMPLATE, **config):
        write_tokenizer(folder, list(dict.fromkeys(MARKS[family])), template)
        self.settings, self.tokenizer = SETTINGS[family], Tokenizer(folder)
        self.encoder = PromptEncoder(folder, self.tokenizer, ChatTemplateConfig(**config), images=self.settings)

    def __call__(self, prompt, **options):
        with Album(Intake(EngineConfig(), self.settings, 1000)) as album:
            self.encoded = self.encoder.encode(prompt, PromptOptions(**options), lay_out=album.lay_out)
        return self.text(self.encoded.ids)

    def text(self, ids):
        placeholder = self.tokenizer.find(self.settings.placeholder)
        text = b"".join(b"\0" if token == placeholder else self.tokenizer.spell(token) for token in ids).decode()
        return re.sub("\0+", lambda run: f"{{{len(run[0])}}}", text)

    def turn(self, *parts):
        return self([say(*parts)]).removeprefix("<|im_start|>user\n").partition("<|im_end|>")[0]


def say(*parts, role="user", **fields):
    content = [{"type": "image", "image": part} if isinstance(part, Image.Image) else part for part in parts]
    return {"role": role, "content": content, **fields}


def test_images_stay_where_they_are_among_the_text(tmp_path):
    prompts = Prompts(tmp_path)
    assert prompts.turn("a", SQUARE, "b", WIDE) == "a<img>{4}</img>\nb<img>{12}</img>\n"
    (_, (first,)), (_, (second, third, fourth)) = prompts.encoded.tile_positions
    assert (prompts.text(prompts.encoded.ids[:first])[-6:], third - second, fourth - third) == ("a<img>", 4, 4)


def test_each_form_of_a_part_gives_the_image_and_its_options(tmp_path):
    prompts = Prompts(tmp_path)
    for part in (
        {"type": "image_url", "image_url": {"url": WIDE, "max_dynamic_patch": 1}},
        {"type": "image_url", "image_url": WIDE, "max_dynamic_patch": 1},
        {"type": "image_data", "image_data": {"data": WIDE, "max_dynamic_patch": 1}},
        {"type": "image", "url": WIDE, "max_dynamic_patch": 1},
        {"type": "input_image", "image_url": WIDE, "max_dynamic_patch": 1},
    ):
        assert prompts.turn(part) == "<img>{4}</img>\n"
    assert "{4}" in prompts([say(WIDE)], image_options={"max_dynamic_patch": 1})


def test_lmdeploys_token_places_an_image(tmp_path):
    prompts = Prompts(tmp_path)
    for text in ("1: <IMAGE_TOKEN>, 2: <IMAGE_TOKEN>?", "1: <img><IMAGE_TOKEN></img>, 2: <img><IMAGE_TOKEN></img>?"):
        assert prompts.turn(text, SQUARE, WIDE) == "1: <img>{4}</img>, 2: <img>{12}</img>?"
    assert prompts.turn("What is <IMAGE_TOKEN>?") == "What is <IMAGE_TOKEN>?"
    with pytest.raises(RequestError, match=r"messages\[0\] has 2 images and 1 <IMAGE_TOKEN>"):
        prompts.turn("<IMAGE_TOKEN>", SQUARE, WIDE)


@pytest.mark.parametrize("family", SETTINGS)
def test_a_typed_placeholder_stays_text(tmp_path, family):
    prompts = Prompts(tmp_path, family)
    placeholder, opening, closing = MARKS[family]
    typed = opening + placeholder + closing
    assert prompts.turn(typed) == typed
    assert not set(prompts.encoded.ids) & set(map(prompts.tokenizer.find, MARKS[family]))
    alone = prompts.turn(SQUARE)
    assert prompts.turn(typed, SQUARE, placeholder) == typed + alone + placeholder


def test_a_template_that_takes_only_parts_gets_them(tmp_path):
    prompts, around = Prompts(tmp_path, "idefics3", ONLY_PARTS), "<fake_token_around_image>"
    messages = [say(SQUARE, "a"), {"role": "assistant", "content": "b"}, say("c")]
    assert prompts(messages) == f"user:{around}<global-img>{{4}}{around}a;assistant: b;user: c;"


def test_qwens_template_sees_the_images(tmp_path, shared):
    prompts = Prompts(tmp_path, "qwen", (shared / "models" / "Qwen3.6-27B" / "chat_template.jinja").read_text())
    messages = [say("<|image_pad|>", WIDE), say("a", role="assistant"), say(SQUARE, role="tool")]
    text = prompts(messages, chat_template_kwargs={"add_vision_id": True})
    assert "user\n<|image_pad|>Picture 1: <|vision_start|>{8}<|vision_end|><|im_end|>" in text
    assert "<tool_response>\n<|vision_start|>{4}<|vision_end|>\n</tool_response>" in text


def test_an_image_follows_its_message_when_a_template_reorders_them(tmp_path):
    prompts = Prompts(tmp_path, template="{% for m in messages | reverse %}{{ m.content }}{% endfor %}")
    assert prompts([say(SQUARE), say(WIDE)]) == "<img>{12}</img>\n<img>{4}</img>\n"
    assert [(image, len(tiles)) for image, tiles in prompts.encoded.tile_positions] == [(1, 3), (0, 1)]
    with pytest.raises(RequestError, match="leaves out"):
        Prompts(tmp_path, template="{{ messages[-1].content }}")([say(SQUARE), say("a")])


def test_a_plain_prompt_may_say_where_its_images_go(tmp_path):
    prompts, options = Prompts(tmp_path), {"do_preprocess": False, "images": [Attachment(WIDE, "image_data[0]")]}
    assert prompts("ab", **options) == "<img>{12}</img>\nab"
    for text in ("a<IMAGE_TOKEN>b", "a<IMG_CONTEXT>b", "a<img><IMG_CONTEXT><IMG_CONTEXT></img>b"):
        assert prompts(text, **options) == "a<img>{12}</img>b"
        if "CONTEXT" in text:
            assert prompts(prompts.tokenizer.encode(text, add_bos=False), **options) == "a<img>{12}</img>b"
    with pytest.raises(RequestError, match="1 images and 0 runs"):
        prompts([1, 2], **options)


@pytest.mark.parametrize("filler", ["", "x" * 500])
def test_snapshot_points_count_the_images_tokens(tmp_path, filler):
    prompts = Prompts(tmp_path, template=FORGETS_REASONING)
    prompts([say("s", role="system"), say(WIDE, "a"), say("b", role="assistant"), say(SQUARE, filler, role="tool")])
    _, question, end = (prompts.text(prompts.encoded.ids[point:]) for point in prompts.encoded.snapshot_points())
    assert question.startswith("<|im_start|>assistant\n<think>\n\n</think>\n\nb")
    assert end == "<|im_start|>assistant\n<think>\n"


def test_internvls_templates_go_by_their_names(tmp_path, caplog):
    messages = [say("a"), say("b", role="assistant"), say("c")]
    turns = "<|im_start|>user\na<|im_end|>{0}<|im_start|>assistant\nb<|im_end|>{0}<|im_start|>user\nc<|im_end|>{0}"
    for name, gap in (("internvl-internlm2", "\n"), ("internvl2-internlm2", ""), ("internvl2_5", "\n")):
        prompts = Prompts(tmp_path, template="", model_name=name, meta_instruction="看图")
        assert prompts(messages) == f"<|im_start|>system\n看图<|im_end|>{gap}{turns.format(gap)}<|im_start|>assistant\n"
        assert "<|im_end|>" in prompts.encoder.stop_words
    assert "书生·万象" in Prompts(tmp_path, model_name=" InternVL2_5 ")("a")
    assert "system" not in Prompts(tmp_path, model_name="internvl-2")("a") and "'internvl-2' is none of" in caplog.text
    assert Prompts(tmp_path, "idefics3", ONLY_PARTS, model_name="internvl2_5")("a") == "user: a;"
