"""The time that distribution adds to a step, with an interval. Also runs on Python 3.9.

It is a small difference of two noisy steps, so they alternate in one process, and each pair gives
one difference.
"""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

WARM_UP = 3
FEWEST_PAIRS = 15  # with fewer, the interval spans nearly all the differences
SECONDS = 8  # for a model; the interval narrows with the square root of this


class Ranks(NamedTuple):
    rank: int
    size: int
    total: Callable[[Any], Any]  # of a NumPy array, over the ranks

    def slowest(self, work: Callable[[], object]) -> float:
        """Milliseconds of the slowest rank, so that a plain step too pays for stragglers."""
        times = np.zeros(self.size, np.float32)
        self.total(times)  # all start together
        start = time.perf_counter()
        work()
        times[self.rank] = (time.perf_counter() - start) * 1e3
        return float(np.asarray(self.total(times)).max())


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """The order statistics that hold the median with 95% confidence, whatever the distribution."""
    ordered, count = sorted(values), len(values)
    outside = max(0, math.floor((count - 1.96 * math.sqrt(count) - 1) / 2))
    return ordered[outside], ordered[-1 - outside]


def time_steps(
    ranks: Ranks,
    distributed: Callable[[], object],
    plain: Callable[[], object],
    seconds: float = SECONDS,
) -> dict[str, float]:
    """In milliseconds: the distributed step, and what it adds to the plain one."""

    def pair() -> tuple[float, float]:
        return ranks.slowest(distributed), ranks.slowest(plain)

    warm_up = [pair() for _ in range(WARM_UP)]
    pairs = [pair() for _ in range(max(FEWEST_PAIRS, int(seconds * 1e3 / sum(warm_up[-1]))))]
    differences = [together - apart for together, apart in pairs]
    low, high = median_interval(differences)
    return {
        "step": statistics.median(together for together, _ in pairs),
        "added": statistics.median(differences),
        "added, low": low,
        "added, high": high,
    }
