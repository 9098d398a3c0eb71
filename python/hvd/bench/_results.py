"""What a sweep finds. The fields' names are keys in its JSON."""

import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Spread:
    """Of single iterations, each counted at the rank on which it took longest."""

    median_us: float
    p99_us: float
    slowest_rank: int  # the one with the highest mean
    slowest_host: str
    slowest_us: float  # that mean


@dataclass(frozen=True)
class Timing:
    time_us: float
    algbw: float  # GB/s: size / time
    busbw: float  # GB/s: what that makes on each rank's link, and so comparable with its line rate
    wrong: int | None  # elements over all ranks; None if they were not checked
    cpu_time_us: float | None = None  # without the last wait for the GPU
    spread: Spread | None = None


@dataclass(frozen=True)
class Row:
    collective: str
    algorithm: str
    gpu: str | None  # as HVD_GPU; None on the CPU
    size: int
    count: int
    dtype: str
    op: str | None
    root: int | None
    out_of_place: Timing | None
    in_place: Timing | None
    mpi: Timing | None
    cycle: int = 0
    timestamp: str | None = None
    old_time_us: float | None = None  # the saved result's counterpart of `best`
    time_over_old: float | None = None

    @property
    def best(self) -> Timing:
        timing = self.in_place or self.out_of_place
        assert timing is not None
        return timing

    @property
    def form(self) -> str:
        """That of `best`."""
        return "in-place" if self.in_place else "out-of-place"

    @property
    def method(self) -> str:
        return method(self.algorithm, self.gpu)


def title(setup: dict[str, Any]) -> str:
    text = "hvd {version}, {ranks} ranks on {hosts} host(s), {mpi}, {vector_path}".format(**setup)
    return text if setup["device"] == "cpu" else f"{text}, {setup['device']}"


def median(timings: list[Timing]) -> Timing:
    return sorted(timings, key=lambda timing: timing.time_us)[(len(timings) - 1) // 2]


def method(algorithm: str, gpu: str | None) -> str:
    return f"{algorithm}, gpu {gpu}" if gpu else algorithm


def count_wrong(rows: Iterable[Row]) -> int:
    return sum(timing.wrong or 0 for timing in _own_timings(rows))


def average_busbw(rows: Iterable[Row]) -> float:
    """Over both forms of every size, which is how nccl-tests averages."""
    timings = _own_timings(row for row in rows if row.collective != "barrier")
    return statistics.fmean([timing.busbw for timing in timings] or [0])


def mean_over_old(rows: Iterable[Row]) -> float | None:
    """The geometric mean of the times, as multiples of the saved ones."""
    ratios = [row.time_over_old for row in rows if row.time_over_old]
    return statistics.geometric_mean(ratios) if ratios else None


def size_text(size: float) -> str:
    """Such as `2 MiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def _own_timings(rows: Iterable[Row]) -> Iterator[Timing]:
    return (timing for row in rows for timing in (row.out_of_place, row.in_place) if timing)
