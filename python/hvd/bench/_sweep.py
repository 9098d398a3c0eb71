"""Which workloads a sweep has, and running them in order."""

import argparse
import itertools
import os
import time
from collections.abc import Iterator

from hvd import _runtime
from hvd.bench._measure import time_hvd, time_mpi
from hvd.bench._report import Report
from hvd.bench._results import Row, method
from hvd.bench._stopping import Stopper
from hvd.bench._workloads import BITWISE_OPS, COLLECTIVES, Workload


def workloads(collective: str, options: argparse.Namespace) -> Iterator[Workload]:
    if collective == "barrier":
        yield Workload(collective, "uint8", None, None, 0, options.device)
        return
    if collective == "sendrecv" and _runtime.size() == 1:
        return
    kind = COLLECTIVES[collective]
    roots = range(_runtime.size()) if options.root is None else [options.root]
    for dtype, op, root, size in itertools.product(
        options.datatype,
        options.op if kind.reduces else [None],
        roots if kind.rooted else [None],
        options.sizes,
    ):
        workload = Workload(collective, dtype, op, root, size, options.device, options.unalign)
        if (workload.elements or not size) and (op not in BITWISE_OPS or "int" in dtype):
            yield workload


def run(options: argparse.Namespace, report: Report | None, stopper: Stopper) -> Iterator[Row]:
    """Only rank 0 has a `report`."""
    for cycle in range(options.run_cycles) if options.run_cycles else itertools.count():
        sections = itertools.product(options.gpu, options.collective, options.algorithm)
        for gpu, collective, algorithm in sections:
            _restart_with(algorithm, gpu)
            for index, workload in enumerate(workloads(collective, options)):
                if report and index == 0:
                    with stopper.deferring():
                        report.begin_section(collective, method(algorithm, gpu))
                stopper.stop_if_any_rank_must()  # also keeps rank 0's saving out of the others' -T
                with stopper.timed():
                    row = _measure(workload, algorithm, gpu, cycle, options)
                if report:
                    with stopper.deferring():
                        report.add(row)
                yield row


def _measure(
    workload: Workload, algorithm: str, gpu: str | None, cycle: int, options: argparse.Namespace
) -> Row:
    return Row(
        workload.collective,
        algorithm,
        gpu,
        workload.size,
        workload.count,
        workload.dtype,
        workload.op,
        workload.root,
        out_of_place=time_hvd(workload, False, options),
        in_place=time_hvd(workload, True, options),
        mpi=time_mpi(workload, options) if options.mpi else None,
        cycle=cycle,
        timestamp=time.strftime("%Y-%m-%d %H:%M:%S") if options.report_timestamps else None,
    )


def _restart_with(algorithm: str, gpu_setting: str | None) -> None:
    """Unless hvd runs with these already."""
    settings = _runtime.require_world("hvd-bench").settings
    wanted = algorithm, gpu_setting or settings.gpu
    if wanted != (settings.algorithm, settings.gpu):
        _runtime.shutdown()
        os.environ["HVD_ALGORITHM"], os.environ["HVD_GPU"] = wanted
        _runtime.init()
