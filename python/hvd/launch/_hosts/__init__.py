"""Which hosts there are, and how to reach them."""

from hvd.launch._hosts.lists import Host, checked_size, choose, parse_discovered, place

__all__ = [
    "Host",
    "checked_size",
    "choose",
    "parse_discovered",
    "place",
]
