"""JSON and server-sent events, as bytes."""

import json
import re
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

DONE = b"data: [DONE]\n\n"
KEEP_ALIVE = b": keep-alive\n\n"

_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
# Clients that read by lines split at the first three, and UTF-8 cannot hold a lone surrogate.
_ESCAPED = re.compile("[\x85\u2028\u2029\ud800-\udfff]")


def encode(value: Any) -> bytes:
    """Always one line."""
    text = _ENCODER.encode(value)
    return (text if text.isascii() else _ESCAPED.sub(lambda found: f"\\u{ord(found[0]):04x}", text)).encode()


def event(data: Any, name: str | None = None) -> bytes:
    line = b"data: " + encode(data) + b"\n\n"
    return line if name is None else f"event: {name}\n".encode() + line


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, media_type="application/json")
