"""OpenAI's text completions. No template is applied."""

from collections.abc import Sequence
from typing import Annotated, Any, cast

import starlette.responses
from fastapi import APIRouter, Request
from pydantic import Field

from turbo._reply import Response
from turbo.serve.call import Items, TokenIds
from turbo.serve.errors import invalid
from turbo.serve.routes.choices import ChoicesWriter
from turbo.serve.routes.logprobs import ranked
from turbo.serve.routes.sampling import Sampled
from turbo.serve.service import Service, TheService
from turbo.serve.settings import MAX_PROMPTS, MAX_TOP_LOGPROBS
from turbo.text.detokenizer import Detokenizer
from turbo.text.prompt import PromptOptions

router = APIRouter()

Text = str | list[int]


class CompletionRequest(Sampled):
    prompt: str | Items[str] | TokenIds | Items[TokenIds] = Field(examples=["Once upon a time"])
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    echo: bool = False
    best_of: int = 1
    suffix: str = ""


@router.post("/v1/completions")
async def completions(body: CompletionRequest, request: Request, service: TheService) -> starlette.responses.Response:
    service.check_model(body.model)
    single = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
    prompts = cast(list[Text], [body.prompt] if single else body.prompt)
    if len(prompts) * body.n > MAX_PROMPTS:
        raise invalid("prompt", f"and n ask for {len(prompts) * body.n} replies, over the limit of {MAX_PROMPTS}")
    if body.best_of > body.n:
        raise invalid("best_of", "must not exceed n: turbo does not pick among replies")
    if body.suffix:
        raise invalid("suffix", "is not supported: write the model's own infilling markers in the prompt")
    if body.echo and body.logprobs is not None:
        raise invalid("echo", "cannot be used with logprobs: /get_ppl scores a prompt")

    calls = [body.call(prompt, PromptOptions(False), body.logprobs) for prompt in prompts]
    echoes = await service.offload(request, _texts, service, prompts) if body.echo else [""] * len(prompts)
    writer = _TextWriter(body, service, echoes)
    return service.answer(request, calls, writer, stream=body.stream, session_id=body.session)


def _texts(service: Service, prompts: Sequence[Text]) -> list[str]:
    def decode(ids: list[int]) -> str:
        detokenizer = Detokenizer(service.tokenizer, skip_special=False, starts_text=True)
        return detokenizer.push(filter(service.tokenizer.spells, ids)) + detokenizer.flush()

    return [prompt if isinstance(prompt, str) else decode(prompt) for prompt in prompts]


class _TextWriter(ChoicesWriter):
    """It sends no keep-alives: LMDeploy's load client takes every line for JSON."""

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionRequest, service: Service, echoes: list[str]) -> None:
        super().__init__(body, service.name)
        self._top = body.logprobs
        self._spell = service.tokenizer.spell
        self._echoes = [echo for echo in echoes for _ in range(body.n)]  # until a reply's first piece
        self._offsets = [0] * len(self._echoes)

    def choice(self, reply: Response) -> dict[str, Any] | None:
        text, self._echoes[reply.index] = self._echoes[reply.index] + reply.text, ""
        logprobs = None if self._top is None else self._logprobs(reply, self._top)
        if not (text or logprobs or reply.finish_reason):
            return None
        return {"index": reply.index, "text": text, "logprobs": logprobs, "finish_reason": reply.finish_reason}

    def _logprobs(self, reply: Response, top: int) -> dict[str, Any]:
        rows = list(zip(reply.token_ids, reply.logprobs or (), strict=False))
        tokens, offsets = [self._name(token) for token, _ in rows], []
        for token, _ in rows:
            offsets.append(self._offsets[reply.index])
            self._offsets[reply.index] += sum(byte & 0xC0 != 0x80 for byte in self._spell(token))  # characters begun
        return {
            "tokens": tokens,
            "token_logprobs": [row[token] for token, row in rows],
            "top_logprobs": [{self._name(token): value for token, value in ranked(row, top + 1)} for _, row in rows],
            "text_offset": offsets,
        }

    def _name(self, token: int) -> str:
        """A part of a character is written as OpenAI does, so that no two tokens share a key."""
        data = self._spell(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
