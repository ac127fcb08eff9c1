"""`turbo chat`."""

import argparse
import contextlib
import importlib
import logging
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from turbo._sampling import SAMPLING, TUNING, recommended_sampling
from turbo.cli.flags import add_engine_arguments, engine_config
from turbo.config import GenerationConfig, keeping_reasoning, read_chat_template
from turbo.engine import Engine
from turbo.errors import RequestError
from turbo.text.images import Attachment
from turbo.text.prompt import PromptOptions, read_prompt
from turbo.vl.album import Album

logger = logging.getLogger(__name__)

Messages = list[dict[str, Any]]

_MAX_NEW_TOKENS = 4096
_GREETING = (
    'An empty line sends a message, and a line "/image PATH_OR_URL" puts an image in it. '
    '"end" clears the history, "exit" quits, and Ctrl-C stops a reply.'
)
_IMAGE_LINE = re.compile(r"^[ \t]*/image(?!\S)(.*)\n?", re.MULTILINE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", metavar="TEXT", help="print the answer to this, and exit")
    parser.add_argument("--chat-template", metavar="FILE", help="a ChatTemplateConfig in JSON")
    group = parser.add_argument_group("sampling", "What is left out comes from the model's generation_config.json.")
    group.add_argument("--max-new-tokens", type=int, default=_MAX_NEW_TOKENS, metavar="N", help="default: %(default)s")
    for name, kind in {**TUNING, "random_seed": int}.items():
        group.add_argument("--" + name.replace("_", "-"), type=kind, metavar="N" if kind is int else "X")
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> None:
    template = read_chat_template(args.chat_template)
    _generation_config(args, {})  # a mistyped flag is reported before the model loads
    with Engine._with_template(args.model, keeping_reasoning(engine_config(args)), template) as engine:
        config = _generation_config(args, engine._runtime.generation_defaults)
        if args.prompt is None:
            _converse(engine, config)
        else:
            _print_reply(engine, [_message(engine, args.prompt)] if args.prompt else "", config)


def _generation_config(args: argparse.Namespace, recommended: Mapping[str, Any]) -> GenerationConfig:
    """A conversation samples. A single prompt does so only if a flag or the model asks for it."""
    given = {name: getattr(args, name) for name in TUNING if getattr(args, name) is not None}
    fields = recommended_sampling(recommended) | given
    samples = args.prompt is None or recommended.get("do_sample") is True or any(name in given for name in SAMPLING)
    return GenerationConfig(
        **fields, do_sample=samples, max_new_tokens=args.max_new_tokens, random_seed=args.random_seed
    )


def _converse(engine: Engine, config: GenerationConfig) -> None:
    history: Messages = []
    for text in _turns():
        if text.strip() == "exit":
            return
        if text.strip() == "end":
            history = []
            continue
        try:
            messages = _fitted(engine, [*history, _message(engine, text)], config)
            history = [*messages, {"role": "assistant", "content": _print_reply(engine, messages, config)}]
        except RequestError as problem:
            print(f"turbo: error: {problem}", file=sys.stderr)
        except KeyboardInterrupt:
            print()


def _turns() -> Iterator[str]:
    """What the user types, up to each empty line or the end of the input."""
    typing = sys.stdin.isatty()
    if typing:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives input() line editing
        print(_GREETING)
    lines: list[str] = []
    ended = False
    while not ended:
        try:
            if typing and not lines:
                print()
            line = input(("... " if lines else ">>> ") if typing else "").removesuffix("\r")
        except EOFError:
            line, ended = "", True
            print(end="\n" if typing else "")
        if line:
            lines.append(line)
        if not line or lines in (["end"], ["exit"]):
            text, lines = "\n".join(lines), []
            if text.strip():
                yield text


def _message(engine: Engine, text: str) -> dict[str, Any]:
    """An image is read now, so that later turns do not need its file or its host."""
    first, *rest = _IMAGE_LINE.split(text)
    parts: list[Any] = [first]
    with Album(engine._runtime.intake) as album:
        album.lay_out([Attachment(_unquoted(source.strip()), "/image") for source in rest[::2]])
        for number, after in enumerate(rest[1::2]):
            parts += [{"type": "image", "image": album.decode(number)}, after]
    return {"role": "user", "content": parts}


def _unquoted(source: str) -> str:
    """A terminal quotes or escapes the path of a file that is dropped on it."""
    with contextlib.suppress(ValueError):
        if source.startswith(("'", '"')) or "\\ " in source:
            (source,) = shlex.split(source)
    return source


def _fitted(engine: Engine, messages: Messages, config: GenerationConfig) -> Messages:
    """Leaves out the oldest exchanges, until a reply has room."""
    runtime = engine._runtime
    session_len = runtime.plan.session_len
    budget = session_len - min(config.max_new_tokens or session_len, max(session_len // 4, 1))
    for start in range(0, len(messages), 2):
        tokens, images = session_len, read_prompt(messages[start:], PromptOptions())[1]
        if len(images) > runtime.intake.limits.max_images:
            continue
        with Album(runtime.intake) as album:
            tokens = len(runtime.prompts.encode(messages[start:], PromptOptions(), lay_out=album.lay_out).ids)
        if tokens <= budget:
            break
    if start and tokens < session_len:
        logger.warning("the chat outgrew the context of %d tokens: its %d oldest messages go", session_len, start)
    return messages[start:]


def _print_reply(engine: Engine, prompt: str | Messages, config: GenerationConfig) -> str:
    text = ""
    with contextlib.closing(engine.stream_infer(prompt, config)) as pieces:
        for piece in pieces:
            print(piece.reasoning_content or "", end="", file=sys.stderr, flush=True)
            print(piece.text, end="", flush=True)
            text += piece.text
    print(flush=True)
    if piece.finish_reason == "error":
        raise RequestError(piece.error_message)
    if piece.finish_reason == "length":
        limit = "--max-new-tokens" if piece.generate_token_len == config.max_new_tokens else "the end of the context"
        logger.warning("the reply was cut off after %d tokens, by %s", piece.generate_token_len, limit)
    return text
