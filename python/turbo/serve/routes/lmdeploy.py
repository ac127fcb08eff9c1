"""The routes that only LMDeploy has."""

from typing import Any, Literal

import starlette.responses
from fastapi import APIRouter, Request

from turbo._reply import Response
from turbo._score import cross_entropy
from turbo.serve import wire
from turbo.serve.call import Body, Items, TokenCount, TokenIds
from turbo.serve.errors import ApiError, invalid
from turbo.serve.routes.sampling import Sampled, chosen_logprobs
from turbo.serve.service import TheService
from turbo.text.prompt import PromptOptions

router = APIRouter()

Answer = starlette.responses.Response


class GenerateRequest(Sampled):
    prompt: str | None = None
    input_ids: TokenIds | None = None
    image_data: Any = None
    n: Literal[1] = 1
    max_tokens: TokenCount = 128
    return_logprob: bool = False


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
    if body.image_data:
        raise invalid("image_data", "cannot be used: turbo supports only text so far")
    if (body.prompt is None) == (body.input_ids is None):
        raise invalid("prompt", "or input_ids must be given, and not both")
    prompt = body.input_ids if body.input_ids is not None else body.prompt or ""
    calls = body.calls(prompt, PromptOptions(do_preprocess=False), 0 if body.return_logprob else None)
    return service.answer(request, calls, _GenerateWriter(), stream=body.stream, session_id=body.session)


@router.post("/v1/encode")
async def encode(body: EncodeRequest, request: Request, service: TheService) -> Answer:
    def ids(text: str) -> list[int]:
        if body.do_preprocess:
            return service.engine._runtime.prompts.encode(text, PromptOptions()).ids
        return service.tokenizer.encode(text, add_bos=body.add_bos)

    def answer() -> Answer:
        if isinstance(body.input, str):
            return wire.json_response({"input_ids": (row := ids(body.input)), "length": len(row)})
        rows = [ids(text) for text in body.input]
        return wire.json_response({"input_ids": rows, "length": [len(row) for row in rows]})

    return await service.offload(request, answer)


@router.post("/get_ppl")
async def perplexity(body: PerplexityRequest, request: Request, service: TheService) -> Answer:
    """The mean cross-entropy of the input, in nats."""

    def score() -> float:
        prompt = service.engine._runtime.prompts.encode(body.input, PromptOptions(do_preprocess=False))
        return cross_entropy(service.engine, prompt.ids)

    return wire.json_response({"ppl": await service.offload_slow(score)})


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
    if not service.config.allow_terminate_by_client:
        raise ApiError(400, "a client cannot stop the server unless it has --allow-terminate-by-client")
    service.stop()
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

    def whole(self, replies: list[Response]) -> Any:
        (reply,) = replies
        about = {
            "prompt_tokens": reply.input_token_len,
            "completion_tokens": reply.generate_token_len,
            "finish_reason": reply.finish_reason and {"type": reply.finish_reason},
            "output_token_logprobs": chosen_logprobs(reply) or None,
        }
        return {"text": reply.text, "output_ids": reply.token_ids, "meta_info": about}

    def begin(self, input_tokens: int) -> bytes:
        return b""

    def piece(self, piece: Response) -> bytes:
        return wire.event(self.whole([piece]))

    def end(self) -> bytes:
        return wire.DONE

    def fail(self, error: ApiError) -> bytes:
        return wire.event({"error": error.flat()}) + wire.DONE
