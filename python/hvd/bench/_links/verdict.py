"""From readings to findings.

A link is as fast as the slowest of its sender, its receiver and the path between them. So one good
link clears a host in that direction, and a host's fault shows on all its links. Bandwidth and
latency are judged alike, as *speeds*: the latter by its inverse.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from hvd.bench._links.measuring import Reading
from hvd.bench._links.schedule import Link

Measure = Literal["bandwidth", "latency"]
Speeds = Mapping[Link, float]

FEWEST_HOSTS = 3  # of two, neither can be told from the other

# A high latency exceeds the median by both. Less comes of a few more switches, or of a busy core.
_LATENCY_FACTOR, _LATENCY_EXCESS_US = 3, 200
# The least part of the links that can set the standard: those between two good hosts of four.
_HEALTHY_ONE_IN = 6


class Side(NamedTuple):
    host: int
    end: int  # its place in a link: 0 for sending, 1 for receiving


@dataclass(frozen=True)
class Findings:
    """Of one measure, with values in its unit."""

    sides: dict[Side, float]
    links: dict[Link, float]  # those that no slow side explains
    groups: list[list[int]]  # of hosts, if all of `links` lie between them, as between racks


@dataclass(frozen=True)
class Verdict:
    median: Reading
    findings: dict[Measure, Findings]

    @property
    def slow_hosts(self) -> list[int]:
        return sorted({side.host for found in self.findings.values() for side in found.sides})

    @property
    def slow_links(self) -> list[Link]:
        return sorted({link for found in self.findings.values() for link in found.links})


def healthy_median(readings: Mapping[Link, Reading], threshold: float) -> Reading:
    """The median without the slow links, which are most for a slow host of 3, or for two racks."""

    def median(speeds: Iterable[float], least: float) -> float:
        ranked = sorted(speeds, reverse=True)
        good = ranked[math.ceil(len(ranked) / _HEALTHY_ONE_IN) - 1]
        return statistics.median(speed for speed in ranked if speed >= good * least)

    return Reading(
        median((reading.bandwidth for reading in readings.values()), threshold),
        1 / median((1 / reading.latency for reading in readings.values()), 1 / _LATENCY_FACTOR),
    )


def latency_limit(median: Reading) -> float:
    return max(median.latency * _LATENCY_FACTOR, median.latency + _LATENCY_EXCESS_US)


def judge(readings: Mapping[Link, Reading], median: Reading, threshold: float) -> Verdict:
    """A bandwidth is slow under `threshold` times the median. O(links * log(links))."""
    if len({host for link in readings for host in link}) < FEWEST_HOSTS:
        return Verdict(median, {})
    bandwidths = {link: reading.bandwidth for link, reading in readings.items()}
    narrow = _find(bandwidths, median.bandwidth, threshold)

    # Both directions time the same round trip.
    quickness = {
        link: 1 / min(reading.latency, readings[link[::-1]].latency)
        for link, reading in readings.items()
    }
    late = _find(quickness, 1 / median.latency, median.latency / latency_limit(median))
    explained = {side.host for side in narrow.sides}
    late_links = {link: 1 / s for link, s in late.links.items() if explained.isdisjoint(link)}
    late_sides = {side: 1 / speed for side, speed in late.sides.items()}
    late = Findings(late_sides, late_links, late.groups if late_links else [])
    return Verdict(median, {"bandwidth": narrow, "latency": late})


def suspects(verdict: Verdict, measured: Iterable[Link]) -> set[Link]:
    """The links on which the findings rest."""
    sides = {side for found in verdict.findings.values() for side in found.sides}
    return {link for link in measured if sides.intersection(_sides(link))} | {*verdict.slow_links}


def _sides(link: Link) -> tuple[Side, Side]:
    return Side(link[0], 0), Side(link[1], 1)


def _find(speeds: Speeds, median: float, threshold: float) -> Findings:
    sides = _slow_sides(speeds, median, threshold)
    links = {
        link: speed
        for link, speed in speeds.items()
        if speed < threshold * min(sides.get(side, median) for side in _sides(link))
    }
    slow_hosts = {side.host for side in sides}
    among_others = [link for link in speeds if slow_hosts.isdisjoint(link)]
    return Findings(sides, links, _groups(among_others, links))


def _slow_sides(speeds: Speeds, median: float, threshold: float) -> dict[Side, float]:
    by_side: dict[Side, dict[Side, float]] = defaultdict(dict)
    for link, speed in speeds.items():
        sending, receiving = _sides(link)
        by_side[sending][receiving] = by_side[receiving][sending] = speed
    # A host at the threshold has links on both sides of it, so it takes more to clear one.
    good = median * math.sqrt(threshold)
    doubted = {side for side, peers in by_side.items() if max(peers.values()) < good}
    slow = {}
    for side in sorted(doubted):
        own = [speed for peer, speed in by_side[side].items() if peer not in doubted]
        if own and len(by_side[side]) > 1:
            level = statistics.median_high(own)
            if any(threshold * level <= speed < threshold * median for speed in own):
                slow[side] = level
    return slow


def _groups(measured: list[Link], slow: Speeds) -> list[list[int]]:
    """The sets of hosts that good links join, if those account for all the slow ones."""
    neighbours: dict[int, set[int]] = {host: set() for link in measured for host in link}
    for sender, receiver in measured:
        if (sender, receiver) not in slow and (receiver, sender) not in slow:
            neighbours[sender].add(receiver)
    group_of: dict[int, int] = {}
    groups: dict[int, list[int]] = {}
    for first in sorted(neighbours):
        if first not in group_of:
            group_of[first], groups[first] = first, [first]
            for host in groups[first]:  # it grows meanwhile
                for new in [peer for peer in neighbours[host] if peer not in group_of]:
                    group_of[new] = first
                    groups[first].append(new)
    between = all(a in group_of and b in group_of and group_of[a] != group_of[b] for a, b in slow)
    if slow and between and all(len(group) > 1 for group in groups.values()):
        return [sorted(group) for group in groups.values()]
    return []
