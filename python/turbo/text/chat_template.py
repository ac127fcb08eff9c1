"""Messages to the text of a prompt: by the model's Jinja template, by a ChatTemplateConfig's marks, or by neither."""

import functools
import logging
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jinja2

from turbo.config import ChatTemplateConfig
from turbo.errors import RequestError
from turbo.text.images import MARK_KEY, as_parts
from turbo.text.jinja import compile_template
from turbo.text.messages import Message, as_user_text, one_call_a_turn
from turbo.text.reasoning import with_effort

logger = logging.getLogger(__name__)

Tools = Sequence[Mapping[str, Any]] | None


class ChatTemplate(Protocol):
    writes_bos: bool  # its text holds a BOS if the model wants one
    has_roles: bool  # or else its text is plain text, which the reply continues

    def render(self, messages: list[Message], tools: Tools, variables: Mapping[str, Any]) -> str:
        """The prompt ends where the assistant's text begins. A final assistant message is left open."""


def choose_template(
    sources: Mapping[str, str], named_tokens: Mapping[str, str], config: ChatTemplateConfig, with_tools: bool
) -> ChatTemplate:
    marks = (config.system, config.eosys, config.user, config.eoh, config.assistant, config.eoa, config.separator)
    if config.capability == "completion":
        return _Marks(ChatTemplateConfig())
    if any(mark is not None for mark in marks):
        return _Marks(config)
    source = (with_tools and sources.get("tool_use")) or sources.get("default")
    return _Jinja(source, named_tokens) if source else _NoTemplate()


class _Jinja:
    writes_bos = True
    has_roles = True

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._named_tokens = named_tokens
        self._warned = False

    def render(self, messages: list[Message], tools: Tools, variables: Mapping[str, Any]) -> str:
        if tools and "tools" not in self._source and not self._warned:
            self._warned = True
            logger.warning("the model's chat template has no place for tools, so the model will not see them")
        if any(len(message.get("tool_calls", ())) > 1 for message in messages) and not self._takes_two_calls:
            messages = one_call_a_turn(messages)
        lost = {i for i, message in enumerate(messages) if self._loses(message["role"], first=i == 0)}
        messages = as_user_text(messages, lost)
        variables = with_effort(variables, self._takes_effort)

        last = messages[-1]
        if last["role"] != "assistant" or "tool_calls" in last or "add_generation_prompt" in variables:
            return self._run(messages, **{"tools": tools, "add_generation_prompt": True, **variables})
        end = secrets.token_hex()
        messages[-1] = {**last, "content": last["content"] + end}
        text = self._run(messages, **{"tools": tools, **variables})
        if end not in text:
            raise RequestError("the model's chat template cannot continue a final assistant message")
        return text[: text.index(end)]

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        """Compiled on first use, so a model with a broken template still takes plain text and token ids."""
        return compile_template(self._source)

    def _run(self, conversation: list[Message], /, **variables: Any) -> str:
        """A template that knows images gets to see them, and what it writes for one gives way to its mark."""

        def in_its_form(message: Message) -> Message:
            shows_images = message["role"] == "user" and MARK_KEY in message["content"] and self._image_text is not None
            return (
                {**message, "content": as_parts(message["content"])} if shows_images or self._needs_parts else message
            )

        text = self._run_as_given(list(map(in_its_form, conversation)), **variables)
        return text.replace(self._image_text + MARK_KEY, MARK_KEY) if MARK_KEY in text and self._image_text else text

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """SmolVLM's drops content that is a string."""
        return "<0>" not in self._try_content("<0>") and "<0>" in self._try_content([{"type": "text", "text": "<0>"}])

    @functools.cached_property
    def _image_text(self) -> str | None:
        """What it writes for an image, if it takes content as a list of parts."""
        text = self._try_content([{"type": "text", "text": "<0>"}, {"type": "image"}, {"type": "text", "text": "<1>"}])
        between = re.search("<0>(.*)<1>", text, re.DOTALL)
        return between[1] if between and "type" not in between[1] else None

    def _try_content(self, content: str | list[dict[str, str]]) -> str:
        try:
            return self._run_as_given([{"role": "user", "content": content}], add_generation_prompt=True)
        except RequestError:
            return ""

    def _run_as_given(self, conversation: list[Message], /, **variables: Any) -> str:
        template = self._template
        defaults = {**self._named_tokens, "tools": None, "documents": None, "add_generation_prompt": False}
        try:
            return template.render({**defaults, **variables, "messages": conversation})
        except Exception as problem:  # a template is a program, and can raise anything
            raise RequestError(f"the model's chat template refused the messages: {problem}") from None

    def _loses(self, role: str, first: bool) -> bool:
        if role == "system":
            return not (self._keeps_first_system if first else self._keeps_later_system)
        return role == "tool" and not self._keeps_tool

    @functools.cached_property
    def _keeps_first_system(self) -> bool:
        return "<0>" in self._try("system", "user")

    @functools.cached_property
    def _keeps_later_system(self) -> bool:
        """In its place: moving it to the top would change the start of the prompt, and miss the prefix cache."""
        text = self._try("user", "assistant", "system", "user")
        return 0 <= text.find("<1>") < text.find("<2>")

    @functools.cached_property
    def _keeps_tool(self) -> bool:
        return "<2>" in self._try("user", "assistant", "tool")

    @functools.cached_property
    def _takes_two_calls(self) -> bool:
        return bool(self._try("user", "assistant", "tool", calls=2))

    def _takes_effort(self, word: str) -> bool:
        return "reasoning_effort" in self._source and bool(
            self._try("user", reasoning_effort=word, enable_thinking=True)
        )

    def _try(self, *roles: str, calls: int = 1, **variables: Any) -> str:
        """Renders a message for each role, whose text is its place in angle brackets. A refusal gives no text."""
        messages: list[Message] = [{"role": role, "content": f"<{i}>"} for i, role in enumerate(roles)]
        if roles[-1] == "tool":
            call_id = "call00000"  # Mistral's templates insist on nine letters and digits
            call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": {}}}
            messages[-2]["tool_calls"] = [call] * calls
            messages[-1] |= {"tool_call_id": call_id, "name": "f"}
        try:
            return self._run(messages, add_generation_prompt=True, **variables)
        except RequestError:
            return ""


class _Marks:
    writes_bos = False

    def __init__(self, config: ChatTemplateConfig) -> None:
        self.has_roles = config != ChatTemplateConfig()
        self._around = {
            "system": (config.system or "", config.eosys or ""),
            "user": (config.user or "", config.eoh or ""),
            "assistant": (config.assistant or "", (config.eoa or "") + (config.separator or "")),
            "tool": (config.tool or "", config.eotool or ""),
        }

    def render(self, messages: list[Message], tools: Tools, variables: Mapping[str, Any]) -> str:
        if tools or any("tool_calls" in message for message in messages):
            raise RequestError("a ChatTemplateConfig's role marks have no place for tools: use the model's template")
        if messages[-1]["role"] != "assistant":
            messages = [*messages, {"role": "assistant", "content": ""}]
        text = "".join(message["content"].join(self._around[message["role"]]) for message in messages)
        return text.removesuffix(self._around["assistant"][1])


class _NoTemplate:
    """A base model continues plain text, and knows no roles."""

    writes_bos = False
    has_roles = False

    def render(self, messages: list[Message], tools: Tools, variables: Mapping[str, Any]) -> str:
        if tools or len(messages) > 1:
            raise RequestError(
                "the model has no chat template, so it takes plain text but no conversation or tools; "
                "give it one with a ChatTemplateConfig or --chat-template"
            )
        return str(messages[0]["content"])
