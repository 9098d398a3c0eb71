"""hvd-bench's entry point: runs the sweep on every rank, and reports from rank 0."""

import argparse
import importlib.util
import itertools
import os
import signal
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from hvd import _collectives, _core, _runtime
from hvd._arrays import gpu
from hvd._core import __version__
from hvd.bench import _arrays, _links, _options, _results, _sweep
from hvd.bench._arguments import output_problem
from hvd.bench._baseline import Baseline, Case
from hvd.bench._console import complain, refuse, refuse_command_line, transport_name
from hvd.bench._parser import UsageError
from hvd.bench._report import Report
from hvd.bench._stopping import Stopped, Stopper
from hvd.exceptions import HorovodInternalError, PeerLostError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's, and return the exit status."""
    argv = sys.argv[1:] if argv is None else argv
    try:
        return _links.main(argv[1:]) if argv and argv[0] == "links" else _sweep_main(argv)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # the reader has left, as `head` does
        return 128 + signal.SIGPIPE


def _sweep_main(argv: Sequence[str]) -> int:
    try:
        options = _options.parse(argv)
    except UsageError as error:
        return refuse_command_line(str(error))

    _runtime.init()
    rank, settings = _runtime.rank(), _runtime.require_world("hvd-bench").settings
    options.algorithm = options.algorithm or [settings.algorithm]
    options.gpu = options.gpu or [None if options.device == "cpu" else settings.gpu]
    report = own_problem = None
    try:
        _choose_device(options)
        if "bfloat16" in options.datatype and importlib.util.find_spec("torch") is None:
            raise UsageError(
                f"-d bfloat16 on rank {rank} needs torch, which hvd's `torch` extra installs"
            )
        if rank == 0:
            _check(options)
            report = Report(options, _setup(options), _baseline(options))
    except UsageError as error:
        own_problem = str(error)
    if problem := next(filter(None, _collectives.allgather_object(own_problem)), None):
        return refuse(problem, rank)

    stopper = Stopper(options.timeout, report.end if report else None)
    try:
        with stopper.listening():
            return _run(options, report, stopper)
    except Stopped:
        return stopper.status


def _run(options: argparse.Namespace, report: Report | None, stopper: Stopper) -> int:
    def end(stopped_by: str | None) -> bool:
        with stopper.deferring():
            return report.end(stopped_by) if report else True

    rank = _runtime.rank()
    try:
        if report:
            with stopper.deferring():
                report.begin()
        wrong = _results.count_wrong(_sweep.run(options, report, stopper))
        is_saved = end(None)
        _collectives.barrier()  # the first rank to exit ends the job
    except Exception as error:
        end(f"{type(error).__name__}: {str(error).partition(os.linesep)[0]}")
        if isinstance(error, PeerLostError):  # the lost rank has said why, if it could
            if report and not stopper.status:
                complain(str(error))
            return stopper.status or 1
        if isinstance(error, HorovodInternalError) and options.device != "cpu":
            return refuse(str(error), rank)  # such as why NCCL cannot serve these ranks
        raise
    return 1 if wrong else 0 if is_saved else 2


def _choose_device(options: argparse.Namespace) -> None:
    """Narrow `options.device` to this rank's own GPU."""
    try:
        if options.device == "cuda":
            options.device = _arrays.choose_gpu(_runtime.local_rank())
    except LookupError as error:
        raise UsageError(f"--device cuda on rank {_runtime.rank()}: {error}") from None


def _check(options: argparse.Namespace) -> None:
    """Refuse what would otherwise come to light only after the measuring."""
    if (options.root or 0) >= _runtime.size():
        raise UsageError(f"-r {options.root} is no rank; there are {_runtime.size()}")
    if options.mpi and not _runtime.mpi_enabled():
        raise UsageError("--mpi needs an MPI library, and a job that its launcher started")
    if problem := output_problem(options.json, options.plot):
        raise UsageError(problem)
    empty = [name for name in options.collective if not any(_sweep.workloads(name, options))]
    if empty:
        problem = (
            f"nothing to time for {', '.join(empty)}: a size must hold an element, or one for each "
            "rank that gets a share; bitwise ops need integers; and sendrecv needs two ranks"
        )
        if empty == options.collective:
            raise UsageError(problem)
        options.notes.append(f"There is {problem}")
    for variable in filter(os.getenv, ["NCCL_TESTS_SPLIT", "NCCL_TESTS_SPLIT_MASK"]):
        options.notes.append(f"{variable} is ignored: all ranks form one group")


def _baseline(options: argparse.Namespace) -> Baseline | None:
    if options.compare is None:
        return None
    baseline = Baseline(options.compare)
    for name, algorithm, setting in itertools.product(
        options.collective, options.algorithm, options.gpu
    ):
        for work in _sweep.workloads(name, options):
            case = Case(name, work.size, work.dtype, work.op, work.root)
            if baseline.find(case, _results.method(algorithm, setting)):
                return baseline
    raise UsageError(
        f"--compare: {options.compare!r} has none of this sweep's rows. Ask for its collective, "
        "sizes, dtype, op, root and algorithm"
    )


def _setup(options: argparse.Namespace) -> dict[str, Any]:
    world = _runtime.require_world("hvd-bench")
    path = world.settings.vector_path
    device = options.device
    staged = device != "cpu" and (options.gpu == ["off"] or not gpu.is_built())
    ranks_by_host = defaultdict(list)
    for rank in range(world.size):
        ranks_by_host[world.host_name(rank)].append(rank)
    return {
        "version": __version__,
        "ranks": _runtime.size(),
        "hosts": len(world.host_sizes),
        "host_names": list(ranks_by_host),
        "ranks_by_host": ranks_by_host,
        "mpi": transport_name(world),
        "vector_path": _core.vector_paths()[0] if path == "auto" else path,
        "device": "cuda through host memory" if staged else device.partition(":")[0],
    }
