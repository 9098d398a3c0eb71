"""Measuring the links, and then the suspects again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hvd.bench._links.measuring import Reading
from hvd.bench._links.schedule import Link, Step, steps_for
from hvd.bench._links.verdict import Verdict, healthy_median, judge, suspects

# With fewer, a burst of other traffic could name a link. Each delays a true finding.
RECHECKS = 3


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
    # It stays that of the first pass: a link that is measured alone may beat all the others.
    median = healthy_median(readings, threshold)
    verdict = judge(readings, median, threshold)
    doubted = at_first = suspects(verdict, readings)
    if doubted:
        say(f"# Measuring {len(doubted)} of the {len(readings)} links again")
    for _ in range(RECHECKS):
        if not doubted:
            break
        for link, new in measure(steps_for(doubted)).items():
            old = readings[link]
            readings[link] = Reading(
                max(old.bandwidth, new.bandwidth), min(old.latency, new.latency)
            )
        verdict = judge(readings, median, threshold)
        doubted = suspects(verdict, readings)
    return Survey(names, threshold, readings, verdict, sorted(at_first - doubted))
