"""A request's tools, checked, and the styles in which models call them."""

import logging
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from turbo._fields import did_you_mean, shown
from turbo.config import TOOL_CALL_PARSERS
from turbo.errors import RequestError
from turbo.text.schemas import Schema

logger = logging.getLogger(__name__)

ToolChoice = str | Mapping[str, Any] | None

_NAME = re.compile(r'[^\x00-\x1f<>"\\\ud800-\udfff]{1,256}')  # what every style can write as it is


class Style(NamedTuple):
    """How a model writes a call: a JSON object or Qwen's XML, between two marks."""

    name: str
    opener: str
    closer: str
    arguments_key: str | None  # None for XML
    bare: bool = False  # a reply that starts with a call may leave out the opener, and the closer ends the reply


QWEN = Style("qwen", "<tool_call>", "</tool_call>", "arguments")
QWEN_XML = Style("qwen3coder", "<tool_call>", "</tool_call>", None)
INTERNLM = Style("internlm", "<|action_start|><|plugin|>", "<|action_end|>", "parameters")
LLAMA3 = Style("llama3", "<|python_tag|>", "<|eom_id|>", "parameters", bare=True)
STYLES = {style.name: style for style in (QWEN, QWEN_XML, INTERNLM, LLAMA3)}


class ToolUse(NamedTuple):
    """The calls that a reply may make."""

    style: Style
    functions: dict[str, Schema]  # the parameters of each
    required: bool
    single: bool  # the reply ends with its first call


def marks_of(style: Style) -> list[str]:
    """Each of these may be a special token."""
    return re.findall("<[^>]+>", style.opener + style.closer)


def choose_style(parser: str | None, template: str, special_tokens: Collection[str]) -> Style | None:
    """The template tells the model how to call, so a style that it shows outranks the parser that was named."""
    if parser == "none":
        return None
    named = STYLES.get(TOOL_CALL_PARSERS.get(parser or "auto", ""))
    taught = _style_in(template)
    if named and taught and named.opener != taught.opener:
        logger.warning(
            "tool_call_parser is %r, but the chat template writes calls as %r does: using that", parser, taught.name
        )
    return taught or named or (INTERNLM if "<|action_start|>" in special_tokens else QWEN)


def _style_in(template: str) -> Style | None:
    if "<tool_call>" in template:
        return QWEN_XML if "<function=" in template else QWEN
    if "<|action_start|>" in template:
        return INTERNLM
    return LLAMA3 if "<|python_tag|>" in template or "ipython" in template else None


def tool_use(tools: Any, choice: Any, parallel: Any, style: Style | None) -> ToolUse | None:
    """Checks a request's fields. None if no call is to be parsed."""
    functions = _functions(tools)
    if not isinstance(parallel, bool | None):
        raise RequestError(f"parallel_tool_calls must be True or False, not {shown(parallel)}")
    single = parallel is False
    if choice is None or (isinstance(choice, str) and choice in ("auto", "none")):
        return ToolUse(style, functions, False, single) if style and functions and choice != "none" else None

    name = None if isinstance(choice, str) and choice == "required" else _chosen_name(choice)
    if not functions:
        raise RequestError("tool_choice asks for a call, but no tools were given")
    if not style:
        raise RequestError("tool_choice asks for a call, but tool_call_parser is 'none'")
    if name is None:
        return ToolUse(style, functions, True, single)
    if name not in functions:
        hint = did_you_mean(name[:256], list(functions)[:256])
        raise RequestError(f"tool_choice names {shown(name)}, which is not among the tools{hint}")
    return ToolUse(style, {name: functions[name]}, True, True)


def _chosen_name(choice: Any) -> str:
    if isinstance(choice, Mapping) and choice.get("type", "function") == "function":
        function = choice.get("function")
        if isinstance(function, Mapping) and isinstance(name := function.get("name"), str):
            return name
    raise RequestError(
        "tool_choice must be 'auto', 'none', 'required' or {'type': 'function', 'function': {'name': ...}}, "
        f"not {shown(choice)}"
    )


def check_name(name: Any, where: str, taken: Collection[str]) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise RequestError(f'{where} must be one line of 1 to 256 characters, with none of < > " \\, not {shown(name)}')
    if name in taken:
        raise RequestError(f"{where} repeats {name!r}")
    return name


def _functions(tools: Any) -> dict[str, Schema]:
    if not isinstance(tools, list | tuple | None):
        raise RequestError(f"tools must be a list of dicts, not {shown(tools)}")
    functions: dict[str, Schema] = {}
    for i, tool in enumerate(tools or ()):
        if not isinstance(tool, Mapping):
            raise RequestError(f"tools[{i}] must be a dict, not {shown(tool)}")
        if tool.get("type", "function") != "function":
            raise RequestError(f"tools[{i}].type must be 'function', not {shown(tool['type'])}")
        function, where = tool.get("function"), f"tools[{i}].function"
        if not isinstance(function, Mapping):
            raise RequestError(f"{where} must be a dict with a name and parameters, not {shown(function)}")
        name = check_name(function.get("name"), f"{where}.name", functions)
        for key, kind, words in (
            ("description", str, "a string"),
            ("parameters", Mapping, "a JSON schema, as a dict"),
            ("strict", bool, "True or False"),
        ):
            if function.get(key) is not None and not isinstance(function[key], kind):
                raise RequestError(f"{where}.{key} must be {words}, not {shown(function[key])}")
        functions[name] = function.get("parameters") or {}
    return functions
