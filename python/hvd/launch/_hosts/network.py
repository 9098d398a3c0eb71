"""This host's names."""

import socket
from functools import cache

import psutil


@cache
def is_local(name: str) -> bool:
    """Whether `name` is this host."""
    own = socket.gethostname()
    if name in ("localhost", own, own.partition(".")[0]):
        return True
    entries = [entry for entries in psutil.net_if_addrs().values() for entry in entries]
    # Debian gives a host's own names the second address, which no interface has.
    return _resolve(name) in (*(entry.address for entry in entries), "127.0.1.1")


def _resolve(name: str) -> str | None:
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return None  # ssh may still know it, from its own configuration
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
