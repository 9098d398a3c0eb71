"""Which hosts there are, and how to reach them."""

from hvd.launch._hosts.lists import Host, checked_size, choose, parse_discovered, place
from hvd.launch._hosts.network import addresses, addresses_for

__all__ = [
    "Host",
    "addresses",
    "addresses_for",
    "checked_size",
    "choose",
    "parse_discovered",
    "place",
]
