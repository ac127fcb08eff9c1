"""How a tool that checks something says so: a line for each check, and its exit status."""

import signal
import sys
from collections.abc import Callable

from load_client import BadReply
from server_process import ServerError

import turbo


def report(checks: dict[str, bool]) -> bool:
    for text, passed in checks.items():
        print("ok    " if passed else "FAILED", text.strip(), flush=True)
    return all(checks.values())


def exit_status(check: Callable[[], bool], seconds: int) -> int:
    """Running out of time, and SIGTERM, unwind the main thread, so that no server is left behind."""
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"FAILED it did not finish in {seconds} s"))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("FAILED it was stopped"))
    signal.alarm(seconds)
    try:
        return 0 if check() else 1
    except (BadReply, ServerError, OSError, EOFError, turbo.Error) as problem:
        print(f"FAILED {problem}")
        return 1
