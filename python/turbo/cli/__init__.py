"""The `turbo` command."""

import argparse
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence

from turbo.cli import bench, chat, check, plan, serve
from turbo.cli.version import version
from turbo.convert import cli as convert
from turbo.errors import Error

_COMMANDS = (
    ("serve", serve.add_arguments, serve.run, "serve a model over HTTP"),
    ("chat", chat.add_arguments, chat.run, "chat with a model in the terminal"),
    ("plan", plan.add_arguments, plan.run, "show whether and how a model fits in memory"),
    ("bench", bench.add_arguments, bench.run, "measure prefill and decode speed on this machine"),
    ("check", check.add_arguments, check.run, "compare each kernel with the reference, and print a report"),
    ("convert", convert.add_arguments, convert.run, "write a model in the engine format"),
)


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # the terminal's encoding may lack a character
    try:
        try:
            args = _parser().parse_args(serve.with_mode(_with_dashes(sys.argv[1:] if argv is None else argv)))
            logging.basicConfig(format="turbo: %(message)s")
            logging.getLogger("turbo").setLevel(args.log_level)
            args.run(args)
        finally:
            sys.stdout.flush()
    except Error as problem:
        print(f"turbo: error: {problem}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
        return 128 + signal.SIGPIPE
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="turbo", description="Runs language models on NVIDIA cards and on CPUs.")
    parser.add_argument("--version", action="version", version=f"turbo {version()}")
    parser.set_defaults(log_level="WARNING")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, add_arguments, run, summary in _COMMANDS:
        command = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        add_arguments(command)
        command.set_defaults(run=run)
    return parser


def _with_dashes(arguments: Sequence[str]) -> list[str]:
    """`--session_len` is `--session-len`. Values stay as they are."""

    def respell(argument: str) -> str:
        name, equals, value = argument.partition("=")
        is_flag = name.startswith("--") and name[2:].replace("-", "_").isidentifier()
        return name.rstrip("_").replace("_", "-") + equals + value if is_flag else argument

    return [respell(argument) for argument in arguments]
