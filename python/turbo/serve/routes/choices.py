"""The envelope of OpenAI's completions, chat and text alike: an id, choices and usage."""

import abc
import secrets
import time
from typing import Any, ClassVar

from turbo._reply import Response
from turbo.serve import wire
from turbo.serve.errors import ApiError
from turbo.serve.routes.sampling import Sampled


class ChoicesWriter(abc.ABC):
    keep_alive = b""
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Sampled, model: str) -> None:
        self._n = body.n
        self._include_usage = body.stream_options.include_usage
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._last_pieces: list[Response] = []

    @abc.abstractmethod
    def choice(self, reply: Response) -> dict[str, Any] | None:
        """For a whole reply or a piece, as the request has it. None if a piece has nothing to show."""

    def whole(self, replies: list[Response]) -> Any:
        return {**self._head, "choices": [self.choice(reply) for reply in replies], "usage": _usage(replies, self._n)}

    def begin(self, input_tokens: int) -> bytes:
        return b""

    def piece(self, piece: Response) -> bytes:
        if piece.finish_reason:
            self._last_pieces.append(piece)
        choice = self.choice(piece)
        return b"" if choice is None else self.chunk(choice)

    def end(self) -> bytes:
        if not self._include_usage:
            return wire.DONE
        totals = _usage(sorted(self._last_pieces, key=lambda piece: piece.index), self._n)
        return wire.event({**self._head, "choices": [], "usage": totals}) + wire.DONE

    def fail(self, error: ApiError) -> bytes:
        return error.last_events()

    def chunk(self, choice: dict[str, Any]) -> bytes:
        return wire.event({**self._head, "choices": [choice], "usage": None})


def _usage(replies: list[Response], n: int) -> dict[str, Any]:
    """From each reply's last piece, in order. A prompt counts once, however many replies it has."""
    prompt_tokens = sum(reply.input_token_len for reply in replies[::n])
    completion_tokens = sum(reply.generate_token_len for reply in replies)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(reply.cached_tokens for reply in replies[::n])},
        "completion_tokens_details": {"reasoning_tokens": sum(reply.reasoning_token_len for reply in replies)},
    }
