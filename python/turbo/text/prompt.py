"""Any form of prompt to token ids."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from turbo._fields import INT_MAX, is_integer, shown
from turbo.config import ChatTemplateConfig
from turbo.errors import PromptTooLongError, RequestError
from turbo.text.chat_template import Tools, choose_template
from turbo.text.jinja import find_templates
from turbo.text.messages import normalize
from turbo.text.reasoning import END_THINK, THINK, switches_off, thinking_after
from turbo.text.reply_parser import Shape
from turbo.text.snapshot_points import snapshot_points
from turbo.text.tokenizer import Tokenizer
from turbo.text.tools import ToolChoice, choose_style, tool_use

TokenIds = Sequence[int] | NDArray[np.integer[Any]]
Prompt = str | Sequence[Mapping[str, Any]] | TokenIds


class PromptOptions(NamedTuple):
    do_preprocess: bool = True  # a string is a user's turn, and not plain text
    tools: Tools = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    tool_choice: ToolChoice = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None


class Encoded(NamedTuple):
    ids: list[int]
    continues: bool  # the reply goes on from the user's own text, and is not a message of its own
    shape: Shape
    snapshot_points: Callable[[], list[int]] = list  # only a hybrid model pays for them


class PromptEncoder:
    def __init__(
        self,
        folder: Path,
        tokenizer: Tokenizer,
        config: ChatTemplateConfig,
        *,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        sources = find_templates(folder, tokenizer.settings)
        self._tokenizer = tokenizer
        self._template = choose_template(sources, tokenizer.named_tokens, config, with_tools=False)
        self._tool_template = choose_template(sources, tokenizer.named_tokens, config, with_tools=True)
        self._meta_instruction = None if config.capability == "completion" else config.meta_instruction
        self.stop_words = config.stop_words or []

        source = "".join(sources.values())
        self._style = choose_style(tool_call_parser, source, tokenizer.special_ids)
        self._splits = reasoning_parser != "none"
        self._thinks = THINK in source or END_THINK in source or reasoning_parser not in (None, "auto", "none")

    def encode(
        self, prompt: Prompt, options: PromptOptions, *, formatted: bool = False, limit: int = INT_MAX
    ) -> Encoded:
        """`formatted` says that there is a response_format.

        A prompt that is far over `limit` tokens raises PromptTooLongError before all of it is read.
        """
        tools = tool_use(options.tools, options.tool_choice, options.parallel_tool_calls, self._style)
        shape = Shape(tools=tools, formatted=formatted)
        if isinstance(prompt, str):
            if not prompt:
                raise RequestError("the prompt is empty")
            if options.do_preprocess:
                return self._encode_chat([{"role": "user", "content": prompt}], options, shape, limit)
        elif isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            return self._encode_chat(prompt, options, shape, limit)

        if options.tools:
            raise RequestError("tools go through the chat template, so the prompt must be messages or a user's turn")
        if isinstance(prompt, str):
            return Encoded(self._encode_text(prompt, limit, add_bos=True), True, shape)
        if isinstance(prompt, list | tuple | range) and len(prompt) > limit:
            raise PromptTooLongError(f"it has {len(prompt)} tokens", len(prompt), limit)
        return Encoded(token_ids(prompt), True, shape)

    def _encode_chat(self, given: Sequence[Any], options: PromptOptions, shape: Shape, limit: int) -> Encoded:
        variables = _variables(options)
        if shape.formatted and not self._splits and "reasoning_effort" not in variables:
            variables.setdefault("enable_thinking", False)
        tools = None if options.tool_choice == "none" else options.tools or None

        messages = normalize(given)
        if self._meta_instruction and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._meta_instruction})
        template = self._tool_template if tools else self._template
        text = template.render(messages, tools, variables)
        ids = self._encode_text(text, limit, add_bos=not template.writes_bos)

        last = messages[-1]["content"]
        continues = bool(last) and text.endswith(last)
        if template.has_roles:
            continued = last if continues and messages[-1]["role"] == "assistant" else ""
            possible = self._thinks and variables.get("enable_thinking") is not False
            # Text in a response_format can hold no reasoning, whatever the parser.
            shape = shape._replace(
                thinking=thinking_after(text, continued, possible=possible), split=self._splits or shape.formatted
            )
        points = functools.partial(snapshot_points, template, self._tokenizer, messages, tools, variables, text, ids)
        return Encoded(ids, continues, shape, points)

    def _encode_text(self, text: str, limit: int, *, add_bos: bool) -> list[int]:
        if limit < INT_MAX and (tokens := self._tokenizer.estimate_if_over(text, limit)):
            raise PromptTooLongError(f"it has about {tokens} tokens", tokens, limit)
        return self._tokenizer.encode(text, add_bos=add_bos)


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
