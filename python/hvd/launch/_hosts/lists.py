"""Lists of hosts: from -H, from a host file, or from LSF."""

import ipaddress
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from hvd.launch import _text_files
from hvd.launch._hosts import network
from hvd.launch._messages import excerpt

# Launchers put names on ssh's command line, so none may look like an option or like shell syntax.
_NAME = re.compile(r"\w[\w.-]{0,254}", re.ASCII)
_ENTRY = re.compile(
    r"(?P<name>\[[^ ]*\]|[^ :]+)"
    r"(?:(?: ?: ?| slots ?= ?)(?P<slots>[^ ]*))?(?: max[-_]slots ?= ?\d+)?",
    re.IGNORECASE,
)


class Host(NamedTuple):
    name: str
    slots: int

    @property
    def is_local(self) -> bool:
        return network.is_local(self.name)


def choose(size: int | None, listed: str | None, path: str | None) -> tuple[int, list[Host]]:
    """The number of ranks and the hosts of a job. Only under LSF may `size` be left out."""
    allocation = os.environ.get("LSB_DJOB_HOSTFILE")
    if listed is not None and path is not None:
        raise ValueError("both a list of hosts and a host file were given. Keep one.")
    if size is not None or not allocation:
        checked_size(size)
    if listed is not None:
        hosts = parse_list(listed)
    elif path is not None:
        hosts = read_file(path)
    elif allocation:
        hosts = _lsf_hosts(allocation, size)
    else:
        hosts = [Host("localhost", size or 1)]
    slots = sum(host.slots for host in hosts)
    if size is not None and size > slots:
        raise ValueError(
            f"{size} ranks were asked for, but the hosts have {slots} slots. "
            "Add hosts or slots, or ask for fewer ranks."
        )
    return size or slots, hosts


def checked_size(size: int | None) -> int:
    if size is None:
        raise ValueError("the number of ranks is missing. Give it with -np.")
    if size < 1:
        raise ValueError(f"the number of ranks is {size}. Ask for 1 or more.")
    return size


def parse_list(text: str) -> list[Host]:
    """The hosts in `a:4,b:4`."""
    try:
        return _merged(
            _parse(entry, default_slots="") for entry in text.split(",") if entry.strip()
        )
    except ValueError as error:
        raise ValueError(f"the list of hosts {excerpt(text)}: {error}") from None


def read_file(path: str) -> list[Host]:
    """The hosts in a file with `name slots=4`, `name:4` or, for one slot, `name` on each line."""
    if not (hosts := _merged(_parse_lines(_text_files.read(path), path, default_slots=1))):
        raise ValueError(f"{path} lists no host with a slot. Write 'name slots=4' on each line.")
    return hosts


def parse_discovered(data: bytes, source: str, default_slots: int) -> list[Host]:
    """The hosts in a discovery script's output. One that is listed again counts once."""
    return _merged(map(Host._make, dict(_parse_lines(data, source, default_slots)).items()))


def place(hosts: Sequence[Host], size: int) -> list[Host]:
    """The hosts that `size` ranks fill, each with the number of ranks that it gets."""
    filled = []
    for host in hosts:
        if size > 0:
            filled.append(Host(host.name, min(host.slots, size)))
            size -= host.slots
    return filled


def _lsf_hosts(path: str, size: int | None) -> list[Host]:
    hosts = read_file(path)
    if "CSM_ALLOCATION_ID" not in os.environ:
        return hosts
    # On IBM's CSM clusters the first slot is the launch node's. The others count cores, though
    # jobs there have a rank for each GPU, so the ranks are spread evenly.
    (first, slots), *others = hosts
    nodes = _merged([Host(first, slots - 1), *others]) or hosts
    each = math.ceil(checked_size(size) / len(nodes))
    return [Host(name, min(slots, each)) for name, slots in nodes]


def _parse_lines(data: bytes, source: str, default_slots: int) -> Iterator[Host]:
    text = _text_files.decode(data)
    for number, line in enumerate(text.split("\n"), start=1):
        if entry := line.partition("#")[0].strip():
            try:
                yield _parse(entry, str(default_slots))
            except ValueError as error:
                advice = _text_files.encoding_advice(text, entry)
                raise ValueError(f"{source}, line {number}: {error}{advice}") from None


def _parse(entry: str, default_slots: str) -> Host:
    entry = " ".join(entry.split())
    match = _ENTRY.fullmatch(entry)
    if not match or (entry.count(":") > 2 and not entry.startswith("[")):
        raise ValueError(
            f"{excerpt(entry)} is not a host. Write 'name slots=4', 'name:4' or '[fd00::1]:4'."
        )
    name, slots = match["name"], default_slots if match["slots"] is None else match["slots"]
    written = name
    if name.startswith("["):
        name = _ipv6_address(name)
    elif not _NAME.fullmatch(name):
        raise ValueError(
            f"{excerpt(name)} is not a host name. Use letters, digits, '.', '_' and, "
            "after the first character, '-'."
        )
    if not re.fullmatch(r"[0-9]{1,9}", slots):
        found = f"has {excerpt(slots)} for its" if slots else "has no"
        raise ValueError(
            f"{name} {found} number of slots. Write a whole number, as in '{written}:4'."
        )
    return Host(name, int(slots))


def _ipv6_address(bracketed: str) -> str:
    try:
        if "%" not in bracketed:  # ranks cannot tell each other a link-local address
            return str(ipaddress.IPv6Address(bracketed[1:].removesuffix("]")))
    except ValueError:
        pass
    raise ValueError(f"{excerpt(bracketed)} is not a host name. Write IPv6 as in '[fd00::1]'.")


def _merged(hosts: Iterable[Host]) -> list[Host]:
    """Each host once, in order of appearance. Schedulers list a host once for each slot."""
    slots: Counter[str] = Counter()
    for host in hosts:
        slots[host.name] += host.slots
    return [Host(name, count) for name, count in slots.items() if count]
