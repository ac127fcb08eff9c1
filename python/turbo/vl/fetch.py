"""Downloads. They share one thread with an event loop of its own, so a slow host holds up nothing."""

import asyncio
import base64
import concurrent.futures
import functools
import os
import socket
import threading
import urllib.request
import zlib
from collections.abc import Callable, Coroutine
from contextlib import aclosing
from typing import Any
from urllib.parse import SplitResult, unquote_to_bytes, urljoin, urlsplit

import httpx

from turbo._fields import byte_count
from turbo.config import EngineConfig
from turbo.vl.limits import Guard, Refusal, check_bytes, host_name

_PORTS = {"http": 80, "https": 443}
_HEADERS = {
    "user-agent": "Mozilla/5.0 (compatible; turbo)",
    "accept": "image/jpeg, image/png, image/webp, image/*;q=0.8, */*;q=0.5",
    "accept-encoding": "identity",
}
_NEXT_ADDRESS_SECONDS = 2  # a host's IPv6 address is often out of reach
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS  # whichever its header says

_tls = functools.cache(httpx.create_ssl_context)


def in_background(work: Coroutine[Any, Any, None]) -> concurrent.futures.Future[None]:
    """Cancelling the future cancels the work."""
    return asyncio.run_coroutine_threadsafe(work, _loop(os.getpid()))


@functools.cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    """A forked child has none of its parent's threads, so each process starts one."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(64, "turbo lookups"))
    threading.Thread(target=loop.run_forever, name="turbo downloads", daemon=True).start()
    return loop


async def fetch(url: str, limits: EngineConfig, guard: Guard | None, hold: Callable[[int], None]) -> bytes:
    """`hold` hears of the bytes as they come, and may refuse them."""
    try:
        return await asyncio.wait_for(_follow(url, limits, guard, hold), limits.image_timeout)
    except asyncio.TimeoutError:
        raise Refusal(f"did not arrive within the limit of {limits.image_timeout:g} s (--image-timeout)") from None
    # An ImportError names the package that a SOCKS proxy needs.
    except (httpx.HTTPError, httpx.InvalidURL, ImportError, OSError, ValueError, zlib.error) as cause:
        raise Refusal(f"cannot be fetched: {str(cause) or type(cause).__name__}") from None


async def resolve(host: str, port: int) -> list[str]:
    """Reads every spelling of an address, as connecting would."""
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


async def _follow(url: str, limits: EngineConfig, guard: Guard | None, hold: Callable[[int], None]) -> bytes:
    for _ in range(limits.max_image_redirects + 1):
        parts = urlsplit(url)
        if parts.scheme not in _PORTS or not parts.hostname:
            raise Refusal("does not lead to an http or https URL with a host")
        # A proxy would look the host up again, so a server uses none.
        proxy = None if guard else _proxy(parts)
        async with (
            httpx.AsyncHTTPTransport(verify=_tls(), proxy=proxy) as transport,
            aclosing(await _get(transport, parts, guard)) as response,
        ):
            if not response.has_redirect_location:
                return await _body(response, byte_count(limits.max_image_bytes), hold)
            url = urljoin(url, response.headers["location"])
    raise Refusal(f"is behind more than the limit of {limits.max_image_redirects} redirects (--max-image-redirects)")


def _proxy(url: SplitResult) -> str | None:
    proxies = {} if urllib.request.proxy_bypass(url.netloc) else urllib.request.getproxies()
    proxy = proxies.get(url.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


async def _get(transport: httpx.AsyncHTTPTransport, url: SplitResult, guard: Guard | None) -> httpx.Response:
    """Connects to the very address that was checked, since a second lookup may give another."""
    host = host_name(url.hostname or "")
    addresses = [host]
    if guard and not guard.trusts(host):
        addresses = await resolve(host, url.port or _PORTS[url.scheme])
        guard.check_addresses(host, addresses)

    headers = {**_HEADERS, "host": _authority(host, url.port)}
    if url.username:
        credentials = unquote_to_bytes(f"{url.username}:{url.password or ''}")
        headers["authorization"] = f"Basic {base64.b64encode(credentials).decode()}"

    async def send(address: str, patience: float | None) -> httpx.Response:
        target = url._replace(netloc=_authority(address, url.port), fragment="").geturl()
        extensions = {"sni_hostname": host, "timeout": {"connect": patience}}
        return await transport.handle_async_request(
            httpx.Request("GET", target, headers=headers, extensions=extensions)
        )

    for address in addresses[:-1]:
        try:
            return await send(address, _NEXT_ADDRESS_SECONDS)
        except (httpx.ConnectError, httpx.ConnectTimeout):
            continue
    return await send(addresses[-1], None)


def _authority(host: str, port: int | None) -> str:
    return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")


async def _body(response: httpx.Response, most_bytes: int, hold: Callable[[int], None]) -> bytes:
    if not response.is_success:
        raise Refusal(f"cannot be fetched: its host answered with the status {response.status_code}")
    check_bytes(int(response.headers.get("content-length", 0)), most_bytes)
    # An object store sends a file as it was uploaded, whatever was asked for. httpx would unpack it with no limit.
    packed = response.headers.get("content-encoding", "").lower() in ("gzip", "x-gzip", "deflate")
    unpacker, chunks, size = zlib.decompressobj(_GZIP_OR_ZLIB), [], 0
    async for received in response.aiter_raw():
        chunk = unpacker.decompress(received, most_bytes + 1 - size) if packed else received
        size += len(chunk)
        check_bytes(max(size, response.num_bytes_downloaded), most_bytes)
        hold(len(chunk))
        chunks.append(chunk)
    return b"".join(chunks)
