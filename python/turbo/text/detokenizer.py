"""Token ids to text, a few at a time."""

import codecs
from collections.abc import Iterable

from turbo.text.tokenizer import Tokenizer


class Detokenizer:
    """The text is the tokens' bytes read as UTF-8, so it cannot depend on how the tokens were grouped.

    A partial character is held back, and bad bytes become U+FFFD.
    """

    def __init__(self, tokenizer: Tokenizer, *, skip_special: bool, starts_text: bool) -> None:
        """`starts_text` is false for a continuation, whose first space separates it from the prompt."""
        self._spell = tokenizer.spell
        self._skipped = tokenizer.special if skip_special else frozenset()
        self._strip_space = starts_text and tokenizer.adds_space
        self._held = b""

    def push(self, tokens: Iterable[int]) -> str:
        data = self._held + b"".join([self._spell(token) for token in tokens if token not in self._skipped])
        if self._strip_space and data:
            data, self._strip_space = data.removeprefix(b" "), False
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._held = data[used:]
        return text

    def reveal(self, token: int) -> None:
        """Spells this token from now on, even if it is a special one."""
        self._skipped -= {token}

    def flush(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors="replace")
