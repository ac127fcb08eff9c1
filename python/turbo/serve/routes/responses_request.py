"""A request to OpenAI's Responses API, as a Call."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from pydantic import Field

from turbo.config import GenerationConfig
from turbo.serve import wire
from turbo.serve.call import Body, Call, Items, TokenCount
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
from turbo.serve.routes.sampling import Tuned
from turbo.text.prompt import PromptOptions

INPUT = "input"  # the one parameter of the function that stands for a custom tool

_CUSTOM_PARAMETERS = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}
_STORES_NOTHING = (
    "cannot be used: turbo stores nothing, so send the whole conversation each time and wait for its answer"
)
# Records of the tools that only OpenAI's servers run.
_HOSTED_ITEMS = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
)


class Origin(NamedTuple):
    """The tool that a function stands for."""

    name: str
    namespace: str = ""
    custom: bool = False

    @property
    def function(self) -> str:
        return f"{self.namespace.removesuffix('__')}__{self.name}" if self.namespace else self.name


class Translation(NamedTuple):
    call: Call
    origins: dict[str, Origin]  # by function
    echo: dict[str, Any]  # the request's fields that a response repeats


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "reply"
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")

    def response_format(self) -> dict[str, Any]:
        if self.type != "json_schema":
            return {"type": self.type}
        if self.json_schema is None:
            raise invalid("text.format.schema", "is required")
        return schema_format(self.json_schema)

    def echo(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True) if self.type == "json_schema" else {"type": self.type}


class TextConfig(Body):
    format: TextFormat = TextFormat()


class ReasoningConfig(Body):
    effort: str | None = None


class ResponsesRequest(Tuned):
    input: Items[dict[str, Any]] | str = Field(examples=["Hello"])
    instructions: str | None = None
    tools: Items[dict[str, Any]] = Field([])
    tool_choice: dict[str, Any] | Literal["auto", "none", "required"] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    max_output_tokens: TokenCount | None = None
    metadata: dict[str, Any] = Field({})

    # Refused.
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False

    def translate(self) -> Translation:
        for name in ("previous_response_id", "conversation", "prompt", "background"):
            if getattr(self, name):
                raise invalid(name, _STORES_NOTHING)

        tools, conversation = _Tools(), Conversation()
        tools.read(nodes(self.tools, "tools"))
        conversation.instruct(self.instructions or "")
        if isinstance(self.input, str):
            conversation.say("user", self.input)
        else:
            for item in nodes(self.input, "input"):
                _read_item(conversation, tools, item)
        messages = conversation.messages("input")

        functions, tool_choice = tools.choose(self.tool_choice)
        options = PromptOptions(
            tools=functions,
            tool_choice=tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            # This API has no prefill: after the assistant's message comes another.
            chat_template_kwargs={"add_generation_prompt": True},
            images=conversation.images,
        )
        fields = {name: getattr(self, name) for name in _SAME_NAMES}
        fields |= {"max_new_tokens": self.max_output_tokens, "stop_words": self.stop, "random_seed": self.seed}
        fields["response_format"] = self.text.format.response_format()
        call = Call(messages, fields, options, {"response_format": "text.format"})
        return Translation(call, tools.origins, self._echo(tools.kept))

    def _echo(self, tools: list[dict[str, Any]]) -> dict[str, Any]:
        echo = {name: getattr(self, name) for name in _ECHOED}
        echo |= {"tools": tools, "text": {"format": self.text.format.echo()}, "reasoning": self.reasoning.model_dump()}
        for name, value in echo.items():
            try:
                wire.encode(value)
            except ValueError:
                raise invalid(name, "holds a number that is not finite") from None
        return echo


_SAME_NAMES = [name for name in ResponsesRequest.model_fields if name in GenerationConfig.__dataclass_fields__]
_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "temperature",
    "tool_choice",
    "top_p",
)


class _Tools:
    """A chat template knows only functions, so custom tools and the members of a namespace become functions."""

    def __init__(self) -> None:
        self.origins: dict[str, Origin] = {}
        self.kept: list[dict[str, Any]] = []  # as they were given, without the hosted ones
        self._functions = Functions()

    def read(self, tools: Iterable[Node]) -> None:
        for tool in tools:
            kind = tool.get("type", str)
            if kind == "namespace":
                namespace, about = tool.get("name", str), tool.get("description", str, "")
                for place, member in enumerate(tool.children("tools")):
                    self._add(member, namespace, "" if place else about)
            elif kind in ("function", "custom"):
                self._add(tool, "", "")
            else:
                continue
            self.kept.append(tool.fields)

    def choose(self, given: str | dict[str, Any]) -> tuple[list[dict[str, Any]], str | dict[str, Any]]:
        """The tools and tool_choice of chat completions."""
        functions = list(self._functions.values())
        if isinstance(given, str):
            return functions, given
        choice = Node(given, "tool_choice")
        match choice.get("type", str):
            case "function" | "custom":
                return functions, choose_function(_function(choice))
            case "allowed_tools":
                if (mode := choice.get("mode", str, "auto")) not in ("auto", "required"):
                    raise choice.wrong("mode", "auto or required")
                allowed = {_function(tool) for tool in choice.children("tools") if "name" in tool.fields}
                names = [name for name, origin in self.origins.items() if {name, origin.namespace} & allowed]
                return [self._functions[name] for name in names], mode
        raise choice.wrong("type", "function, custom or allowed_tools (turbo has no hosted tools)")

    def _add(self, tool: Node, namespace: str, about: str) -> None:
        origin = Origin(tool.get("name", str), namespace, custom=tool.get("type", str) == "custom")
        description = [about, tool.get("description", str, "")]
        if origin.custom and tool.get("format", dict, {}).get("type") == "grammar":
            grammar = tool.child("format")
            syntax, definition = grammar.get("syntax", str), grammar.get("definition", str)
            description.append(f"The string `{INPUT}` must follow this {syntax} grammar:\n{definition}")
        parameters = _CUSTOM_PARAMETERS if origin.custom else tool.get("parameters", dict, {})
        self._functions.add(tool, origin.function, paragraphs(description), parameters)
        self.origins[origin.function] = origin


def _function(reference: Node) -> str:
    return Origin(reference.get("name", str), reference.get("namespace", str, "")).function


def _read_item(conversation: Conversation, tools: _Tools, item: Node) -> None:
    match item.get("type", str, "message"):
        case "message":
            _read_message(conversation, item)
        case "reasoning":
            parts = list(item.children("content", [])) or item.children("summary", [])
            if text := paragraphs([part.get("text", str) for part in parts]):
                conversation.think(text)
        case "function_call":
            conversation.call(item.get("call_id", str), _function(item), item.get("arguments", str, ""))
        case "custom_tool_call":
            conversation.call(item.get("call_id", str), _function(item), {INPUT: item.get("input", str)})
        case "function_call_output" | "custom_tool_call_output":
            conversation.answer(item.get("call_id", str, ""), "\n".join(_texts(conversation, item.content("output"))))
        case "additional_tools":
            tools.read(item.children("tools"))
        case "item_reference":
            raise invalid(item.where, f"is an item_reference, which {_STORES_NOTHING}")
        case kind if kind not in _HOSTED_ITEMS:
            raise item.wrong("type", "message, reasoning, function_call, custom_tool_call or a call's output")


def _read_message(conversation: Conversation, message: Node) -> None:
    role, content = message.get("role", str), message.content("content")
    if role in ("system", "developer"):
        conversation.instruct(content if isinstance(content, str) else _texts(conversation, content))
    elif role in ("user", "assistant"):
        conversation.say(role, "".join(_texts(conversation, content)))
    else:
        raise message.wrong("role", "user, assistant, system or developer")


def _texts(conversation: Conversation, content: str | list[Node]) -> list[str]:
    return [content] if isinstance(content, str) else [_part_text(conversation, part) for part in content]


def _part_text(conversation: Conversation, part: Node) -> str:
    match part.get("type", str):
        case "input_text" | "output_text" | "text":
            return part.get("text", str)
        case "refusal":
            return part.get("refusal", str)
        case "input_image":
            if part.fields.get("file_id"):
                raise invalid(f"{part.where}.file_id", "cannot be used: turbo stores no files, so give an image_url")
            return conversation.image(part, part.fields.get("image_url"))
    raise part.unreadable()
