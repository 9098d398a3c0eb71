"""This host's addresses, and which of them another host can reach."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Sequence
from pathlib import Path

LOOPBACK = "127.0.0.1"


def machine() -> str:
    """Equal in all processes under one running kernel."""
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def stack() -> str:
    """Equal in all processes that share a loopback interface."""
    return f"{machine()} {os.stat('/proc/self/ns/net').st_ino}"


def addresses() -> dict[str, str]:
    """An address of each interface that has one: IPv4 if it can, and none that is link-local."""
    import psutil  # which would slow every `import hvd`

    found: dict[str, str] = {}
    for family in socket.AF_INET, socket.AF_INET6:
        for name, entries in psutil.net_if_addrs().items():
            for entry in entries:
                if entry.family == family and not entry.address.startswith("fe80:"):
                    found.setdefault(name, entry.address)
    return found


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def route_to(host: str) -> str | None:
    """The address from which this host would reach `host`."""
    with contextlib.suppress(OSError, UnicodeError):  # ssh may know a name that no resolver does
        for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as route:
                route.connect(target)  # sends nothing; it only picks the outgoing interface
                return str(route.getsockname()[0])
    return None


def route_to_other(host: str) -> str | None:
    """Likewise, but None if `host` is this one."""
    route = route_to(host)
    if route is None or is_loopback(route):
        return None
    return None if any(found[4][0] == route for found in socket.getaddrinfo(host, 1)) else route


def addresses_for(peer: str, interfaces: Sequence[str]) -> list[str]:
    """The addresses at which the host `peer` may reach this one, the likeliest first."""
    own = addresses()
    found = [*(own[name] for name in interfaces if name in own), route_to(peer)]
    found += [address for name, address in own.items() if name != "lo"]
    return list(dict.fromkeys(filter(None, found)))


def listen(address: str, port: int = 0) -> socket.socket:
    """A listening socket. With no `address`, it takes IPv4 and IPv6 on every interface."""
    both = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in address else socket.AF_INET
    return socket.create_server(
        (address, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
    )
