"""Timing one workload on all ranks."""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hvd import _collectives, _runtime
from hvd._common import ops
from hvd.bench import _arrays, _calls
from hvd.bench._calls import Call
from hvd.bench._results import Spread, Timing
from hvd.bench._workloads import Workload

_STATISTICS: dict[str, Callable[[list[float]], float]] = {
    "rank0": lambda times: times[0],
    "mean": statistics.fmean,
    "min": min,
    "max": max,
}
# Each call in flight has an array of its own, so -m is cut down to this. More would run out of
# memory at the end of a sweep; less would end the fusion that -m is there to show.
_MOST_BYTES_IN_FLIGHT = 256 << 20


class _Times(NamedTuple):
    """One rank's, in seconds for each call."""

    mean: float
    on_cpu: float
    each: list[float]


def time_hvd(workload: Workload, in_place: bool, options: argparse.Namespace) -> Timing | None:
    call = _calls.single(workload, in_place)
    if call is None:
        return None
    count = min(options.agg_iters, _MOST_BYTES_IN_FLIGHT // max(workload.size, 1))
    # -z 1 and 2 wait for each call, and a barrier has no asynchronous form.
    if count < 2 or options.blocking in (1, 2) or workload.collective == "barrier":
        wrong = _check(workload, lambda: [call(workload.input())], options.check)
        return _summed_up(workload, _time_singly(call, workload, options), wrong, options)

    def inputs() -> list[Any]:
        return [workload.input() for _ in range(count)]

    group = _calls.together(workload, in_place, count)
    wrong = _check(workload, lambda: group(inputs()), options.check)
    return _summed_up(workload, _time(group, inputs(), count, workload, options), wrong, options)


def time_mpi(workload: Workload, options: argparse.Namespace) -> Timing | None:
    call = _calls.by_mpi(workload)
    if call is None:
        return None
    return _summed_up(workload, _time_singly(call, workload, options), None, options)


def _check(workload: Workload, results: Callable[[], list[Any]], rounds: int) -> int | None:
    """The wrong elements of all ranks, in the first round that has any."""
    for _ in range(rounds):
        wrong: int = _collectives.allreduce(sum(map(workload.count_wrong, results())), op=ops.Sum)
        if wrong:
            return wrong
    return 0 if rounds else None


def _time_singly(call: Call, workload: Workload, options: argparse.Namespace) -> _Times:
    """The calls of an iteration follow one another."""
    if options.agg_iters == 1 and options.blocking in (0, 3):
        return _time(call, workload.input(), 1, workload, options)
    wait = _arrays.waiter(workload.dtype, workload.device)

    def iteration(tensor: Any) -> None:
        for _ in range(options.agg_iters):
            call(tensor)
            if options.blocking in (1, 2):
                wait()
            if options.blocking == 1:
                _collectives.barrier()

    return _time(iteration, workload.input(), options.agg_iters, workload, options)


def _time(
    iteration: Call, argument: Any, calls: int, workload: Workload, options: argparse.Namespace
) -> _Times:
    wait = _arrays.waiter(workload.dtype, workload.device)
    for _ in range(options.warmup_iters):
        iteration(argument)
    wait()
    _collectives.barrier()
    if not options.percentiles and options.blocking != 3:
        start = time.perf_counter()
        for _ in range(options.iters):
            iteration(argument)
        issued = time.perf_counter()
        wait()
        total = options.iters * calls
        return _Times((time.perf_counter() - start) / total, (issued - start) / total, [])

    each = []
    for _ in range(options.iters):
        start = time.perf_counter()
        iteration(argument)
        wait()
        each.append((time.perf_counter() - start) / calls)
        if options.blocking == 3:
            _collectives.barrier()
    mean = statistics.fmean(each)
    return _Times(mean, mean, each)


def _summed_up(
    workload: Workload, own: _Times, wrong: int | None, options: argparse.Namespace
) -> Timing:
    over_ranks = _STATISTICS[options.average]
    everyone = _collectives.allgather_object((own.mean, own.on_cpu))
    seconds = over_ranks([mean for mean, _ in everyone])
    on_cpu = over_ranks([on_cpu for _, on_cpu in everyone])
    algbw = workload.size / seconds / 1e9
    return Timing(
        seconds * 1e6,
        algbw,
        algbw * workload.bus_factor,
        wrong,
        on_cpu * 1e6 if options.report_cputime else None,
        _spread(own.each[options.per_iter_skip :]) if options.percentiles else None,
    )


def _spread(each: list[float]) -> Spread:
    world = _runtime.require_world("hvd-bench")
    own = np.array(each) * 1e6
    longest = np.sort(_collectives.allreduce(own, op=ops.Max))
    means = _collectives.allgather(own.mean(keepdims=True))
    rank = int(means.argmax())
    return Spread(
        float(np.median(longest)),
        float(longest[math.ceil(len(longest) * 99 / 100) - 1]),  # a time that occurred
        rank,
        world.host_name(rank),
        float(means[rank]),
    )
