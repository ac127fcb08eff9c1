"""OpenAI's Responses API."""

import contextlib
import itertools
import json
import secrets
import time
from collections.abc import Iterable, Iterator
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response

from turbo.serve.errors import ApiError
from turbo.serve.routes.blocks import Block, BlockWriter, Event
from turbo.serve.routes.responses_request import INPUT, Origin, ResponsesRequest, Translation
from turbo.serve.service import TheService

router = APIRouter()

_STATUSES = {None: "in_progress", "length": "incomplete", "abort": "incomplete"}  # or else completed


@router.post("/v1/responses")
async def responses(body: ResponsesRequest, request: Request, service: TheService) -> Response:
    service.check_model(body.model)
    translation = await service.offload(request, body.translate)
    return service.answer(request, [translation.call], _ResponseWriter(translation, service.name), stream=body.stream)


class _ResponseWriter(BlockWriter):
    def __init__(self, translation: Translation, model: str) -> None:
        super().__init__()
        self._key = secrets.token_hex(12)
        self._head = {"id": f"resp_{self._key}", "object": "response", "created_at": int(time.time()), "model": model}
        self._echo, self._origins = translation.echo, translation.origins
        self._sequence = itertools.count()

    @property
    def keep_alive(self) -> bytes:
        """An event, because Codex's idle timer does not see comments."""
        return self._announce("in_progress", self.body())

    def encode(self, events: Iterable[Event]) -> bytes:
        return super().encode({**event, "sequence_number": next(self._sequence)} for event in events)

    def body(self) -> dict[str, Any]:
        reason = self.latest.finish_reason
        status = _STATUSES.get(reason, "completed")
        return {
            **self._head,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if reason == "length" else None,
            "output": [self._item(block) for block in self.blocks if block.status != "in_progress"],
            "usage": self._usage() if reason else None,
            "store": False,
            **self._echo,
        }

    def begin(self, input_tokens: int) -> bytes:
        return self._announce("created", self.body()) + self._announce("in_progress", self.body())

    def opened(self, block: Block) -> Iterator[Event]:
        yield {"type": "response.output_item.added", "output_index": block.index, "item": self._item(block)}
        if block.kind != "call":
            yield self._event(block, "content_part.added", part=_part(block))

    def grew(self, block: Block, text: str) -> Iterator[Event]:
        if block.kind == "reasoning":
            yield self._event(block, "reasoning_text.delta", delta=text)
        elif block.kind == "text":
            yield self._event(block, "output_text.delta", delta=text, logprobs=[])
        elif not self._origin(block).custom:  # whose input is still inside JSON
            yield self._event(block, "function_call_arguments.delta", delta=text)

    def closed(self, block: Block) -> Iterator[Event]:
        item = self._item(block)
        match item["type"]:
            case "reasoning":
                yield self._event(block, "reasoning_text.done", text=block.text)
            case "message":
                yield self._event(block, "output_text.done", text=block.text, logprobs=[])
            case "function_call":
                yield self._event(block, "function_call_arguments.done", name=item["name"], arguments=block.text)
            case "custom_tool_call":
                yield self._event(block, "custom_tool_call_input.delta", delta=item["input"])
                yield self._event(block, "custom_tool_call_input.done", input=item["input"])
        if block.kind != "call":
            yield self._event(block, "content_part.done", part=_part(block))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def end(self) -> bytes:
        body = self.body()
        return self._announce(body["status"], body)

    def fail(self, error: ApiError) -> bytes:
        return self._announce("failed", failed(self.body(), error))

    def _announce(self, state: str, body: dict[str, Any]) -> bytes:
        return self.encode([{"type": f"response.{state}", "response": body}])

    def _event(self, block: Block, kind: str, **fields: Any) -> Event:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return {"type": f"response.{kind}", **place, **({} if block.kind == "call" else {"content_index": 0}), **fields}

    def _item_id(self, block: Block) -> str:
        prefix = {"reasoning": "rs", "text": "msg", "call": "ctc" if self._origin(block).custom else "fc"}[block.kind]
        return f"{prefix}_{self._key}{block.index}"

    def _item(self, block: Block) -> dict[str, Any]:
        item = {"id": self._item_id(block), "status": block.status}
        if block.kind != "call":
            content = [] if block.status == "in_progress" else [_part(block)]
            if block.kind == "reasoning":
                return {"type": "reasoning", **item, "summary": [], "content": content}
            return {"type": "message", **item, "role": "assistant", "content": content}

        origin = self._origin(block)
        item |= {"call_id": block.call_id, "name": origin.name}
        if origin.namespace:
            item["namespace"] = origin.namespace
        if origin.custom:
            return {"type": "custom_tool_call", **item, "input": _custom_input(block.text)}
        return {"type": "function_call", **item, "arguments": block.text}

    def _origin(self, block: Block) -> Origin:
        """A model may call a function that it was never given."""
        return self._origins.get(block.name) or Origin(block.name)

    def _usage(self) -> dict[str, Any]:
        reply = self.latest
        return {
            "input_tokens": reply.input_token_len,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.generate_token_len,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_token_len},
            "total_tokens": reply.input_token_len + reply.generate_token_len,
        }


def failed(response: dict[str, Any], error: ApiError) -> dict[str, Any]:
    code = "server_error" if error.status >= 500 else "invalid_prompt"
    return {**response, "status": "failed", "error": {"code": code, "message": error.message}}


def _part(block: Block) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _custom_input(arguments: str) -> str:
    """Empty if the call was cut off or garbled: a client would run half a command as readily as a whole one."""
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(arguments, strict=False):  # models leave a patch's line breaks unescaped
            case dict(values) if isinstance(values.get(INPUT), str):
                return str(values[INPUT])
            case dict(values) if [type(value) for value in values.values()] == [str]:  # under a name of its own
                return str(*values.values())
    return ""
