"""The server's settings and limits. Each field is a flag of `turbo serve`."""

import dataclasses
from typing import Any

from turbo import _fields as check
from turbo._fields import INT_MAX, Checked, option
from turbo.vl.limits import host_name

# Far above real use, so they have no flags.
MAX_REPLICAS = 1024
MAX_N = 128
MAX_PROMPTS = 1024
MAX_STOPS = 64
MAX_STOP_LENGTH = 1000
MAX_TOP_LOGPROBS = 20
MAX_JSON_DEPTH = 128
MAX_JSON_VALUES = 2**21
MAX_JSON_NODES = 2**18  # objects, arrays and keys: each takes ten times a number's time to parse, under the GIL
MAX_ENCODED_TEXTS = 2**16
MAX_ENCODED_TOKENS = 2**20  # where no context bounds them: a tokenizer needs hundreds of bytes for each
MAX_LOGITS_BYTES = 4 << 30
MAX_HEADER_BYTES = 64 << 10
MAX_HELD_TOKENS = 2**20  # of one request's answer, waiting to be sent; each logprob counts as one more

LARGE_BODY_BYTES = 64 << 10  # from here on, reading one takes long enough to hold up others

KEEP_ALIVE_SECONDS = 5
IDLE_CONNECTION_SECONDS = 75  # longer than clients' pools keep one, so that none sends into a closing connection
DEAD_CLIENT_SECONDS = 600

_COUNT = check.integer(1, INT_MAX)
_SECONDS = check.number(0, 1e6, "(]")


def _hosts(value: Any) -> list[str]:
    try:
        return [host_name(host) for word in check.words(value) for host in word.split(",")]
    except ValueError:
        raise ValueError("a list of host names or addresses, with no scheme, port or wildcard") from None


@dataclasses.dataclass(kw_only=True, slots=True)
class ServerConfig(Checked):
    model_name: str | None = option(None, check.text, "the model's id in requests; by default MODEL")
    generation_config: str = option(
        "auto", check.path, "where sampling defaults come from: auto (the model), lmdeploy (nowhere) or a folder"
    )
    max_new_tokens: int | None = option(None, _COUNT, "the longest reply; a request for more gets this many")
    chat_template_kwargs: dict[str, Any] | None = option(
        None, check.json_object, "template arguments for requests that leave them out"
    )
    max_concurrent_requests: int | None = option(None, _COUNT, "the most that reach the engine at once; others wait")

    max_queued_requests: int = option(4096, _COUNT, "the most requests that wait, each reply of `n` counting as one")
    max_queued_bytes: int | str = option(2**30, check.byte_count, "the most that open requests' bodies may add up to")
    max_queued_image_bytes: int | str = option(
        4 << 30, check.byte_count, "the most that open requests' images may add up to, as files and as tiles"
    )
    allowed_media_domains: list[str] | None = option(
        None, _hosts, "the only hosts to fetch images from; by default, all that have public addresses"
    )
    max_body_bytes: int | str = option(32 << 20, check.byte_count, "the largest body of a request")
    max_connections: int = option(8192, _COUNT, "the most open connections")
    request_timeout: float = option(60.0, _SECONDS, "seconds in which a client must send its request")
    shutdown_timeout: float = option(30.0, check.number(0, 1e6), "seconds for open requests to finish after SIGTERM")

    allow_terminate_by_client: bool = option(False, check.flag, "let GET /terminate stop the server")
    enable_abort_handling: bool = option(False, check.flag, "let POST /abort_request end requests")
    disable_metrics: bool = option(False, check.flag, "leave out /metrics")
    disable_fastapi_docs: bool = option(False, check.flag, "leave out /docs, /redoc and /openapi.json")
