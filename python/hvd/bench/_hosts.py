"""The lines that name a job's hosts."""

import itertools
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

_MOST_LINES = 16  # of a host each. More would push the first rows off a screen


def lines(ranks_by_host: Mapping[str, Sequence[int]]) -> list[str]:
    if len(ranks_by_host) <= _MOST_LINES:
        return [
            f"Host {host}: rank{'s' * (len(ranks) > 1)} {_ranges(map(str, ranks))}"
            for host, ranks in ranks_by_host.items()
        ]
    by_count = defaultdict(list)
    for host, ranks in ranks_by_host.items():
        by_count[len(ranks)].append(host)
    return [
        line
        for count, hosts in by_count.items()
        for line in textwrap.wrap(
            f"Hosts with {count} rank{'s' * (count > 1)}: {folded(hosts)}",
            98,
            subsequent_indent="  ",
            break_long_words=False,
            break_on_hyphens=False,
        )
    ]


def folded(names: Iterable[str]) -> str:
    """Names that differ in their last number become one, such as `node[001-127, 130].lan`."""
    numbers: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in names:
        match = re.fullmatch(r"(.*?)([0-9]+)([^0-9]*)", name)
        start, number, end = match.groups() if match else (name, "", "")
        numbers[start, end].append(number)
    parts = []
    for (start, end), own in numbers.items():
        if len(own) == 1 or "" in own:
            parts += [start + number + end for number in own]
        else:
            parts.append(f"{start}[{_ranges(sorted(own, key=lambda n: (len(n), n)))}]{end}")
    return ", ".join(parts)


def _ranges(numbers: Iterable[str]) -> str:
    runs = itertools.groupby(enumerate(numbers), lambda pair: int(pair[1]) - pair[0])
    ends = ([number for _, number in run] for _, run in runs)
    return ", ".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in ends)
