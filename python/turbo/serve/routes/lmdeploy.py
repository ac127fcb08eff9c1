"""The routes that only LMDeploy has."""

from typing import Annotated, Any, Literal

import starlette.responses
from fastapi import APIRouter, Request
from pydantic import Field

from turbo._reply import Response
from turbo.serve import wire
from turbo.serve.call import Body, Items, TokenCount, TokenIds
from turbo.serve.errors import ApiError, invalid
from turbo.serve.routes.logprobs import chosen_logprobs, ranked
from turbo.serve.routes.sampling import Illustrated
from turbo.serve.service import Service, TheService
from turbo.serve.settings import MAX_ENCODED_TEXTS, MAX_ENCODED_TOKENS, MAX_TOP_LOGPROBS
from turbo.text.prompt import PromptOptions

router = APIRouter()

Answer = starlette.responses.Response


class GenerateRequest(Illustrated):
    prompt: str | None = None
    input_ids: TokenIds | None = None
    n: Literal[1] = 1
    max_tokens: TokenCount = 128
    return_logprob: bool = False
    top_logprobs_num: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    logprob_start_len: int = -1


class EncodeRequest(Body):
    input: str | Items[str]
    do_preprocess: bool = False
    add_bos: bool = True


class PerplexityRequest(Body):
    input: str | TokenIds


class AbortRequest(Body):
    abort_all: bool = False
    session_id: int = -1


@router.post("/generate")
async def generate(body: GenerateRequest, request: Request, service: TheService) -> Answer:
    if (body.prompt is None) == (body.input_ids is None):
        raise invalid("prompt", "or input_ids must be given, and not both")
    if body.top_logprobs_num and not body.return_logprob:
        raise invalid("top_logprobs_num", "needs return_logprob to be true")
    if body.logprob_start_len != -1:
        raise invalid("logprob_start_len", "is not supported: /get_ppl scores a prompt")
    prompt = body.input_ids if body.input_ids is not None else body.prompt or ""
    call = body.call(prompt, PromptOptions(do_preprocess=False), body.top_logprobs_num if body.return_logprob else None)
    writer = _GenerateWriter(body.top_logprobs_num)
    return service.answer(request, [call], writer, stream=body.stream, session_id=body.session)


@router.post("/v1/encode")
async def encode(body: EncodeRequest, request: Request, service: TheService) -> Answer:
    def answer() -> Answer:
        if isinstance(body.input, str):
            (row,) = _encoded(service, body, [body.input])
            return wire.json_response({"input_ids": row, "length": len(row)})
        rows = _encoded(service, body, body.input)
        return wire.json_response({"input_ids": rows, "length": [len(row) for row in rows]})

    return await service.offload(request, answer)


def _encoded(service: Service, body: EncodeRequest, texts: list[str]) -> list[list[int]]:
    if len(texts) > MAX_ENCODED_TEXTS:
        raise ApiError(413, f"input is over the limit of {MAX_ENCODED_TEXTS} texts", param="input")
    rows, room = [], MAX_ENCODED_TOKENS
    for text in texts:
        if service.tokenizer.estimate_if_over(text, room):
            break
        if body.do_preprocess:
            row = service.engine._runtime.prompts.encode(text, PromptOptions()).ids
        else:
            row = service.tokenizer.encode(text, add_bos=body.add_bos)
        if (room := room - len(row)) < 0:
            break
        rows.append(row)
    if len(rows) < len(texts):
        raise ApiError(413, f"input is over the limit of {MAX_ENCODED_TOKENS} tokens", param="input")
    return rows


@router.post("/get_ppl")
async def perplexity(body: PerplexityRequest, request: Request, service: TheService) -> Answer:
    """The mean cross-entropy of the input, in nats."""
    return service.score(request, body.input)


@router.post("/abort_request")
async def abort_request(body: AbortRequest, service: TheService) -> Answer:
    if not service.config.enable_abort_handling:
        raise ApiError(400, "requests cannot be aborted unless the server has --enable-abort-handling")
    if body.abort_all:
        service.abort()
    elif not service.abort(body.session_id):
        raise invalid("session_id", f"{body.session_id} belongs to no open request")
    return Answer()


@router.get("/terminate")
async def terminate(service: TheService) -> Answer:
    service.terminate()
    return Answer()


@router.get("/is_sleeping")
async def is_sleeping() -> Answer:
    return wire.json_response({"is_sleeping": False})


async def unsupported(request: Request) -> Answer:
    raise ApiError(400, f"turbo does not support {request.scope['path']}: it serves one model, to generate text")


for path in ("/v1/embeddings", "/pooling", "/sleep", "/wakeup", "/update_weights"):
    router.add_api_route(path, unsupported, methods=["POST"], include_in_schema=False)


class _GenerateWriter:
    keep_alive = b""

    def __init__(self, top: int) -> None:
        self._top = top

    def whole(self, replies: list[Response]) -> Any:
        (reply,) = replies
        about: dict[str, Any] = {
            "prompt_tokens": reply.input_token_len,
            "completion_tokens": reply.generate_token_len,
            "finish_reason": reply.finish_reason and {"type": reply.finish_reason},
            "output_token_logprobs": chosen_logprobs(reply) or None,
        }
        if self._top:
            rows = (ranked(row, self._top) for row in reply.logprobs or ())
            about["output_top_logprobs"] = [[(logprob, token) for token, logprob in row] for row in rows]
        return {"text": reply.text, "output_ids": reply.token_ids, "meta_info": about}

    def begin(self, input_tokens: int) -> bytes:
        return b""

    def piece(self, piece: Response) -> bytes:
        return wire.event(self.whole([piece]))

    def end(self) -> bytes:
        return wire.DONE

    def fail(self, error: ApiError) -> bytes:
        return error.last_events()
