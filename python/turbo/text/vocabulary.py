"""A model's vocabulary, in each of the forms that checkpoints ship it in. None runs a checkpoint's own code."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import tokenizers

from turbo import files
from turbo._fields import INT_MAX
from turbo.errors import ModelError, RequestError

logger = logging.getLogger(__name__)

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LONG_TEXT = 10_000  # characters

# The protobuf message {normalizer_spec: {add_dummy_prefix: false}}. Appended to a model, it overrides that field.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"


class AddedToken(NamedTuple):
    text: str
    special: bool


class Vocabulary(Protocol):
    limit: int  # the highest id + 1
    added: dict[int, AddedToken]
    adds_space: bool  # it puts a space before a text's first word, which decoding takes off again

    def encode(self, text: str, add_bos: bool) -> list[int]:
        """`add_bos` adds the marks, if any, that the model expects around a plain text."""

    def find(self, token: str) -> int | None: ...

    def spell(self, token: int) -> bytes:
        """What a token that is not an added one stands for in the middle of a text."""


def open_vocabulary(folder: Path, settings: Mapping[str, Any]) -> Vocabulary:
    """`settings` is tokenizer_config.json. A folder that has it, and no vocabulary, has lost a file."""
    merged = _load_qwen2 if str(settings.get("tokenizer_class")).startswith("Qwen2Tokenizer") else _convert
    for name, load in (("tokenizer.json", _load_json), ("tokenizer.model", _SentencePiece), ("vocab.json", merged)):
        if (folder / name).is_file():
            try:
                return load(folder / name, settings)
            except ModelError:
                raise
            except Exception as problem:  # tokenizers raises nothing narrower
                raise ModelError(f"{folder / name}: cannot be read as a tokenizer: {problem}") from None
    lack = f"{folder} has no tokenizer (tokenizer.json, tokenizer.model or vocab.json)"
    if settings:
        raise ModelError(f"{lack}, though it has tokenizer_config.json")
    logger.warning("%s: prompts must be token ids, and replies will have no text", lack)
    return _Absent(lack)


def _listed_tokens(settings: Mapping[str, Any]) -> dict[int, AddedToken]:
    listed = settings.get("added_tokens_decoder") or {}
    return {int(token): AddedToken(entry["content"], bool(entry.get("special"))) for token, entry in listed.items()}


def _added_tokens(folder: Path, settings: Mapping[str, Any]) -> dict[int, AddedToken]:
    """Of a tokenizer that has no tokenizer.json."""
    older = files.read_json(file) if (file := folder / "added_tokens.json").is_file() else {}
    return {token: AddedToken(text, True) for text, token in older.items()} | _listed_tokens(settings)


def _load_json(file: Path, settings: Mapping[str, Any]) -> Vocabulary:
    tokenizer = tokenizers.Tokenizer.from_str(files.read_text(file))
    # Some checkpoints list their newest tokens in tokenizer_config.json alone.
    for token, (text, special) in sorted(_listed_tokens(settings).items()):
        if tokenizer.token_to_id(text) is None and token == tokenizer.get_vocab_size():
            tokenizer.add_tokens([tokenizers.AddedToken(text, special=special, normalized=False)])
    return _Tokenizers(tokenizer)


def _load_qwen2(file: Path, settings: Mapping[str, Any]) -> Vocabulary:
    """As InternVL's releases with a Qwen2 decoder have it."""
    added, lines = _added_tokens(file.parent, settings), files.read_text(file.with_name("merges.txt")).split("\n")
    pairs = (line.split(" ") for line in lines if line and not line.startswith("#version:"))
    merges = [(left, right) for left, right in pairs]
    vocabulary = files.read_json(file) | {token.text: i for i, token in added.items()}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    tokenizer.normalizer = tokenizers.normalizers.NFC()
    words = tokenizers.pre_tokenizers.Split(
        tokenizers.Regex(settings.get("pretokenize_regex", _QWEN2_WORDS)), "isolated"
    )
    in_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([words, in_bytes])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_tokens(
        [tokenizers.AddedToken(text, special=special, normalized=False) for text, special in added.values()]
    )
    return _Tokenizers(tokenizer)


def _convert(file: Path, settings: Mapping[str, Any]) -> Vocabulary:
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise ModelError(
            f"{file.parent} has no tokenizer.json, and reading {file.name} needs: pip install transformers"
        ) from None
    loaded: Any = AutoTokenizer.from_pretrained(file.parent, trust_remote_code=False, local_files_only=True)
    return _Tokenizers(tokenizers.Tokenizer.from_str(loaded.backend_tokenizer.to_str()))


def _byte_level_alphabet() -> dict[str, int]:
    """GPT-2's: a printable byte stands for itself, and the others take the characters from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)).difference(printable))
    return {chr(byte): byte for byte in printable} | {chr(0x100 + i): byte for i, byte in enumerate(others)}


class _Absent:
    """A model that was saved without a tokenizer takes and gives token ids."""

    limit = INT_MAX
    adds_space = False

    def __init__(self, lack: str) -> None:
        self.added: dict[int, AddedToken] = {}
        self._lack = lack

    def encode(self, text: str, add_bos: bool) -> list[int]:
        raise RequestError(f"{self._lack}, so it takes token ids and no text")

    def find(self, token: str) -> int | None:
        return None

    def spell(self, token: int) -> bytes:
        return b""


class _Tokenizers:
    """Decoders nest and combine, so what one does is learnt by trying it."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self._alphabet = _byte_level_alphabet() if self._join(["a", "Ġa"]) == "a a" else None
        self._byte_fallback = self._join(["<0x41>"]) == "A"
        self.limit = max(tokenizer.get_vocab().values()) + 1
        self.added = {i: AddedToken(t.content, t.special) for i, t in tokenizer.get_added_tokens_decoder().items()}
        self.adds_space = any(self._join([word]) == "a" and self._join([word, word]) == "a a" for word in ("▁a", "a"))

    def encode(self, text: str, add_bos: bool) -> list[int]:
        if len(text) < _LONG_TEXT:
            return list(self._tokenizer.encode(text, add_special_tokens=add_bos).ids)
        # Only the batch calls let go of the GIL.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_bos)[0].ids)

    def find(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def spell(self, token: int) -> bytes:
        piece: str | None = self._tokenizer.id_to_token(token)
        if piece is None:
            return b""
        if self._alphabet and all(letter in self._alphabet for letter in piece):
            return bytes(self._alphabet[letter] for letter in piece)
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return self._join(["a", piece])[1:].encode()

    def _join(self, pieces: list[str]) -> str:
        decoder = self._tokenizer.decoder
        return str(decoder.decode(pieces)) if decoder else " ".join(pieces)


class _SentencePiece:
    """The text is cut at its added tokens, which may rename pieces of the model, as InternLM2's chat marks do."""

    def __init__(self, file: Path, settings: Mapping[str, Any]) -> None:
        from sentencepiece import SentencePieceProcessor

        proto = files.read_bytes(file)
        if not proto:
            raise ModelError(f"{file} is empty")
        self._model = self._after_added = SentencePieceProcessor(model_proto=proto)
        if settings.get("legacy") is False:
            self._after_added = SentencePieceProcessor(model_proto=proto + _NO_DUMMY_PREFIX)

        size = self._model.get_piece_size()
        marks = [i for i in range(size) if self._model.is_control(i) or self._model.is_unknown(i)]
        self.added = {i: AddedToken(self._model.id_to_piece(i), True) for i in marks}
        self.added |= _added_tokens(file.parent, settings)
        self.limit = max(size - 1, *self.added) + 1
        self.adds_space = "".join(self._model.encode("a", out_type=str)).startswith("▁")

        self._added_ids = {token.text: i for i, token in self.added.items()}
        self._cut = re.compile("(" + "|".join(map(re.escape, sorted(self._added_ids, key=len, reverse=True))) + ")")
        has_bos = settings.get("add_bos_token", True) and self._model.bos_id() >= 0
        self._bos = [self._model.bos_id()] if has_bos else []

    def encode(self, text: str, add_bos: bool) -> list[int]:
        first, *rest = self._cut.split(text)
        ids: list[int] = (self._bos if add_bos else []) + self._model.encode(first)
        for added, plain in zip(rest[::2], rest[1::2], strict=True):
            ids += [self._added_ids[added], *self._after_added.encode(plain)]
        return ids

    def find(self, token: str) -> int | None:
        found: int = self._model.piece_to_id(token)
        return self._added_ids.get(token, None if self._model.is_unknown(found) else found)

    def spell(self, token: int) -> bytes:
        if token >= self._model.get_piece_size():
            return b""
        piece: str = self._model.id_to_piece(token)
        return bytes.fromhex(piece[3:5]) if self._model.is_byte(token) else piece.replace("▁", " ").encode()
