"""This host's names and addresses."""

import contextlib
import socket
from collections.abc import Sequence
from functools import cache

import psutil


def addresses() -> dict[str, str]:
    """The first IPv4 address of each interface that has one."""
    found: dict[str, str] = {}
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family == socket.AF_INET:
                found.setdefault(name, entry.address)
    return found


@cache
def is_local(name: str) -> bool:
    """Whether `name` is this host."""
    own = socket.gethostname()
    if name in ("localhost", own, own.partition(".")[0]):
        return True
    # Debian gives a host's own names the second address, which no interface has.
    return _resolve(name) in (*addresses().values(), "127.0.1.1")


def addresses_for(peer: str, interfaces: Sequence[str]) -> list[str]:
    """The addresses at which the host `peer` may reach this one, the likeliest first."""
    own = addresses()
    found = [own[name] for name in interfaces if name in own]
    if target := _resolve(peer):
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as route:
            route.connect((target, 1))  # sends nothing; it only picks the outgoing interface
            found.append(route.getsockname()[0])
    found += [address for name, address in own.items() if name != "lo"]
    return list(dict.fromkeys(found))


def _resolve(name: str) -> str | None:
    try:
        return socket.gethostbyname(name)
    except (OSError, UnicodeError):
        return None  # ssh may still know it, from its own configuration
