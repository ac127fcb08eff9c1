"""Checks a prompt and its GenerationConfig against the model, and turns them into the runtime's request."""

import math
import secrets
from collections.abc import Collection
from typing import NamedTuple

from turbo import _core
from turbo._fields import INT_MAX, shown
from turbo._guide import Guide
from turbo._reply import Reply, Stops
from turbo._runtime import Runtime
from turbo.config import GenerationConfig
from turbo.errors import PromptTooLongError, RequestError
from turbo.text.detokenizer import Detokenizer
from turbo.text.grammar import answer_grammar
from turbo.text.lark import Grammar
from turbo.text.masks import Ends, GrammarGuide
from turbo.text.prompt import Encoded, LayOut, Prompt, PromptOptions, TokenIds, token_ids
from turbo.text.reply_parser import ReplyParser, Shape
from turbo.text.tokenizer import well_formed
from turbo.vl.album import Album

# LMDeploy's, for a request that samples and leaves them out.
_TEMPERATURE = 0.8
_TOP_K = 50

_SMALLEST = 1e-9  # of temperature and top_p: as good as greedy, and well within fp32


class Job(NamedTuple):
    request: _core.Request
    reply: Reply
    input_token_len: int
    guide: Guide | None = None
    image_bytes: int = 0


class Order:
    """A prompt that has been checked and tokenised, once for all its replies. `config` has been checked by itself."""

    def __init__(
        self, runtime: Runtime, prompt: Prompt, config: GenerationConfig, options: PromptOptions, album: Album
    ) -> None:
        self._runtime, self._config, self._album = runtime, config, album
        formatted = bool(config.response_format)
        self._encoded = encode_prompt(runtime, prompt, options, formatted=formatted, lay_out=album.lay_out)
        ids, shape = self._encoded.ids, self._encoded.shape
        _check_prompt(runtime, ids, reply_tokens=1, image_tokens=album.tokens)
        self._room = runtime.plan.session_len - len(ids)
        self.grammar = answer_grammar(config.response_format, shape.tools)
        self._stops = _stops(runtime, config, shape, self._room, guided=bool(self.grammar))
        self._biases = _biases(runtime, config)
        special = runtime.tokenizer.special_ids
        self._marks = [special[mark] for mark in shape.marks if shape.needs_parser and mark in special]

    def jobs(self, first_index: int = 0, count: int = 1) -> list[Job]:
        """Compiles the grammar, and then, once nothing else can refuse the request, decodes the images.

        With a seed, each reply gets the next.
        """
        runtime, encoded, grammar = self._runtime, self._encoded, self.grammar
        guide = _guide(runtime, self._config, grammar, encoded.shape, self._marks, self._stops) if grammar else None
        points = encoded.snapshot_points() if runtime.plan.state_blocks and runtime.plan.prefix_caching else []
        tiles = self._album.tiles(encoded.tile_positions)
        jobs = []
        for number in range(count):
            request = self._request(number)
            request.snapshot_points, request.tiles = points, tiles
            own_guide = guide.fork() if guide and number else guide
            reply = self._reply(first_index + number)
            jobs.append(Job(request, reply, len(encoded.ids), own_guide, self._album.tile_bytes))
        return jobs

    def _request(self, number: int) -> _core.Request:
        config, request = self._config, _core.Request()
        request.prompt = self._encoded.ids
        request.max_new_tokens = min(config.max_new_tokens or self._room, self._room)
        request.min_new_tokens = self._stops.min_new_tokens
        request.stop_ids = sorted(self._stops.ids)
        request.logit_bias = self._biases
        request.logprobs = config.logprobs
        _set_sampling(request, config, self._runtime.token_limit, number)
        return request

    def _reply(self, index: int) -> Reply:
        config, encoded = self._config, self._encoded
        starts_text = not encoded.continues and not self.grammar  # a first space that a grammar allows is the answer's
        detokenizer = Detokenizer(
            self._runtime.tokenizer, skip_special=config.skip_special_tokens, starts_text=starts_text
        )
        for mark in self._marks:
            detokenizer.reveal(mark)
        return Reply(
            detokenizer,
            self._stops,
            ReplyParser(encoded.shape) if encoded.shape.needs_parser else None,
            with_logprobs=config.logprobs is not None,
            input_token_len=len(encoded.ids),
            index=index,
        )


def logits_request(runtime: Runtime, prompt: TokenIds) -> _core.Request:
    if isinstance(prompt, str):
        raise RequestError("logits takes token ids, not text")
    ids = token_ids(prompt)
    _check_prompt(runtime, ids, reply_tokens=0)
    request = _core.Request()
    request.prompt = ids
    request.logits = True
    return request


def encode_prompt(
    runtime: Runtime, prompt: Prompt, options: PromptOptions, *, formatted: bool = False, lay_out: LayOut | None = None
) -> Encoded:
    """Gives up early on one that is far too long for the session."""
    try:
        return runtime.prompts.encode(
            prompt, options, formatted=formatted, limit=runtime.plan.session_len, lay_out=lay_out
        )
    except PromptTooLongError as problem:
        raise _too_long(runtime, str(problem), problem.tokens) from None


def _check_prompt(runtime: Runtime, ids: list[int], reply_tokens: int, image_tokens: int = 0) -> None:
    if not ids:
        raise RequestError("the prompt is empty")
    if len(ids) + reply_tokens > runtime.plan.session_len:
        share = f", {image_tokens} of them for images" if image_tokens else ""
        raise _too_long(runtime, f"it has {len(ids)} tokens{share}", len(ids))
    _check_ids(runtime, "the prompt", ids)


def _too_long(runtime: Runtime, length: str, tokens: int) -> PromptTooLongError:
    limit = runtime.plan.session_len
    message = f"the prompt is too long: {length}, and session_len allows {limit} for a prompt and its reply together"
    if runtime.cache_limit:
        message += f", since the KV cache holds no more ({runtime.cache_limit})"
    return PromptTooLongError(message, tokens, limit)


def _check_ids(runtime: Runtime, name: str, ids: Collection[int]) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < runtime.vocabulary:
            raise RequestError(
                f"{name} holds the token id {shown(token)}, out of range for a vocabulary of {runtime.vocabulary}"
                + (": the model's tokenizer is larger than the model" if runtime.tokenizer.spells(token) else "")
            )


def _stops(runtime: Runtime, config: GenerationConfig, shape: Shape, room: int, *, guided: bool) -> Stops:
    ids = set(config.stop_token_ids or ())
    _check_ids(runtime, "stop_token_ids", ids)

    # A special token may be left out of the text, so it is matched by its id.
    special = runtime.tokenizer.special_ids
    own = {special.get(word, well_formed(word)): word for word in config.stop_words or ()}
    keys = list(own)
    if guided or not config.ignore_eos:  # nothing else ends an answer that is whole
        ids |= runtime.end_token_ids
        keys += [special.get(word, well_formed(word)) for word in runtime.prompts.stop_words]
        if shape.tools and shape.tools.style.bare and shape.tools.style.closer in special:
            ids.add(special[shape.tools.style.closer])
    ids |= {key for key in keys if isinstance(key, int)}
    return Stops(
        ids={token for token in ids if token < runtime.token_limit},
        strings=[key for key in keys if isinstance(key, str)],
        words=own,
        include=config.include_stop_str_in_output,
        min_new_tokens=min(config.min_new_tokens or 0, room),
    )


def _guide(
    runtime: Runtime, config: GenerationConfig, grammar: Grammar, shape: Shape, marks: list[int], stops: Stops
) -> Guide:
    if runtime.tokenizer.token_limit == INT_MAX:
        raise RequestError("response_format needs a tokenizer, and the model has none")
    # An ordinary token that the request stops at is like a stop word: it is text, and ends the reply wherever it comes.
    ends = stops.ids & (runtime.end_token_ids | runtime.tokenizer.special)
    if not ends:
        raise RequestError("structured output needs an end token, and the model names none")
    return GrammarGuide(runtime.lexicon(), grammar, shape.thinking, marks, Ends(ends, reluctant=config.ignore_eos))


def _biases(runtime: Runtime, config: GenerationConfig) -> dict[int, float]:
    _check_ids(runtime, "logit_bias", config.logit_bias or ())
    _check_ids(runtime, "bad_token_ids", config.bad_token_ids or ())
    banned = set(config.bad_token_ids or ())
    for word in config.bad_words or ():
        tokens = runtime.tokenizer.single_tokens(word)
        if not tokens:
            raise RequestError(f"bad_words can ban only single tokens, and {word!r} takes several")
        banned |= tokens

    biases = (config.logit_bias or {}) | dict.fromkeys(banned, -math.inf)
    if len(biases) > _core.MAX_TOKEN_BIASES:
        raise RequestError(
            f"logit_bias, bad_words and bad_token_ids name {len(biases)} tokens; the limit is {_core.MAX_TOKEN_BIASES}"
        )
    return {token: bias for token, bias in biases.items() if token < runtime.token_limit}


def _set_sampling(request: _core.Request, config: GenerationConfig, token_limit: int, number: int) -> None:
    request.repetition_penalty = config.repetition_penalty
    request.presence_penalty = config.presence_penalty
    request.frequency_penalty = config.frequency_penalty
    if not config._samples:
        request.temperature = 0
        return
    request.temperature = max(config.temperature or _TEMPERATURE, _SMALLEST)
    top_k = _TOP_K if config.top_k is None else config.top_k
    request.top_k = top_k if top_k < token_limit else 0
    request.top_p = max(config.top_p or 1, _SMALLEST)
    request.min_p = config.min_p or 0
    request.seed = secrets.randbits(64) if config.random_seed is None else (config.random_seed + number) % 2**64
