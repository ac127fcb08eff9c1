"""Helpers for tests that drive an engine."""

import random
import subprocess
import sys
import textwrap
import time

import numpy as np
from support.checkpoints import END_OF_TEXT, write_checkpoint

ENDLESS = {"max_new_tokens": None, "ignore_eos": True}


def write_long_winded(folder):
    """A model whose context takes minutes to fill, so a request with no limit is still running when a test acts."""
    return write_checkpoint(folder, max_position_embeddings=2**17, num_hidden_layers=1).folder


def random_prompt(length, seed=0):
    return random.Random(seed).choices(range(END_OF_TEXT), k=length)


def answer(engine, prompt, **fields):
    (reply,) = engine.infer([prompt], **fields)
    assert reply.error_message is None
    return reply


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def replay(engine, prompt, tokens):
    """The logits from which each of `tokens` was chosen."""
    return engine.logits([*prompt, *tokens[:-1]])[len(prompt) - 1 :]


def wait_until(condition, seconds=60, pause=0.002):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)


def is_idle(engine):
    stats = engine.stats()
    return stats.running == stats.waiting == stats.pages_in_use == 0


def python(script, *arguments):
    """The command that runs a script in a process of its own."""
    return [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]


def run(command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
