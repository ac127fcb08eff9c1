"""OpenAI's chat completions, with LMDeploy's extensions."""

from typing import Annotated, Any

import starlette.responses
from fastapi import APIRouter, Request
from pydantic import Field

from turbo._reply import Response
from turbo.serve import wire
from turbo.serve.call import Items, TokenIds
from turbo.serve.errors import invalid
from turbo.serve.routes.choices import ChoicesWriter
from turbo.serve.routes.logprobs import chosen_logprobs, ranked
from turbo.serve.routes.sampling import Illustrated
from turbo.serve.service import Service, TheService
from turbo.serve.settings import MAX_TOP_LOGPROBS
from turbo.text.prompt import Prompt, PromptOptions

router = APIRouter()

Objects = Items[dict[str, Any]]  # the engine checks what they hold


class ChatRequest(Illustrated):
    messages: Objects | str = Field([], examples=[[{"role": "user", "content": "Hello"}]])
    tools: Objects | None = None
    tool_choice: dict[str, Any] | str | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0

    chat_template_kwargs: dict[str, Any] = Field({})
    enable_thinking: bool | None = None
    do_preprocess: bool = True
    input_ids: TokenIds | None = None
    return_token_ids: bool = False
    return_logprob: bool = False


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatRequest, request: Request, service: TheService) -> starlette.responses.Response:
    service.check_model(body.model)
    thinking = {} if body.enable_thinking is None else {"enable_thinking": body.enable_thinking}
    prompt, (tools, tool_choice) = _prompt(body), _allowed_tools(body)
    options = PromptOptions(
        # As in LMDeploy, a string is plain text.
        do_preprocess=not isinstance(prompt, str),
        tools=tools,
        tool_choice=tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning_effort,
        chat_template_kwargs=thinking | body.chat_template_kwargs,
    )
    call = body.call(prompt, options, body.top_logprobs if body.logprobs or body.return_logprob else None)
    return service.answer(request, [call], _ChatWriter(body, service), stream=body.stream, session_id=body.session)


def _prompt(body: ChatRequest) -> Prompt:
    if body.image_data and body.messages and isinstance(body.messages, list) and body.do_preprocess:
        raise invalid("image_data", "goes with input_ids or plain text: put a message's images in its content")
    if bool(body.messages) == bool(body.input_ids):
        raise invalid("messages", "must not be given with input_ids" if body.messages else "must not be empty")
    if isinstance(body.messages, list) and body.messages and not body.do_preprocess:
        contents = [message.get("content") for message in body.messages]
        if not all(isinstance(content, str) for content in contents):
            raise invalid("messages", "must have strings as content when do_preprocess is false")
        return "".join(map(str, contents))
    return body.input_ids or body.messages


def _allowed_tools(body: ChatRequest) -> tuple[list[dict[str, Any]] | None, Any]:
    """A `tool_choice` of the type allowed_tools leaves only those that it names."""
    match body.tool_choice:
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
            names = {_name(tool) for tool in allowed}
            return [tool for tool in body.tools or () if _name(tool) in names], mode
    return body.tools, body.tool_choice


def _name(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None


class _ChatWriter(ChoicesWriter):
    keep_alive = wire.KEEP_ALIVE
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatRequest, service: Service) -> None:
        super().__init__(body, service.name)
        self._body = body
        self._spell = service.tokenizer.spell

    def begin(self, input_tokens: int) -> bytes:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return b"".join(self.chunk({"index": index, **opening}) for index in range(self._body.n))

    def choice(self, reply: Response) -> dict[str, Any] | None:
        body, choice = self._body, dict[str, Any](index=reply.index)
        choice["delta" if body.stream else "message"] = _delta(reply) if body.stream else _message(reply)
        choice["logprobs"] = {"content": self._logprobs(reply)} if body.logprobs else None
        choice["finish_reason"] = reply.finish_reason
        if body.return_token_ids:
            choice["output_ids"] = reply.token_ids
        if body.return_logprob:
            choice["output_token_logprobs"] = chosen_logprobs(reply)
        shows_tokens = body.logprobs or body.return_token_ids or body.return_logprob
        return choice if reply.finish_reason or choice["delta"] or shows_tokens else None

    def _logprobs(self, reply: Response) -> list[dict[str, Any]]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            data = self._spell(token)
            return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

        return [
            {**entry(token, row[token]), "top_logprobs": [entry(*top) for top in ranked(row, self._body.top_logprobs)]}
            for token, row in zip(reply.token_ids, reply.logprobs or (), strict=False)
        ]


def _delta(piece: Response) -> dict[str, Any]:
    parts = {"reasoning_content": piece.reasoning_content, "content": piece.text, "tool_calls": piece.tool_calls}
    return {name: part for name, part in parts.items() if part}


def _message(reply: Response) -> dict[str, Any]:
    calls = [{name: value for name, value in call.items() if name != "index"} for call in reply.tool_calls or ()]
    return {
        "role": "assistant",
        "content": (reply.text or None) if calls else reply.text,
        "reasoning_content": reply.reasoning_content,
        "tool_calls": calls or None,
    }
