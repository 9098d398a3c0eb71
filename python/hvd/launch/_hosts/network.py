"""This host's names."""

import socket
from functools import cache

from hvd._bootstrap import network


@cache
def is_local(name: str) -> bool:
    """Whether `name` is this host."""
    own = socket.gethostname()
    if name in ("localhost", own, own.partition(".")[0]):
        return True
    # Debian gives a host's own names the second address, which no interface has.
    return _resolve(name) in (*network.addresses().values(), "127.0.1.1")


def _resolve(name: str) -> str | None:
    try:
        return socket.gethostbyname(name)
    except (OSError, UnicodeError):
        return None  # ssh may still know it, from its own configuration
