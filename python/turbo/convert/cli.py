"""`turbo convert`, and `python -m turbo.convert`."""

import argparse
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from turbo.convert.calibrate import DEFAULT_TEXT, calibrate
from turbo.convert.model import open_model
from turbo.convert.output import staged, write_model
from turbo.convert.projection import GROUPS
from turbo.convert.quantize import MODES
from turbo.errors import Error
from turbo.files import read_text, typed_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id, a Hugging Face folder or a converted folder")
    parser.add_argument("out", metavar="OUT", help="the folder to write: a new or empty one, or an earlier output")
    parser.add_argument("--quantize", choices=[*MODES, "awq"], help="quantise a dense model; awq needs the awq extra")
    parser.add_argument(
        "--calibration", metavar="FILE", help="for awq: text like your prompts (default: a built-in one)"
    )
    parser.add_argument(
        "--group-size", type=int, choices=sorted(GROUPS), help="for awq (default: the largest that divides the model)"
    )
    parser.add_argument("--language-model-only", action="store_true", help="leave out the vision tower")
    parser.add_argument("--revision", help="the branch, tag or commit of a hub model")
    parser.add_argument("--download-dir", metavar="FOLDER", help="where hub models are cached")


def run(args: argparse.Namespace) -> None:
    awq = args.quantize == "awq"
    if not awq and (args.calibration is not None or args.group_size is not None):
        raise Error("--calibration and --group-size are for --quantize awq")
    text = read_text(args.calibration or DEFAULT_TEXT, Error) if awq else ""
    quantize = None if awq else args.quantize
    model = open_model(
        args.model,
        quantize=quantize,
        revision=args.revision,
        download_dir=args.download_dir,
        vision=not args.language_model_only,
        mtp=True,
    )
    out = typed_path(args.out)
    if out.resolve() == model.folder.resolve():
        raise Error(f"{out} is the model's own folder: name another to write")
    with _cleaning_up_on_termination(), staged(out) as folder:
        stored = open_model(calibrate(model, text, args.group_size, folder.with_name("calibration"))) if awq else model
        with stored.weights() as weights:
            write_model(folder, weights, stored.format, model.companions)
    print(f"Wrote {out}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m turbo.convert", description="Writes a model in turbo's engine format.")
    add_arguments(parser)
    try:
        run(parser.parse_args(argv))
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


@contextmanager
def _cleaning_up_on_termination() -> Iterator[None]:
    """Makes SIGTERM unwind the stack, as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
