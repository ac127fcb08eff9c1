"""LMDeploy's offline interface, over Engine."""

import dataclasses
import functools
import itertools
import logging
import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, cast

from turbo._fields import checked_copy, is_integer
from turbo._reply import Response, joined
from turbo._score import cross_entropy
from turbo.config import ChatTemplateConfig, EngineConfig, GenerationConfig, keeping_reasoning
from turbo.engine import Engine, GenerationConfigs
from turbo.errors import Error, RequestError
from turbo.text.chat_template import Tools
from turbo.text.prompt import Prompt, PromptOptions, TokenIds, token_ids
from turbo.text.tools import ToolChoice

Turn = str | Sequence[Mapping[str, Any]]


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
        **fields: Any,
    ) -> None:
        _set_log_level(log_level)
        self.backend_config = checked_copy(EngineConfig, backend_config, fields)
        template = checked_copy(ChatTemplateConfig, chat_template_config, {})
        self._engine = Engine._with_template(model_path, keeping_reasoning(self.backend_config), template)
        self._session_ids = itertools.count()
        self._warned = False

    def infer(
        self,
        prompts: Prompt | Sequence[Prompt],
        gen_config: GenerationConfigs = None,
        do_preprocess: bool = True,
        use_tqdm: bool = False,
        **options: Any,
    ) -> Response | list[Response]:
        """One prompt gives a Response, and a list of them a list. `options` are those of Engine.infer."""
        self._warn_if_sampling(gen_config)
        answers = self._engine.infer(
            _as_list(prompts), gen_config, do_preprocess=do_preprocess, use_tqdm=use_tqdm, **options
        )
        return answers[0] if _is_single(prompts) else answers

    __call__ = infer

    def stream_infer(
        self,
        prompts: Prompt | Sequence[Prompt],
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
        rows = self._engine._rows(_as_list(prompts), gen_config, fields, options)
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
    """Loads a model. `fields` are EngineConfig's, laid over `backend_config`."""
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
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return True
    if not isinstance(prompts, Sequence) or not prompts:
        return False
    if isinstance(prompts, tuple) and len(prompts) == 2 and sum(isinstance(part, str) for part in prompts) == 1:
        return True  # text and images, in either order
    return isinstance(prompts[0], Mapping) or is_integer(prompts[0])


def _as_list(prompts: Any) -> list[Any]:
    return [prompts] if _is_single(prompts) else list(prompts)


def _messages(turn: Turn) -> list[Mapping[str, Any]]:
    if isinstance(turn, str):
        return [{"role": "user", "content": turn}]
    if not isinstance(turn, list):
        raise RequestError("a turn must be a string or a list of messages; turbo does not support images yet")
    return turn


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
