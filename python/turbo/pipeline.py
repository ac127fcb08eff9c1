"""LMDeploy's offline interface, over Engine."""

import dataclasses
import functools
import itertools
import logging
import os
import re
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, cast

from turbo._fields import checked_copy, is_integer, shown
from turbo._reply import Response, joined
from turbo._score import cross_entropy
from turbo.config import ChatTemplateConfig, EngineConfig, GenerationConfig, VisionConfig, keeping_reasoning
from turbo.engine import Engine, GenerationConfigs
from turbo.errors import Error, RequestError
from turbo.text.chat_template import Tools
from turbo.text.prompt import Prompt, PromptOptions, TokenIds, token_ids
from turbo.text.tools import ToolChoice

Pair = tuple[Any, Any]  # a text, and an image or a list of them, in either order
Turn = str | Pair | Sequence[Mapping[str, Any]]

_URL = re.compile(r"\s*(?:(?:https?|file)://\S+\s*\Z|data:[\w/+.-]*[;,])", re.IGNORECASE)
_FILE_NAME = re.compile(r"[^\n]+\.(?:jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|hei[cf]|svg)", re.IGNORECASE)


@dataclasses.dataclass(eq=False)
class Session:
    """A conversation. Each turn sends the whole history, which the prefix cache makes cheap."""

    session_id: int
    prompt: Turn | None = None
    response: Response | None = None
    history: list[tuple[Turn, str]] = dataclasses.field(default_factory=list)  # prompts and their replies
    _cancel: Callable[[], None] | None = dataclasses.field(default=None, init=False, repr=False)

    def abort(self) -> None:
        """Ends the reply in progress with `finish_reason="abort"`. Any thread may call it."""
        if cancel := self._cancel:
            cancel()


class Pipeline:
    """A failed request gives a Response with `finish_reason="error"`, and raises nothing."""

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        backend_config: EngineConfig | None = None,
        chat_template_config: ChatTemplateConfig | None = None,
        log_level: str = "WARNING",
        max_log_len: int | None = None,  # prompts are never logged
        *,
        vision_config: VisionConfig | None = None,
        **fields: Any,
    ) -> None:
        _set_log_level(log_level)
        checked_copy(VisionConfig, vision_config, {})
        self.backend_config = checked_copy(EngineConfig, backend_config, fields)
        template = checked_copy(ChatTemplateConfig, chat_template_config, {})
        self._engine = Engine._with_template(model_path, keeping_reasoning(self.backend_config), template)
        self._session_ids = itertools.count()
        self._warned = False

    def infer(
        self,
        prompts: Prompt | Pair | Sequence[Prompt | Pair],
        gen_config: GenerationConfigs = None,
        do_preprocess: bool = True,
        use_tqdm: bool = False,
        **options: Any,
    ) -> Response | list[Response]:
        """One prompt gives a Response, and a list of them a list. `options` are those of Engine.infer."""
        self._warn_if_sampling(gen_config)
        answers = self._engine.infer(
            self._prompts(prompts), gen_config, do_preprocess=do_preprocess, use_tqdm=use_tqdm, **options
        )
        return answers[0] if self._is_pair(prompts) or _is_single(prompts) else answers

    __call__ = infer

    def stream_infer(
        self,
        prompts: Prompt | Pair | Sequence[Prompt | Pair],
        sessions: Session | Sequence[Session] | None = None,
        gen_config: GenerationConfigs = None,
        do_preprocess: bool = True,
        *,
        stream_response: bool = True,
        tools: Tools = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
        **fields: Any,
    ) -> Generator[Response, None, None]:
        """Yields the pieces of all the replies as they come, told apart by `index`. A session can abort its prompt."""
        if gen_config is None and _configs_in(sessions):  # their place in older LMDeploy releases
            sessions, gen_config = None, cast(GenerationConfigs, sessions)
        self._warn_if_sampling(gen_config)
        options = PromptOptions(
            do_preprocess, tools, chat_template_kwargs, tool_choice, parallel_tool_calls, reasoning_effort
        )
        rows = self._engine._rows(self._prompts(prompts), gen_config, fields, options)
        if sessions is None:
            return self._engine._run(rows, whole=not stream_response)

        owners = list(sessions) if isinstance(sessions, Sequence) else [sessions]
        if len(owners) != len(rows) or not all(isinstance(owner, Session) for owner in owners):
            raise RequestError(f"sessions must hold a Session for each of the {len(rows)} prompts")

        aborted_early: set[int] = set()
        for index, owner in enumerate(owners):
            owner._cancel = functools.partial(aborted_early.add, index)

        def queued(index: int, cancel: Callable[[], None]) -> None:
            owners[index]._cancel = cancel
            if index in aborted_early:
                cancel()

        return _releasing(owners, self._engine._run(rows, whole=not stream_response, queued=queued))

    def chat(
        self,
        prompt: Turn,
        session: Session | None = None,
        gen_config: GenerationConfig | None = None,
        stream_response: bool = False,
        **options: Any,
    ) -> Session | Iterator[Response]:
        """Takes a turn. Returns the session, or the reply's pieces if `stream_response`. A failed turn is left out."""
        session = session or self.session()
        messages = []
        for earlier, reply in session.history:
            messages += [*_messages(earlier), {"role": "assistant", "content": reply}]
        messages += _messages(prompt)
        self._warn_if_sampling(gen_config)
        pieces = self.stream_infer([messages], session, gen_config, stream_response=stream_response, **options)
        session.prompt, session.response = prompt, None
        recorded = _recording(session, prompt, pieces)
        if stream_response:
            return recorded
        list(recorded)
        return session

    def session(self) -> Session:
        return Session(next(self._session_ids))

    def get_ppl(self, input_ids: TokenIds | Sequence[TokenIds]) -> list[float]:
        """The mean cross-entropy of each list of ids, in nats: the logarithm of its perplexity."""
        return [cross_entropy(self._engine, token_ids(ids)) for ids in _as_list(input_ids)]

    def close(self) -> None:
        self._engine.close()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _is_pair(self, prompt: Any) -> bool:
        """Two prompts are a batch, unless one is a string that names an image and the model takes images."""
        if not (isinstance(prompt, tuple) and len(prompt) == 2 and any(isinstance(part, str) for part in prompt)):
            return False
        if all(isinstance(part, str) for part in prompt):
            return bool(self._engine._runtime.intake.settings) and any(map(_likeness_to_image, prompt))
        return not any(map(_is_messages_or_ids, prompt))

    def _prompts(self, prompts: Any) -> list[Prompt]:
        given = [prompts] if self._is_pair(prompts) else _as_list(prompts)
        return [_messages(prompt) if self._is_pair(prompt) else prompt for prompt in given]

    def _warn_if_sampling(self, configs: GenerationConfigs) -> None:
        if not self._warned and any(config.do_sample is None and config._samples for config in _configs_in(configs)):
            self._warned = True
            warnings.warn(
                "sampling, since temperature, top_k, top_p or min_p was given; LMDeploy would have been greedy. "
                "Pass do_sample=True or do_sample=False to say which you mean.",
                stacklevel=3,
            )


def pipeline(
    model_path: str | os.PathLike[str],
    backend_config: EngineConfig | None = None,
    chat_template_config: ChatTemplateConfig | None = None,
    log_level: str = "WARNING",
    **fields: Any,
) -> Pipeline:
    """Loads a model. `fields` are EngineConfig's, laid over `backend_config`, and `vision_config`."""
    return Pipeline(model_path, backend_config, chat_template_config, log_level, **fields)


def _set_log_level(level: str) -> None:
    logger = logging.getLogger("turbo")
    try:
        logger.setLevel(level.upper() if isinstance(level, str) else level)
    except (TypeError, ValueError):
        raise Error(f"log_level must be DEBUG, INFO, WARNING, ERROR or CRITICAL, not {level!r}") from None
    if logger.level < logging.WARNING and not logger.hasHandlers():  # Python prints only warnings by itself
        logger.addHandler(logging.StreamHandler())


def _configs_in(given: Any) -> list[GenerationConfig]:
    return [item for item in (given if isinstance(given, Sequence) else [given]) if isinstance(item, GenerationConfig)]


def _is_single(prompts: Any) -> bool:
    given = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    return isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable) or _is_messages_or_ids(given)


def _is_messages_or_ids(prompt: Any) -> bool:
    items = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(items, bytes | bytearray) or not isinstance(items, Sequence) or not items:
        return False
    return isinstance(items[0], Mapping) or is_integer(items[0])


def _likeness_to_image(part: Any) -> int:
    """Of the two parts of a pair, the higher is its image. A question may end in a file's name too."""
    if not isinstance(part, str):
        return 3
    if _URL.match(part) or os.path.isfile(part):  # noqa: PTH113 (Path's can raise)
        return 2
    return int(bool(_FILE_NAME.fullmatch(part)))


def _as_list(prompts: Any) -> list[Any]:
    return [prompts] if _is_single(prompts) else list(prompts)


def _messages(turn: Turn) -> list[Mapping[str, Any]]:
    if isinstance(turn, str):
        return [{"role": "user", "content": turn}]
    if isinstance(turn, list):
        return turn
    if not (isinstance(turn, tuple) and len(turn) == 2):
        raise RequestError(f"a turn must be a string, a (text, images) pair or a list of messages, not {shown(turn)}")
    first, second = turn
    images_first = _likeness_to_image(first) > _likeness_to_image(second)
    text, images = (second, first) if images_first else (first, second)
    parts = [{"type": "image", "image": image} for image in (images if isinstance(images, list | tuple) else [images])]
    parts.insert(len(parts) if images_first else 0, {"type": "text", "text": text})
    return [{"role": "user", "content": parts}]


def _releasing(sessions: list[Session], pieces: Generator[Response, None, None]) -> Generator[Response, None, None]:
    """A canceller holds the model, which a session that is kept must not."""
    try:
        yield from pieces
    finally:
        for session in sessions:
            session._cancel = None


def _recording(session: Session, prompt: Turn, pieces: Generator[Response, None, None]) -> Iterator[Response]:
    seen: list[Response] = []
    with closing(pieces):
        for piece in pieces:
            seen.append(piece)
            if piece.finish_reason:
                session.response = joined(seen)
                if piece.finish_reason != "error":
                    session.history.append((prompt, session.response.text))
            yield piece
