"""Measuring the links, and then the suspects again."""

import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from hvd.bench._links.measuring import Reading
from hvd.bench._links.schedule import Link, Step, steps_for
from hvd.bench._links.verdict import Verdict, healthy_median, judge, suspects

# With fewer, a burst of other traffic could name a link. Each delays a true finding.
RECHECKS = 3
# Healthy links that are measured beside the suspects. With fewer, one upset could clear them all.
_CONTROLS = 5


@dataclass(frozen=True)
class Survey:
    names: Sequence[str]  # of the hosts
    threshold: float
    readings: dict[Link, Reading]  # the best of each link
    verdict: Verdict
    cleared: list[Link]  # suspected at first, and not in the end

    @property
    def is_sampled(self) -> bool:
        return len(self.readings) < len(self.names) * (len(self.names) - 1)


def survey(
    names: Sequence[str],
    steps: Sequence[Step],
    threshold: float,
    measure: Callable[[Sequence[Step]], dict[Link, Reading]],
    say: Callable[[str], None],
) -> Survey:
    """Noise only ever slows a link, so each keeps its best reading."""
    readings = measure(steps)
    # A link that is measured alone may beat all the others, so later passes cannot raise these.
    median = standard = healthy_median(readings, threshold)
    verdict = judge(readings, standard, threshold)
    doubted = at_first = suspects(verdict, readings)
    healthy = sorted(readings.keys() - at_first)
    if doubted:
        say(f"# Measuring {len(doubted)} of the {len(readings)} links again")
    for attempt in range(RECHECKS):
        if not doubted:
            break
        controls = random.Random(attempt).sample(healthy, min(len(healthy), _CONTROLS))
        again = measure(steps_for({*doubted, *controls}))
        for link in doubted:
            readings[link] = _better(readings[link], again[link])
        if controls:
            standard = _lowered(standard, [again[link] for link in controls])
        verdict = judge(readings, standard, threshold)
        doubted = suspects(verdict, readings)
    verdict = replace(verdict, median=median)
    return Survey(names, threshold, readings, verdict, sorted(at_first - doubted))


def _better(one: Reading, other: Reading) -> Reading:
    return Reading(max(one.bandwidth, other.bandwidth), min(one.latency, other.latency))


def _lowered(standard: Reading, controls: Sequence[Reading]) -> Reading:
    """If healthy links now do worse, the cluster has grown busy, and that is no suspect's fault."""
    bandwidth = statistics.median_high(control.bandwidth for control in controls)
    latency = statistics.median_low(control.latency for control in controls)
    return Reading(min(standard.bandwidth, bandwidth), max(standard.latency, latency))
