"""Loads a server as LMDeploy's `profile_restful_api.py --backend lmdeploy` does, and reads replies by its rules.

    python tools/load_client.py --port 23333 --request-rate 10 --num-prompts 1000 --disable-stream

It needs only the standard library, and no data set: prompts are random text, of about ShareGPT's lengths.
It exits 1 if a request fails.
"""

import argparse
import asyncio
import collections
import contextlib
import dataclasses
import json
import math
import os
import random
import resource
import statistics
import string
import sys
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from workload import sharegpt_like

LETTERS = string.ascii_letters


class Patience(NamedTuple):
    """A client vanishes at the first of these. Neither is a time, so both come mid-request at any server's speed."""

    pieces: int  # of its stream have arrived
    cue: int  # the request with this index has ended


class Request(NamedTuple):
    prompt: str
    length: int
    stream: bool
    patience: Patience | None = None
    wants_ids: bool = False  # it goes to /generate, whose reply has them


@dataclasses.dataclass
class Reply:
    request: Request
    pieces: list[str] = dataclasses.field(default_factory=list)
    token_ids: list[int] = dataclasses.field(default_factory=list)
    finish_reason: str | None = None
    first_token_seconds: float | None = None
    outcome: str = "open"  # then "complete", "vanished", or why it failed

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def failed(self) -> bool:
        return self.outcome not in ("complete", "vanished")


class BadReply(Exception):
    pass


def spell(numbers: Sequence[int]) -> str:
    """Letters and digits by turns, which tokenizers do not join, so each is one token."""
    return "".join(str(number % 10) if place % 2 else LETTERS[number] for place, number in enumerate(numbers))


def make_requests(count: int, longest: int, stream: bool, rng: random.Random, cache_tokens: int = 0) -> list[Request]:
    work = sharegpt_like(count, longest, len(LETTERS), rng, cache_tokens)
    return [Request(spell(prompt), length, stream) for prompt, length in work]


def with_vanishing(requests: Sequence[Request], rng: random.Random) -> list[Request]:
    """Every fifth client leaves: most of them as they run or are about to, and some from deep in the queue."""

    def impatient(index: int, request: Request) -> Request:
        cue = max(index - 1 - int(rng.lognormvariate(2.5, 1.3)), 0)
        return request._replace(patience=Patience(rng.randint(1, request.length // 2), cue))

    return [impatient(index, request) if index % 5 == 4 else request for index, request in enumerate(requests)]


def read_line(line: bytes, reply: Reply) -> None:
    """LMDeploy's rules, for a stream and a whole reply alike: a comment, or a chunk with no choice, fails."""
    data = line.strip().decode().removeprefix("data: ")
    if data in ("", "[DONE]"):
        return
    try:
        event = json.loads(data)
        if reply.request.wants_ids:
            reply.token_ids += event["output_ids"]
            text, reason = event["text"], (event["meta_info"]["finish_reason"] or {}).get("type")
        else:
            text, reason = event["choices"][0]["text"], event["choices"][0].get("finish_reason")
    except (ValueError, LookupError, TypeError):
        raise BadReply(f"a line has no text: {data[:200]}") from None
    reply.finish_reason = reason or reply.finish_reason
    if text:
        reply.pieces.append(text)


class Client:
    """Opens a connection for each request, as LMDeploy's does."""

    def __init__(self, host: str, port: int, key: str | None = None) -> None:
        self.host, self.port, self._key = host, port, key
        self._model: str | None = None
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    async def get(self, path: str) -> str:
        async with self._exchange(path) as body:
            return b"".join([chunk async for chunk in body]).decode()

    async def warm_up(self) -> None:
        self._model = json.loads(await self.get("/v1/models"))["data"][0]["id"]
        reply = await self.ask(Request("Hello", 4, stream=False))
        if reply.failed:
            raise BadReply(f"the first request failed: {reply.outcome}")

    async def ask(self, request: Request) -> Reply:
        await self._follow(reply := Reply(request))
        return reply

    async def send_all(self, replies: Sequence[Reply], rate: float, rng: random.Random) -> None:
        """Fills in `replies`. Their requests arrive at random, `rate` a second, however many are open."""
        tasks: list[asyncio.Task[None]] = []
        due = time.monotonic()
        for reply in replies:
            await asyncio.sleep(due - time.monotonic())
            due += rng.expovariate(rate)
            patience = reply.request.patience
            tasks.append(
                asyncio.create_task(self._until(tasks[patience.cue], reply) if patience else self._follow(reply))
            )
        await asyncio.gather(*tasks)

    async def _until(self, cue: asyncio.Task[None], reply: Reply) -> None:
        sent = asyncio.Event()
        following = asyncio.create_task(self._follow(reply, sent))
        await sent.wait()
        await asyncio.wait([following, cue], return_when=asyncio.FIRST_COMPLETED)
        following.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await following

    async def _follow(self, reply: Reply, sent: asyncio.Event | None = None) -> None:
        request, sent = reply.request, sent or asyncio.Event()
        fields = {"model": self._model, "prompt": request.prompt, "temperature": 0.0, "best_of": 1}
        fields |= {"max_tokens": request.length, "stream": request.stream, "ignore_eos": True}
        try:
            reply.outcome = await self._read(reply, fields, sent)
        except (BadReply, OSError, EOFError, ValueError) as problem:
            reply.outcome = str(problem) or repr(problem)
        except asyncio.CancelledError:
            reply.outcome = "vanished"
            raise
        finally:
            sent.set()

    async def _read(self, reply: Reply, fields: dict[str, Any], sent: asyncio.Event) -> str:
        request, start, rest = reply.request, time.monotonic(), b""
        most = request.patience.pieces if request.patience and request.stream else math.inf
        async with self._exchange("/generate" if request.wants_ids else "/v1/completions", fields, sent) as body:
            async for chunk in body:
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    read_line(line, reply)
                if reply.pieces and reply.first_token_seconds is None:
                    reply.first_token_seconds = time.monotonic() - start
                if len(reply.pieces) >= most:
                    return "vanished"
        read_line(rest, reply)
        # LMDeploy's client takes this on trust, and counts the tokens that it asked for.
        return "complete" if reply.finish_reason == "length" else f"its finish_reason is {reply.finish_reason}"

    @contextlib.asynccontextmanager
    async def _exchange(
        self, path: str, fields: dict[str, Any] | None = None, sent: asyncio.Event | None = None
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Posts `fields`, or else gets. Yields the body of an answer whose status is 200."""
        data = json.dumps(fields).encode() if fields else b""
        head = [f"{'POST' if fields else 'GET'} {path} HTTP/1.1", f"Host: {self.host}:{self.port}"]
        head += [f"Authorization: Bearer {self._key}", "Content-Type: application/json", f"Content-Length: {len(data)}"]
        reader, writer = await asyncio.open_connection(self.host, self.port)
        try:
            writer.write("\r\n".join([*head, "", ""]).encode() + data)
            if sent:
                sent.set()
            status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").lower().split("\r\n")
            headers = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
            async with contextlib.aclosing(_body(reader, headers)) as body:
                if status.split()[1] != "200":
                    raise BadReply(f"{status}: {(await anext(body, b''))[:200].decode(errors='replace')}")
                yield body
        finally:
            writer.close()


async def _body(reader: asyncio.StreamReader, headers: dict[str, str]) -> AsyncIterator[bytes]:
    if headers.get("transfer-encoding") == "chunked":
        while size := int(await reader.readuntil(b"\r\n"), 16):
            yield (await reader.readexactly(size + 2))[:-2]
    else:
        yield await (
            reader.readexactly(int(headers["content-length"])) if "content-length" in headers else reader.read()
        )


def summary(replies: Sequence[Reply], seconds: float) -> str:
    outcomes = collections.Counter(reply.outcome for reply in replies)
    tokens = sum(reply.request.length for reply in replies if reply.outcome == "complete")
    firsts = [reply.first_token_seconds for reply in replies if reply.request.stream and reply.first_token_seconds]
    text = f"{outcomes['complete']} requests complete and {outcomes['vanished']} vanished in {seconds:.1f} s"
    text += f": {tokens / seconds:,.0f} tokens a second"
    return text + (f", and a median of {statistics.median(firsts):.3f} s to the first" if firsts else "")


def failures(replies: Sequence[Reply]) -> str:
    causes = collections.Counter(reply.outcome for reply in replies if reply.failed)
    return f"{causes.total()} requests failed" + "".join(f"\n  {n}: {cause}" for cause, n in causes.most_common(5))


async def load(args: argparse.Namespace) -> bool:
    rng, client = random.Random(args.seed), Client(args.host, args.port, os.environ.get("OPENAI_API_KEY"))
    requests = make_requests(args.num_prompts, args.longest, not args.disable_stream, rng)
    replies = [Reply(request) for request in (with_vanishing(requests, rng) if args.vanish else requests)]
    await client.warm_up()
    start = time.monotonic()
    await client.send_all(replies, args.request_rate, rng)
    print(summary(replies, time.monotonic() - start), failures(replies), sep="\n")
    return not any(reply.failed for reply in replies)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--num-prompts", type=int, default=1000)
    parser.add_argument("--request-rate", type=float, default=math.inf, help="a second; by default all at once")
    parser.add_argument("--disable-stream", action="store_true")
    parser.add_argument("--vanish", action="store_true", help="a fifth of the clients leave at random moments")
    parser.add_argument("--longest", type=int, default=1024, help="tokens in a prompt or reply; all scale with it")
    parser.add_argument("--seed", type=int, default=0)
    try:
        return 0 if asyncio.run(load(parser.parse_args())) else 1
    except (BadReply, OSError, EOFError) as problem:
        print(f"FAILED {problem}")
        return 1


if __name__ == "__main__":
    sys.exit(main())
