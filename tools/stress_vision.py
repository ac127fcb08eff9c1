"""Sends `turbo serve api_server` the largest pictures that it allows, all at once, beside a stream of text.

    python tools/random_checkpoint.py /tmp/internvl2-8b --model InternVL2-8B
    TURBO_ARCH=sm_80 python tools/stress_vision.py /tmp/internvl2-8b --free 23.5

The server has the flags of a deployment of InternVL2-8B on an RTX 4090, and fetches the pictures from this process, on
loopback. Flags that are not listed here go to it too. It exits 1 if a check fails.
"""

import argparse
import asyncio
import contextlib
import functools
import http.client
import http.server
import itertools
import json
import math
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from card_memory import hold_all_but, planned_bytes
from load_client import BadReply
from random_pictures import jpeg
from server_process import Server, api_server, print_end
from stress_server import OPEN, PAGES_IN_USE, settled_metrics
from verdicts import exit_status, report

import turbo

HOST, NAME, KEY = "127.0.0.1", "InternVL2-8B", "KEY"
DEPLOYMENT = ["--model-name", NAME, "--backend", "turbomind", "--log-level", "INFO"]
TEMPLATE = {
    "model_name": "internvl-internlm2",
    "meta_instruction": "你是一个看图助手。",
    "stop_words": ["<|im_start|>", "<|im_end|>"],
}


class Answer(NamedTuple):
    text: str
    finish_reason: str | None
    prompt_tokens: int
    arrivals: list[float]  # of its pieces, after the time when it was asked


def ask(server: Server, content: str | list[dict[str, Any]], **fields: Any) -> Answer:
    body = {"model": NAME, "messages": [{"role": "user", "content": content}], "ignore_eos": True, **fields}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    text, reason, tokens, arrivals = "", None, 0, [time.monotonic()]
    with contextlib.closing(http.client.HTTPConnection(HOST, server.client.port)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        response = connection.getresponse()
        if response.status != 200:
            raise BadReply(f"{response.status}: {response.read(300).decode(errors='replace')}")
        for event in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
            if "error" in event:
                raise BadReply(str(event["error"]))
            arrivals.append(time.monotonic())
            tokens = (event.get("usage") or {}).get("prompt_tokens", tokens)
            for choice in event["choices"]:
                text, reason = text + (choice["delta"].get("content") or ""), choice["finish_reason"] or reason
    return Answer(text, reason, tokens, arrivals)


@contextlib.contextmanager
def serving(files: Sequence[bytes]) -> Iterator[list[str]]:
    """Yields their URLs."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            file = files[int(Path(self.path).stem)]
            self.send_response(200)
            self.send_header("Content-Length", str(len(file)))
            self.end_headers()
            self.wfile.write(file)

        def log_message(self, *_: Any) -> None:
            pass

    class Host(http.server.ThreadingHTTPServer):
        request_queue_size = len(files)

    with Host((HOST, 0), Handler) as host:
        threading.Thread(target=host.serve_forever).start()
        try:
            yield [f"http://{HOST}:{host.server_port}/{index}.jpg" for index in range(len(files))]
        finally:
            host.shutdown()


def largest_pictures(count: int, pixels: int) -> list[bytes]:
    """At 4:3, which InternVL cuts into the most tiles."""
    unit = math.isqrt(pixels // 12)
    with ProcessPoolExecutor(min(count, len(os.sched_getaffinity(0)))) as pool:  # Pillow encodes under the GIL
        files = list(pool.map(functools.partial(jpeg, 4 * unit, 3 * unit), range(count)))
    print(f"{count} JPEGs of {4 * unit} x {3 * unit} pixels, and up to {max(map(len, files)) / 2**20:.1f} MiB")
    return files


def overload(server: Server, urls: Sequence[str], new_tokens: int, exact: bool) -> dict[str, bool]:
    def about(url: str) -> Answer:
        parts = [{"type": "text", "text": "图里有什么？"}, {"type": "image_url", "image_url": {"url": url}}]
        return ask(server, parts, temperature=0.8, top_p=0.8, max_tokens=new_tokens)

    def chat() -> Answer:
        return ask(server, "Why is the sky blue?", temperature=0, max_tokens=new_tokens)

    solo, start = chat(), time.monotonic()
    pool = ThreadPoolExecutor(len(urls))
    asked = [pool.submit(about, url) for url in urls]
    pool.shutdown(wait=False)  # if the server hangs, they end only once it has been killed
    beside = [chat()]
    while not all(future.done() for future in asked):
        beside.append(chat())
    answers, seconds = [future.result() for future in asked], time.monotonic() - start
    answered = sum(answer.finish_reason == "length" for answer in answers)
    complete = sum(answer.finish_reason == "length" for answer in beside)
    pause = max(later - earlier for answer in beside for earlier, later in itertools.pairwise(answer.arrivals))
    after = asyncio.run(settled_metrics(server))
    left, pages = after[OPEN], after[PAGES_IN_USE]
    sizes = f"{len(urls)} prompts of {answers[0].prompt_tokens} tokens"
    checks = {
        f"{answered} of {sizes} were answered in {seconds:.1f} s": answered == len(urls),
        f"{complete} of {len(beside)} text streams ended, with pauses of up to {pause:.2f} s": complete == len(beside),
        f"{left:.0f} requests and {pages:.0f} pages are still held": not (left or pages),
    }
    if exact:
        checks["each text stream had its solo answer"] = all(answer.text == solo.text for answer in beside)
    return checks


def stress(args: argparse.Namespace, engine_flags: Sequence[str]) -> bool:
    with contextlib.ExitStack() as stack:
        urls = stack.enter_context(serving(largest_pictures(args.clients, args.max_image_pixels)))
        template = Path(stack.enter_context(tempfile.TemporaryDirectory()), "chat_template.json")
        template.write_text(json.dumps(TEMPLATE))
        card = stack.enter_context(hold_all_but(round(args.free * 2**30))) if args.device == "cuda" else None
        planned = planned_bytes(args.model, engine_flags)
        flags = [*DEPLOYMENT, "--chat-template", str(template), "--allowed-media-domains", HOST, *engine_flags]
        print("turbo serve api_server", args.model, *flags, flush=True)
        server = stack.enter_context(api_server("turbo", args.model, flags, KEY))
        checks = overload(server, urls, args.new_tokens, exact=not card)
        status = server.terminate()
        checks[f"after SIGTERM the server exits with {status}"] = status == 0
        if card:
            sizes = f"{card.peak_bytes / 2**20:,.0f} MiB at its peak, and {planned / 2**20:,.0f} MiB were planned"
            checks[f"the driver counted {sizes}"] = card.peak_bytes <= planned
        if not (passed := report(checks)):
            print_end(server.log)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--free", type=float, default=23.5, help="GiB of the card that are left to the server")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--max-image-pixels", type=int, default=turbo.EngineConfig().max_image_pixels)
    parser.add_argument("--timeout", type=int, default=600, help="seconds for the whole run")
    args, others = parser.parse_known_args()
    flags = ["--device", args.device, "--max-image-pixels", str(args.max_image_pixels), *others]
    return exit_status(lambda: stress(args, flags), args.timeout)


if __name__ == "__main__":
    sys.exit(main())
