"""The page at `/`, for trying the model."""

import base64
import hashlib
import re
from importlib import resources

from fastapi import APIRouter
from starlette.responses import HTMLResponse, Response

router = APIRouter()

_PAGE = (resources.files("turbo.serve") / "page.html").read_text(encoding="utf-8")


def _hash_of(element: str) -> str:
    (source,) = re.findall(f"<{element}[^>]*>(.*?)</{element}>", _PAGE, re.DOTALL)
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


# Only the page's own script and style may run, it may call only this server, and no string can become markup.
_POLICY = {
    "default-src": "'none'",
    "script-src": _hash_of("script"),
    "style-src": _hash_of("style"),
    "img-src": "data:",
    "connect-src": "'self'",
    "base-uri": "'none'",
    "form-action": "'none'",
    "frame-ancestors": "'none'",
    "require-trusted-types-for": "'script'",
}
_HEADERS = {
    "content-security-policy": "; ".join(f"{name} {sources}" for name, sources in _POLICY.items()),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


@router.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
async def page() -> Response:
    return HTMLResponse(_PAGE, headers=_HEADERS)
