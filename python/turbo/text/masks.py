"""The tokens that may come next in a reply whose answer follows a grammar."""

import copy
import enum
import subprocess
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from turbo.errors import Error
from turbo.text import reasoning, trial
from turbo.text.cursor import SPACE
from turbo.text.lark import Grammar
from turbo.text.reasoning import Thinking
from turbo.text.tokenizer import Tokenizer

Mask = NDArray[np.uint32]  # token t is bit t % 32 of word t // 32

_THINK, _END_THINK = reasoning.THINK.encode(), reasoning.END_THINK.encode()
_BREAK = b"\n\n"  # between reasoning and the answer; the reply's parser drops it


class Lexicon:
    """A model's tokens as llguidance sees them. It is slow to build, and all requests share it.

    Every token is its spelling there, special ones too, so a grammar is about the text that the reply's parser reads.
    """

    def __init__(self, tokenizer: Tokenizer, limit: int) -> None:
        self.spellings = [tokenizer.spell(token) for token in range(limit)]
        self.library = LLTokenizer(TokenizerWrapper(_Spellings(self.spellings)))
        self._special = tokenizer.special
        self._spelt = self.mask_of(token for token, spelling in enumerate(self.spellings) if spelling)

        # By what has been written of the mark: the tokens that go on with it, and those that run past its end.
        self.going_on = {mark: self._going_on(mark) for mark in (_THINK, _BREAK)}
        closing = [(token, spelling) for token, spelling in enumerate(self.spellings) if b">" in spelling[:-1]]
        self.overrunning = {
            begun: self.mask_of(token for token, spelling in closing if _END_THINK in begun + spelling[:-1])
            for begun in _beginnings(_END_THINK)
        }

    def mask_of(self, tokens: Iterable[int]) -> Mask:
        size = len(self.spellings)
        bits = np.zeros(size - size % -32, bool)
        bits[[token for token in tokens if token < size]] = True
        return np.packbits(bits, bitorder="little").view(np.uint32)

    def text_tokens(self, revealed: Collection[int]) -> Mask:
        """Those whose spelling reaches the reply's text."""
        return self._spelt & ~self.mask_of(self._special.difference(revealed))

    def _going_on(self, mark: bytes) -> dict[bytes, Mask]:
        parts = [(token, spelling) for token, spelling in enumerate(self.spellings) if spelling in mark]
        return {
            begun: self.mask_of(token for token, spelling in parts if mark.startswith(begun + spelling))
            for begun in _beginnings(mark)
        }


class _Spellings:
    """What TokenizerWrapper takes. llguidance adds an end token of its own, after the last."""

    eos_token_id = bos_token_id = None

    def __init__(self, tokens: list[bytes]) -> None:
        self.tokens = tokens

    def __call__(self, text: bytes) -> list[int]:
        return []  # only forcing encodes text, and grammars switch it off


class Ends(NamedTuple):
    """The tokens that end a reply. They are never part of the answer."""

    tokens: Collection[int]
    reluctant: bool  # allowed only where the grammar cannot go on, and not wherever it is satisfied


class _Phase(enum.Enum):
    OPENING = enum.auto()  # what has been written could begin <think>
    REASONING = enum.auto()
    BREAK = enum.auto()
    ANSWER = enum.auto()


class GrammarGuide:
    """One reply's Guide. Reasoning is free, and costs no work; the reply cannot end before its answer is whole."""

    def __init__(
        self, lexicon: Lexicon, grammar: Grammar, thinking: Thinking, revealed: Collection[int], ends: Ends
    ) -> None:
        """`revealed` are the special tokens that the reply spells. Raises RequestError for a bad grammar."""
        self._lexicon = lexicon
        self._matcher = _compile(lexicon, grammar)
        self._ends, self._reluctant = lexicon.mask_of(ends.tokens), ends.reluctant
        self._text = lexicon.text_tokens(revealed) & ~self._ends
        self._phase = {Thinking.POSSIBLE: _Phase.OPENING, Thinking.OPEN: _Phase.REASONING}.get(thinking, _Phase.ANSWER)
        self._begun = b""  # of the mark that ends the phase
        self._strayed = False  # the opening has left the grammar, so it can only become <think>

    def mask(self) -> Mask:
        lexicon = self._lexicon
        if self._phase is _Phase.ANSWER:
            return self._answer_mask()
        if self._phase is _Phase.REASONING:
            return self._text & ~lexicon.overrunning[self._begun]
        if self._phase is _Phase.BREAK:
            return self._text & lexicon.going_on[_BREAK][self._begun]
        opening = self._text & lexicon.going_on[_THINK][self._begun]
        return opening if self._strayed else opening | self._answer_mask()

    def advance(self, token: int) -> None:
        text = self._begun + self._lexicon.spellings[token]
        if self._phase is _Phase.ANSWER:
            self._matcher.consume_token(token)  # a failure shows in the next mask
        elif self._phase is _Phase.OPENING:
            self._open(token, text.lstrip(SPACE.encode()))
        elif self._phase is _Phase.REASONING:
            self._reason(text)
        else:
            self._phase, self._begun = (_Phase.ANSWER, b"") if text == _BREAK else (_Phase.BREAK, text)

    def fork(self) -> "GrammarGuide":
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def _open(self, token: int, text: bytes) -> None:
        if text.startswith(_THINK):
            self._matcher.reset()
            self._reason(text.removeprefix(_THINK))
            return
        self._strayed = self._strayed or not self._matcher.try_consume_tokens([token])
        self._phase, self._begun = (_Phase.OPENING, text) if _THINK.startswith(text) else (_Phase.ANSWER, b"")

    def _reason(self, text: bytes) -> None:
        if text.endswith(_END_THINK):
            self._phase, self._begun = _Phase.BREAK, b""
        else:
            self._phase, self._begun = _Phase.REASONING, max(filter(text.endswith, _beginnings(_END_THINK)), key=len)

    def _answer_mask(self) -> Mask:
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        if self._matcher.is_error():
            raise Error(f"the reply's grammar failed: {self._matcher.get_error().splitlines()[0]}")
        mask = words[: len(self._text)] & self._text
        if self._matcher.is_accepting() and not (self._reluctant and mask.any()):
            mask |= self._ends
        return mask


def _compile(lexicon: Lexicon, grammar: Grammar) -> LLMatcher:
    """Neither step holds the GIL."""
    try:
        problem = trial.problem_with(grammar.text)
    except (OSError, subprocess.SubprocessError) as cause:
        raise Error(f"cannot run the process that checks a grammar: {cause}") from None
    if problem:
        raise grammar.refusal(problem)
    matcher = LLMatcher(lexicon.library, grammar.text, log_level=0, limits=LLParserLimits(verbose_errors=False))
    if matcher.is_error():
        raise grammar.refusal(matcher.get_error())
    return matcher


def _beginnings(mark: bytes) -> list[bytes]:
    return [mark[:length] for length in range(len(mark))]
