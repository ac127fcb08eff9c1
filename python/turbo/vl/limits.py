"""What a server allows its clients' images, and how an image is refused."""

import ipaddress
import threading
from collections.abc import Collection, Sequence

_FLAG = "--allowed-media-domains"
_GLOBAL_UNICAST = ipaddress.IPv6Network("2000::/3")
_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")


class Refusal(Exception):
    """What is wrong with an image, as the rest of a sentence that begins with its name."""


def check_bytes(count: int, limit: int) -> None:
    if count > limit:
        raise Refusal(f"is over the limit of {limit} bytes (--max-image-bytes)")


def is_public(address: str) -> bool:
    """An IPv6 address that stands for an IPv4 one is judged as that."""
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(ip.packed[12:]) if ip in _NAT64 else None
        if inner := ip.ipv4_mapped or ip.sixtofour or translated:
            return is_public(str(inner))
        return ip in _GLOBAL_UNICAST and ip.is_global
    return ip.is_global and not ip.is_multicast


def host_name(host: str) -> str:
    """The one spelling in which hosts are compared. Raises ValueError for what is no host."""
    try:
        return str(ipaddress.ip_address(host.removeprefix("[").removesuffix("]")))
    except ValueError:
        name = host.removesuffix(".").encode("idna").decode().lower()
    if not name or not all(letter.isalnum() or letter in "-._" for letter in name):
        raise ValueError(f"{host!r} is not a host's name")
    return name


class Guard:
    """Stands between a server's clients and its machine. Any thread may call it."""

    def __init__(self, domains: Collection[str] | None, max_bytes: int) -> None:
        self.held_bytes = 0
        self._domains = None if domains is None else {host_name(domain) for domain in domains}
        self._max_bytes = max_bytes
        self._lock = threading.Lock()

    def trusts(self, host: str) -> bool:
        """Whether the host may have any address. Refuses one that the list leaves out."""
        if self._domains is not None and host not in self._domains:
            raise Refusal(f"is on the host {host}, which {_FLAG} does not name")
        return self._domains is not None

    def check_addresses(self, host: str, addresses: Sequence[str]) -> None:
        if not all(map(is_public, addresses)):
            raise Refusal(f"is on {host}, a private, loopback or link-local address, which {_FLAG} must name")

    def hold(self, count: int) -> None:
        """A negative count gives bytes back."""
        with self._lock:
            if self.held_bytes + count > self._max_bytes:
                raise Refusal(
                    f"would bring the images of open requests over the limit of {self._max_bytes} bytes "
                    "(--max-queued-image-bytes)"
                )
            self.held_bytes += count
