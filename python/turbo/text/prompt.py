"""Any form of prompt to token ids."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from turbo._fields import is_integer, shown
from turbo.config import ChatTemplateConfig
from turbo.errors import RequestError
from turbo.text.chat_template import Tools, choose_template
from turbo.text.jinja import find_templates
from turbo.text.messages import normalize
from turbo.text.tokenizer import Tokenizer

TokenIds = Sequence[int] | NDArray[np.integer[Any]]
Prompt = str | Sequence[Mapping[str, Any]] | TokenIds


class PromptOptions(NamedTuple):
    do_preprocess: bool = True  # a string is a user's turn, and not plain text
    tools: Tools = None
    chat_template_kwargs: Mapping[str, Any] | None = None


class Encoded(NamedTuple):
    ids: list[int]
    continues: bool  # the reply goes on from the user's own text, and is not a message of its own


class PromptEncoder:
    def __init__(self, folder: Path, tokenizer: Tokenizer, config: ChatTemplateConfig) -> None:
        sources = find_templates(folder, tokenizer.settings)
        self._tokenizer = tokenizer
        self._template = choose_template(sources, tokenizer.named_tokens, config, with_tools=False)
        self._tool_template = choose_template(sources, tokenizer.named_tokens, config, with_tools=True)
        self._meta_instruction = None if config.capability == "completion" else config.meta_instruction
        self.stop_words = config.stop_words or []

    def encode(self, prompt: Prompt, options: PromptOptions) -> Encoded:
        if isinstance(prompt, str):
            if not prompt:
                raise RequestError("the prompt is empty")
            if options.do_preprocess:
                return self._encode_chat([{"role": "user", "content": prompt}], options)
        elif isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            return self._encode_chat(prompt, options)

        if options.tools:
            raise RequestError("tools go through the chat template, so the prompt must be messages or a user's turn")
        ids = self._tokenizer.encode(prompt, add_bos=True) if isinstance(prompt, str) else token_ids(prompt)
        return Encoded(ids, continues=True)

    def _encode_chat(self, given: Sequence[Any], options: PromptOptions) -> Encoded:
        tools, variables = options.tools, options.chat_template_kwargs
        if tools is not None and not (isinstance(tools, list | tuple) and all(isinstance(t, Mapping) for t in tools)):
            raise RequestError(f"tools must be a list of dicts, not {shown(tools)}")
        if variables is not None and not (isinstance(variables, Mapping) and all(type(k) is str for k in variables)):
            raise RequestError(f"chat_template_kwargs must be a dict of names, not {shown(variables)}")

        messages = normalize(given)
        if self._meta_instruction and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._meta_instruction})
        template = self._tool_template if tools else self._template
        text = template.render(messages, tools or None, variables or {})
        ids = self._tokenizer.encode(text, add_bos=not template.writes_bos)
        last = messages[-1]["content"]
        return Encoded(ids, continues=bool(last) and text.endswith(last))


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
