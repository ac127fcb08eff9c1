"""Any form of prompt to token ids."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from turbo._fields import INT_MAX, is_integer, shown
from turbo.config import ChatTemplateConfig
from turbo.convert.images import ImageSettings
from turbo.errors import PromptTooLongError, RequestError
from turbo.text.chat_template import Tools, choose_template
from turbo.text.images import Attachment, Attachments, Spelling, Spliced, Splicer, TilePositions
from turbo.text.jinja import find_templates
from turbo.text.messages import Message, normalize
from turbo.text.named_templates import with_named_parts
from turbo.text.reasoning import END_THINK, THINK, switches_off, thinking_after
from turbo.text.reply_parser import Shape
from turbo.text.snapshot_points import snapshot_points
from turbo.text.tokenizer import Tokenizer
from turbo.text.tools import ToolChoice, choose_style, tool_use

TokenIds = Sequence[int] | NDArray[np.integer[Any]]
Prompt = str | Sequence[Mapping[str, Any]] | TokenIds
LayOut = Callable[[Sequence[Attachment]], list[Spelling]]


class PromptOptions(NamedTuple):
    do_preprocess: bool = True  # a string is a user's turn, and not plain text
    tools: Tools = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    tool_choice: ToolChoice = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    images: Sequence[Attachment] = ()  # those of a plain prompt, or whose marks are in the messages already
    image_options: Mapping[str, Any] = {}  # for images that leave them out


class Encoded(NamedTuple):
    ids: list[int]
    continues: bool  # the reply goes on from the user's own text, and is not a message of its own
    shape: Shape
    snapshot_points: Callable[[], list[int]] = list  # only a hybrid model pays for them
    tile_positions: TilePositions = ()


class PromptEncoder:
    def __init__(
        self,
        folder: Path,
        tokenizer: Tokenizer,
        config: ChatTemplateConfig,
        *,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        images: ImageSettings | None = None,
    ) -> None:
        sources = find_templates(folder, tokenizer.settings)
        self._tokenizer = tokenizer
        self._images = images
        self._tool_template = choose_template(sources, tokenizer.named_tokens, config, with_tools=True)
        config = with_named_parts(config, tokenizer)  # their marks have no place for tools
        self._template = choose_template(sources, tokenizer.named_tokens, config, with_tools=False)
        self._meta_instruction = None if config.capability == "completion" else config.meta_instruction
        self.stop_words = config.stop_words or []

        source = "".join(sources.values())
        self._style = choose_style(tool_call_parser, source, tokenizer.special_ids)
        self._splits = reasoning_parser != "none"
        self._thinks = THINK in source or END_THINK in source or reasoning_parser not in (None, "auto", "none")

    def encode(
        self,
        prompt: Prompt,
        options: PromptOptions,
        *,
        formatted: bool = False,
        limit: int = INT_MAX,
        lay_out: LayOut | None = None,
    ) -> Encoded:
        """`formatted` says that there is a response_format. `lay_out` is needed if there are images.

        A prompt that is far over `limit` tokens raises PromptTooLongError before all of it is read.
        """
        tools = tool_use(options.tools, options.tool_choice, options.parallel_tool_calls, self._style)
        shape = Shape(tools=tools, formatted=formatted)
        messages, images = read_prompt(prompt, options)
        if images and not lay_out:
            raise RequestError(f"{images[0].where} is an image, of the type {images[0].kind!r}, where only text can go")
        spellings = lay_out(images) if lay_out else []
        splicer = Splicer(self._tokenizer, self._images, spellings) if self._images else None
        if messages:
            encoded = self._encode_chat(messages, options, shape, limit, splicer)
            if sorted(number for number, _ in encoded.tile_positions) != list(range(len(images))):
                raise RequestError("the model's chat template leaves out or repeats a message that has an image")
            return encoded

        if options.tools:
            raise RequestError("tools go through the chat template, so the prompt must be messages or a user's turn")
        splicer = splicer if images else None  # otherwise a plain prompt means every token that it spells
        if isinstance(prompt, str):
            self._check_length(prompt, limit)
            spliced = splicer.plain(prompt) if splicer else self._tokenize(None, prompt, add_bos=True)
        elif isinstance(prompt, list | tuple | range) and len(prompt) > limit:
            raise PromptTooLongError(f"it has {len(prompt)} tokens", len(prompt), limit)
        else:
            spliced = splicer.token_ids(token_ids(prompt)) if splicer else Spliced(token_ids(prompt))
        return Encoded(spliced.ids, True, shape, tile_positions=spliced.tile_positions)

    def _encode_chat(
        self, messages: list[Message], options: PromptOptions, shape: Shape, limit: int, splicer: Splicer | None
    ) -> Encoded:
        variables = _variables(options)
        if shape.formatted and not self._splits and "reasoning_effort" not in variables:
            variables.setdefault("enable_thinking", False)
        tools = None if options.tool_choice == "none" else options.tools or None

        if self._meta_instruction and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._meta_instruction})
        template = self._tool_template if tools else self._template
        text = template.render(messages, tools, variables)
        self._check_length(text, limit)
        ids, tile_positions = self._tokenize(splicer, text, add_bos=not template.writes_bos)

        last = messages[-1]["content"]
        continues = bool(last) and text.endswith(last)
        if template.has_roles:
            continued = last if continues and messages[-1]["role"] == "assistant" else ""
            possible = self._thinks and variables.get("enable_thinking") is not False
            # Text in a response_format can hold no reasoning, whatever the parser.
            shape = shape._replace(
                thinking=thinking_after(text, continued, possible=possible), split=self._splits or shape.formatted
            )

        def encode(part: str, add_bos: bool) -> list[int]:
            return self._tokenize(splicer, part, add_bos=add_bos).ids

        points = functools.partial(snapshot_points, template, encode, messages, tools, variables, text, ids)
        return Encoded(ids, continues, shape, points, tile_positions)

    def _tokenize(self, splicer: Splicer | None, text: str, *, add_bos: bool) -> Spliced:
        return splicer.chat(text, add_bos) if splicer else Spliced(self._tokenizer.encode(text, add_bos=add_bos))

    def _check_length(self, text: str, limit: int) -> None:
        if limit < INT_MAX and (tokens := self._tokenizer.estimate_if_over(text, limit)):
            raise PromptTooLongError(f"it has about {tokens} tokens", tokens, limit)


def read_prompt(prompt: Prompt, options: PromptOptions) -> tuple[list[Message], list[Attachment]]:
    """Its messages, of which a plain prompt has none, and its images."""
    messages, images = [], Attachments(options.images)
    if isinstance(prompt, str):
        if not prompt and not images:
            raise RequestError("the prompt is empty")
        if options.do_preprocess:
            messages = [{"role": "user", "content": prompt}]
    elif isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
        messages = normalize(prompt, images)
    return messages, [image._replace(options={**options.image_options, **image.options}) for image in images]


def _variables(options: PromptOptions) -> dict[str, Any]:
    given = options.chat_template_kwargs
    if given is not None and not (isinstance(given, Mapping) and all(type(name) is str for name in given)):
        raise RequestError(f"chat_template_kwargs must be a dict of names, not {shown(given)}")
    variables = dict(given or {})
    inner = variables.pop("reasoning_effort", None)
    if isinstance(effort := options.reasoning_effort or inner, str):
        variables["reasoning_effort"] = effort
        if switches_off(effort):
            variables["enable_thinking"] = False
    return variables


def token_ids(prompt: Any) -> list[int]:
    """Takes a sequence of integers, or a NumPy or torch array of them."""
    ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(ids, list | tuple | range):
        if set(map(type, ids)) <= {int}:
            return list(ids)
        if all(map(is_integer, ids)):
            return [int(token) for token in ids]
    raise RequestError(
        f"a prompt must be a string, a list of messages or a flat list of integer token ids, not {shown(prompt)}"
    )
