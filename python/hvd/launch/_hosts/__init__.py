"""Which hosts there are, and how to reach them."""

from hvd.launch._hosts.lists import Host, checked_size, choose, parse_discovered, place
from hvd.launch._hosts.network import addresses, addresses_for, private_bridges
from hvd.launch._hosts.text_file import excerpt, lines_in, read_lines

__all__ = [
    "Host",
    "addresses",
    "addresses_for",
    "checked_size",
    "choose",
    "excerpt",
    "lines_in",
    "parse_discovered",
    "place",
    "private_bridges",
    "read_lines",
]
