"""Says that the server is ready: to its user, and to LMDeploy's proxy."""

import asyncio
import http.client
import json
import logging
import socket
import sys
import urllib.request

logger = logging.getLogger(__name__)


async def announce(name: str, listener: socket.socket, *, secure: bool, proxy: str | None) -> None:
    host, port = listener.getsockname()[:2]
    url = f"{'https' if secure else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    print(f"turbo: serving {name} at {url}", file=sys.stderr, flush=True)
    if proxy:
        await asyncio.to_thread(_register, name, url, proxy)


def _register(name: str, url: str, proxy: str) -> None:
    node = {"url": url, "status": {"models": [name], "role": 1}}  # 1 does both prefill and decode
    try:
        request = urllib.request.Request(
            proxy.rstrip("/") + "/nodes/add", json.dumps(node).encode(), {"content-type": "application/json"}
        )
        urllib.request.urlopen(request, timeout=10).close()
    except (OSError, ValueError, http.client.HTTPException) as cause:
        logger.error("cannot register with the proxy at %s: %s", proxy, cause)
