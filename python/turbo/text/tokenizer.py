"""A checkpoint's tokenizer: its vocabulary, and what the files beside it say of its special tokens."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from turbo import files
from turbo.errors import RequestError
from turbo.text.vocabulary import Vocabulary, open_vocabulary

# In characters.
_HUGE_TEXT = 1 << 19
_PART = 1 << 16


def well_formed(text: str) -> str:
    """Joins surrogate pairs and turns lone surrogates into U+FFFD. Cut JSON and undecodable terminals yield them."""
    return text if text.isascii() else text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def read_settings(file: Path) -> dict[str, Any]:
    return files.read_json(file) if file.is_file() else {}


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self.settings = read_settings(folder / "tokenizer_config.json")
        self._vocabulary = open_vocabulary(folder, self.settings)
        self.token_limit = self._vocabulary.limit
        self.adds_space = self._vocabulary.adds_space
        self.find: Callable[[str], int | None] = self._vocabulary.find  # a token's id, by its text in the vocabulary
        self.spell: Callable[[int], bytes] = functools.cache(functools.partial(_spell, self._vocabulary))

        # "eos_token": "</s>" and the like.
        self.named_tokens: dict[str, str] = {}
        for source in (read_settings(folder / "special_tokens_map.json"), self.settings):
            for name, value in source.items():
                text = value.get("content") if isinstance(value, dict) else value
                if name.endswith("_token") and isinstance(text, str):
                    self.named_tokens[name] = well_formed(text)

        self.special_ids = {token.text: i for i, token in self._vocabulary.added.items() if token.special}
        for text in self.named_tokens.values():
            if (token := self._vocabulary.find(text)) is not None:
                self.special_ids[text] = token
        self.special = frozenset(self.special_ids.values())
        self.eos_id = self.special_ids.get(self.named_tokens.get("eos_token", ""))

    def encode(self, text: str, *, add_bos: bool) -> list[int]:
        """With `add_bos`, a model that expects a BOS gets one, unless the text brings its own."""
        bos = self.named_tokens.get("bos_token")
        try:
            return self._vocabulary.encode(well_formed(text), add_bos and not (bos and text.startswith(bos)))
        except RequestError:
            raise
        except Exception as problem:  # tokenizers raises nothing narrower
            raise RequestError(f"the model's tokenizer cannot encode the text: {problem}") from None

    def estimate_if_over(self, text: str, limit: int) -> int | None:
        """About how many tokens a huge text has, if its start shows that they are far more than `limit`."""
        if len(text) <= _HUGE_TEXT:
            return None
        count = 0
        for start in range(0, len(text), _PART):
            count += len(self.encode(text[start : start + _PART], add_bos=False))
            if count > 2 * limit:  # each cut may add a few tokens
                return max(count, count * len(text) // (start + _PART))
        return None

    def spells(self, token: int) -> bool:
        return 0 <= token < self.token_limit and bool(self.spell(token))

    def single_tokens(self, word: str) -> set[int]:
        """The tokens that spell the whole word, with or without a space before it."""
        word = well_formed(word)
        spellings = (word.encode(), b" " + word.encode())
        candidates = [self._vocabulary.find(word), *self.encode(word, add_bos=False)]
        candidates += self.encode(" " + word, add_bos=False)
        return {token for token in candidates if token is not None and self.spell(token) in spellings}


def _spell(vocabulary: Vocabulary, token: int) -> bytes:
    """The bytes that a token stands for, which need not be whole characters."""
    added = vocabulary.added.get(token)
    return added.text.encode() if added else vocabulary.spell(token)
