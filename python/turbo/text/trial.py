"""Tries a grammar in a child process, which runs this file, before the engine's own process compiles it.

llguidance limits most of its work, but not all: a long chain of $ref overflows its stack, and some regular expressions
keep it for minutes. Nothing can stop a thread in either.
"""

import functools
import random
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

SECONDS = 3  # of processor time, so a busy machine refuses no more than an idle one
_MEBIBYTES = 192
_STACK_BYTES = 1 << 20  # an eighth of what a thread usually has
_STEPS = 64


@functools.lru_cache(maxsize=64)
def problem_with(grammar: str) -> str:
    """Empty if there is none. Raises OSError or SubprocessError if the child cannot run."""
    import llguidance

    child = subprocess.run(
        [sys.executable, "-I", "-S", __file__, Path(llguidance.__file__).parents[1]],
        input=grammar.encode(),
        capture_output=True,
        timeout=100 * SECONDS,
        start_new_session=True,  # Ctrl-C is not a verdict
    )
    if child.returncode in (-signal.SIGXCPU, -signal.SIGKILL):
        return f"it is too complex to compile in {SECONDS} seconds"
    if child.returncode in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
        return f"it is too complex: it nests too deeply through $ref, or needs over {_MEBIBYTES} MiB to compile"
    if child.returncode:
        raise subprocess.SubprocessError(f"status {child.returncode}: {child.stderr.decode(errors='replace')[-400:]}")
    return child.stdout.decode()


def _try(grammar: str) -> str:
    """Also takes some steps at random, since a regular expression is compiled only as it is used."""
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    choose = random.Random(0).choice
    for _ in range(_STEPS):
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:256]) if bias]
        if matcher.is_stopped() or not allowed:
            break
        matcher.consume_token(choose(allowed))
    return matcher.get_error()


def _main() -> None:
    sys.path.append(sys.argv[1])
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: SECONDS, resource.RLIMIT_DATA: _MEBIBYTES << 20}
    for kind, most in limits.items():
        _, hard = resource.getrlimit(kind)
        resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))
    grammar, verdicts = sys.stdin.buffer.read().decode(), []
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=lambda: verdicts.append(_try(grammar)))
    thread.start()
    thread.join()
    sys.stdout.buffer.write(verdicts[0].encode())


if __name__ == "__main__":
    _main()
