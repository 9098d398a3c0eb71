"""Timing one workload on all ranks."""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hvd import _collectives
from hvd._common import ops
from hvd.bench import _arrays
from hvd.bench._workloads import Workload

_STATISTICS: dict[str, Callable[[list[float]], float]] = {
    "rank0": lambda times: times[0],
    "mean": statistics.fmean,
    "min": min,
    "max": max,
}


@dataclass(frozen=True)
class Timing:
    time_us: float
    algbw: float  # GB/s: size / time
    busbw: float  # GB/s: what that makes on each rank's link, and so comparable with its line rate
    wrong: int | None  # elements over all ranks; None if they were not checked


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

    @property
    def best(self) -> Timing:
        timing = self.in_place or self.out_of_place
        assert timing is not None
        return timing


def measure(
    workload: Workload, algorithm: str, gpu: str | None, options: argparse.Namespace
) -> Row:
    size = workload.elements * _arrays.item_bytes(workload.dtype)

    def timing(call: Callable[[Any], Any] | None, checked: bool) -> Timing | None:
        if call is None:
            return None
        wrong = None
        if checked:
            wrong = _collectives.allreduce(workload.count_wrong(call(workload.input())), op=ops.Sum)
        seconds = _STATISTICS[options.average](
            _collectives.allgather_object(_time(call, workload, options))
        )
        algbw = size / seconds / 1e9
        return Timing(seconds * 1e6, algbw, algbw * workload.bus_factor, wrong)

    return Row(
        workload.collective,
        algorithm,
        gpu,
        size,
        workload.elements if workload.collective in ("allreduce", "broadcast") else workload.share,
        workload.dtype,
        workload.op,
        workload.root,
        out_of_place=timing(workload.call(in_place=False), options.check),
        in_place=timing(workload.call(in_place=True), options.check),
        mpi=timing(workload.mpi_call(), checked=False) if options.mpi else None,
    )


def _time(call: Callable[[Any], Any], workload: Workload, options: argparse.Namespace) -> float:
    tensor = workload.input()
    for _ in range(options.warmup_iters):
        call(tensor)
    on_gpu = workload.device != "cpu"
    if on_gpu:
        _arrays.wait_for(tensor)
    _collectives.barrier()
    start = time.perf_counter()
    for _ in range(options.iters):
        call(tensor)
    if on_gpu:
        _arrays.wait_for(tensor)
    return float((time.perf_counter() - start) / options.iters)
