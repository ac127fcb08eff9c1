"""Anthropic's Messages API."""

import contextlib
import secrets
from collections.abc import Iterator
from typing import Any

import pydantic_core
from fastapi import APIRouter, Request
from starlette.responses import Response

from turbo.serve import wire
from turbo.serve.errors import ApiError
from turbo.serve.routes.blocks import Block, BlockWriter, Event
from turbo.serve.routes.messages_request import CountTokensRequest, MessagesRequest
from turbo.serve.service import Service, TheService

router = APIRouter()

_SIGNATURE = "turbo"  # a thinking block must have one; it is never checked
_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens", "abort": "pause_turn"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


@router.post("/v1/messages")
async def messages(body: MessagesRequest, request: Request, service: TheService) -> Response:
    service.check_model(body.model)
    call = await service.offload(request, body.call)
    return service.answer(request, [call], _MessageWriter(body, service), stream=body.stream)


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountTokensRequest, request: Request, service: TheService) -> Response:
    service.check_model(body.model)
    call = await service.offload(request, body.call)
    return wire.json_response({"input_tokens": await service.count_tokens(request, call)})


@router.get("/anthropic/v1/models")
async def anthropic_models(service: TheService) -> Response:
    card = {
        "type": "model",
        "id": service.name,
        "display_name": service.name,
        "created_at": "1970-01-01T00:00:00Z",  # Anthropic's value for a release date that is unknown
        "lifecycle": "active",
        "max_input_tokens": service.session_len,
    }
    return wire.json_response({"data": [card], "has_more": False, "first_id": service.name, "last_id": service.name})


class _MessageWriter(BlockWriter):
    keep_alive = wire.event({"type": "ping"}, "ping")

    def __init__(self, body: MessagesRequest, service: Service) -> None:
        super().__init__()
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant"}
        self._head["model"] = service.name
        self._max_tokens, self._session_len = body.max_tokens, service.session_len

    def body(self) -> dict[str, Any]:
        return {**self._head, "content": list(map(_content, self.blocks)), **self._stop(), "usage": self._usage()}

    def begin(self, input_tokens: int) -> bytes:
        """What the cache holds is not known until the request runs, so the last event corrects the usage."""
        self.latest.input_token_len = input_tokens
        return self.encode([{"type": "message_start", "message": self.body()}])

    def opened(self, block: Block) -> Iterator[Event]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def grew(self, block: Block, text: str) -> Iterator[Event]:
        kind, field = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}

    def closed(self, block: Block) -> Iterator[Event]:
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": signature}
        yield {"type": "content_block_stop", "index": block.index}

    def end(self) -> bytes:
        delta = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return self.encode([delta, {"type": "message_stop"}])

    def fail(self, error: ApiError) -> bytes:
        return failure(error)

    def _stop(self) -> dict[str, Any]:
        reply = self.latest
        if reply.finish_reason == "stop" and reply.stop_word is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_word}
        reason = _STOP_REASONS.get(reply.finish_reason or "")
        room = self._session_len - reply.input_token_len
        if reason == "max_tokens" and room == reply.generate_token_len < self._max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> dict[str, Any]:
        """Unlike OpenAI's, the three counts of input add up to the prompt."""
        reply = self.latest
        return {
            "input_tokens": reply.input_token_len - reply.cached_tokens,
            "cache_read_input_tokens": reply.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": reply.generate_token_len,
            "output_tokens_details": {"thinking_tokens": reply.reasoning_token_len},
        }


def failure(error: ApiError) -> bytes:
    """A stream's last event."""
    return wire.event({"type": "error", "error": error.anthropic()["error"]}, "error")


def _content(block: Block) -> dict[str, Any]:
    if block.kind == "reasoning":
        signature = "" if block.status == "in_progress" else _SIGNATURE
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block.text)}


def _input(arguments: str) -> dict[str, Any]:
    """A call that was cut off keeps its finished values, as it does when Anthropic's client reads a stream."""
    with contextlib.suppress(ValueError):
        value = pydantic_core.from_json(arguments or "{}", allow_partial=True)
        wire.encode(value)  # refuses NaN and 1e999
        if isinstance(value, dict):
            return value
    return {"raw_arguments": arguments}  # LMDeploy's name
