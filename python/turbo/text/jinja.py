"""A checkpoint's own chat templates, and the sandbox that renders them as transformers does."""

import datetime
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from turbo import files
from turbo.errors import ModelError
from turbo.text.tokenizer import read_settings


def find_templates(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """Their sources by name, such as "default" and "tool_use". `settings` is tokenizer_config.json."""
    sources = {file.stem: files.read_text(file) for file in (folder / "additional_chat_templates").glob("*.jinja")}
    if (file := folder / "chat_template.jinja").is_file():
        return sources | {"default": files.read_text(file)}

    given = settings.get("chat_template") or read_settings(folder / "chat_template.json").get("chat_template") or {}
    if isinstance(given, str):
        given = {"default": given}
    elif isinstance(given, list) and all(isinstance(entry, dict) for entry in given):
        given = {str(entry.get("name")): entry.get("template") for entry in given}
    if not isinstance(given, dict) or not all(isinstance(source, str) for source in given.values()):
        raise ModelError(f"{folder}: chat_template must be a string, or a list of names and templates")
    return sources | given


def compile_template(source: str) -> jinja2.Template:
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    try:
        return sandbox.from_string(source)
    except jinja2.TemplateSyntaxError as problem:
        raise ModelError(f"the model's chat template is not valid Jinja: line {problem.lineno}: {problem}") from None


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.datetime.now().strftime(format)
