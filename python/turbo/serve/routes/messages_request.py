"""A request to Anthropic's Messages API, as a Call."""

import itertools
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import Field

from turbo.serve.call import Body, Call, Items, Stops, Temperature, TokenCount, TopK, TopP
from turbo.serve.errors import invalid
from turbo.serve.routes.conversation import (
    Conversation,
    Functions,
    Node,
    choose_function,
    nodes,
    paragraphs,
    schema_format,
)
from turbo.text.prompt import PromptOptions

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Only Anthropic's servers can read these, or run the tools that they record.
_FOREIGN_BLOCKS = ("redacted_thinking", "server_tool_use", "mcp_tool_use")


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class CountTokensRequest(Body):
    model: str | None = None
    messages: Items[dict[str, Any]] = Field(min_length=1, examples=[[{"role": "user", "content": "Hello"}]])
    system: Items[dict[str, Any]] | str = ""
    tools: Items[dict[str, Any]] = Field([])
    tool_choice: ToolChoice | Literal["auto", "any"] = "auto"  # LMDeploy takes these two words
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # where the beta had it

    def call(self) -> Call:
        conversation = Conversation()
        _read_system(conversation, self.system if isinstance(self.system, str) else list(nodes(self.system, "system")))
        for message in nodes(self.messages, "messages"):
            _read_message(conversation, message)
        output_format = self.output_config.format or self.output_format
        fields = {"response_format": output_format and schema_format(output_format.json_schema)}
        names = {"response_format": "output_config.format" if self.output_config.format else "output_format"}
        return Call(
            conversation.messages("messages"), fields, self._options()._replace(images=conversation.images), names
        )

    def _options(self) -> PromptOptions:
        functions = Functions()
        for tool in nodes(self.tools, "tools"):
            if tool.get("type", str, "custom") == "custom":  # the others have no schema: Claude knows them by heart
                functions.add(
                    tool, tool.get("name", str), tool.get("description", str, ""), tool.get("input_schema", dict)
                )
        choice = ToolChoice(type=self.tool_choice) if isinstance(self.tool_choice, str) else self.tool_choice
        if choice.type == "tool" and choice.name is None:
            raise invalid("tool_choice.name", "is required")
        return PromptOptions(
            tools=list(functions.values()),
            tool_choice=_CHOICES.get(choice.type) or choose_function(choice.name or ""),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            reasoning_effort=self.output_config.effort,
            chat_template_kwargs={"enable_thinking": self.thinking.type != "disabled"} if self.thinking else None,
        )


class MessagesRequest(CountTokensRequest):
    max_tokens: TokenCount
    stream: bool = False
    stop_sequences: Stops | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None

    # LMDeploy's.
    include_stop_str_in_output: bool | None = None
    return_token_ids: bool = False
    return_logprob: bool = False

    def call(self) -> Call:
        for name in ("return_token_ids", "return_logprob"):
            if getattr(self, name):
                raise invalid(name, "works only on /v1/chat/completions and /generate")
        call = super().call()
        fields = self.model_dump(include={"temperature", "top_p", "top_k", "include_stop_str_in_output"})
        fields |= {"max_new_tokens": self.max_tokens, "stop_words": self.stop_sequences}
        return call._replace(fields={**call.fields, **fields})


def _read_system(conversation: Conversation, content: str | list[Node]) -> None:
    conversation.instruct(content if isinstance(content, str) else _texts(conversation, content))


def _read_message(conversation: Conversation, message: Node) -> None:
    role, content = message.get("role", str), message.content("content")
    if role in ("system", "developer"):
        _read_system(conversation, content)
    elif role not in ("user", "assistant"):
        raise message.wrong("role", "user, assistant or system")
    elif isinstance(content, str):
        conversation.say(role, content)
    else:
        _read_blocks(conversation, role, content)


def _read_blocks(conversation: Conversation, role: str, blocks: list[Node]) -> None:
    """Tool results go before the text beside them, since templates want them straight after their calls."""
    readable = []
    for block in blocks:
        kind = block.get("type", str)
        if kind in ("thinking", "tool_use") and role != "assistant":
            raise invalid(block.where, f"has the type {kind!r}, which belongs in the assistant's turn")
        if kind == "thinking":
            conversation.think(block.get("thinking", str))
        elif kind == "tool_use":
            conversation.call(block.get("id", str), block.get("name", str), block.get("input", dict, {}))
        elif kind == "tool_result":
            conversation.answer(block.get("tool_use_id", str), _result_text(conversation, block))
        elif not (kind in _FOREIGN_BLOCKS or kind.endswith("_tool_result")):
            readable.append(block)
    if readable:
        conversation.say(role, _text(conversation, readable))


def _result_text(conversation: Conversation, result: Node) -> str:
    content = result.content("content", "")
    text = content if isinstance(content, str) else "\n".join(_texts(conversation, content))
    return f"Error: {text}" if result.get("is_error", bool, False) else text  # templates have no place for the flag


def _text(conversation: Conversation, content: str | list[Node]) -> str:
    """Text and images run on, as the parts of a chat message do. Any other block stands apart."""
    if isinstance(content, str):
        return content
    runs = itertools.groupby(content, lambda block: block.get("type", str) in ("text", "image"))
    return paragraphs([("" if runs_on else "\n\n").join(_texts(conversation, run)) for runs_on, run in runs])


def _texts(conversation: Conversation, blocks: Iterable[Node]) -> list[str]:
    return [_block_text(conversation, block) for block in blocks]


def _block_text(conversation: Conversation, block: Node) -> str:
    match block.get("type", str):
        case "text":
            return block.get("text", str)
        case "image":
            return conversation.image(block, _image_url(block.child("source")))
        case "document":
            text = _document_text(conversation, block)
            return paragraphs([block.get("title", str, ""), block.get("context", str, ""), text])
        case "search_result":
            text = _text(conversation, block.content("content"))
            return paragraphs([block.get("title", str), block.get("source", str), text])
        case "tool_reference":
            return block.get("tool_name", str)
    raise block.unreadable()


def _image_url(source: Node) -> str:
    match source.get("type", str):
        case "base64":
            return "data:;base64," + source.get("data", str)  # a file's bytes tell its format
        case "url":
            return source.get("url", str)
    raise source.wrong("type", "base64 or url (turbo stores no files)")


def _document_text(conversation: Conversation, document: Node) -> str:
    source = document.child("source")
    match source.get("type", str):
        case "text":
            return source.get("data", str)
        case "content":
            content = source.content("content")
            return content if isinstance(content, str) else paragraphs(_texts(conversation, content))
    raise source.unreadable()
